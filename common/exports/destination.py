"""An export's directory and its README.md, which has the front matter that the Hugging Face Hub reads."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from transformers.utils import cached_file

from ..schemes import engines
from ..storage import migration
from ..storage.descriptions import remove_local_paths
from ..storage.identity import digest_of
from ..storage.output_folder import OF_A_MODEL, OutputFolder
from ..system.errors import UserError
from ..system.files import FORMAT_VERSION, lock, unlock, write_json
from .coded_model import CodedModel

RECORD = "export.json"  # says what the folder is an export of
ROWS = {"original": "original model", "start": "compressed, before training", "final": "final"}


def _origin(flags: Any, format_name: str) -> dict[str, Any]:
    """Return what an export records of its source. The source's path may be private, so only its hash is kept."""
    path = Path(flags.model_name_or_path)
    return {
        "format_version": FORMAT_VERSION,
        "source": digest_of(path.resolve() if path.exists() else path),
        "format": format_name,
    }


def check_destination(flags: Any, format_name: str) -> None:
    """Refuse an output directory that holds anything but this same export, unless told to overwrite it."""
    folder, now = Path(flags.output_dir), _origin(flags, format_name)
    output = OutputFolder(folder, flags.cache_dir)
    output.check_usable((flags.model_name_or_path, flags.original_model), flags.overwrite_output_dir)
    output.refuse_foreign([*OF_A_MODEL, "model.gguf"] if format_name == "gguf" else OF_A_MODEL)
    held = "a stage" if output.own([folder / "run.json"]) else None
    if (folder / RECORD).exists() and any((folder / name).exists() for name in ("config.json", "model.gguf")):
        earlier = migration.read_export_record(folder / RECORD, flags.model_name_or_path, now["source"])
        if (earlier["source"], earlier["format"]) != (now["source"], format_name):
            held = (
                f"the {earlier['format']} export of {'this' if earlier['source'] == now['source'] else 'another'} model"
            )
    if held and not flags.overwrite_output_dir:
        raise UserError(f"--output_dir {folder} already holds {held}. Choose another, or pass --overwrite_output_dir.")


@contextmanager
def whole_or_absent(flags: Any, format_name: str) -> Iterator[Path]:
    """Yield a folder to write into. Only if that succeeds do its files replace those of the output directory."""
    output = OutputFolder(Path(flags.output_dir), flags.cache_dir)
    lock(output.path)
    try:
        with output.drafting() as draft:
            yield draft
            for config in draft.rglob("*config.json"):
                remove_local_paths(config)
            write_json(draft / RECORD, _origin(flags, format_name))
            output.remove("*")
    finally:
        unlock(output.path)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.suffix in (".safetensors", ".gguf"))


def text(value: object) -> str:
    """Escape a value for Markdown. Names are the user's, and must not turn into markup."""
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", " ".join(str(value).splitlines()))


def licence(model: CodedModel, cache_dir: str | None) -> dict[str, object]:
    """Return the licence fields of the original model's card, which was fetched with its config."""
    original, revision = model.record["original_model"], model.record.get("revision")
    try:
        path = cached_file(original, "README.md", revision=revision, cache_dir=cache_dir, local_files_only=True)
        card = Path(path).read_text(encoding="utf-8")
        fields = yaml.safe_load(card.split("\n---")[0]) if card.startswith("---") else {}
        return {key: fields[key] for key in ("license", "license_name", "license_link") if key in fields}
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}


def _describe(flags: dict[str, Any]) -> str:
    """Say what a run did, without the names of its script, its files or its data."""
    work = [f"pruned to {flags['sparsity']} by {flags['prune_algorithm']}"] if flags.get("sparsity") else []
    work += [f"calibrated by {flags['calib_algorithm']}"] if flags.get("calib_algorithm") else []
    if flags.get("do_train"):
        teacher = "the original" if flags["teacher_model"] == "self" else "a teacher"
        work.append(f"distilled from {teacher}" if flags["teacher_model"] else "trained on labels")
    data = "the publisher's data" if flags.get("dataset") or flags.get("eval_dataset") else "the model's own text"
    return text(f"{', '.join(work or ['evaluated']).capitalize()}, on {data}.")


def model_card(model: CodedModel, format_name: str, commands: list, warnings: list, cache_dir: str | None) -> str:
    original = model.record["original_model"]
    schemes = Counter(engines.describe(*pair) for pair in model.schemes.values())
    front = {"pipeline_tag": "text-generation", "tags": ["nanoqat", format_name], **licence(model, cache_dir)}
    if model.record.get("revision"):  # the Hub takes only its own names, and only they have a revision
        front |= {"base_model": original, "base_model_relation": "quantized" if schemes else "finetune"}
    lines = ["---", yaml.safe_dump(front).rstrip(), "---", "", f"# {text(model.public_name)}, {format_name}", ""]
    made_from = text(original) if model.record.get("revision") else f"a {text(model.config.model_type)} model"
    lines += [f"Made from {made_from} with nanoqat.", "", "## Scheme", ""]
    lines += [f"- {count} layers: {scheme}" for scheme, count in schemes.items()] or ["- No layer is quantized."]
    lines += [f"- KV cache: {spec}" for spec in set(model.kv.values())]
    if sparsity := model.metrics.get("sparsity"):
        lines += [f"- {sparsity:.1%} of the eligible weights are pruned, and stored as zeros."]

    lines += ["", "## Stages", ""]
    lines += [f"{number}. {_describe(stage['flags'])}" for number, stage in enumerate(model.record["stages"], 1)]

    if measured := {label: model.metrics[key] for key, label in ROWS.items() if model.metrics.get(key)}:
        lines += ["", "## Measured by the last stage, on its evaluation rows", ""]
        lines += ["| Model | Loss | Perplexity | KL from the original |", "|---|---|---|---|"]
        for label, row in measured.items():
            cells = ["" if row.get(key) is None else f"{row[key]:.4f}" for key in ("loss", "perplexity", "kl")]
            lines += [f"| {label} | {' | '.join(cells)} |"]

    # Indented code, unlike a fence, cannot be closed by anything in a path.
    lines += ["", "## Serving", "", *(f"    {line}" for line in "\n".join(commands).splitlines())]
    lines += [f"\nWarning: {text(warning)}" for warning in warnings]
    return "\n".join(lines) + "\n"

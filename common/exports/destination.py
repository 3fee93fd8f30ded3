"""An export's directory and its README.md, which has the front matter that the Hugging Face Hub reads."""

import re
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from transformers.utils import cached_file

from ..schemes import engines
from ..system.errors import UserError
from ..system.files import check_output_dir, lock, sync, unlock, write_json
from ..system.ownership import OF_AN_EXPORT, copied_files, record_in, refuse_foreign_files, remove_own
from .coded_model import CodedModel

RECORD = "export.json"  # marks the folder as an export's
ENTRY_POINTS = ("config.json", "model.gguf")  # loaders start from these, so they arrive last
SHOWN_FLAGS = ("quant_cfg", "sparsity", "dataset", "own_text_share", "eval_dataset", "teacher_model")
ROWS = {"original": "original model", "start": "compressed, before training", "final": "final"}


def origin(flags: Any, format_name: str) -> dict[str, str]:
    path = Path(flags.model_name_or_path)
    return {"model_name_or_path": str(path.resolve() if path.exists() else path), "format": format_name}


def check_destination(flags: Any, format_name: str) -> None:
    """The same export may be repeated. Replacing anything else takes --overwrite_output_dir."""
    folder = Path(flags.output_dir)
    earlier = record_in(folder, RECORD)
    inputs = flags.model_name_or_path, flags.original_model
    check_output_dir(flags.output_dir, inputs, flags.overwrite_output_dir or bool(earlier))
    refuse_foreign_files(folder, OF_AN_EXPORT)
    held, now = "a stage" if record_in(folder, "run.json") else None, origin(flags, format_name)
    sources = now["model_name_or_path"], str(Path(flags.model_name_or_path).resolve())  # as release 0.1 kept a hub name
    is_same = earlier and earlier["model_name_or_path"] in sources and earlier.get("format") == format_name
    if earlier and not is_same and any((folder / name).exists() for name in ENTRY_POINTS):
        held = f"the {earlier.get('format')} export of {earlier.get('model_name_or_path')}"
    if held and not flags.overwrite_output_dir:
        raise UserError(f"--output_dir {folder} already holds {held}. Choose another, or pass --overwrite_output_dir.")


@contextmanager
def whole_or_absent(flags: Any, format_name: str) -> Iterator[Path]:
    """A folder to write into. Only if that succeeds do its files replace those of the output directory."""
    folder = Path(flags.output_dir)
    lock(folder)
    draft = folder / ".export.partial"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            sync(path)
        names = sorted(path.name for path in draft.iterdir())
        refuse_foreign_files(folder, OF_AN_EXPORT, names)
        remove_own(folder, rf"(?!export\.json$)({OF_AN_EXPORT}|{copied_files(folder)}|(nanoqat|run)\.json)")
        write_json(folder / RECORD, origin(flags, format_name) | {"files": names})
        for path in sorted(draft.iterdir(), key=lambda path: path.name in ENTRY_POINTS):
            if (folder / path.name).is_dir():  # it still holds a file of the user's
                shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
            else:
                path.replace(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        unlock(folder)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.suffix in (".safetensors", ".gguf"))


def text(value: object) -> str:
    """Names and paths are the user's, and must not turn into markup."""
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", " ".join(str(value).splitlines()))


def licence(model: CodedModel, cache_dir: str | None) -> dict[str, object]:
    """The licence fields of the original model's card, which was fetched with its config."""
    original, revision = model.record["original_model"], model.record.get("revision")
    try:
        path = cached_file(original, "README.md", revision=revision, cache_dir=cache_dir, local_files_only=True)
        card = Path(path).read_text(encoding="utf-8")
        fields = yaml.safe_load(card.split("\n---")[0]) if card.startswith("---") else {}
        return {key: fields[key] for key in ("license", "license_name", "license_link") if key in fields}
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}


def model_card(model: CodedModel, format_name: str, commands: list, warnings: list, cache_dir: str | None) -> str:
    original = model.record["original_model"]
    schemes = Counter(engines.describe(*pair) for pair in model.schemes.values())
    front = {"pipeline_tag": "text-generation", "tags": ["nanoqat", format_name], **licence(model, cache_dir)}
    if model.record.get("revision"):  # the Hub takes only its own names, and only they have a revision
        front |= {"base_model": original, "base_model_relation": "quantized" if schemes else "finetune"}
    lines = ["---", yaml.safe_dump(front).rstrip(), "---", "", f"# {text(Path(original).name)}, {format_name}", ""]
    lines += [f"Made from {text(original)} with nanoqat.", "", "## Scheme", ""]
    lines += [f"- {count} layers: {scheme}" for scheme, count in schemes.items()] or ["- No layer is quantized."]
    lines += [f"- KV cache: {spec}" for spec in set(model.kv.values())]
    if sparsity := model.metrics.get("sparsity"):
        lines += [f"- {sparsity:.1%} of the eligible weights are pruned, and stored as zeros."]

    lines += ["", "## Stages", ""]
    for number, stage in enumerate(model.record["stages"], 1):
        flags, words = stage["flags"], [stage["script"]]
        for key in filter(flags.get, SHOWN_FLAGS):
            words += [f"--{key}", *map(str, flags[key] if isinstance(flags[key], list) else [flags[key]])]
        own_text = "" if flags.get("dataset") or flags.get("eval_dataset") else ", on the model's own text"
        lines += [f"{number}. {text(shlex.join(words))}{own_text}"]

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

"""An export's README.md, with the front matter that the Hugging Face Hub reads. It names no folder of the user's."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from transformers.utils import cached_file

from ..schemes import engines
from .coded_model import CodedModel

_ROWS = {"original": "original model", "start": "compressed, before training", "final": "final"}
_COLUMNS = {"loss": "Loss", "perplexity": "Perplexity", "exact": "Exact answers", "kl": "KL from the original"}
_OF_TRAINING = ["max_steps", "num_train_epochs", "global_batch_size", "model_max_length", "learning_rate"]
_OF_TRAINING += ["lr_scheduler_type", "warmup_steps", "quantize_after", "lora_rank", "seed"]


def model_card(model: CodedModel, format_name: str, commands: list, warnings: list, cache_dir: str | None) -> str:
    stages = [stage["flags"] for stage in model.record["stages"]]
    is_fine_tune = any(map(_learned_a_task, stages))
    schemes = Counter(engines.describe(*pair) for pair in model.schemes.values())
    front = {"pipeline_tag": "text-generation", "tags": ["nanoqat", format_name], **_licence(model, cache_dir)}
    if datasets := list(dict.fromkeys(name for flags in stages for name in flags.get("hub_datasets", ()))):
        front["datasets"] = datasets
    made_from = f"a {_text(model.config.model_type)} model"
    if model.record.get("revision"):  # the Hub takes only its own names, and only they have a revision
        relation = "quantized" if schemes and not is_fine_tune else "finetune"
        front |= {"base_model": model.record["original_model"], "base_model_relation": relation}
        made_from = _text(model.record["original_model"])
    lines = ["---", yaml.safe_dump(front).rstrip(), "---", "", f"# {_text(model.public_name)}, {format_name}", ""]
    verb = "Fine-tuned" if is_fine_tune else "Made"
    lines += [f"{verb} from {made_from} with nanoqat.", "", "## Scheme", ""]
    lines += [f"- {count} layers: {scheme}" for scheme, count in schemes.items()] or ["- No layer is quantized."]
    lines += [f"- KV cache: {spec}" for spec in set(model.kv.values())]
    if sparsity := model.metrics.get("sparsity"):
        lines += [f"- {sparsity:.1%} of the eligible weights are pruned, and stored as zeros."]
    lines += ["", "## Stages", "", *(f"{number}. {_describe(flags)}" for number, flags in enumerate(stages, 1))]
    lines += _figures(model.metrics, is_fine_tune, stages[-1].get("quantize_after") if stages else None)
    # Indented code, unlike a fence, cannot be closed by anything in a path.
    lines += ["", "## Serving", "", *(f"    {line}" for line in "\n".join(commands).splitlines())]
    lines += [f"\nWarning: {_text(warning)}" for warning in warnings]
    return "\n".join(lines) + "\n"


def _text(value: object) -> str:
    """Escape a value for Markdown. Names are the user's, and must not turn into markup."""
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", " ".join(str(value).splitlines()))


def _licence(model: CodedModel, cache_dir: str | None) -> dict[str, object]:
    """Return the licence fields of the original model's card, which was fetched with its config."""
    original, revision = model.record["original_model"], model.record.get("revision")
    try:
        path = cached_file(original, "README.md", revision=revision, cache_dir=cache_dir, local_files_only=True)
        card = Path(path).read_text(encoding="utf-8")
        fields = yaml.safe_load(card.split("\n---")[0]) if card.startswith("---") else {}
        return {key: fields[key] for key in ("license", "license_name", "license_link") if key in fields}
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}


def _learned_a_task(flags: dict[str, Any]) -> bool:
    """Say whether a run trained towards anything but the original."""
    return bool(flags.get("do_train") and (flags["teacher_model"] != "self" or flags.get("label_loss_weight")))


def _describe(flags: dict[str, Any]) -> str:
    """Say what a run did, on which data, and with which settings."""
    work = [f"pruned to {flags['sparsity']} by {flags['prune_algorithm']}"] if flags.get("sparsity") else []
    work += [f"trained unquantized for {flags['quantize_after']} steps"] if flags.get("quantize_after") else []
    work += [f"quantized by the {flags['calib_algorithm']} algorithm"] if flags.get("calib_algorithm") else []
    if flags.get("do_train"):
        teacher = "the original" if flags["teacher_model"] == "self" else "a teacher"
        work.append(f"distilled from {teacher}" if flags["teacher_model"] else "fine-tuned")
    sentence = _text(f"{', then '.join(work or ['evaluated']).capitalize()}. Data: {_data(flags)}.")
    return f"{sentence} Settings: {_settings(flags)}." if flags.get("do_train") else sentence


def _data(flags: dict[str, Any]) -> str:
    given = flags.get("dataset") or []
    if not (given or flags.get("do_train")):  # calibration then reads the evaluation data
        given = flags.get("eval_dataset") or []
    names = [name if name in flags.get("hub_datasets", ()) else Path(name).name for name in given]
    return " and ".join(names) or "text that the model wrote"


def _settings(flags: dict[str, Any]) -> str:
    values = {name: flags[name] for name in _OF_TRAINING if flags.get(name)}
    values.pop("num_train_epochs" if flags["max_steps"] > 0 else "max_steps", None)
    if not flags["lora"]:
        values.pop("lora_rank", None)
    return ", ".join(f"`{name}` {value:{'g' if isinstance(value, float) else ''}}" for name, value in values.items())


def _figures(metrics: dict[str, Any], is_fine_tune: bool, unquantized_steps: int | None) -> list[str]:
    """Tabulate the last stage's figures. A fine-tune is meant to leave the original, so its KL is left out."""
    labels = _ROWS | ({"start": f"compressed after {unquantized_steps} steps"} if unquantized_steps else {})
    rows = {label: metrics[key] for key, label in labels.items() if metrics.get(key)}
    if not rows:
        return []
    measured = {key for row in rows.values() for key in row} - ({"kl"} if is_fine_tune else set())
    columns = [key for key in _COLUMNS if key in measured]
    lines = ["", "## Measured by the last stage, on its evaluation rows", ""]
    lines += [f"| Model | {' | '.join(map(_COLUMNS.__getitem__, columns))} |", "|---" * (len(columns) + 1) + "|"]
    for label, row in rows.items():
        cells = ["" if row.get(key) is None else f"{row[key]:.4f}" for key in columns]
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return lines

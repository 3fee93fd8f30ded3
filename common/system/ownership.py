"""Which files of an output directory a run or an export wrote. No others are ever removed or replaced.

Our own files have fixed names. Those that were copied from the input are listed in run.json or export.json, before they
are written. A symbolic link is never ours.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import remove

WEIGHTS = r"model(-\d{5}(-of-\d{5})?)?\.safetensors|model\.safetensors\.index\.json"
OF_AN_EXPORT = rf"{WEIGHTS}|model\.gguf|hf_quant_config\.json|README\.md|export\.json|adapter_model"
_FOLDERS = {  # and what we write into each
    "adapter_model": r"adapter_model\.safetensors|adapter_config\.json|README\.md",
    "masks|quantization": rf"{WEIGHTS}|(plan|layers)\.json",
    "start": r"(block-\d{4}|outside)\.safetensors|plan\.json",
    "own-text": r"(train|eval|calibration)\.jsonl",
    "recipe": r"recipe\.yaml",
    "tensorboard": r"events\.out\.tfevents\..*",
    "weighing": r"start/.*",
}
_FIGURES = r"(nanoqat|run|metrics)\.json|log\.jsonl|report\.png|formats\.yaml"
OF_A_RUN = "|".join([OF_AN_EXPORT, _FIGURES, *_FOLDERS, r"stages|checkpoint-\d+"])
DRAFTS = r"(saving|adopted|\.removed|\.export|model-\d{5}|block-\d{4}|outside|adapter_model|.+\.\w+\.\d+)\.partial"
# What release 0.1 could write of a model's description. It kept no list.
_DESCRIPTIONS = [
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates"),
]
_ALSO_LOADED = ["adapter_config.json", "chat_template.json", "preprocessor_config.json", "processor_config.json"]
_MARKS = {"run.json": "unresolved", "export.json": "model_name_or_path", "nanoqat.json": "stages"}


def record_in(folder: Path, name: str) -> dict[str, Any] | None:
    """Its contents, if the file of this name is ours and not another tool's."""
    with suppress(OSError, ValueError):
        record = json.loads((folder / name).read_bytes())
        return (
            record if isinstance(record, dict) and _MARKS[name] in record and not (folder / name).is_symlink() else None
        )
    return None


def _copied(folder: Path) -> list[str] | None:
    """None if nothing in the folder is ours."""
    records = [record for name in _MARKS if (record := record_in(folder, name))]
    records = [record["stages"][-1]["flags"] if record.get("stages") else record for record in records]
    return [name for record in records for name in record.get("files", _DESCRIPTIONS)] if records else None


def _own_entries(folder: Path) -> list[Path]:
    if (copied := _copied(folder)) is None:
        return []
    entries = (path for path in folder.iterdir() if not path.is_symlink())
    named = (path for path in entries if re.fullmatch(f"{OF_A_RUN}|{DRAFTS}", path.name) or path.name in copied)
    return [path for path in named if path.name not in _MARKS or record_in(folder, path.name)]


def refuse_foreign_files(folder: Path, pattern: str, names: Iterable[str] = ()) -> None:
    """For work that will write what `pattern` matches, and `names`."""
    if not folder.is_dir():
        return
    own, wanted = _own_entries(folder), {*names, *_DESCRIPTIONS, *_ALSO_LOADED}
    clashing = [p for p in folder.iterdir() if p not in own and (re.fullmatch(pattern, p.name) or p.name in wanted)]
    # A run may go on from a link to a checkpoint, which it only reads.
    clashing = [path for path in clashing if not (own and path.is_symlink() and path.name.startswith("checkpoint-"))]
    if clashing:
        path = min(clashing)
        what = "is a symbolic link" if path.is_symlink() else "was not written by nanoqat"
        problem = f"{path} {what}, and would be replaced or loaded with the result."
        raise UserError(f"{problem} Move it away, or choose another --output_dir.")


def refuse_removing_inputs(folder: Path, inputs: dict[str, Any]) -> None:
    """For a run that will clear the folder. `inputs` has each flag's value, or its list of them."""
    own = [path.resolve() for path in _own_entries(folder)]
    for flag, values in inputs.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str) and os.path.exists(value) and any(map(Path(value).resolve().is_relative_to, own)):
                problem = f"--{flag} {value} belongs to the run in {folder}, and would be removed with it."
                raise UserError(f"{problem} Copy it elsewhere, or choose another --output_dir.")


def remove_own(folder: Path, pattern: str, keep: str = "") -> None:
    """Our entries whose names match, except one that holds `keep`. The records go last, but for the mark of success."""
    entries = [path for path in _own_entries(folder) if re.fullmatch(pattern, path.name)]
    first = ("nanoqat.json", "config.json", "model.gguf")  # what makes the folder pass for a whole model
    for path in sorted(entries, key=lambda path: (path.name not in first, path.name in _MARKS)):
        if not (keep and Path(keep).resolve().is_relative_to(path.resolve())):
            _remove_entry(path)


def remove_checkpoint(path: Path) -> None:
    if not path.is_symlink():
        _remove_entry(path)


def copied_files(folder: Path) -> str:
    """A pattern for them."""
    return "|".join(map(re.escape, _copied(folder) or ["?"]))


def _remove_entry(path: Path) -> None:
    if path.name == "stages":
        for stage in filter(Path.is_dir, path.glob("[0-9]*")):
            remove_own(stage, ".*")
        return _remove_if_empty(path)
    inside = next((inside for name, inside in _FOLDERS.items() if re.fullmatch(name, path.name)), None)
    with suppress(OSError, ValueError, KeyError):  # a checkpoint lists its files; a damaged one goes whole
        manifest = json.loads((path / "checkpoint.json").read_bytes())
        copied = manifest["record"]["stages"][-1]["flags"].get("files", _DESCRIPTIONS)
        listed = "|".join(map(re.escape, ["checkpoint.json", *manifest["checksums"], *copied]))
        inside = rf"({listed})(/.*)?|adapter_model/({_FOLDERS['adapter_model']})"
    files = [file for file in path.rglob("*") if file.is_symlink() or not file.is_dir()] if inside else []
    own = [
        f for f in files if not f.is_symlink() and re.fullmatch(f"{inside}|{DRAFTS}", f.relative_to(path).as_posix())
    ]
    if len(own) == len(files):
        return remove(path)
    for file in sorted(own, key=lambda file: file.name not in ("checkpoint.json", "plan.json")):
        file.unlink()
    return _remove_if_empty(path)


def _remove_if_empty(folder: Path) -> None:
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with suppress(OSError):
            path.rmdir()

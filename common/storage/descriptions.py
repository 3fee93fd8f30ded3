"""The files that describe a model: config, tokenizer, processor, templates, code and licence.

They are copied, not loaded and saved, since transformers 5 saves them in a form that engines on transformers 4 misread.
"""

import json
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..system.files import write_text

_TOKENIZER = ["tokenizer*", "vocab*", "merges*", "*tokens*.json", "*chat_template*", "tekken.json", "*.tiktoken"]
_TOKENIZER += ["*.model", "*.model.v*", "*.spm", "*.codes"]
_DESCRIBING = [*_TOKENIZER, "*config*.json", "*processor*.json", "*.jinja", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
# Other copies of the weights, how they were packed, the model's card, and a stage's own files.
_STAYING = ["*.safetensors", "*.index.json", "*model*.bin", "consolidated*", "*.gguf", "*.h5", "*.msgpack", "*.ot"]
_STAYING += ["*.tflite", "*.onnx", "onnx", "original", "adapter_config.json", "*quant*config.json", "README.md", ".*"]
_STAYING += ["nanoqat.json", "export.json", "run.json", "metrics.json", "log.jsonl", "report.png", "checkpoint*"]
_STAYING += ["quantization", "masks", "adapter_model", "recipe", "start", "state", "stages", "tensorboard", "wandb"]
_STAYING += ["formats.yaml", "own-text"]


def _fits(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def describing_files(*folders: Path) -> dict[str, Path]:
    """By name. An adapter's folder comes after its base's, whose tokenizer it may replace, but not its config."""
    found: dict[str, Path] = {}
    for folder in folders:
        has_code = any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config*.json"))
        patterns = _DESCRIBING + ["*.py"] * has_code
        own = {p.name: p for p in sorted(folder.iterdir()) if _fits(p.name, patterns) and not _fits(p.name, _STAYING)}
        if "tokenizer_config.json" in own:
            found = {name: path for name, path in found.items() if not _fits(name, _TOKENIZER)}
        found |= own
    return found | {"config.json": folders[0] / "config.json"}


def other_files(paths: Iterable[str], copied: Iterable[str]) -> list[str]:
    """The files and folders that are not copied, and that a user may miss."""
    names = {Path(path).parts[0] for path in paths} - set(copied)
    return sorted(name for name in names if not _fits(name, _STAYING))


def copy_descriptions(files: dict[str, Path], folder: Path, config: Any, class_name: str) -> None:
    """config.json changes only where `config` has another dtype or tie, or the weights another class or packing."""
    for name, path in files.items():
        if path.is_dir():
            shutil.copytree(path, folder / name, copy_function=shutil.copyfile, dirs_exist_ok=True)
        else:
            shutil.copyfile(path, folder / name)
    before, settings = (json.loads(files["config.json"].read_bytes()) for _ in range(2))
    text, dtype = config.get_text_config(), str(config.dtype).removeprefix("torch.")
    stored_text = [settings[key] for key in config.sub_configs if getattr(config, key) is text and key in settings]
    for part in (settings, *stored_text):
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, dtype)
        part.pop("quantization_config", None)
        if getattr(config, "tie_word_embeddings", None) is False:
            part["tie_word_embeddings"] = False
    if not settings.keys() & {"dtype", "torch_dtype"}:
        settings["torch_dtype"] = dtype  # the name that both releases read
    if class_name not in (settings.get("architectures") or []):
        settings["architectures"] = [class_name]
    if settings != before:
        write_text(folder / "config.json", json.dumps(settings, indent=2) + "\n")

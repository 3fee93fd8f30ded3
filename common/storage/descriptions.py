"""The files that describe a model to its loaders: config, tokenizer, processor, templates, code and licence.

They are copied, not loaded and saved, since transformers 5 saves them in a form that engines on transformers 4 misread.
Each is known by its exact name, since whatever else lies in a user's folder may be private.
"""

import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from ..system.files import read_json, write_text

_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"]
_TOKENIZER += ["tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"]
_TOKENIZER += ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
_PROCESSOR = [f"{name}_config.json" for name in ("processor", "preprocessor", "video_preprocessor", "audio_tokenizer")]
READ_BY_LOADERS = ["config.json", "generation_config.json", *_PROCESSOR, *_TOKENIZER]  # as globs
LICENCE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)([-_](MODEL|CODE|APACHE|MIT))?(\.txt|\.md)?")
# Nobody misses these: other copies of the weights, how they were packed, the model's card, and a stage's own files.
_STAYING = ["*.safetensors", "*.index.json", "*model*.bin", "consolidated*", "*.gguf", "*.h5", "*.msgpack", "*.ot"]
_STAYING += ["*.tflite", "*.onnx", "onnx", "original", "adapter_config.json", "*quant*config.json", "README.md", ".*"]
_STAYING += ["nanoqat*.json", "export.json", "run.json", "metrics.json", "log.jsonl", "report.png", "checkpoint*"]
_STAYING += ["weights", "quantization", "masks", "adapter_model", "recipe", "start", "state", "stages", "own-text"]
_STAYING += ["formats.yaml", "tensorboard", "wandb"]
_ABSOLUTE_PATH = re.compile(r"(~|[A-Za-z]:|[/\\][^/\\\n]+)[/\\].*")


def describing_files(folders: list[Path], vocabulary_files: Iterable[str]) -> dict[str, Path]:
    """Return them by name. An adapter's folder comes after its base's, whose tokenizer it may replace."""
    found: dict[str, Path] = {}
    of_the_tokenizer = [*_TOKENIZER, *vocabulary_files]
    for folder in folders:
        paths = [path for pattern in (*READ_BY_LOADERS, *of_the_tokenizer) for path in folder.glob(pattern)]
        paths += [path for path in folder.iterdir() if LICENCE.fullmatch(path.name)]
        paths += _code_files([path for path in paths if path.name.endswith("config.json")])
        if folder / "tokenizer_config.json" in paths:
            found = {name: path for name, path in found.items() if not _fits(name, of_the_tokenizer)}
        found |= {path.relative_to(folder).as_posix(): path for path in sorted(paths) if path.is_file()}
    return found | {"config.json": folders[0] / "config.json"}


def _code_files(configs: list[Path]) -> list[Path]:
    """Return the modules that these configs name in their `auto_map`, and those that they import."""
    files = []
    for config in configs:
        for module in re.findall(r'"(\w+)\.\w+"', json.dumps(read_json(config).get("auto_map"))):
            files.append(config.with_name(f"{module}.py"))
            with suppress(OSError):  # transformers reports a missing one, if the code is used at all
                files += map(Path, get_relative_import_files(files[-1]))
    return files


def _fits(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def other_files(paths: Iterable[str], copied: Iterable[str]) -> list[str]:
    """Return the files and folders that are not copied, and that a user may miss."""
    names = {Path(path).parts[0] for path in paths} - {Path(name).parts[0] for name in copied}
    return sorted(name for name in names if not _fits(name, _STAYING))


def copy_descriptions(files: dict[str, Path], folder: Path, config: Any, class_name: str) -> None:
    """Copy the config, the tokenizer and the like.

    config.json changes only where `config` has another dtype or tie, or the weights another class or packing.
    """
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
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
        settings["torch_dtype"] = dtype  # the name that transformers 4 and 5 both read
    if class_name not in (settings.get("architectures") or []):
        settings["architectures"] = [class_name]
    if settings != before:
        write_text(folder / "config.json", json.dumps(settings, indent=2) + "\n")


def remove_local_paths(config: Path) -> None:
    """Remove from a config where its model once lay. transformers and peft note that when they save one."""

    def is_local(key: str, value: Any) -> bool:
        is_text_of_the_model = key == "content" or key.endswith(("_token", "template"))
        is_path = isinstance(value, str) and not is_text_of_the_model and _ABSOLUTE_PATH.fullmatch(value)
        return bool(is_path) or key in ("_name_or_path", "name_or_path")

    def without_paths(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if not is_local(key, value)}

    public = json.loads(config.read_bytes(), object_hook=without_paths)
    if public != read_json(config):
        write_text(config, json.dumps(public, indent=2) + "\n")

"""From a model's name to a local folder, its config, tokenizer and modules, with a clear answer where that fails."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto import modeling_auto as auto

from ..system.errors import UserError, first_line
from .tensor_files import INDEX, weight_files

_NOT_NEEDED = ["original/*", "onnx/*"]
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", "*.model.v*", "README.md"]
_SMALL_FILES += ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
_WRAPPERS = auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


@dataclass(frozen=True)
class Access:
    """How models are fetched and built. Each means what the flag of its name means."""

    cache_dir: str | None = None
    trust_remote_code: bool = False
    attn_implementation: str | None = None
    bf16: bool = True


def locate(name: str, flag: str, access: Access, revision: str | None = None) -> Path:
    """Return the model's folder. From the hub, only the small files are fetched yet."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise UserError(f"{flag} {name} is a file. Give the folder that holds config.json and the weights.")
    if name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise UserError(f"{flag} {name}: there is no such folder. Check the path.")
    return _download(name, flag, access, revision, _SMALL_FILES, enough="*config.json")


def fetch_weights(name: str, folder: Path, access: Access) -> None:
    """Download the weights into `folder`, which has the small files.

    An index may name files of any name, such as a prediction block's own.
    """
    revision = folder.name
    if (folder / "adapter_model").is_dir():
        _download(name, "The model", access, revision, ["adapter_model/*"], enough="adapter_model/*.safetensors")
    if (folder / INDEX).exists():
        files = [path.name for path in weight_files(folder)]
        _download(name, "The model", access, revision, files, enough=files[0])
        return
    for pattern in ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "adapter_model.bin"):
        if any(_download(name, "The model", access, revision, [pattern], enough=pattern).glob(pattern)):
            return


def files_on_the_hub(name: str, revision: str) -> list[str]:
    """List a repository's files, also those that were not fetched, or none if the hub cannot be reached."""
    with suppress(Exception):
        return huggingface_hub.list_repo_files(name, revision=revision)
    return []


def _download(name: str, flag: str, access: Access, revision: str | None, patterns: list[str], enough: str) -> Path:
    """Download the files that match `patterns`.

    Without the hub, a cached copy will do if it has `enough`: transformers caches only the files that it needs.
    """
    snapshot = partial(huggingface_hub.snapshot_download, name, revision=revision, cache_dir=access.cache_dir)
    try:
        return Path(snapshot(allow_patterns=patterns, ignore_patterns=_NOT_NEEDED))
    except Exception as error:
        with suppress(OSError, ValueError):
            if any((cached := Path(snapshot(ignore_patterns="*", local_files_only=True))).glob(enough)):
                return cached
        raise UserError(
            f"{flag} {name} is not a local folder, and the hub could not be reached or did not give it "
            f"({first_line(error)}). Check the name and the network, run `hf auth login` for a gated model, or "
            "download it elsewhere and pass its folder."
        ) from None


def read_config(folder: Path, access: Access) -> Any:
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json. Give a transformers model, a peft adapter, or a stage's output.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=access.trust_remote_code)
    except Exception as error:
        fix = "Pass --trust_remote_code if you trust it." if "custom code" in str(error) else "Check the file."
        raise UserError(f"{folder / 'config.json'} cannot be used: {first_line(error)} {fix}") from None

    known = config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | _WRAPPERS
    is_masked = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_encoder = is_masked and not getattr(config, "is_decoder", False)
    other_task = any(name.endswith(("Classification", "QuestionAnswering")) for name in config.architectures or [])
    custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not (known or custom) or is_encoder or other_task or getattr(config, "is_encoder_decoder", False):
        kind = (config.architectures or [config.model_type])[0]
        raise UserError(f"{folder} holds a {kind}, which is not a causal language model. Give a decoder-only model.")
    if not known and not access.trust_remote_code:
        raise UserError(f"{folder} needs its own Python code to run. Pass --trust_remote_code if you trust it.")
    return config


def read_tokenizer(folder: Path, access: Access) -> Any:
    fix = "Copy the original model's tokenizer files there."
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model")):
        raise UserError(f"{folder} has no tokenizer. {fix}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=access.trust_remote_code)
    except Exception as error:
        raise UserError(f"The tokenizer in {folder} cannot be read: {first_line(error)} {fix}") from None


def empty_model(config: Any, access: Access) -> Any:
    """Build the class that is trained: AutoModelForCausalLM's, or if there is none, the wrapper around the decoder."""
    is_custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.model_type in _WRAPPERS.keys() - auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() and not is_custom:
        return _build(getattr(transformers, _WRAPPERS[config.model_type])._from_config, config, access)
    return _build(partial(AutoModelForCausalLM.from_config, trust_remote_code=access.trust_remote_code), config, access)


def empty_wrapper(config: Any, access: Access, trained_class: str) -> Any:
    """Build the class that the model is published as, or return None if that is the trained class."""
    wrapper = _WRAPPERS.get(config.model_type, trained_class)
    if trained_class in (wrapper, *(config.architectures or [])):
        return None
    return _build(getattr(transformers, wrapper)._from_config, config, access)


def _build(from_config: Callable, config: Any, access: Access) -> Any:
    """Build a model with its parameters on the meta device.

    Buffers are real, since files do not hold the rotary tables and the like.
    """

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    options = {"dtype": config.dtype, "attn_implementation": access.attn_implementation}
    try:
        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            return from_config(copy.deepcopy(config), **options).eval()
    except Exception as error:
        if access.attn_implementation and isinstance(error, ValueError | ImportError):
            raise UserError(f"--attn_implementation {access.attn_implementation}: {error}") from None
        problem = f"transformers cannot build this {config.model_type} model: {first_line(error)}"
        raise UserError(f"{problem} Check that it loads there.") from None

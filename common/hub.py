"""From a model's name to a local folder, its config and its tokenizer, with a clear answer where that fails."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from .errors import UserError
from .flags import ModelFlags

_NOT_NEEDED = ["original/*", "onnx/*"]
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", "README.md"]


def locate(name: str, flag: str, flags: ModelFlags, revision: str | None = None) -> Path:
    """The model's folder. From the hub, only the small files are fetched yet."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise UserError(f"{flag} {name} is a file. Give the folder that holds config.json and the weights.")
    if name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise UserError(f"{flag} {name}: there is no such folder. Check the path.")
    return _download(name, flag, flags, revision, _SMALL_FILES, enough="*config.json")


def fetch_weights(name: str, flags: ModelFlags, revision: str) -> None:
    for pattern in ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "adapter_model.bin"):
        if any(_download(name, "The model", flags, revision, [pattern], enough=pattern).glob(pattern)):
            return


def _download(name: str, flag: str, flags: ModelFlags, revision: str | None, patterns: list[str], enough: str) -> Path:
    """Without the hub, a cached copy will do if it has `enough`: transformers caches only the files it needs."""
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, cache_dir=flags.cache_dir, allow_patterns=patterns, ignore_patterns=_NOT_NEEDED
            )
        )
    except Exception as error:
        for file in ("config.json", "adapter_config.json"):
            with suppress(ValueError):  # not a name that the hub could have
                cached = huggingface_hub.try_to_load_from_cache(name, file, flags.cache_dir, revision)
                if isinstance(cached, str) and any(Path(cached).parent.glob(enough)):
                    return Path(cached).parent
        raise UserError(
            f"{flag} {name} is not a local folder, and the hub could not be reached or did not give it "
            f"({_first_line(error)}). Check the name and the network, run `hf auth login` for a gated model, or "
            "download it elsewhere and pass its folder."
        ) from None


def read_config(folder: Path, flags: ModelFlags) -> Any:
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json. Give a transformers model, a peft adapter, or a stage's output.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=flags.trust_remote_code)
    except Exception as error:
        fix = "Pass --trust_remote_code if you trust it." if "custom code" in str(error) else "Check the file."
        raise UserError(f"{folder / 'config.json'} cannot be used: {_first_line(error)} {fix}") from None

    if packed := getattr(config, "quantization_config", None):
        raise UserError(
            f"{folder} is already quantized and packed ({packed.get('quant_method', 'by another tool')}). Start from "
            "the unquantized model, or from the stage that was exported."
        )
    known = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    other_task = any(name.endswith(("Classification", "QuestionAnswering")) for name in config.architectures or [])
    custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not (known or custom) or is_encoder or other_task or getattr(config, "is_encoder_decoder", False):
        kind = (config.architectures or [config.model_type])[0]
        raise UserError(f"{folder} holds a {kind}, which is not a causal language model. Give a decoder-only model.")
    if not known and not flags.trust_remote_code:
        raise UserError(f"{folder} needs its own Python code to run. Pass --trust_remote_code if you trust it.")
    return config


def read_tokenizer(folder: Path, flags: ModelFlags) -> Any:
    fix = "Copy the original model's tokenizer files there."
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model")):
        raise UserError(f"{folder} has no tokenizer. {fix}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=flags.trust_remote_code)
    except Exception as error:
        raise UserError(f"The tokenizer in {folder} cannot be read: {_first_line(error)} {fix}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

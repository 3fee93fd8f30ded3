"""LoRA adapters as peft names and stores them. peft takes seconds to import, so only runs with an adapter do."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..model.architecture import find_blocks
from ..quant.plan import Adapter, LayerInfo, Reader
from ..system.errors import UserError, did_you_mean
from ..system.files import read_json, write_text
from .layout import Layout
from .tensor_files import TensorFiles, write_file

_PLAIN_LORA_ONLY = (
    *("use_dora", "lora_bias", "modules_to_save", "rank_pattern", "alpha_pattern", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens", "use_qalora", "kasa_config", "monteclora_config"),
)
_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")  # PiSSA and OLoRA take a part out of it
_MERGE_FIRST = "Merge it with peft's merge_and_unload(), and pass the merged model."


def adapted_layers(targets: list[str], layer_infos: dict[str, LayerInfo]) -> list[str]:
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    projections = [name for name, info in layer_infos.items() if info.role == "projection"]
    chosen = set() if targets else set(projections)
    for target in (part for value in targets for part in value.split(",")):
        config = LoraConfig(target_modules=[target])
        matched = [name for name in projections if target == "all-linear" or check_target_module_exists(config, name)]
        if not matched:
            endings = sorted({name.rpartition(".")[2] for name in projections})
            hint = f"{did_you_mean(target, endings)} This model has {', '.join(endings)}."
            raise UserError(f"--lora_target_modules {target} matches no projection.{hint}")
        chosen.update(matched)
    return [name for name in projections if name in chosen]


def _peft_names(layers: list[str], layer_infos: dict[str, LayerInfo]) -> dict[str, str]:
    """Map each layer to its name in a peft file.

    peft wraps an experts module once for each of its parameters, so the earlier ones end up deeper.
    """
    names = {}
    for index, layer in enumerate(layers):
        path = layer
        if layer_infos[layer].kind == "expert":
            path = layer.rpartition(".")[0]
            path += ".base_layer" * sum(later.rpartition(".")[0] == path for later in layers[index + 1 :])
        names[layer] = f"base_model.model.{path}"
    return names


def adapter_tensors(adapter: Adapter, layer_infos: dict[str, LayerInfo], read: Reader) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for layer, name in _peft_names(adapter.layers, layer_infos).items():
        lora_A, lora_B = read(f"{layer}.lora_A").cpu(), read(f"{layer}.lora_B").cpu()
        if layer_infos[layer].kind == "expert":
            lora_A, lora_B = lora_A.flatten(0, 1), lora_B.permute(1, 2, 0).flatten(1)
        tensors |= {f"{name}.lora_A.weight": lora_A, f"{name}.lora_B.weight": lora_B}
    return tensors


def write_adapter(
    folder: Path,
    adapter: Adapter,
    layer_infos: dict[str, LayerInfo],
    tensors: dict[str, torch.Tensor],
    base: str | None,
    note: str,
) -> None:
    """Write a peft folder. transformers loads it onto `base` by itself, so that is None where the sum is wrong."""
    from peft import LoraConfig

    experts = [name for name in adapter.layers if layer_infos[name].kind == "expert"]
    write_file(folder / "adapter_model.safetensors", tensors)
    alpha = int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha
    config: Any = {"task_type": "CAUSAL_LM", "base_model_name_or_path": base, "r": adapter.rank, "lora_alpha": alpha}
    config |= {"target_modules": [n for n in adapter.layers if n not in experts], "target_parameters": experts or None}
    is_transposed = any(layer_infos[name].kind == "conv1d" for name in adapter.layers)
    LoraConfig(**config, fan_in_fan_out=is_transposed, inference_mode=True).save_pretrained(str(folder))
    write_text(folder / "README.md", f"# LoRA adapter\n\n{note}\n")


def published_as(adapter: Adapter, layout: Layout) -> tuple[Adapter, dict[str, LayerInfo], dict[str, str]]:
    """Return the adapter and the layers under their names in the published class, and a map back to our names."""
    ours = {layout.published_name(name): name for name in layout.layer_infos}
    renamed = replace(adapter, layers=list(map(layout.published_name, adapter.layers)))
    return renamed, {theirs: layout.layer_infos[name] for theirs, name in ours.items()}, ours


def read_foreign_adapter(folder: Path, layout: Layout) -> tuple[Adapter, Reader]:
    """Read another tool's adapter, which may have been trained on the class that wraps the decoder."""
    start = read_json(folder / "adapter_config.json").get("init_lora_weights", True)
    if isinstance(start, str) and start not in _STARTS_THAT_KEEP_THE_BASE:
        problem = f"{folder} has init_lora_weights {start}, so it belongs on a base that peft changes as it loads."
        raise UserError(f"{problem} {_MERGE_FIRST}")
    _, layer_infos, ours = published_as(Adapter(0, 0, []), layout)
    stored = [name.removeprefix("base_model.model.") for name in TensorFiles(folder).names]
    if not any(name.startswith(layout.published_name(find_blocks(layout.skeleton)[0])) for name in stored):
        return read_adapter(folder, layout.layer_infos)
    adapter, read = read_adapter(folder, layer_infos)
    return replace(adapter, layers=[ours[name] for name in adapter.layers]), lambda n: read(layout.published_name(n))


def read_adapter(folder: Path, layer_infos: dict[str, LayerInfo]) -> tuple[Adapter, Reader]:
    """Return a peft folder as an Adapter, with a reader of its `<layer>.lora_A` and `<layer>.lora_B`."""
    config: dict[str, Any] = read_json(folder / "adapter_config.json")
    unusual = [key for key in _PLAIN_LORA_ONLY if config.get(key)]
    if config.get("peft_type") != "LORA" or unusual:
        kind = ", ".join(unusual) or config.get("peft_type")
        raise UserError(f"{folder} is not a plain LoRA adapter ({kind}). {_MERGE_FIRST}")

    files, targets = TensorFiles(folder), config.get("target_parameters") or []
    wrapped = {name for name in layer_infos if f"base_model.model.{name}.lora_A.weight" in files.names}
    experts = {name for name in layer_infos for target in targets if f".{name}".endswith(f".{target}")}
    layers = [
        name for name in layer_infos if name in wrapped or (name in experts and layer_infos[name].kind == "expert")
    ]
    names = _peft_names(layers, layer_infos)
    if odd := sorted(files.names ^ {f"{name}.lora_{side}.weight" for name in names.values() for side in "AB"}):
        raise UserError(f"The adapter in {folder} does not fit its base model at {odd[0]}. {_MERGE_FIRST}")
    rank = config["r"]

    def read(name: str) -> torch.Tensor:
        layer, _, key = name.rpartition(".")
        tensor = files.read(f"{names[layer]}.{key}.weight")
        if layer_infos[layer].kind != "expert":
            return tensor
        return tensor.unflatten(0, (-1, rank)) if key == "lora_A" else tensor.unflatten(1, (rank, -1)).permute(2, 0, 1)

    return Adapter(rank, config["lora_alpha"] * (math.sqrt(rank) if config.get("use_rslora") else 1), layers), read

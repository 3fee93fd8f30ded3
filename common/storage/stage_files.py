"""The plan and the tensors of a stage: how they are stored, and how they change on the way from and to training.

In the subfolders, layers have the names that transformers gives them once loaded:

    weights/        <layer>.weight, [N, K] or [experts, N, K]: unrounded, masked, and with any adapter merged.
                    With --compress it is the codes, as a little-endian stream of int32 words along K, with no merge.
    quantization/   <layer>.scale, .zero_point, .global_scale, .input_scale and .kv_scales. In those of llama.cpp's
                    types that have offsets, .zero_point is the offset, and a value is code * scale - offset.
    masks/          <layer>.mask, true where a weight is kept
"""

import hashlib
import math
import zlib
from collections.abc import Container, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..model.language_model import LanguageModel
from ..model.projection import TRAINING_ONLY, merged_weight
from ..quant.custom_rounding import with_custom_codes
from ..quant.formats import Spec
from ..quant.packing import pack, stored_codes, to_fields
from ..quant.plan import Adapter, LayerInfo, Plan, Reader
from ..quant.quantizers import dequantize, expand_scales, learned_scale
from ..system.ranks import on_main, progress_bar
from .layout import Layout
from .tensor_files import TensorWriter

# Where a stage keeps each kind of tensor that a plain transformers model does not have.
SUBFOLDERS = dict.fromkeys(["scale", "zero_point", "global_scale", "input_scale", "kv_scales"], "quantization")
SUBFOLDERS |= {"mask": "masks", "lora_A": "adapter_model", "lora_B": "adapter_model"}
PLAN, LAYERS = "quantization/plan.json", "quantization/layers.json"


def plan_from_json(saved: dict[str, Any]) -> Plan:
    specs = {key: {name: Spec(**spec) for name, spec in saved[key].items()} for key in ("weights", "inputs", "kv")}
    values: dict[str, Any] = saved | specs | {"adapter": saved["adapter"] and Adapter(**saved["adapter"])}
    return Plan(**values)


def weights_folder(plan: Plan) -> str:
    """Name where a stage keeps the weights that training goes on from.

    Loaders read a folder's top level, so weights lie there only if they are the model that the stage evaluated.
    """
    return "weights" if plan.is_quantized else "."


@torch.no_grad()
def write_stage_tensors(
    folder: Path, model: LanguageModel, layout: Layout, unchanged: Iterable[tuple[str, Tensor]]
) -> tuple[str, dict[str, dict[str, Any]]]:
    """Gather and write one module at a time. The first rank gets the hash of the codes, and each layer's figures."""
    plan, layer_infos, dtype = model.plan, layout.layer_infos, layout.config.dtype
    read = _final_tensors(model)
    size = sum(tensor.numel() for tensor in model.tensors.values())
    # Each copy of the model, by its folder, and whether that one has the fake-quantized weights.
    copies = ({".": True} if plan.is_plain_model else {}) | {weights_folder(plan): False}
    writers = {name: TensorWriter(folder / name, size * dtype.itemsize) for name in (*copies, "quantization", "masks")}
    layers: dict[str, dict[str, Any]] = {}

    def write(module: str, tensors: dict[str, Tensor]) -> None:
        info, values = layer_infos.get(module), None
        if info and f"{module}.weight" in tensors:
            layers[module], values = _describe_layer(module, tensors, info, plan.weights.get(module))
        for name, tensor in tensors.items():
            key = name.rpartition(".")[2]
            if key in SUBFOLDERS and (plan.changes(module) or module in plan.kv):
                writers[SUBFOLDERS[key]].add(name, tensor.bool() if key == "mask" else tensor)
                continue
            for copy, is_rounded in copies.items():
                stored_name, stored = name, tensor
                if info and key == "weight":
                    stored = values.to(dtype) if is_rounded and values is not None else tensor
                    stored_name, stored = info.parameter, stored.mT if info.transposed else stored
                writers[copy].add_all(layout.to_disk(stored_name, stored).items())

    def finish() -> None:
        for name, tensor in unchanged:
            for copy in copies:
                writers[copy].add(name, tensor)
        for writer in writers.values():
            writer.close()

    by_module: dict[str, list[str]] = {}
    for name in model.tensors:
        module, _, key = name.rpartition(".")
        if key not in TRAINING_ONLY:
            by_module.setdefault(module, []).append(name)
    with progress_bar("saving", len(by_module), delay=5) as progress:
        for module, names in by_module.items():
            tensors = {key: read(key).to(dtype) if model.tensors[key].requires_grad else read(key) for key in names}
            on_main(partial(write, module, tensors))
            progress.update()
    on_main(finish)
    return combined_digest({name: each.pop("digest") for name, each in layers.items() if each["format"]}), layers


def _final_tensors(model: LanguageModel) -> Reader:
    """Read what a stage stores of a model. A weight's nearest code is the trained one, under any rounding function."""
    read = folded(model.read, model.aliases, model.plan, model.model.config.dtype)

    def read_final(name: str) -> Tensor:
        layer_name = name.removesuffix(".weight")
        layer = model.layers.get(layer_name)
        if not (layer and layer.spec and layer.rounding):
            return read(name)
        zero_point = None if layer.spec.symmetric else read(f"{layer_name}.zero_point")
        return with_custom_codes(layer.rounding, read(name), layer.spec, read(f"{layer_name}.scale"), zero_point)

    return read_final


@torch.no_grad()
def has_custom_codes(model: LanguageModel) -> bool:
    """Return whether a script's own rounding gives any other code than the nearest. Every rank must ask."""
    read, read_final = folded(model.read, model.aliases, model.plan, model.model.config.dtype), _final_tensors(model)
    names = [f"{name}.weight" for name, layer in model.layers.items() if layer.spec and layer.rounding]
    return any(not torch.equal(read(name), read_final(name)) for name in names)


def _describe_layer(
    layer: str, tensors: dict[str, Tensor], info: LayerInfo, spec: Spec | None
) -> tuple[dict, Tensor | None]:
    """Return its entry in layers.json, with the hash of its codes under "digest", and its fake-quantized weight."""
    mask, weight, values = tensors.get(f"{layer}.mask"), tensors[f"{layer}.weight"], None
    figures: dict[str, Any] = {"parameters": math.prod(info.shape), "format": spec and str(spec)}
    figures["pruned"] = 0 if mask is None else int((mask == 0).sum())
    if spec:
        codes, scale, zero_point = read_codes(tensors.__getitem__, layer, spec, info)
        figures["digest"] = layer_digest(codes, scale, zero_point if spec.grid.has_offset else None)
        if weight.is_floating_point():
            values = dequantize(codes, spec, scale, zero_point)
            figures["rounding_error"] = float((values - weight).norm() / weight.float().norm().clamp(min=1e-30))
    return figures, values


def folded(read: Reader, names: Container[str], plan: Plan, dtype: torch.dtype) -> Reader:
    """Read a model in training as a stage stores it: learned factors folded in, the adapter merged, the mask applied.

    Masters are cast first, as FSDP2 casts them for the forward pass, so these are the values that training used.
    """

    def optional(name: str) -> Tensor | None:
        if name not in names:
            return None
        tensor = read(name)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def read_folded(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        tensor = read(name)
        if not plan.changes(layer):
            return tensor
        if key == "weight" and not plan.packed:
            mask, lora_A, lora_B = (optional(f"{layer}.{part}") for part in ("mask", "lora_A", "lora_B"))
            return merged_weight(tensor.to(dtype), mask, lora_A, lora_B, plan.adapter.scaling if plan.adapter else 0)
        if key == "scale":
            log_factor, global_scale = optional(f"{layer}.log_scale"), optional(f"{layer}.global_scale")
            return learned_scale(tensor, log_factor, plan.weights[layer], global_scale).to(dtype)
        if key == "input_scale":
            return learned_scale(tensor, optional(f"{layer}.log_input_scale"), plan.inputs[layer]).to(dtype)
        return tensor

    return read_folded


def read_codes(read: Reader, layer: str, spec: Spec, info: LayerInfo) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a stored layer's codes, scales and zero points."""
    scale = read(f"{layer}.scale").float()
    zero_point = None if spec.symmetric else read(f"{layer}.zero_point").float()
    return stored_codes(read(f"{layer}.weight"), spec, info.shape, scale, zero_point), scale, zero_point


def as_planned(read: Reader, plan: Plan, layer_infos: dict[str, LayerInfo]) -> Reader:
    """Pack or unpack quantized weights, where they are stored one way and the plan wants the other."""

    def read_as_planned(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        tensor = read(name)
        if key != "weight" or layer not in plan.weights or tensor.is_floating_point() != plan.packed:
            return tensor
        spec = plan.weights[layer]
        codes, scale, zero_point = read_codes(read, layer, spec, layer_infos[layer])
        if not plan.packed:
            return dequantize(codes, spec, scale, zero_point)
        zero_point = None if zero_point is None else expand_scales(zero_point, spec, codes.shape)
        return pack(to_fields(codes, spec, zero_point), spec.grid.bits)

    return read_as_planned


def with_fresh_tensors(read: Reader, has: Plan, plan: Plan, layer_infos: dict[str, LayerInfo], seed: int) -> Reader:
    """Supply what `plan` adds to a model stored under `has`: new adapters, masks and scales."""

    def read_or_make(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        if key == "kv_scales" and layer not in has.kv:
            return torch.ones(2)
        if not plan.changes(layer):
            return read(name)
        *experts, rows, columns = layer_infos[layer].shape
        if key in ("scale", "zero_point", "global_scale", "input_scale") and not has.is_quantized:
            return torch.ones(())  # until calibration sets it
        if key in ("log_scale", "log_input_scale"):
            return torch.zeros_like(read(f"{layer}.{key.removeprefix('log_')}"))
        if key == "mask" and layer not in has.masks:
            return (
                read(f"{layer}.weight") != 0 if layer in plan.masks_from_zeros else torch.ones(layer_infos[layer].shape)
            )
        if key == "lora_B" and plan.adapter and not has.adapter:
            return torch.zeros(*experts, rows, plan.adapter.rank)
        if key == "lora_A" and plan.adapter and not has.adapter:
            # peft's distribution, drawn whole from the layer's name so that it does not depend on the ranks.
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            return (torch.rand(*experts, plan.adapter.rank, columns, generator=generator) * 2 - 1) / math.sqrt(columns)
        return read(name)

    return read_or_make


def layer_digest(codes: Tensor, scale: Tensor, offset: Tensor | None = None) -> str:
    """Hash one layer's codes and scales. Every code is exact in bfloat16, and adding zero removes -0."""
    hashed = hashlib.sha256((codes.bfloat16() + 0.0).cpu().contiguous().view(torch.uint8).numpy().data)
    for each in (scale,) if offset is None else (scale, offset):
        hashed.update(each.float().cpu().contiguous().numpy().data)
    return hashed.hexdigest()


def combined_digest(digests: dict[str, str]) -> str:
    return hashlib.sha256("".join(name + digests[name] for name in sorted(digests)).encode()).hexdigest()

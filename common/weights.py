"""Readers: functions from a tensor's name to the whole tensor, and the changes that happen on the way.

Names are those of a model with its projections installed, such as `model.layers.0.mlp.up_proj.scale`. A model is
only ever moved one tensor at a time, from one reader to a shard or a file, so no rank holds all of it.
"""

import hashlib
import math
import zlib
from collections.abc import Callable, Container

import torch
from torch import Tensor

from .architecture import Site
from .formats import Spec
from .packing import pack, to_fields
from .plan import Plan
from .projection import merged_weight, stored_codes
from .quantizers import dequantize, learned_scale, per_weight

Reader = Callable[[str], Tensor]


def settled(read: Reader, names: Container[str], plan: Plan, dtype: torch.dtype) -> Reader:
    """From a model in training to what a stage stores: learned factors folded in, the adapter merged, the mask applied.

    Masters are cast first, as FSDP2 casts them for the forward pass, so these are the values that training used.
    """

    def optional(name: str) -> Tensor | None:
        if name not in names:
            return None
        tensor = read(name)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def read_settled(name: str) -> Tensor:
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

    return read_settled


def read_codes(read: Reader, layer: str, spec: Spec, site: Site) -> tuple[Tensor, Tensor, Tensor | None]:
    """A settled layer's codes, scales and zero points."""
    scale = read(f"{layer}.scale").float()
    zero_point = None if spec.symmetric else read(f"{layer}.zero_point").float()
    return stored_codes(read(f"{layer}.weight"), spec, site.shape, scale, zero_point), scale, zero_point


def as_planned(read: Reader, plan: Plan, sites: dict[str, Site]) -> Reader:
    """Pack or unpack quantized weights, where they are stored one way and the plan wants the other."""

    def read_as_planned(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        tensor = read(name)
        if key != "weight" or layer not in plan.weights or tensor.is_floating_point() != plan.packed:
            return tensor
        spec = plan.weights[layer]
        codes, scale, zero_point = read_codes(read, layer, spec, sites[layer])
        if not plan.packed:
            return dequantize(codes, spec, scale)
        zero_point = None if zero_point is None else per_weight(zero_point, spec, codes.shape)
        return pack(to_fields(codes, spec, zero_point), spec.grid.bits)

    return read_as_planned


def with_fresh_tensors(read: Reader, has: Plan, plan: Plan, sites: dict[str, Site], seed: int) -> Reader:
    """Supply what `plan` adds to a model stored under `has`: new adapters, masks and scales."""

    def read_or_make(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        if key == "kv_scales" and layer not in has.kv:
            return torch.ones(2)
        if not plan.changes(layer):
            return read(name)
        *experts, rows, columns = sites[layer].shape
        if key in ("scale", "zero_point", "global_scale", "input_scale") and not has.is_quantized:
            return torch.ones(())  # until calibration sets it
        if key in ("log_scale", "log_input_scale"):
            return torch.zeros_like(read(f"{layer}.{key.removeprefix('log_')}"))
        if key == "mask" and layer not in has.masks:
            return read(f"{layer}.weight") != 0 if layer in plan.masks_from_zeros else torch.ones(sites[layer].shape)
        if key == "lora_B" and plan.adapter and not has.adapter:
            return torch.zeros(*experts, rows, plan.adapter.rank)
        if key == "lora_A" and plan.adapter and not has.adapter:
            # peft's distribution, drawn whole from the layer's name so that it does not depend on the ranks.
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            return (torch.rand(*experts, plan.adapter.rank, columns, generator=generator) * 2 - 1) / math.sqrt(columns)
        return read(name)

    return read_or_make


def digest(codes: Tensor, scale: Tensor) -> str:
    """A hash of one layer's codes and scales. Every code is exact in bfloat16, and adding zero removes -0."""
    hashed = hashlib.sha256((codes.bfloat16() + 0.0).cpu().contiguous().view(torch.uint8).numpy().data)
    hashed.update(scale.float().cpu().contiguous().numpy().data)
    return hashed.hexdigest()


def combined_digest(digests: dict[str, str]) -> str:
    return hashlib.sha256("".join(name + digests[name] for name in sorted(digests)).encode()).hexdigest()

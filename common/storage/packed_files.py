"""Checkpoints that are published packed (FP8, MXFP4, compressed-tensors), read as plain ones, a tensor at a time.

Any rounding of activations in the config is not applied. Training starts from the published codes and scales of each
layer that keeps its format, with float32 scales rounded to the chain's dtype. That does not hold for NVFP4 or scales
per tensor, or with pruning, smoothing or `--calib_algorithm reconstruct`.
"""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quant.formats import BLOCK, FORMATS, Shape, Spec
from ..quant.packing import from_fields, packed_width, unpack
from ..system.errors import UserError
from .tensor_files import TensorFiles

_PART = re.compile(r"(.*?)_(packed|blocks|scale_inv|scales?|zero_point|global_scale|g_idx|shape)")
_OF_ACTIVATIONS = re.compile(r".*(\.(input|output|[qkv])_(global_)?(scale|zero_point)|activation_scale)")
_FP4 = Spec("MXFP4", "group", 32)
_START_ELSEWHERE = "Start from the unquantized model, or from the stage that was exported."


class Packing(NamedTuple):
    """What a config's `quantization_config` says."""

    method: str
    specs: set[Spec]  # of its weights, where a stage could keep their codes and scales
    block: Shape
    settings: dict[str, Any]


def read_packing(folder: Path, settings: dict[str, Any]) -> Packing:
    method = settings.get("quant_method", "by another tool")
    if method == "mxfp4":
        return Packing(method, {_FP4}, (BLOCK, BLOCK), settings)
    if method == "fp8":
        block = tuple(settings.get("weight_block_size") or (BLOCK, BLOCK))
        return Packing(method, {Spec("FP8", "block")}, block, settings)
    is_bitmask = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if method != "compressed-tensors" or settings.get("transform_config") or is_bitmask:
        kind = method + ", with transforms or sparse storage" * (method == "compressed-tensors")
        problem = f"{folder} is already quantized and packed ({kind}); only fp8, mxfp4 and compressed-tensors are read."
        raise UserError(f"{problem} {_START_ELSEWHERE}")
    specs, block = set(), Shape((BLOCK, BLOCK))
    for each in filter(None, (group.get("weights") for group in (settings.get("config_groups") or {}).values())):
        per, name = each.get("strategy"), _format_of(each)
        block = tuple(each.get("block_structure") or block)
        if per in ("group", "channel", "block") and name in FORMATS:
            specs.add(Spec(name, per, each["group_size"] if per == "group" else None, each.get("symmetric", True)))
    return Packing(method, specs, block, settings)


def _format_of(arguments: dict[str, Any]) -> str:
    """Return our name for the format in compressed-tensors' `weights` or `input_activations`."""
    if arguments.get("type", "int") == "int":
        return f"INT{arguments['num_bits']}"
    is_microscaled = arguments.get("strategy") == "group" and arguments.get("group_size") == 32
    return f"{'MX' if is_microscaled else ''}FP{arguments['num_bits']}"


def dynamic_activations(folder: Path, packing: Packing) -> Spec | None:
    """Return the one format of the packed layers' activations, if any. Refuse whatever takes more to describe."""
    settings = packing.settings
    specs: set[Spec | None] = set()
    is_known = not settings.get("kv_cache_scheme") and settings.get("activation_scheme") != "static"
    if packing.method == "fp8":
        specs = {Spec("FP8", "group", packing.block[1]) if settings.get("weight_block_size") else Spec("FP8", "token")}
    for group in (settings.get("config_groups") or {}).values():
        each = group.get("input_activations")
        specs.add(each and Spec(_format_of(each), each.get("strategy"), each.get("group_size")))
        if each:
            is_plain = each.get("dynamic") is True and each.get("symmetric", True) and group.get("weights")
            is_known &= bool(is_plain and each.get("strategy") in ("token", "group") and _format_of(each) in FORMATS)
    if not is_known or len(specs) > 1:
        problem = f"{folder} has calibrated or mixed formats for its activations or KV cache, which are not read back."
        raise UserError(f"{problem} Give the stage that it was exported from, which computes the same.")
    return next(iter(specs), None)


class UnpackedFiles(TensorFiles):
    """Gives each packed weight in `dtype`; or as `part`, the "scale" or "zero_point" of each of its numbers."""

    def __init__(self, folder: Path, packing: Packing, dtype: torch.dtype, part: str = "weight") -> None:
        self.folder, self.stored = folder, TensorFiles(folder)
        self.block, self.dtype, self.part = packing.block, dtype, part
        names = self.stored.names
        self.parts: dict[str, dict[str, str]] = defaultdict(dict)
        for key, found in ((key, _PART.fullmatch(key)) for key in names):
            if found and any(found[1] + ending in names for ending in ("", "_packed", "_blocks")):
                self.parts[found[1]]["scale" if found[2] in ("scale_inv", "scales") else found[2]] = key
        if bare := [name for name, parts in self.parts.items() if "scale" not in parts]:
            raise UserError(f"{folder} has no scales for {bare[0]}. Copy or download the model again, whole.")
        taken = {key for parts in self.parts.values() for key in parts.values()}
        plain = (name for name in names if name not in taken and not _OF_ACTIVATIONS.fullmatch(name))
        self.shapes = {name: self.stored.shapes[name] for name in plain} | self._unpacked_shapes()
        self.in_fp8 = [name for name in self.stored.in_fp8 if name not in self.parts and name not in taken]
        self.names = self.shapes.keys()

    def _unpacked_shapes(self) -> dict[str, Shape]:
        keys = {name: parts["shape"] for name, parts in self.parts.items() if "shape" in parts}
        shapes = {name: tuple(self.stored.read(key).tolist()) for name, key in keys.items()}
        for name, parts in self.parts.items():
            if "blocks" in parts:
                experts, rows, groups, width = self.stored.shapes[parts["blocks"]]
                shapes[name] = (experts, 2 * groups * width, rows)
            elif "packed" in parts and name not in shapes:
                *rows_and_more, width = self.stored.shapes[parts["packed"]]
                shapes[name] = (*rows_and_more, 2 * width)
        return shapes

    def read(self, name: str) -> Tensor:
        if name in self.parts:
            return self._unpacked(name)
        return self.stored.read(name) if self.part == "weight" else torch.full(self.shapes[name], math.nan)

    def _unpacked(self, name: str) -> Tensor:
        keys = self.parts[name] | ({"codes": name} if name in self.stored.names else {})
        parts = {part: self.stored.read(key) for part, key in keys.items()}
        scale, zero_point = parts["scale"], parts.get("zero_point", torch.zeros(()))
        stored = parts["blocks"].flatten(-2) if "blocks" in parts else parts.get("packed", parts.get("codes"))
        assert stored is not None
        if stored.dtype == torch.uint8:
            codes = from_fields(unpack(stored, 4, 2 * stored.shape[-1]), _FP4)
        elif stored.dtype == torch.int32:
            rows, columns = self.shapes[name][-2:]
            if packed_width(columns, bits := stored.shape[-1] * 32 // columns) != stored.shape[-1]:
                raise UserError(f"{name} in {self.folder} is packed with gaps between its codes. {_START_ELSEWHERE}")
            codes = unpack(stored, bits, columns).float() - 2 ** (bits - 1)
            if zero_point.dtype == torch.int32:
                zero_point = unpack(zero_point.mT, bits, rows).mT.float() - 2 ** (bits - 1)
        elif stored.itemsize == 1:
            codes = stored.float()
        else:
            raise UserError(f"{name} in {self.folder} has scales, and is not rounded to them. {_START_ELSEWHERE}")
        scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
        scale = scale / parts.get("global_scale", 1)
        scale, zero_point = (
            self._spread(name, t.float(), codes.shape, parts.get("g_idx")) for t in (scale, zero_point)
        )
        found = {"scale": scale, "zero_point": zero_point}.get(self.part)
        found = ((codes - zero_point) * scale).to(self.dtype) if found is None else found
        return found.mT if "blocks" in parts else found

    def _spread(self, name: str, scale: Tensor, shape: Shape, groups: Tensor | None) -> Tensor:
        """Repeat scales so that each weight has one.

        `groups` gives each column's group, where a group's columns are not adjacent.
        """
        scale = scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
        if groups is not None and groups.min() >= 0 and scale.shape[-1] > 1:
            scale = scale[..., groups.long()]
        (rows, columns), counts = shape[-2:], scale.shape[-2:]
        is_blocks = counts == (-(-rows // self.block[0]), -(-columns // self.block[1]))
        if not is_blocks and (rows % counts[0] or columns % counts[1]):
            raise UserError(f"The scales of {name} in {self.folder} do not fit its shape. {_START_ELSEWHERE}")
        down, across = self.block if is_blocks else (rows // counts[0], columns // counts[1])
        spread = scale.repeat_interleave(down, -2).repeat_interleave(across, -1)
        return spread[..., :rows, :columns].expand(shape)

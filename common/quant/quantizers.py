"""Tensors to codes and back, with straight-through gradients; and codes to bits and back.

`weight_codes` is the one map from a weight to its codes. Training multiplies them back; export packs them, as
compressed-tensors does: a little-endian stream along the last dimension. To keep the kernels few, every tensor is first
viewed as runs of neighbours that share a scale: [runs, width] and [runs, 1].
"""

import math
import operator
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.compiling import run_fused
from .formats import (
    BLOCK,
    Format,
    Shape,
    Spec,
    cell_width,
    dynamic_scale,
    level_table,
    round_scale,
    to_codes,
    to_values,
)


def spread(scale: Tensor, spec: Spec, shape: Shape) -> Tensor:
    """A weight's scales (or zero points) as [runs, 1]."""
    *experts, rows, columns = shape
    if spec.per == "block":  # the last blocks may be ragged
        width = math.gcd(columns, BLOCK)
        scale = scale.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK // width, -1)[..., :rows, : columns // width]
    return scale.expand(*experts, rows, -1).float().reshape(-1, 1).contiguous()


def per_weight(scale: Tensor, spec: Spec, shape: Shape) -> Tensor:
    """A weight's scales (or zero points), one for each of its elements."""
    runs = spread(scale, spec, shape)
    return runs.expand(-1, math.prod(shape) // len(runs)).reshape(shape)


def _as_runs(weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    scale = spread(scale, spec, weight.shape)
    zero_point = None if zero_point is None else spread(zero_point, spec, weight.shape)
    return weight.reshape(len(scale), -1), scale, zero_point


def _codes(runs: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
    return to_codes(runs.float(), scale, zero_point, grid)


def weight_codes(weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    return _codes(*_as_runs(weight, spec, scale, zero_point), spec.grid).view(weight.shape)


def dequantize(codes: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """code * scale, in float32. The codes are constants here, so a scale gets its true gradient."""
    return to_values(*_as_runs(codes, spec, scale, zero_point), spec.grid).view(codes.shape)


def quantize_weight(weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """code * scale in the weight's dtype, with gradients for the weight and the scale."""
    return _StaticQuantizer.apply(*_as_runs(weight, spec, scale, zero_point), spec.grid).view(weight.shape)


def quantize_input(x: Tensor, spec: Spec, scale: Tensor | None = None) -> Tensor:
    """`scale` is the calibrated one of an input per tensor, or NVFP4's global scale."""
    runs = x.reshape(-1, spec.group_size or x.shape[-1])
    if spec.per == "tensor" and scale is not None:
        scale = scale.float().expand(len(runs), 1).contiguous()
        return _StaticQuantizer.apply(runs, scale, None, spec.grid).view(x.shape)
    return _DynamicQuantizer.apply(runs, spec, scale).view(x.shape)


def learned_scale(scale: Tensor, log_factor: Tensor | None, spec: Spec, global_scale: Tensor | None = None) -> Tensor:
    """scale * exp(log_factor), rounded to what engines hold. The gradient passes straight through the rounding."""
    if log_factor is None:
        return scale.float()
    # Devices disagree on the last bit of exp. In float64 that bit is far below the rounding that follows.
    exact = (scale.double() * log_factor.double().exp()).float()
    size = round_scale(exact.detach().abs(), spec, scale.dtype, None if global_scale is None else global_scale.float())
    return size.copysign(exact.detach()) + (exact - exact.detach())


def _values(runs: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
    return to_values(_codes(runs, scale, zero_point, grid), scale, zero_point, grid).to(runs.dtype)


def _gradients(grad: Tensor, runs: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> tuple:
    """Rounding counts as the identity and saturation as a constant (Esser et al., Learned Step Size Quantization)."""
    codes = _codes(runs, scale, zero_point, grid)
    ratio = (runs.float() + zero_point if grid.has_offset and zero_point is not None else runs.float()) / scale
    half_cell = 0.5 if grid.mantissa_bits is None else 2.0 ** (int(math.log2(grid.highest)) - grid.mantissa_bits - 1)
    if grid.levels:
        half_cell = (grid.levels[-1] - grid.levels[-2]) / 2  # the widest
    inside = (ratio - codes).abs() <= half_cell
    slope = torch.where(inside, codes - ratio, codes)
    return torch.where(inside, grad, 0), (grad.float() * slope).sum(-1, keepdim=True)


def _dynamic_values(runs: Tensor, spec: Spec, global_scale: Tensor | None) -> Tensor:
    largest = runs.float().abs().amax(-1, keepdim=True)
    scale = dynamic_scale(largest, spec, None if global_scale is None else global_scale.float())
    return (_codes(runs, torch.where(scale > 0, scale, 1), None, spec.grid) * scale).to(runs.dtype)


def _detached(*tensors: Tensor | None) -> list[Tensor | None]:
    """So that one compiled kernel serves trained and frozen tensors alike."""
    return [None if tensor is None else tensor.detach() for tensor in tensors]


class _StaticQuantizer(torch.autograd.Function):
    """Written out because autograd would keep several float32 copies of every weight."""

    @staticmethod
    def forward(ctx: Any, runs: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
        ctx.save_for_backward(runs, scale, zero_point)
        ctx.grid = grid
        return run_fused(_values, *_detached(runs, scale, zero_point), grid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *run_fused(_gradients, *_detached(grad.contiguous(), *ctx.saved_tensors), ctx.grid), None, None


class _DynamicQuantizer(torch.autograd.Function):
    """The scale follows the input, so the whole gradient passes."""

    @staticmethod
    def forward(ctx: Any, runs: Tensor, spec: Spec, global_scale: Tensor | None) -> Tensor:
        return run_fused(_dynamic_values, runs.detach(), spec, *_detached(global_scale))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None


def to_fields(codes: Tensor, spec: Spec, zero_point: Tensor | None = None) -> Tensor:
    """Each code as the unsigned number that stores it. `zero_point` has the shape of the codes, or broadcasts."""
    grid = spec.grid
    if grid.levels:
        return torch.bucketize(codes.contiguous(), level_table(grid.levels, codes.device)[1]).to(torch.uint8)
    if grid.mantissa_bits is None:
        return ((codes if zero_point is None or grid.has_offset else codes + zero_point) - grid.lowest).to(torch.uint8)
    # A sign bit, then the magnitude's place on the grid, which has 2^mantissa_bits more codes for each wider cell.
    width = cell_width(codes, grid)
    doublings = (width.view(torch.int32) >> 23) - (127 + int(math.log2(grid.smallest_normal)) - grid.mantissa_bits)
    place = codes.abs() / width + (doublings << grid.mantissa_bits)
    return (place + (codes < 0) * 2 ** (grid.bits - 1)).to(torch.uint8)


def from_fields(fields: Tensor, spec: Spec, zero_point: Tensor | None = None) -> Tensor:
    grid = spec.grid
    if grid.levels:
        return torch.tensor(grid.levels, dtype=torch.float32, device=fields.device)[fields.int()]
    if grid.mantissa_bits is None:
        codes = fields.float() + grid.lowest
        return codes if zero_point is None or grid.has_offset else codes - zero_point
    cells, smallest = 2**grid.mantissa_bits, grid.smallest_normal / 2**grid.mantissa_bits
    places = torch.arange(2 ** (grid.bits - 1), device=fields.device)
    doublings = (places // cells - 1).clamp(min=0)
    magnitudes = ((places - doublings * cells) << doublings).float() * smallest
    return torch.cat([magnitudes, -magnitudes])[fields.int()]


def packed_width(columns: int, bits: int) -> int:
    return -(-columns * bits // 32)


def pack(fields: Tensor, bits: int) -> Tensor:
    """uint8 fields [..., K] of 1 to 8 bits as int32 words [..., ceil(K * bits / 32)]."""
    stream = _regroup(F.pad(fields, (0, -fields.shape[-1] % 32)), bits, 8)
    return stream.view(torch.int32)[..., : packed_width(fields.shape[-1], bits)].contiguous()


def unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    stream = words.contiguous().view(torch.uint8)
    return _regroup(F.pad(stream, (0, -stream.shape[-1] % bits)), 8, bits)[..., :columns]


def _regroup(pieces: Tensor, old: int, new: int) -> Tensor:
    """The same stream of bits, in pieces of another width. It repeats its pattern after the fewest that fit both."""
    period = math.lcm(old, new)
    parts, wide = pieces.unflatten(-1, (-1, period // old)).unbind(-1), torch.uint8 if period == 8 else torch.int64
    joined = reduce(operator.or_, (part.to(wide) << index * old for index, part in enumerate(parts)))
    return torch.stack([(joined >> at & 2**new - 1).to(torch.uint8) for at in range(0, period, new)], -1).flatten(-2)


def stored_codes(weight: Tensor, spec: Spec, shape: Shape, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """The codes of a weight, whether it is unrounded or packed."""
    if weight.is_floating_point():
        return weight_codes(weight, spec, scale, zero_point)
    zero_point = None if zero_point is None else per_weight(zero_point, spec, shape).flatten(0, -2)
    return run_fused(_unpack_codes, weight.detach().flatten(0, -2), spec, shape[-1], zero_point).view(shape)


def _unpack_codes(words: Tensor, spec: Spec, columns: int, zero_point: Tensor | None) -> Tensor:
    return from_fields(unpack(words, spec.grid.bits, columns), spec, zero_point)

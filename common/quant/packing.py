"""Packing: from codes to the bits that store them and back, and how many bits that takes.

A code first becomes a bit field, which is an unsigned number of the format's width. The fields of a row are then joined
into a little-endian stream of int32 words, as compressed-tensors does it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.compiling import run_fused
from .formats import Shape, Spec, float_step
from .gguf_types import level_index
from .quantizers import expand_scales, weight_codes


def to_fields(codes: Tensor, spec: Spec, zero_point: Tensor | None = None) -> Tensor:
    """Return each code's bit field, as uint8. `zero_point` has the shape of the codes, or broadcasts to it."""
    grid = spec.grid
    if grid.levels:
        return level_index(codes, grid.levels).to(torch.uint8)
    if grid.mantissa_bits is None:
        if zero_point is not None and not grid.has_offset:
            codes = codes + zero_point
        return (codes - grid.lowest).to(torch.uint8)
    # A float is a sign bit and then its magnitude's index on the grid. Each doubling of the step adds 2^mantissa_bits.
    step = float_step(codes, grid)
    exponent = (step.view(torch.int32) >> 23) - 127
    smallest_exponent = int(math.log2(grid.smallest_normal)) - grid.mantissa_bits
    index = codes.abs() / step + ((exponent - smallest_exponent) << grid.mantissa_bits)
    sign_bit = 2 ** (grid.bits - 1)
    return torch.where(codes < 0, index + sign_bit, index).to(torch.uint8)


def from_fields(fields: Tensor, spec: Spec, zero_point: Tensor | None = None) -> Tensor:
    """Return the float32 code that each bit field stands for."""
    grid = spec.grid
    if grid.levels:
        return torch.tensor(grid.levels, dtype=torch.float32, device=fields.device)[fields.int()]
    if grid.mantissa_bits is None:
        codes = fields.float() + grid.lowest
        return codes if zero_point is None or grid.has_offset else codes - zero_point
    # List every magnitude of the floating-point grid, and look the fields up in that list.
    codes_per_doubling = 2**grid.mantissa_bits
    smallest_step = grid.smallest_normal / codes_per_doubling
    index = torch.arange(2 ** (grid.bits - 1), device=fields.device)
    doublings = (index // codes_per_doubling - 1).clamp(min=0)
    magnitudes = ((index - doublings * codes_per_doubling) << doublings).float() * smallest_step
    return torch.cat([magnitudes, -magnitudes])[fields.int()]


def packed_width(columns: int, bits: int) -> int:
    """Return how many int32 words a row takes."""
    return (columns * bits + 31) // 32


def pack(fields: Tensor, bits: int) -> Tensor:
    """Pack uint8 fields [..., K] of 1 to 8 bits into int32 words [..., ceil(K * bits / 32)]."""
    columns = fields.shape[-1]
    stream = _regroup(F.pad(fields, (0, -columns % 32)), bits, 8)
    return stream.view(torch.int32)[..., : packed_width(columns, bits)].contiguous()


def unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    """Unpack int32 words into uint8 fields [..., columns]."""
    stream = words.contiguous().view(torch.uint8)
    stream = F.pad(stream, (0, -stream.shape[-1] % bits))
    return _regroup(stream, 8, bits)[..., :columns]


def _regroup(pieces: Tensor, old_bits: int, new_bits: int) -> Tensor:
    """Cut a stream of bits, which is given in pieces of `old_bits`, into pieces of `new_bits`."""
    period = math.lcm(old_bits, new_bits)  # after this many bits, both ways of cutting meet again
    dtype = torch.uint8 if period == 8 else torch.int64
    parts = pieces.unflatten(-1, (-1, period // old_bits)).unbind(-1)
    joined = parts[0].to(dtype)
    for index in range(1, len(parts)):
        joined = joined | (parts[index].to(dtype) << (index * old_bits))
    mask = 2**new_bits - 1
    new_parts = [((joined >> shift) & mask).to(torch.uint8) for shift in range(0, period, new_bits)]
    return torch.stack(new_parts, -1).flatten(-2)


def stored_codes(weight: Tensor, spec: Spec, shape: Shape, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """Return the codes of a weight, whether it is stored as floats or packed. `shape` is its unpacked shape."""
    if weight.is_floating_point():
        return weight_codes(weight, spec, scale, zero_point)
    if zero_point is not None:
        zero_point = expand_scales(zero_point, spec, shape).flatten(0, -2)
    words = weight.detach().flatten(0, -2)
    return run_fused(_unpack_codes, words, spec, shape[-1], zero_point).view(shape)


def _unpack_codes(words: Tensor, spec: Spec, columns: int, zero_point: Tensor | None) -> Tensor:
    return from_fields(unpack(words, spec.grid.bits, columns), spec, zero_point)


def bits_per_weight(spec: Spec, shape: Shape) -> float:
    """Return the bits per weight of a bfloat16 model's export, counting codes, scales and zero points."""
    grid = spec.grid
    if grid.in_gguf and spec.group_size:
        subscale_bits = 0
        if grid.max_subscale:
            sign_bits = 0 if grid.has_offset else 1
            subscale_bits = grid.max_subscale.bit_length() + sign_bits
        for_scales = subscale_bits / spec.group_size + 16 / spec.width_multiple
        return grid.bits + (2 * for_scales if grid.has_offset else for_scales)
    scale_bits = 8 if grid.is_microscaled else 16
    zero_point_bits = 0 if spec.symmetric else grid.bits
    return grid.bits + (scale_bits + zero_point_bits) * math.prod(spec.scale_shape(shape)) / math.prod(shape)


def stored_bytes(shape: Shape, spec: Spec | None, dtype: torch.dtype) -> int:
    """Return the size of a weight in an export of a model in `dtype`."""
    count = math.prod(shape)
    if not spec:
        return count * dtype.itemsize
    size = round(count * bits_per_weight(spec, shape) / 8)
    if not (spec.grid.in_gguf or spec.grid.is_microscaled):  # these scales are in `dtype`, and were counted as 2 bytes
        size += (dtype.itemsize - 2) * math.prod(spec.scale_shape(shape))
    return size

"""Choose a weight's scales and zero points: from its range (min-max), or by a search over clipping ratios (MSE).

A smaller scale rounds most weights more finely, and clips the largest. The search tries a few dozen ratios, and each
group keeps the one with the least squared error. Each column's error is multiplied by an importance, which says how
much that input matters to the layer's output.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import (
    BLOCK,
    SMALLEST_SCALE,
    Spec,
    divide,
    global_scale_for,
    power_of_two_above,
    power_of_two_below,
    round_scale,
)
from .gguf_types import SUPER_BLOCK
from .quantizers import expand_scales, fake_quantize_weight

_CANDIDATES = 24


class Scales(NamedTuple):
    scale: Tensor
    zero_point: Tensor | None  # or the offset, in a format that has one
    global_scale: Tensor | None = None


def find_scales(weight: Tensor, spec: Spec, importance: Tensor | None, absmax: Tensor | None = None) -> Scales:
    """Return the scales of a weight [..., N, K]. With `importance` [..., K] it searches, and without it clips nothing.

    Where several layers share NVFP4's global scale, `absmax` is the largest magnitude among all of them.
    """
    dtype = weight.dtype
    grid = spec.grid
    weight = weight.float()
    top = _per_scale(weight, spec, torch.amax).clamp(min=0)
    bottom = _per_scale(weight, spec, torch.amin).clamp(max=0)
    global_scale = None
    if grid.scale_type == "e4m3":
        if absmax is None:
            absmax = weight.abs().amax((-2, -1), keepdim=True)
        global_scale = global_scale_for(absmax.float(), spec)

    if not spec.symmetric:
        unclipped = divide(top - bottom, grid.highest - grid.lowest)
    elif importance is None:
        unclipped = divide(torch.maximum(top, -bottom), grid.highest)
    else:  # integers reach one further down than up
        unclipped = torch.maximum(divide(top, grid.highest), divide(bottom, grid.lowest))
    if grid.scale_type == "e8m0":
        unclipped = power_of_two_above(unclipped)

    storable_scale = _rounding_for(unclipped, spec, dtype, global_scale, min_subscale=1)
    storable_offset = _rounding_for(-bottom, spec, dtype, global_scale, min_subscale=0)

    def candidate(ratio: float) -> Scales:
        scale = storable_scale(unclipped * ratio)
        if grid.has_offset:
            offset = storable_offset((scale * grid.highest - (top + bottom) * ratio) / 2)  # centres the window
            if importance is not None:
                offset = storable_offset(offset + _mean_error(weight, spec, scale, offset, importance))
            return Scales(scale, offset)
        if spec.symmetric:
            return Scales(scale, None, global_scale)
        zero_point = (grid.lowest - bottom * ratio / scale).round().clamp(grid.lowest, grid.highest)
        return Scales(scale, zero_point, global_scale)

    best = candidate(1.0)
    if importance is None:
        return best
    least_error = torch.full_like(best.scale, torch.inf)
    for ratio in _clip_ratios(spec):
        tried = candidate(ratio)
        squared = fake_quantize_weight(weight, spec, tried.scale, tried.zero_point).sub_(weight).square_()
        error = _per_scale(squared.mul_(importance[..., None, :]), spec, torch.sum)
        is_better = error < least_error
        best.scale.copy_(torch.where(is_better, tried.scale, best.scale))
        if best.zero_point is not None and tried.zero_point is not None:
            best.zero_point.copy_(torch.where(is_better, tried.zero_point, best.zero_point))
        least_error = torch.minimum(error, least_error)
    return best


def find_signed_scales(weight: Tensor, spec: Spec, importance: Tensor | None) -> Scales:
    """Do what `find_scales` does, but gives a negative scale to each group whose largest magnitude is positive.

    A symmetric integer grid has one more code below zero than above. The sign turns that code towards the largest.
    """
    top = _per_scale(weight, spec, torch.amax)
    bottom = _per_scale(weight, spec, torch.amin)
    signs = torch.where(top > -bottom, -1.0, 1.0)
    mirrored = weight * expand_scales(signs, spec, weight.shape).to(weight.dtype)
    return Scales(find_scales(mirrored, spec, importance).scale * signs, None)


def _clip_ratios(spec: Spec) -> list[float]:
    """Return the multiples of the unclipped scale that the search tries."""
    grid = spec.grid
    if grid.scale_type == "e8m0":
        return [1.0, grid.min_clip_ratio]
    if grid.mantissa_bits is None and not grid.levels:
        low = grid.min_clip_ratio * {"group": 1, "channel": 0.5, "tensor": 0.15}[spec.per]
        high = 1.08
    else:  # an uneven grid is coarsest at its top, so a larger scale can be the better one
        low = grid.min_clip_ratio
        high = 1.6
    return [1.0] + [low * (high / low) ** (index / (_CANDIDATES - 1)) for index in range(_CANDIDATES)]


def _per_scale(values: Tensor, spec: Spec, reduce: Callable) -> Tensor:
    """Reduce `values` [..., N, K] over the elements that share a scale."""
    rows, columns = values.shape[-2:]
    if spec.per == "block":
        padded = F.pad(values, (0, -columns % BLOCK, 0, -rows % BLOCK))
        return reduce(padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)), (-3, -1))
    if spec.per == "tensor":
        return reduce(values, (-2, -1), keepdim=True)
    return reduce(values.unflatten(-1, (-1, spec.group_size or columns)), -1)


def _mean_error(weight: Tensor, spec: Spec, scale: Tensor, offset: Tensor, importance: Tensor) -> Tensor:
    """Return each group's mean rounding error, weighted by importance. Adding it to the offset removes that bias."""
    importance = importance[..., None, :]
    errors = fake_quantize_weight(weight, spec, scale, offset).sub_(weight).mul_(importance)
    return _per_scale(errors, spec, torch.sum) / _per_scale(importance, spec, torch.sum).clamp(min=1e-30)


def _rounding_for(
    typical: Tensor, spec: Spec, dtype: torch.dtype, global_scale: Tensor | None, min_subscale: int
) -> Callable[[Tensor], Tensor]:
    """Return a function that rounds scales or offsets of about the size of `typical` to what the format can store."""
    if not spec.grid.max_subscale:
        return lambda values: round_scale(values, spec, dtype, global_scale)
    unit = _super_block_unit(typical, spec)
    return lambda values: (values / unit).round().clamp(min_subscale, spec.grid.max_subscale) * unit


def _super_block_unit(values: Tensor, spec: Spec) -> Tensor:
    """Return, for each scale or offset of a K-quant, the unit with which its super-block just reaches its largest.

    A unit has so few digits that each multiple of it is exact in bfloat16, and it is itself exact in float16.
    """
    max_subscale = spec.grid.max_subscale
    assert max_subscale
    assert spec.group_size
    groups = SUPER_BLOCK // spec.group_size
    largest = values.unflatten(-1, (-1, groups)).amax(-1)
    unit = divide(largest, max_subscale).clamp(SMALLEST_SCALE, 32768)
    last_digit = (power_of_two_below(unit) * 2.0 ** (max_subscale.bit_length() - 7)).clamp(min=SMALLEST_SCALE)
    unit = (unit / last_digit).ceil() * last_digit
    return unit.repeat_interleave(groups, -1)

"""A weight's scales: from its largest values, or by trying many and keeping those with the least error."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import BLOCK, Spec, divide, global_scale_for, power_of_two_above, round_scale
from .quantizers import quantize_weight

_CANDIDATES = 24
_SMALLEST_RATIO = {2: 0.2, 3: 0.35, 4: 0.55, 8: 0.8}  # fewer bits gain more from clipping


class Scales(NamedTuple):
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None


def find_scales(weight: Tensor, spec: Spec, importance: Tensor | None, largest: Tensor | None = None) -> Scales:
    """With `importance` [..., K], the weight of each column's squared error, search. Without, clip nothing.

    `largest` replaces the weight's own largest magnitude where NVFP4's global scale is shared with other layers.
    """
    dtype, grid, weight = weight.dtype, spec.grid, weight.float()
    top = _per_scale(weight, spec, torch.amax).clamp(min=0)
    bottom = _per_scale(weight, spec, torch.amin).clamp(max=0)
    global_scale = None
    if grid.scale_type == "e4m3":
        largest = weight.abs().amax((-2, -1), keepdim=True) if largest is None else largest
        global_scale = global_scale_for(largest.float(), spec)

    if not spec.symmetric:
        widest = divide(top - bottom, grid.highest - grid.lowest)
    elif importance is None:
        widest = divide(torch.maximum(top, -bottom), grid.highest)
    else:  # integers reach one further down than up
        widest = torch.maximum(divide(top, grid.highest), divide(bottom, grid.lowest))
    if grid.scale_type == "e8m0":
        widest = power_of_two_above(widest)

    def candidate(ratio: float) -> Scales:
        scale = round_scale(widest * ratio, spec, dtype, global_scale)
        zero_point = (grid.lowest - bottom * ratio / scale).round().clamp(grid.lowest, grid.highest)
        return Scales(scale, None if spec.symmetric else zero_point, global_scale)

    best = candidate(1.0)
    if importance is None:
        return best
    least = torch.full_like(best.scale, torch.inf)
    for ratio in _ratios(spec):
        tried = candidate(ratio)
        squared = quantize_weight(weight, spec, tried.scale, tried.zero_point).sub_(weight).square_()
        error = _per_scale(squared.mul_(importance[..., None, :]), spec, torch.sum)
        for kept, new in zip(best[:2], tried[:2], strict=True):
            if kept is not None and new is not None:
                kept.copy_(torch.where(error < least, new, kept))
        least = torch.minimum(error, least)
    return best


def _ratios(spec: Spec) -> list[float]:
    """Multiples of the scale that clips nothing."""
    if spec.grid.scale_type == "e8m0":
        return [1.0, 0.5]
    if spec.is_integer:
        low, high = _SMALLEST_RATIO[spec.grid.bits] * {"group": 1, "channel": 0.5, "tensor": 0.15}[spec.per], 1.08
    else:  # a float grid is coarsest at its top, so a larger scale can be the better one
        low, high = 0.75, 1.6
    return [1.0] + [low * (high / low) ** (index / (_CANDIDATES - 1)) for index in range(_CANDIDATES)]


def _per_scale(values: Tensor, spec: Spec, reduce: Callable) -> Tensor:
    """Reduce over the elements that share a scale."""
    rows, columns = values.shape[-2:]
    if spec.per == "block":
        padded = F.pad(values, (0, -columns % BLOCK, 0, -rows % BLOCK))
        return reduce(padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)), (-3, -1))
    if spec.per == "tensor":
        return reduce(values, (-2, -1), keepdim=True)
    return reduce(values.unflatten(-1, (-1, spec.group_size or columns)), -1)

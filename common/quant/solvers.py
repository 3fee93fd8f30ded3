"""Choose a weight's scales, by trying many, and its codes and zeros, by GPTQ and SparseGPT (Frantar et al.).

Those two are one algorithm. Take the columns one at a time. Fix each to what it can be (zero if pruned, else its
nearest code), and move the columns still to come so that they make up for the error, as far as the inputs'
correlations allow. With H = X.T @ X and U.T @ U = inverse(H), an error e in column j is best answered by subtracting
e * U[j, j:] / U[j, j]. Its tensors have a leading dimension of experts, which is 1 for an ordinary layer.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import (
    BLOCK,
    Sparsity,
    Spec,
    divide,
    global_scale_for,
    power_of_two_above,
    round_scale,
    super_block_unit,
    to_codes,
    to_values,
)
from .quantizers import per_weight, quantize_weight

_CANDIDATES = 24
COLUMNS_PER_UPDATE = 128


class Scales(NamedTuple):
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None = None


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

    round_size, round_offset = (_rounding_to_fit(each, spec, dtype, global_scale) for each in (widest, -bottom))

    def candidate(ratio: float) -> Scales:
        scale = round_size(widest * ratio, 1)
        if grid.has_offset:  # centre the window, and then move it by the mean of what is left
            offset = round_offset((scale * grid.highest - (top + bottom) * ratio) / 2, 0)
            if importance is not None:
                left = quantize_weight(weight, spec, scale, offset).sub_(weight).mul_(importance[..., None, :])
                total = _per_scale(importance[..., None, :], spec, torch.sum).clamp(min=1e-30)
                offset = round_offset(offset + _per_scale(left, spec, torch.sum) / total, 0)
            return Scales(scale, offset)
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


def _rounding_to_fit(
    widest: Tensor, spec: Spec, dtype: torch.dtype, global_scale: Tensor | None
) -> Callable[[Tensor, int], Tensor]:
    """Rounds scales or offsets of about these sizes to what the format holds, and to no fewer units than it is told."""
    if not spec.grid.most_units:
        return lambda sizes, _: round_scale(sizes, spec, dtype, global_scale)
    unit = super_block_unit(widest, spec)
    return lambda sizes, fewest: (sizes / unit).round().clamp(fewest, spec.grid.most_units) * unit


def find_signed_scales(weight: Tensor, spec: Spec, importance: Tensor | None) -> Scales:
    """For symmetric integers, which have one more code below zero. Its scale's sign gives that to a group's largest."""
    signs = torch.where(_per_scale(weight, spec, torch.amax) > -_per_scale(weight, spec, torch.amin), -1.0, 1.0)
    mirrored = weight * per_weight(signs, spec, weight.shape).to(weight.dtype)
    return Scales(find_scales(mirrored, spec, importance).scale * signs, None)


def _ratios(spec: Spec) -> list[float]:
    """Multiples of the scale that clips nothing."""
    if spec.grid.scale_type == "e8m0":
        return [1.0, spec.grid.tightest]
    if spec.grid.mantissa_bits is None and not spec.grid.levels:
        low, high = spec.grid.tightest * {"group": 1, "channel": 0.5, "tensor": 0.15}[spec.per], 1.08
    else:  # an uneven grid is coarsest at its top, so a larger scale can be the better one
        low, high = spec.grid.tightest, 1.6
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


class Factor(NamedTuple):
    order: Tensor  # [experts, K]
    upper: Tensor  # [experts, K, K]: U, in that order


def choose_mask(scores: Tensor, sparsity: Sparsity, per_row: bool = False) -> Tensor:
    """Keep the highest scores of each run of M, or else of each row or each matrix [..., N, K]."""
    width = sparsity.run or (scores.shape[-1] if per_row else scores.shape[-2] * scores.shape[-1])
    runs = scores.reshape(-1, width)
    # A stable sort breaks ties by position, so the count is exact and the choice is the same everywhere.
    lowest = runs.argsort(dim=-1, stable=True)[..., : round(width * sparsity.fraction)]
    return torch.ones_like(runs, dtype=torch.bool).scatter_(-1, lowest, False).view(scores.shape)


def partial_mask(scores: Tensor, sparsity: Sparsity, fraction: float) -> Tensor:
    """On the way to `sparsity`: prune only the lowest `fraction`, from among those that it would prune."""
    final = choose_mask(scores, sparsity)
    if fraction >= sparsity.fraction:
        return final
    return choose_mask(scores.masked_fill(final, torch.inf), Sparsity(fraction))


def without_outliers(hessian: Tensor, dampening: Tensor | float) -> Tensor:
    """`dampening` as a share of a mean in which no input counts for more than 30 typical ones.

    A single input of an attention sink can outweigh all others, and would damp away their correlations.
    """
    diagonal = hessian.diagonal(dim1=-2, dim2=-1).reshape(-1, 1, hessian.shape[-1])
    # On CUDA, --full_determinism forbids median() along a dimension.
    median = diagonal.sort(-1).values[..., (hessian.shape[-1] - 1) // 2, None]
    capped = diagonal.clamp(max=30 * median)
    share = capped.sum(-1, keepdim=True) / diagonal.sum(-1, keepdim=True)
    return dampening * share.where(share > 0, 1)


def error_weights(factor: Factor) -> Tensor:
    """[experts, K]: what a column's squared rounding error costs once the later columns have made up for it."""
    costs = factor.upper.diagonal(dim1=-2, dim2=-1) ** -2
    return torch.empty_like(costs).scatter_(-1, factor.order, costs)


def factorize(hessian: Tensor, dampening: Tensor | float, sparsity: Sparsity | None) -> Factor:
    hessian = hessian.reshape(-1, *hessian.shape[-2:])
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    order = _column_order(diagonal, sparsity)
    mean = diagonal.mean(-1)[:, None, None]
    # Factoring H backwards gives U with a single Cholesky. Indexing would make indices six times H's own size.
    rows, columns = (index.expand_as(hessian) for index in (order.flip(-1)[:, :, None], order.flip(-1)[:, None, :]))
    while True:
        backwards = hessian.gather(1, rows).gather(2, columns).div_(mean.where(mean > 0, 1))
        # An expert that no token reached has H = 0, which this turns into the identity, and so into plain rounding.
        backwards.diagonal(dim1=-2, dim2=-1).unsqueeze(1).add_(dampening)
        backwards, failures = torch.linalg.cholesky_ex(backwards)
        if not failures.any():
            backwards, identity = backwards.flip(-2, -1), torch.eye(hessian.shape[-1], device=hessian.device)
            return Factor(order, torch.linalg.solve_triangular(backwards, identity, upper=True))
        dampening = torch.as_tensor(dampening, device=hessian.device)
        dampening = torch.where(failures[:, None, None] > 0, (10 * dampening).clamp(min=1e-3), dampening)


def _column_order(diagonal: Tensor, sparsity: Sparsity | None) -> Tensor:
    """The most active columns first, while many others can still make up for them."""
    in_place = torch.arange(diagonal.shape[-1], device=diagonal.device)
    if sparsity and not sparsity.run:  # each stretch of columns loses the same share, so they must be alike
        return in_place.expand_as(diagonal)
    run = sparsity.run if sparsity and sparsity.run else 1  # a run of N:M stays together
    runs = diagonal.unflatten(-1, (-1, run)).sum(-1).argsort(dim=-1, descending=True, stable=True)
    return (runs[..., None] * run + in_place[:run]).flatten(-2)


def solve(
    weight: Tensor,
    factor: Factor,
    mask: Tensor | None,
    sparsity: Sparsity | None,
    spec: Spec | None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The compensated weight and its mask. `sparsity` prunes further than `mask`. There is a scale for each weight.

    The weight is returned as it was just before rounding, so training starts inside each cell and not at its centre.
    """
    shape, dtype, upper = weight.shape, weight.dtype, factor.upper
    index = factor.order[:, :, None].expand(-1, -1, shape[-2])

    def by_column(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *shape[-2:]).mT.gather(1, index)

    work = by_column(weight).float()
    keep = torch.ones_like(work, dtype=torch.bool) if mask is None else by_column(mask.bool())
    scales, zeros = (None if each is None else by_column(each) for each in (scale, zero_point))
    pivots = upper.diagonal(dim1=-2, dim2=-1)[:, :, None]
    stride = math.lcm(COLUMNS_PER_UPDATE, sparsity.run or 1) if sparsity else COLUMNS_PER_UPDATE

    for start in range(0, shape[-1], stride):
        end = min(start + stride, shape[-1])
        errors = torch.empty_like(work[:, start:end])
        for column in range(start, end):
            if sparsity and column % (sparsity.run or stride) == 0:
                ahead = slice(column, column + (sparsity.run or stride))
                damage = (work[:, ahead] / pivots[:, ahead]).square().where(keep[:, ahead], -1)
                keep[:, ahead] &= choose_mask(damage.mT, sparsity).mT
            wanted = work[:, column]
            master = wanted if mask is None and not sparsity else wanted.where(keep[:, column], 0)
            served = master = master.to(dtype).float()  # the cast comes first, as it does in training
            if spec and scales is not None:
                grid = scales[:, column], None if zeros is None else zeros[:, column], spec.grid
                served = to_values(to_codes(master, *grid), *grid)
            error = errors[:, column - start] = (wanted - served) / pivots[:, column]
            work[:, column] = master
            work[:, column + 1 : end].addcmul_(upper[:, column, column + 1 : end, None], error[:, None], value=-1)
        work[:, end:] -= upper[:, start:end, end:].mT @ errors

    def restored(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).scatter_(1, index, tensor).mT.reshape(shape)

    return restored(work).to(dtype), restored(keep)

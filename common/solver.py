"""GPTQ and SparseGPT (Frantar et al.), which are one algorithm.

Take a weight's columns one at a time. Fix each to what it can be (zero if pruned, else its nearest code), and move
the columns still to come so that they make up for the error, as far as the inputs' correlations allow. With
H = X.T @ X and U.T @ U = inverse(H), an error e in column j is best answered by subtracting e * U[j, j:] / U[j, j].

All tensors have a leading dimension of experts, which is 1 for an ordinary layer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .formats import Spec, round_to_grid
from .masks import Sparsity, choose_mask
from .quantizers import per_weight

_COLUMNS_PER_UPDATE = 128


class Factor(NamedTuple):
    order: Tensor  # [experts, K]
    upper: Tensor  # [experts, K, K]: U, in that order


def without_outliers(hessian: Tensor, dampening: float) -> Tensor:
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
    experts = torch.arange(len(hessian), device=hessian.device)[:, None, None]
    mean = diagonal.mean(-1)[:, None, None]
    # Factoring H backwards gives U with a single Cholesky. An expert that no token reached has H = 0, which damping
    # turns into the identity, and so into plain rounding.
    backwards = hessian[experts, order.flip(-1)[:, :, None], order.flip(-1)[:, None, :]] / mean.where(mean > 0, 1)
    identity = torch.eye(hessian.shape[-1], device=hessian.device)
    while True:
        lower, failures = torch.linalg.cholesky_ex(backwards + dampening * identity)
        if not failures.any():
            return Factor(order, torch.linalg.solve_triangular(lower.flip(-2, -1), identity, upper=True))
        dampening = (10 * torch.as_tensor(dampening)).clamp(min=1e-3)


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
    scale: Tensor | None,
    zero_point: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The compensated weight and its mask. `sparsity` prunes further than `mask`; `spec` quantizes on fixed scales.

    The weight is returned as it was just before rounding, so training starts inside each cell and not at its centre.
    """
    shape, dtype, upper = weight.shape, weight.dtype, factor.upper
    index = factor.order[:, :, None].expand(-1, -1, shape[-2])

    def by_column(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *shape[-2:]).mT.gather(1, index)

    work = by_column(weight).float()
    keep = torch.ones_like(work, dtype=torch.bool) if mask is None else by_column(mask.bool())
    scales, zeros = (
        by_column(per_weight(t, spec, shape)) if spec and t is not None else None for t in (scale, zero_point)
    )
    pivots = upper.diagonal(dim1=-2, dim2=-1)[:, :, None]
    stride = math.lcm(_COLUMNS_PER_UPDATE, sparsity.run or 1) if sparsity else _COLUMNS_PER_UPDATE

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
                step = scales[:, column]
                served = round_to_grid(master / step, spec.grid, None if zeros is None else zeros[:, column]) * step
            error = errors[:, column - start] = (wanted - served) / pivots[:, column]
            work[:, column] = master
            work[:, column + 1 : end].addcmul_(upper[:, column, column + 1 : end, None], error[:, None], value=-1)
        work[:, end:] -= upper[:, start:end, end:].mT @ errors

    def restored(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).scatter_(1, index, tensor).mT.reshape(shape)

    return restored(work).to(dtype), restored(keep)

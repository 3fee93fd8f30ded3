"""The solver of GPTQ (Frantar et al., 2022) and SparseGPT (Frantar and Alistarh, 2023), which are one algorithm.

Both look for a compressed weight whose outputs on the calibration inputs X are close to the original's. The squared
error of those outputs has the Hessian H = X.T @ X, which is the same for every row of the weight.

The solver takes the columns one at a time. It fixes a column to what it can be: zero where pruned, and else the nearest
point of the grid. It then updates the columns that are still to come, so that they make up for the error. With the
Cholesky factor U of the inverse Hessian (U.T @ U = inverse(H)), the best update for an error e in column j is

    W[:, j:] -= e * U[j, j:] / U[j, j]

Inside this file, tensors have a leading dimension E of experts, which is 1 for an ordinary layer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .column_loop import Rounder, round_in_turn
from .formats import Spec
from .masks import Sparsity, choose_mask

COLUMNS_PER_BATCH = 128  # the columns after a batch are updated once for the whole batch ("lazy batch updates")


class InverseHessian(NamedTuple):
    order: Tensor  # [E, K]: the order in which the columns are solved
    cholesky: Tensor  # [E, K, K]: U, with rows and columns in that order


def solve(
    weight: Tensor,
    inverse: InverseHessian,
    mask: Tensor | None,
    sparsity: Sparsity | None,
    spec: Spec | None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the updated weight [..., N, K] and its mask. With `spec` this is GPTQ, and with `sparsity` SparseGPT.

    `mask` has the zeros that the weight already has. `scale` and `zero_point` are expanded to the weight's shape.
    Each column is returned as it was just before it was rounded. It rounds to the codes that were chosen, and training
    can start from between the grid's points.
    """
    shape = weight.shape
    dtype = weight.dtype
    rows, columns = shape[-2:]
    index = inverse.order[:, :, None].expand(-1, -1, rows)

    def to_solver_layout(tensor: Tensor) -> Tensor:  # [..., N, K] -> [E, K, N], so that a column is contiguous
        return tensor.reshape(-1, rows, columns).mT.gather(1, index)

    def from_solver_layout(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).scatter_(1, index, tensor).mT.reshape(shape)

    weight = to_solver_layout(weight).float()
    keep = torch.ones_like(weight, dtype=torch.bool) if mask is None else to_solver_layout(mask.bool())
    scale = None if scale is None else to_solver_layout(scale)
    zero_point = None if zero_point is None else to_solver_layout(zero_point)
    is_pruned = mask is not None or sparsity is not None
    rounder = Rounder(dtype, keep if is_pruned else None, spec.grid if spec else None, scale, zero_point)
    diagonal = inverse.cholesky.diagonal(dim1=-2, dim2=-1)[:, :, None]  # [E, K, 1]

    # SparseGPT chooses the mask of several columns at once: the M of N:M, or else a whole batch.
    mask_width = sparsity.group_size if sparsity and sparsity.group_size else COLUMNS_PER_BATCH
    batch_size = math.lcm(COLUMNS_PER_BATCH, mask_width)

    for start in range(0, columns, batch_size):
        end = min(start + batch_size, columns)
        influence = inverse.cholesky[:, start:end] / diagonal[:, start:end]  # [E, batch_size, K]: U[j] / U[j, j]
        errors = []
        for first in range(start, end, mask_width):
            now = slice(first, min(first + mask_width, end))
            if sparsity:
                saliency = (weight[:, now] / diagonal[:, now]).square()  # what pruning each weight would cost
                saliency = saliency.where(keep[:, now], -1)  # zeros that exist are counted first
                keep[:, now] &= choose_mask(saliency.mT, sparsity).mT

            # Prune and quantize these columns, and let the rest of this batch make up for their errors.
            in_batch = influence[:, now.start - start : now.stop - start, first:end]
            weight[:, first:end], their_errors = round_in_turn(weight[:, first:end], in_batch, rounder.of(now))
            errors.append(their_errors)

        # Let all later columns make up for this batch's errors.
        weight[:, end:] -= influence[:, :, end:].mT @ torch.cat(errors, 1)

    return from_solver_layout(weight).to(dtype), from_solver_layout(keep)


def factorize(hessian: Tensor, dampening: Tensor | float, sparsity: Sparsity | None) -> InverseHessian:
    """Choose the order of the columns, and return the Cholesky factor of the inverse of a Hessian [..., K, K].

    `dampening` is added to the diagonal, as a share of the diagonal's mean. It is raised for as long as the
    factorization fails.
    """
    hessian = hessian.reshape(-1, *hessian.shape[-2:])  # [E, K, K]
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)  # [E, K]
    order = _column_order(diagonal, sparsity)
    mean = diagonal.mean(-1)[:, None, None]
    mean = mean.where(mean > 0, 1)

    # Factoring H in reverse order and flipping the result gives inverse(U), so one Cholesky decomposition is enough.
    reverse = order.flip(-1)
    row_index = reverse[:, :, None].expand_as(hessian)  # for gather: plain indexing would take six times H's memory
    column_index = reverse[:, None, :].expand_as(hessian)
    while True:
        matrix = hessian.gather(1, row_index).gather(2, column_index).div_(mean)
        # An expert that no token reached has H = 0. Dampening makes that diagonal, so its weights are just rounded.
        matrix.diagonal(dim1=-2, dim2=-1).unsqueeze(1).add_(dampening)
        matrix, failures = torch.linalg.cholesky_ex(matrix)  # under one name, so that no K x K copy is left behind
        if not failures.any():
            break
        dampening = torch.as_tensor(dampening, device=hessian.device)
        dampening = torch.where(failures[:, None, None] > 0, (10 * dampening).clamp(min=1e-3), dampening)

    matrix = matrix.flip(-2, -1)
    identity = torch.eye(hessian.shape[-1], device=hessian.device)
    return InverseHessian(order, torch.linalg.solve_triangular(matrix, identity, upper=True))


def _column_order(diagonal: Tensor, sparsity: Sparsity | None) -> Tensor:
    """Put the columns with the largest inputs first ("act-order"), while many others can still make up for them."""
    unsorted = torch.arange(diagonal.shape[-1], device=diagonal.device)
    if sparsity and not sparsity.group_size:
        # Every batch of columns loses the same share, so no batch may hold all the important ones.
        return unsorted.expand_as(diagonal)
    group_size = sparsity.group_size if sparsity and sparsity.group_size else 1  # a group of N:M stays together
    group_sums = diagonal.unflatten(-1, (-1, group_size)).sum(-1)  # [E, groups]
    group_order = group_sums.argsort(dim=-1, descending=True, stable=True)
    return (group_order[..., None] * group_size + unsorted[:group_size]).flatten(-2)


def column_importance(inverse: InverseHessian) -> Tensor:
    """Return what each column's squared rounding error costs once later columns have made up for it: [E, K]."""
    costs = inverse.cholesky.diagonal(dim1=-2, dim2=-1) ** -2
    return torch.empty_like(costs).scatter_(-1, inverse.order, costs)


def robust_dampening(hessian: Tensor, dampening: Tensor | float) -> Tensor:
    """Lower `dampening` to what it would be if no entry of the diagonal were above 30 times the median: [E, 1, 1].

    One input with massive activations can make up most of the mean, and would damp away all the others' correlations.
    """
    columns = hessian.shape[-1]
    diagonal = hessian.diagonal(dim1=-2, dim2=-1).reshape(-1, 1, columns)
    median = diagonal.sort(-1).values[..., (columns - 1) // 2, None]  # CUDA has no deterministic median(dim)
    capped = diagonal.clamp(max=30 * median)
    share = capped.sum(-1, keepdim=True) / diagonal.sum(-1, keepdim=True)
    return dampening * share.where(share > 0, 1)

"""Coordinate descent after GPTQ: move each weight to where it would be best, given all the other codes of its row.

With H = X.T @ X and a row's errors E, the best value of weight j lies (E @ H)[j] / H[j, j] away from its quantized
value. If that rounds to another code, changing the code lowers the layer's error. If not, its distance to the rounding
boundary is proportional to what a change would cost. Training changes a code when its weight crosses a boundary, so
from these values it makes the cheap changes first.
"""

import torch
from torch import Tensor

from .formats import Format, to_codes, to_values
from .gptq import COLUMNS_PER_BATCH


def coordinate_descent(
    target: Tensor,
    solved: Tensor,
    keep: Tensor,
    hessian: Tensor,
    dampening: Tensor | float,
    grid: Format,
    scale: Tensor,
    zero_point: Tensor | None,
    changes_codes: bool,
) -> Tensor:
    """Return `solved`, which is GPTQ's answer for the weight `target`, with each weight at its best value.

    With `changes_codes`, one pass of coordinate descent comes first. Without, every code stays, and the weights only
    move between their rounding boundaries. `keep`, `scale` and `zero_point` have the weight's shape [..., N, K].
    """
    shape = solved.shape
    dtype = solved.dtype

    def by_column(tensor: Tensor) -> Tensor:  # [..., N, K] -> [E, K, N], with E experts
        return tensor.reshape(-1, *shape[-2:]).mT.clone(memory_format=torch.contiguous_format)

    weight = by_column(solved)
    keep = by_column(keep)
    scale = by_column(scale)
    zero_point = None if zero_point is None else by_column(zero_point)
    hessian = hessian.reshape(-1, *hessian.shape[-2:])  # [E, K, K]
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)  # [E, K]
    mean = diagonal.mean(-1)[:, None, None]
    ridge = (dampening * mean.where(mean > 0, 1)).clamp(min=1e-30)  # what dampening adds to the diagonal

    def fake_quantize(values: Tensor, columns: slice) -> Tensor:
        their_zero_point = None if zero_point is None else zero_point[:, columns]
        codes = to_codes(values.float(), scale[:, columns], their_zero_point, grid)
        return to_values(codes, scale[:, columns], their_zero_point, grid)

    quantized = fake_quantize(weight, slice(None))
    errors = by_column(target).double() - quantized  # in float32, a product's last bit would depend on a rank's rows

    def best_moves(columns: slice) -> Tensor:
        """Return how far the best values of these columns are from their quantized values."""
        gradient = hessian[:, columns].double() @ errors + ridge * errors[:, columns]
        return gradient.float() / (diagonal[:, columns, None] + ridge)

    batches = [slice(start, start + COLUMNS_PER_BATCH) for start in range(0, shape[-1], COLUMNS_PER_BATCH)]
    if changes_codes:
        for columns in batches:
            # A column must take the changes in the columns before it into account. Few codes change, so we try all
            # columns at once and repeat until nothing differs. Each round makes at least one more column final.
            moves = best_moves(columns)
            influence = hessian[:, columns, columns] / (diagonal[:, columns, None] + ridge)
            influence = influence.tril(-1).double()  # of a change in an earlier column on a later one's best value
            changes = torch.zeros_like(moves)
            for _ in range(moves.shape[1]):
                best = quantized[:, columns] + moves - (influence @ changes.double()).float()
                weight[:, columns] = best.where(keep[:, columns], 0)
                previous_changes = changes
                changes = fake_quantize(weight[:, columns], columns) - quantized[:, columns]
                if changes.equal(previous_changes):
                    break
            quantized[:, columns] += changes
            errors[:, columns] -= changes

    # The codes are now final. Each weight goes to its best value, if that has the same code.
    for columns in batches:
        best = (quantized[:, columns] + best_moves(columns)).where(keep[:, columns], 0).to(dtype)
        has_same_code = fake_quantize(best, columns) == quantized[:, columns]
        weight[:, columns] = best.where(has_same_code, weight[:, columns])
    return weight.mT.reshape(shape)

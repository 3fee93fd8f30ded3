"""Coordinate descent after GPTQ: move each weight to where it would be best, given all the other codes of its row.

With H = X.T @ X and a row's errors E, the best value of weight j lies (E @ H)[j] / H[j, j] away from its quantized
value. If that rounds to another code, changing the code lowers the layer's error. If not, its distance to the rounding
boundary is proportional to what a change would cost. Training changes a code when its weight crosses a boundary, so
from these values it makes the cheap changes first.
"""

import torch
from torch import Tensor

from .column_loop import Rounder, round_in_turn
from .formats import Format
from .gptq import COLUMNS_PER_BATCH

COLUMNS_PER_PRODUCT = 2048  # where the order does not matter: this bounds a float64 copy of the Hessian's rows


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
    zero_point = None if zero_point is None else by_column(zero_point)
    rounder = Rounder(dtype, by_column(keep), grid, by_column(scale), zero_point)
    hessian = hessian.reshape(-1, *hessian.shape[-2:])  # [E, K, K]
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)  # [E, K]
    mean = diagonal.mean(-1)[:, None, None]
    ridge = (dampening * mean.where(mean > 0, 1)).clamp(min=1e-30)  # what dampening adds to the diagonal
    curvature = diagonal[:, :, None] + ridge  # [E, K, 1]

    quantized = rounder.fake_quantize(weight.float())
    errors = by_column(target).double() - quantized  # in float32, a product's last bit would depend on a rank's rows

    def best_values(columns: slice) -> Tensor:
        gradient = hessian[:, columns].double() @ errors
        gradient.addcmul_(errors[:, columns], ridge)
        return quantized[:, columns].addcdiv(gradient.float(), curvature[:, columns])

    if changes_codes:
        for columns in _slices(shape[-1], COLUMNS_PER_BATCH):
            # When a column's value falls by d, the best value of a later column k rises by d * H[j, k] / H[k, k].
            influence = hessian[:, columns, columns] / -curvature[:, columns].mT
            best, falls = round_in_turn(best_values(columns), influence, rounder.of(columns), quantized[:, columns])
            weight[:, columns] = best
            errors[:, columns] += falls
        quantized = rounder.fake_quantize(weight.float())

    # The codes are now final. Each weight goes to its best value, if that has the same code.
    for columns in _slices(shape[-1], COLUMNS_PER_PRODUCT):
        best = rounder.of(columns).pruned_and_cast(best_values(columns))
        has_same_code = rounder.of(columns).fake_quantize(best) == quantized[:, columns]
        weight[:, columns] = best.where(has_same_code, weight[:, columns])
    return weight.mT.reshape(shape)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]

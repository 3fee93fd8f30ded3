"""Put each weight where it would be best, given all the other codes of its row.

With H = X.T @ X and a row's errors E, that is (E @ H)[j] / H[j, j] away from the value of its code. If this lies in
another cell, changing the code lowers the error. If not, the distance to the cell's edge is proportional to what the
change would cost. So training, which changes a code when its weight crosses an edge, takes the cheap changes first.
"""

import torch
from torch import Tensor

from .formats import Format, to_codes, to_values
from .solvers import COLUMNS_PER_UPDATE


def settle(
    aim: Tensor,
    solved: Tensor,
    keep: Tensor,
    hessian: Tensor,
    dampening: Tensor | float,
    grid: Format,
    scale: Tensor,
    zero_point: Tensor | None,
    changes_codes: bool,
) -> Tensor:
    """`solved` is a weight [..., N, K] whose codes stand for `aim`. There is a scale for each weight."""
    shape, dtype = solved.shape, solved.dtype

    def by_column(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *shape[-2:]).mT.clone(memory_format=torch.contiguous_format)

    masters, keep, scale = by_column(solved), by_column(keep), by_column(scale)
    zero_point = None if zero_point is None else by_column(zero_point)
    hessian = hessian.reshape(-1, *hessian.shape[-2:])
    mean = hessian.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]
    extra = (dampening * mean.where(mean > 0, 1)).clamp(min=1e-30)

    def rounded(weights: Tensor, at: slice) -> Tensor:
        its_grid = scale[:, at], None if zero_point is None else zero_point[:, at], grid
        return to_values(to_codes(weights.float(), *its_grid), *its_grid)

    served = rounded(masters, slice(None))
    errors = by_column(aim).double() - served  # a float32 product's last bit depends on how many rows a rank has

    def offsets(at: slice) -> tuple[Tensor, Tensor]:
        """From these columns' values to their best places, and how a change in one moves the others' places."""
        own = hessian.diagonal(dim1=-2, dim2=-1)[:, at, None] + extra
        return (hessian[:, at].double() @ errors + extra * errors[:, at]).float() / own, hessian[:, at, at] / own

    stretches = [slice(start, start + COLUMNS_PER_UPDATE) for start in range(0, shape[-1], COLUMNS_PER_UPDATE)]
    for at in stretches if changes_codes else []:
        # A column answers to the changes in those before it. Few codes change, so all columns are tried at once, until
        # a round alters nothing. Each round makes at least one more column final.
        away, pull = offsets(at)
        earlier, changes = pull.tril(-1).double(), torch.zeros_like(away)
        for _ in range(away.shape[1]):
            masters[:, at] = (served[:, at] + away - (earlier @ changes.double()).float()).where(keep[:, at], 0)
            before, changes = changes, rounded(masters[:, at], at) - served[:, at]
            if changes.equal(before):
                break
        served[:, at] += changes
        errors[:, at] -= changes
    for at in stretches:
        best = (served[:, at] + offsets(at)[0]).where(keep[:, at], 0).to(dtype)
        masters[:, at] = best.where(rounded(best, at) == served[:, at], masters[:, at])
    return masters.mT.reshape(shape)

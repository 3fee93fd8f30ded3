"""The inner loop of the solvers: round a few columns one after another, and pass each one's error on to the later ones.

That takes a dozen small operations for each column, and on a GPU the time would go into launching them. So CUDA has a
kernel for the whole loop (column_kernel.py). It is used only if it gives the plain loop's result on a sample.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..system.compiling import is_compiling_on
from ..system.errors import first_line
from ..system.ranks import warn
from .formats import Format, to_codes, to_values


class Rounder(NamedTuple):
    """Says what each weight of some columns may become. Tensors are [E, columns, N], with E experts."""

    dtype: torch.dtype  # the model's: the cast comes before quantization, as it does in training
    keep: Tensor | None  # false where a weight is pruned
    grid: Format | None  # None only prunes
    scale: Tensor | None
    zero_point: Tensor | None

    def of(self, columns: slice | int) -> "Rounder":
        """Return the rounder of these columns alone."""
        return Rounder._make(each[:, columns] if isinstance(each, Tensor) else each for each in self)

    def pruned_and_cast(self, weight: Tensor) -> Tensor:
        pruned = weight if self.keep is None else weight.where(self.keep, 0)
        return pruned.to(self.dtype).float()

    def fake_quantize(self, weight: Tensor) -> Tensor:
        if self.grid is None or self.scale is None:
            return weight
        codes = to_codes(weight, self.scale, self.zero_point, self.grid)
        return to_values(codes, self.scale, self.zero_point, self.grid)


def round_in_turn(
    weight: Tensor, influence: Tensor, rounder: Rounder, before: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Round the first J columns of a float32 weight [E, C, N]. Return the new weight, and their errors [E, J, N].

    An error e in column j takes `influence[:, j, k] * e` from each later column k, so `influence` is [E, J, C]. The
    error is the column's value less its rounded value. If `before` [E, J, N] is given, it stands in for the first.
    A rounded column is returned as it was just before its quantizer.
    """
    if weight.is_cuda and is_compiling_on() and _kernel_is_right(rounder.dtype, rounder.grid, weight.device):
        from .column_kernel import round_by_kernel

        return round_by_kernel(weight, influence, rounder, before)
    return round_by_loop(weight, influence, rounder, before)


def round_by_loop(weight: Tensor, influence: Tensor, rounder: Rounder, before: Tensor | None) -> tuple[Tensor, Tensor]:
    weight = weight.clone()
    errors = torch.empty_like(weight[:, : influence.shape[1]])
    for j in range(influence.shape[1]):
        column = weight[:, j]  # [E, N]
        its_rounder = rounder.of(j)
        unrounded = its_rounder.pruned_and_cast(column)
        error = (column if before is None else before[:, j]) - its_rounder.fake_quantize(unrounded)
        errors[:, j] = error
        column.copy_(unrounded)
        weight[:, j + 1 :].addcmul_(influence[:, j, j + 1 :, None], error[:, None], value=-1)
    return weight, errors


def sample_problems(dtype: torch.dtype, grid: Format | None, where: torch.device) -> list[tuple]:
    """Return arguments for `round_in_turn` with and without each option, and with weights beyond the grid's ends."""
    generator = torch.Generator().manual_seed(0)
    weight, scale, zero_point, keep, before = torch.randn(5, 2, 12, 40, generator=generator).to(where)
    influence = 0.2 * torch.randn(2, 12, 12, generator=generator).to(where)
    scale = scale.sign() * (1 + scale.abs()) / (grid.highest if grid else 1)
    has_offset = bool(grid and grid.has_offset)
    is_integer = bool(grid and grid.mantissa_bits is None and not grid.levels)
    zero_point = zero_point if has_offset else zero_point.round()
    plain = Rounder(dtype, None, grid, scale, zero_point if has_offset else None)
    with_all = Rounder(dtype, keep > -1, grid, scale, zero_point if is_integer else None)
    return [(weight, influence, plain, None), (weight, influence[:, :9], with_all.of(slice(9)), before[:, :9])]


@cache
def _kernel_is_right(dtype: torch.dtype, grid: Format | None, where: torch.device) -> bool:
    try:
        from .column_kernel import round_by_kernel

        for problem in sample_problems(dtype, grid, where):
            for found, expected in zip(round_by_kernel(*problem), round_by_loop(*problem), strict=True):
                if not torch.allclose(found, expected, atol=1e-5):  # a wrong code is off by far more
                    raise ValueError("its result differs from the plain loop's")
    except Exception as error:  # Triton may be missing, or may not support this GPU
        warn(f"The solver's GPU kernel is not used ({first_line(error)}). Calibration is the same, but slower.")
        return False
    return True

"""Pruning masks: give every weight a score, and keep the highest.

A mask has its weight's shape, and is True where the weight is kept. The scores here are those that leave the kept
weights as they are. SparseGPT also updates the kept weights, so it is in gptq.py; it calls `choose_mask` too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sparsity:
    """A pattern of zeros. 2:4 is Sparsity(0.5, 4), and 70% unstructured is Sparsity(0.7)."""

    fraction: float  # of the weights that are zero
    group_size: int | None = None  # the M of N:M, where N of every M neighbours in a row are kept; None is unstructured

    def __str__(self) -> str:
        if not self.group_size:
            return f"{self.fraction:.1%} zeros, unstructured"
        kept = round((1 - self.fraction) * self.group_size)
        return f"{self.fraction:.1%} zeros, {kept}:{self.group_size}"


def magnitude_scores(weight: Tensor) -> Tensor:
    """Score each weight by its absolute value."""
    return weight.float().abs()


def wanda_scores(weight: Tensor, activation_norms: Tensor) -> Tensor:
    """Score each weight [..., N, K] by its absolute value times the norm [..., K] of the input that it multiplies.

    This is Wanda (Sun et al., 2023), which compares the scores within each row.
    """
    return magnitude_scores(weight) * activation_norms[..., None, :]


def choose_mask(scores: Tensor, sparsity: Sparsity, per_row: bool = False) -> Tensor:
    """Return the mask that keeps the highest scores [..., N, K].

    N:M sparsity compares the scores within each group of M. Unstructured sparsity compares them within each matrix, or
    with `per_row` within each row.
    """
    rows, columns = scores.shape[-2:]
    if sparsity.group_size:
        group_size = sparsity.group_size
    elif per_row:
        group_size = columns
    else:
        group_size = rows * columns
    groups = scores.reshape(-1, group_size)  # [groups, group_size]
    zeros_per_group = round(group_size * sparsity.fraction)
    # A stable sort breaks ties by position, so the count is exact and the choice is the same on every device.
    lowest = groups.argsort(dim=-1, stable=True)[:, :zeros_per_group]
    mask = torch.ones_like(groups, dtype=torch.bool)
    mask.scatter_(-1, lowest, False)
    return mask.view(scores.shape)


def partial_mask(scores: Tensor, sparsity: Sparsity, fraction: float) -> Tensor:
    """Return a mask for gradual pruning, which has only reached `fraction` on its way to `sparsity`.

    It prunes the lowest scores among those that the final mask would prune, so an N:M pattern stays within reach.
    """
    final = choose_mask(scores, sparsity)
    if fraction >= sparsity.fraction:
        return final
    return choose_mask(scores.masked_fill(final, torch.inf), Sparsity(fraction))

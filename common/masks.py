"""Sparsity patterns, and choosing a mask from scores."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import UserError


@dataclass(frozen=True)
class Sparsity:
    fraction: float  # of zeros
    run: int | None = None  # the M of N:M

    def __str__(self) -> str:
        pattern = f"{round((1 - self.fraction) * self.run)}:{self.run}" if self.run else "unstructured"
        return f"{self.fraction:.1%} zeros, {pattern}"


def parse_sparsity(text: str) -> Sparsity:
    if (pattern := re.fullmatch(r"\s*(\d{1,4})\s*:\s*(\d{1,4})\s*", text)) and 0 < int(pattern[1]) < int(pattern[2]):
        return Sparsity(1 - int(pattern[1]) / int(pattern[2]), int(pattern[2]))
    if number := re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", text):
        fraction = float(number[1]) / (100 if number[2] else 1)
        if 0 < fraction < 1:
            return Sparsity(fraction)
    raise UserError(
        f"--sparsity {text} is neither N:M with 0 < N < M nor a fraction between 0 and 1. Give 2:4 or 0.5, say. "
        'In YAML, quote it: "2:4".'
    )


def choose_mask(scores: Tensor, sparsity: Sparsity, per_row: bool = False) -> Tensor:
    """Keep the highest scores of each run of M, or else of each row or each matrix [..., N, K]."""
    width = sparsity.run or (scores.shape[-1] if per_row else scores.shape[-2] * scores.shape[-1])
    return drop_lowest(scores.reshape(-1, width), round(width * sparsity.fraction)).view(scores.shape)


def drop_lowest(scores: Tensor, count: int) -> Tensor:
    # A stable sort breaks ties by position, so the count is exact and the choice is the same everywhere.
    lowest = scores.argsort(dim=-1, stable=True)[..., :count]
    return torch.ones_like(scores, dtype=torch.bool).scatter_(-1, lowest, False)


def partial_mask(scores: Tensor, sparsity: Sparsity, fraction: float) -> Tensor:
    """On the way to `sparsity`: prune only the lowest `fraction`, from among those that it would prune."""
    final = choose_mask(scores, sparsity)
    if fraction >= sparsity.fraction:
        return final
    return choose_mask(scores.masked_fill(final, torch.inf), Sparsity(fraction))

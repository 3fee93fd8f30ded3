"""What llama.cpp's types have that other formats lack. Their rows are in the table in formats.py, marked `in_gguf`.

- Their group size is fixed, and their scales are float16.
- Q4_1, Q5_1, Q2_K, Q4_K and Q5_K have an offset (llama.cpp's "min") in place of a zero point.
- The K-quants and IQ4_XS quantize the scales too. Each group's scale or offset is a whole number up to `max_subscale`,
  times a float16 unit that a super-block of 256 weights shares. scale_search.py chooses that unit.
- The codes of IQ4_NL and IQ4_XS are unevenly spaced, so they are listed, as `levels`.

Training changes the codes of all types, and leaves the scales of those with offsets or quantized scales as they were
calibrated. A type with an offset or with levels has no code for zero, so it is not pruned.
"""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

SUPER_BLOCK = 256
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def nearest_level(x: Tensor, levels: tuple[int, ...]) -> Tensor:
    """Round each `x` to the nearest of `levels`."""
    if torch.compiler.is_compiling():  # comparisons fuse into one kernel, where a search would not
        steps = [torch.where(x > (low + high) / 2, float(high - low), 0.0) for low, high in pairwise(levels)]
        return sum(steps, torch.full_like(x, levels[0]))
    table, _ = level_table(levels, x.device)
    return table[level_index(x, levels)]


def level_index(x: Tensor, levels: tuple[int, ...]) -> Tensor:
    """Return the index of the level that is nearest to each `x`."""
    _, midpoints = level_table(levels, x.device)
    return torch.bucketize(x.contiguous(), midpoints)


@cache
def level_table(levels: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the levels as a tensor, and the midpoints between them."""
    table = torch.tensor(levels, dtype=torch.float32, device=device)
    return table, (table[1:] + table[:-1]) / 2

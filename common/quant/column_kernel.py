"""column_loop.py's loop as one Triton kernel. A program holds all the columns of a few rows in registers.

It repeats the arithmetic of formats.py with operations that are exact, both on a GPU and in Triton's interpreter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .column_loop import Rounder
from .gguf_types import level_table

_ROWS_PER_PROGRAM = 32


def round_by_kernel(
    weight: Tensor, influence: Tensor, rounder: Rounder, before: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Do what `round_in_turn` does."""
    experts, columns, rows = weight.shape
    count = influence.shape[1]
    result = weight.new_empty(weight.shape)
    errors = weight.new_empty(experts, count, rows)
    grid = rounder.grid
    levels = level_table(grid.levels, weight.device)[0] if grid and grid.levels else None
    inputs = (weight, influence, rounder.keep, rounder.scale, rounder.zero_point, before, levels)
    _kernel[triton.cdiv(rows, _ROWS_PER_PROGRAM), experts](
        *(None if tensor is None else tensor.contiguous() for tensor in inputs),
        result,
        errors,
        columns,
        rows,
        COUNT=count,
        TILE_COLUMNS=triton.next_power_of_2(columns),
        TILE_ROWS=_ROWS_PER_PROGRAM,
        IS_BFLOAT16=rounder.dtype == torch.bfloat16,
        LOWEST=float(grid.lowest) if grid else None,
        HIGHEST=float(grid.highest) if grid else None,
        MANTISSA_BITS=grid.mantissa_bits if grid else None,
        SMALLEST_NORMAL=grid.smallest_normal if grid else None,
        LEVEL_COUNT=len(grid.levels) if grid else 0,
        enable_fp_fusion=False,  # a fused multiply-add would skip a rounding that training makes
    )
    return result, errors


@triton.jit
def _kernel(
    weight: tl.tensor,
    influence: tl.tensor,
    keep: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    before: tl.tensor,
    levels: tl.tensor,
    result: tl.tensor,
    errors: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    IS_BFLOAT16: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LEVEL_COUNT: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = tl.arange(0, TILE_COLUMNS)
    is_row = row < rows
    is_in_tile = (column < columns)[:, None] & is_row[None, :]
    tile_places = (expert * columns + column[:, None]) * rows + row[None, :]
    tile = tl.load(weight + tile_places, is_in_tile, 0.0)  # [columns, rows]

    for j in range(COUNT):
        places = (expert * COUNT + j) * rows + row
        is_current = (column == j)[:, None]
        value = tl.sum(tl.where(is_current, tile, 0.0), 0)  # registers cannot be indexed

        # Prune, cast and quantize column j.
        unrounded = value
        if keep is not None:
            unrounded = tl.where(tl.load(keep + places, is_row, 0) != 0, value, 0.0)
        if IS_BFLOAT16:
            unrounded = _nearest_bfloat16(unrounded)
        rounded = unrounded
        if LOWEST is not None:
            its_scale = tl.load(scale + places, is_row, 1.0)
            shift = 0.0 if zero_point is None else tl.load(zero_point + places, is_row, 0.0)
            if LOWEST == 0:  # the shift is an offset
                code = _nearest_integer(tl.div_rn(unrounded + shift, its_scale), LOWEST, HIGHEST)
                rounded = code * its_scale - shift
            elif LEVEL_COUNT > 0:
                rounded = _nearest_level(tl.div_rn(unrounded, its_scale), levels, LEVEL_COUNT) * its_scale
            elif MANTISSA_BITS is None:
                code = _nearest_integer(tl.div_rn(unrounded, its_scale), LOWEST - shift, HIGHEST - shift)
                rounded = code * its_scale
            else:
                code = _nearest_float(tl.div_rn(unrounded, its_scale), HIGHEST, MANTISSA_BITS, SMALLEST_NORMAL)
                rounded = code * its_scale

        # Pass its error on. torch's addcmul rounds only once, and so does this, by way of float64.
        if before is not None:
            value = tl.load(before + places, is_row, 0.0)
        error = value - rounded
        tl.store(errors + places, error, is_row)
        is_later = (column > j) & (column < columns)
        shares = tl.load(influence + (expert * COUNT + j) * columns + column, is_later, 0.0)
        moved = tile.to(tl.float64) - shares.to(tl.float64)[:, None] * error.to(tl.float64)[None, :]
        tile = tl.where(is_current, unrounded[None, :], moved.to(tl.float32))

    tl.store(result + tile_places, tile, is_in_tile)


@triton.jit
def _nearest_bfloat16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    bits += 0x7FFF + ((bits >> 16) & 1)  # ties go to even
    return (bits >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _nearest_integer(x: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    clipped = tl.minimum(tl.maximum(x, lowest), highest)
    return (clipped + 12582912.0) - 12582912.0  # around 1.5 * 2^23, a float32 has no fraction


@triton.jit
def _nearest_float(
    x: tl.tensor, HIGHEST: tl.constexpr, MANTISSA_BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr
) -> tl.tensor:
    clipped = tl.minimum(tl.maximum(x, -HIGHEST), HIGHEST)
    power_of_two = (clipped.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    step = tl.maximum(power_of_two, SMALLEST_NORMAL) * 0.5**MANTISSA_BITS
    return _nearest_integer(tl.div_rn(clipped, step), -1024.0, 1024.0) * step


@triton.jit
def _nearest_level(x: tl.tensor, levels: tl.tensor, LEVEL_COUNT: tl.constexpr) -> tl.tensor:
    nearest = tl.zeros_like(x) + tl.load(levels)
    for index in range(1, LEVEL_COUNT):
        level = tl.load(levels + index)
        nearest = tl.where(x > (tl.load(levels + index - 1) + level) * 0.5, level, nearest)
    return nearest

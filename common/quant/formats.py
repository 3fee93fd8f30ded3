"""Formats: the grid that a code lives on, the values that a scale can hold, and patterns of zeros.

A quantized value is `code * scale`, where `code = round_to_grid(value / scale)`. Codes are kept as float32 numbers
(-8.0, 1.5, 448.0) until they are packed. An asymmetric integer's zero point only slides its window of codes, so it is
already subtracted from a code, and the product stays `code * scale`. Some of GGUF's formats have an offset in its
place, which is no multiple of the scale: their value is `code * scale - offset`.

All arithmetic here is a float32 division, a multiplication by a power of two, a comparison or a rounding, each of
which IEEE 754 defines exactly. That is why codes are the same eager or compiled, on CPU or GPU.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    bits: int
    lowest: float
    highest: float
    tightest: float  # the smallest scale worth trying, as a share of the one that clips nothing
    group_size: int | None = None  # the usual one; None is a whole row
    mantissa_bits: int | None = None  # None for integers
    smallest_normal: float = 0.0
    scale_type: str = "float"  # "float" is the chain's dtype; "e4m3" has a global scale; "e8m0" is a power of two
    in_gguf: bool = False  # one of llama.cpp's own types, whose group is fixed
    most_units: int | None = None  # scales and offsets are whole numbers up to this, times a unit for each SUPER_BLOCK
    levels: tuple[int, ...] = ()  # the codes, where they are unevenly spaced

    @property
    def has_offset(self) -> bool:
        return self.lowest == 0

    @property
    def holds_zero(self) -> bool:
        return not (self.has_offset or self.levels)

    @property
    def learns_scales(self) -> bool:
        """Coarse scales, and those that an offset depends on, could only jump by a large share of a cell."""
        return not (self.most_units or self.has_offset)

    @property
    def is_microscaled(self) -> bool:
        """Its scales are a part of the format, and so is its group."""
        return self.scale_type != "float"


# A row here is all that a format needs: names, rule files, the scale search, packing and export follow from it.
FORMATS = {
    "INT2": Format(2, -2, 1, 0.2, 128),
    "INT3": Format(3, -4, 3, 0.35, 128),
    "INT4": Format(4, -8, 7, 0.55, 128),
    "INT5": Format(5, -16, 15, 0.65, 128),
    "INT6": Format(6, -32, 31, 0.75, 128),
    "INT8": Format(8, -128, 127, 0.8),
    "FP8": Format(8, -448, 448, 0.75, None, 3, 2.0**-6),
    "NVFP4": Format(4, -6, 6, 0.75, 16, 1, 1.0, "e4m3"),
    "MXFP4": Format(4, -6, 6, 0.5, 32, 1, 1.0, "e8m0"),
    "MXFP8": Format(8, -448, 448, 0.5, 32, 3, 2.0**-6, "e8m0"),
}
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
GGUF_FORMATS = {  # with a packer each, in exports/gguf_blocks.py
    "Q4_0": Format(4, -8, 7, 0.55, 32),
    "Q4_1": Format(4, 0, 15, 0.55, 32),
    "Q5_0": Format(5, -16, 15, 0.65, 32),
    "Q5_1": Format(5, 0, 31, 0.65, 32),
    "Q8_0": Format(8, -128, 127, 0.8, 32),
    "IQ4_NL": Format(4, -127, 113, 0.75, 32, levels=_UNEVEN),
    "IQ4_XS": Format(4, -127, 113, 0.75, 32, levels=_UNEVEN, most_units=31),
    "Q2_K": Format(2, 0, 3, 0.35, 16, most_units=15),
    "Q3_K": Format(3, -4, 3, 0.5, 16, most_units=31),
    "Q4_K": Format(4, 0, 15, 0.65, 32, most_units=63),
    "Q5_K": Format(5, 0, 31, 0.75, 32, most_units=63),
    "Q6_K": Format(6, -32, 31, 0.8, 16, most_units=127),
}
FORMATS |= {name: grid._replace(in_gguf=True) for name, grid in GGUF_FORMATS.items()}
SUPER_BLOCK = 256
E4M3 = FORMATS["FP8"]
BLOCK = 128
Shape = tuple[int, ...]  # a weight's is [..., N, K]
SMALLEST_SCALE = 2.0**-24  # the smallest float16; an all-zero group gets it, so nothing divides by zero


@dataclass(frozen=True)
class Spec:
    """How one tensor is quantized.

    `per` says what shares a scale: "tensor", "channel" (a weight's row), "token" (an input's row), "group"
    (`group_size` neighbours in a row) or "block" (128 x 128 of a weight). Inputs per tensor have a calibrated scale;
    all other inputs find theirs as they pass.
    """

    format: str
    per: str
    group_size: int | None = None
    symmetric: bool = True

    @property
    def grid(self) -> Format:
        return FORMATS[self.format]

    @property
    def is_integer(self) -> bool:
        """Whether it is a plain INTn, whose group and symmetry are free."""
        return self.grid.mantissa_bits is None and not self.grid.in_gguf

    @property
    def span(self) -> int:
        """What a weight's width must be a multiple of."""
        return SUPER_BLOCK if self.grid.most_units else self.group_size or 1

    @property
    def scales_within_rows(self) -> bool:
        """As a weight's, whether no scale spans two rows. Scales are then sharded as the rows are."""
        return self.per in ("group", "channel")

    @property
    def is_calibrated_input(self) -> bool:
        """As an input, whether it has a stored scale: its only one, or NVFP4's global one."""
        return self.per == "tensor" or self.grid.scale_type == "e4m3"

    def __str__(self) -> str:
        if self.grid.in_gguf:
            return self.format
        unit = {"group": f"in groups of {self.group_size}", "block": f"in blocks of {BLOCK} x {BLOCK}"}
        return f"{'' if self.symmetric else 'asymmetric '}{self.format} {unit.get(self.per, f'per {self.per}')}"

    def scale_shape(self, shape: Shape) -> Shape:
        """The shape of the scales of a weight [..., N, K]."""
        *experts, rows, columns = shape
        if self.per == "block":
            return (*experts, -(-rows // BLOCK), -(-columns // BLOCK))
        return (*experts, 1 if self.per == "tensor" else rows, columns // (self.group_size or columns))

    def bits_per_weight(self, shape: Shape) -> float:
        """Codes, scales and zero points, as they are served in bfloat16."""
        if (grid := self.grid).in_gguf and self.group_size:
            small = grid.most_units.bit_length() + (not grid.has_offset) if grid.most_units else 0  # with its sign
            return grid.bits + (small / self.group_size + 16 / self.span) * (1 + grid.has_offset)
        per_scale = (16 if self.grid.scale_type == "float" else 8) + (0 if self.symmetric else self.grid.bits)
        return self.grid.bits + per_scale * torch.Size(self.scale_shape(shape)).numel() / torch.Size(shape).numel()


def stored_bytes(shape: Shape, spec: Spec | None, dtype: torch.dtype) -> int:
    """Of a weight in an export. Outside GGUF, a scale that is a plain float has the chain's dtype."""
    count = torch.Size(shape).numel()
    if not spec:
        return count * dtype.itemsize
    wider = (dtype.itemsize - 2) * (not spec.grid.in_gguf and not spec.grid.is_microscaled)
    return round(count * spec.bits_per_weight(shape) / 8) + wider * torch.Size(spec.scale_shape(shape)).numel()


@dataclass(frozen=True)
class Sparsity:
    fraction: float  # of zeros
    run: int | None = None  # the M of N:M

    def __str__(self) -> str:
        pattern = f"{round((1 - self.fraction) * self.run)}:{self.run}" if self.run else "unstructured"
        return f"{self.fraction:.1%} zeros, {pattern}"


def power_of_two_below(x: Tensor) -> Tensor:
    """The largest power of two that is at most |x|: the float with its sign and mantissa cleared."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def power_of_two_above(x: Tensor) -> Tensor:
    """The smallest power of two that is at least x, for x > 0."""
    below = power_of_two_below(x)
    return torch.where(below < x, below * 2, below)


def divide(x: Tensor, divisor: float) -> Tensor:
    # CUDA turns a division by a Python number into a multiplication by its reciprocal, which rounds differently.
    return (x.double() / divisor).float()


def round_to_grid(x: Tensor, grid: Format, zero_point: Tensor | None = None) -> Tensor:
    """The nearest code to each float32 `x`, with ties to even, saturating at the ends of the grid."""
    if zero_point is not None:
        return (x.round() + zero_point).clamp(grid.lowest, grid.highest) - zero_point
    if grid.levels:
        return _nearest_level(x, grid.levels)
    x = x.clamp(grid.lowest, grid.highest)
    if grid.mantissa_bits is None:
        return x.round()
    spacing = cell_width(x, grid)
    return (x / spacing).round() * spacing


def _nearest_level(x: Tensor, levels: tuple[int, ...]) -> Tensor:
    if torch.compiler.is_compiling():  # comparisons fuse into one kernel, where a search would not
        steps = [(x > (low + high) / 2) * float(high - low) for low, high in pairwise(levels)]
        return sum(steps, torch.full_like(x, levels[0]))
    table, midpoints = level_table(levels, x.device)
    return table[torch.bucketize(x.contiguous(), midpoints)]


@cache
def level_table(levels: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The levels, and the midpoints between them."""
    table = torch.tensor(levels, dtype=torch.float32, device=device)
    return table, (table[1:] + table[:-1]) / 2


def to_codes(x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
    """`zero_point` is the offset, in a format that has one."""
    if grid.has_offset and zero_point is not None:
        return round_to_grid((x + zero_point) / scale, grid)
    return round_to_grid(x / scale, grid, zero_point)


def to_values(codes: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
    if not grid.has_offset:
        return codes * scale
    assert zero_point is not None
    return codes * scale - zero_point


def cell_width(x: Tensor, grid: Format) -> Tensor:
    """The distance between a float grid's codes around each float32 `x`."""
    assert grid.mantissa_bits is not None
    return power_of_two_below(x).clamp(min=grid.smallest_normal) * 2.0**-grid.mantissa_bits


def round_scale(scale: Tensor, spec: Spec, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
    """The nearest positive scale that engines can hold, in float32. Every result is exact in `dtype`."""
    if global_scale is not None:
        return round_to_grid(scale / global_scale, E4M3).clamp(min=2.0**-9) * global_scale
    scale = scale.clamp(min=SMALLEST_SCALE)
    if spec.grid.scale_type == "e8m0":
        below = power_of_two_below(scale)
        return torch.where(scale > below * 2**0.5, below * 2, below)
    if spec.grid.mantissa_bits is None:
        scale = scale.clamp(max=65280).half()  # GGUF keeps scales in float16
    return scale.to(dtype).float()


def super_block_unit(sizes: Tensor, spec: Spec) -> Tensor:
    """For each of a row's scales or offsets, the unit with which its super-block reaches its largest.

    A unit has so few digits that each multiple is exact in bfloat16, and it is itself exact in float16.
    """
    assert spec.grid.most_units
    assert spec.group_size
    groups = SUPER_BLOCK // spec.group_size
    unit = divide(sizes.unflatten(-1, (-1, groups)).amax(-1), spec.grid.most_units).clamp(SMALLEST_SCALE, 32768)
    last_digit = (power_of_two_below(unit) * 2.0 ** (spec.grid.most_units.bit_length() - 7)).clamp(min=SMALLEST_SCALE)
    return ((unit / last_digit).ceil() * last_digit).repeat_interleave(groups, -1)


def global_scale_for(largest: Tensor, spec: Spec) -> Tensor:
    """NVFP4's second level, for a tensor with this largest magnitude.

    A power of two costs nothing, since the e4m3 scales under it are floats. It is exact as a multiplier (ModelOpt's
    layout), as a divisor (compressed-tensors) and in bfloat16.
    """
    return power_of_two_above(divide(largest, spec.grid.highest * E4M3.highest).clamp(min=2.0**-60))


def dynamic_scale(largest: Tensor, spec: Spec, global_scale: Tensor | None = None) -> Tensor:
    """The scale that vLLM gives an input's token or group from its largest magnitude. It stays in float32."""
    scale = divide(largest, spec.grid.highest)
    if global_scale is not None:
        return round_to_grid(scale / global_scale, E4M3) * global_scale
    if spec.grid.scale_type == "e8m0":
        return power_of_two_above(scale.clamp(min=2.0**-126))
    return scale

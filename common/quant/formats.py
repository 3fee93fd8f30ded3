"""Number formats: the grid of codes that each one has, and the values that its scales can take.

Quantization maps a real value to a code, and dequantization maps the code back:

    code  = round_to_grid(value / scale)
    value = code * scale

Codes are kept as float32 numbers (-8.0, 1.5, 448.0) until they are packed. An asymmetric integer format has a zero
point, which slides its window of codes. Our codes have the zero point already subtracted, so the value is still
`code * scale`. A format whose codes start at 0 has a real-valued offset in place of a zero point, and its value is
`code * scale - offset`.

All arithmetic here is a float32 division, a multiplication by a power of two, a comparison or a rounding. IEEE 754
defines each of those exactly, which is why codes are the same eager or compiled, on CPU or GPU.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .gguf_types import IQ4_LEVELS, SUPER_BLOCK, nearest_level

Shape = tuple[int, ...]  # a weight's is [..., N, K]: N outputs and K inputs, after a dimension for experts if any
BLOCK = 128  # the side of the square that shares a scale in block-wise FP8
SMALLEST_SCALE = 2.0**-24  # the smallest float16; an all-zero group gets it, so that nothing divides by zero


class Format(NamedTuple):
    """A grid of codes, and the kind of scale that goes with it."""

    bits: int
    lowest: float  # the lowest code
    highest: float  # the highest code
    min_clip_ratio: float  # the scale search goes down to this share of the scale that clips nothing
    group_size: int | None = None  # the usual number of weights that share a scale; None is a whole row
    mantissa_bits: int | None = None  # None for integers
    smallest_normal: float = 0.0  # below this, a floating-point grid is evenly spaced
    scale_type: str = "float"  # "float" is the model's dtype; "e4m3" has a global scale; "e8m0" is a power of two
    # Only llama.cpp's types need the rest, and gguf_types.py explains them.
    in_gguf: bool = False
    max_subscale: int | None = None
    levels: tuple[int, ...] = ()

    @property
    def has_offset(self) -> bool:
        """Whether the value is `code * scale - offset`."""
        return self.lowest == 0

    @property
    def holds_zero(self) -> bool:
        """Whether some code stands for exactly 0, as a pruned weight needs."""
        return not (self.has_offset or self.levels)

    @property
    def learns_scales(self) -> bool:
        """Whether training may learn the scales. It may not where any change would be a large jump."""
        return not (self.max_subscale or self.has_offset)

    @property
    def is_microscaled(self) -> bool:
        """Whether the format itself fixes the type of its scales and the size of its groups."""
        return self.scale_type != "float"


# A row here is all that a format needs: names, rule files, the scale search, packing and export follow from it.
FORMATS = {
    # Format(bits, lowest, highest, min_clip_ratio, group_size, ...)
    "INT2": Format(2, -2, 1, 0.2, 128),
    "INT3": Format(3, -4, 3, 0.35, 128),
    "INT4": Format(4, -8, 7, 0.55, 128),
    "INT5": Format(5, -16, 15, 0.65, 128),
    "INT6": Format(6, -32, 31, 0.75, 128),
    "INT8": Format(8, -128, 127, 0.8, None),
    "FP8": Format(8, -448, 448, 0.75, None, mantissa_bits=3, smallest_normal=2.0**-6),
    "NVFP4": Format(4, -6, 6, 0.75, 16, mantissa_bits=1, smallest_normal=1.0, scale_type="e4m3"),
    "MXFP4": Format(4, -6, 6, 0.5, 32, mantissa_bits=1, smallest_normal=1.0, scale_type="e8m0"),
    "MXFP8": Format(8, -448, 448, 0.5, 32, mantissa_bits=3, smallest_normal=2.0**-6, scale_type="e8m0"),
    # llama.cpp's types. Each also has a packer in exports/gguf_blocks.py.
    "Q4_0": Format(4, -8, 7, 0.55, 32, in_gguf=True),
    "Q4_1": Format(4, 0, 15, 0.55, 32, in_gguf=True),
    "Q5_0": Format(5, -16, 15, 0.65, 32, in_gguf=True),
    "Q5_1": Format(5, 0, 31, 0.65, 32, in_gguf=True),
    "Q8_0": Format(8, -128, 127, 0.8, 32, in_gguf=True),
    "IQ4_NL": Format(4, -127, 113, 0.75, 32, in_gguf=True, levels=IQ4_LEVELS),
    "IQ4_XS": Format(4, -127, 113, 0.75, 32, in_gguf=True, levels=IQ4_LEVELS, max_subscale=31),
    "Q2_K": Format(2, 0, 3, 0.35, 16, in_gguf=True, max_subscale=15),
    "Q3_K": Format(3, -4, 3, 0.5, 16, in_gguf=True, max_subscale=31),
    "Q4_K": Format(4, 0, 15, 0.65, 32, in_gguf=True, max_subscale=63),
    "Q5_K": Format(5, 0, 31, 0.75, 32, in_gguf=True, max_subscale=63),
    "Q6_K": Format(6, -32, 31, 0.8, 16, in_gguf=True, max_subscale=127),
}
E4M3 = FORMATS["FP8"]


@dataclass(frozen=True)
class Spec:
    """How one tensor is quantized: its format, and its granularity.

    `per` says which elements share a scale:

        "tensor"   all of them
        "channel"  a row of a weight
        "token"    a row of the activations
        "group"    `group_size` neighbours in a row
        "block"    a square of 128 x 128 in a weight

    Activations per tensor are static: calibration finds their scale. All other activations are dynamic: their scales
    are computed in each forward pass.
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
        """Whether the format is a plain INTn, whose group size and symmetry can be chosen freely."""
        return self.grid.mantissa_bits is None and not self.grid.in_gguf

    @property
    def width_multiple(self) -> int:
        """The number that a weight's K must be a multiple of."""
        if self.grid.max_subscale:
            return SUPER_BLOCK
        return self.group_size or 1

    @property
    def scales_within_rows(self) -> bool:
        """Whether each scale of a weight belongs to a single row. Such scales are sharded as the rows are."""
        return self.per in ("group", "channel")

    @property
    def has_static_scale(self) -> bool:
        """Whether activations in this format have a calibrated scale: their only one, or NVFP4's global one."""
        return self.per == "tensor" or self.grid.scale_type == "e4m3"

    def scale_shape(self, shape: Shape) -> Shape:
        """Return the shape of the scales of a weight [..., N, K]."""
        *experts, rows, columns = shape
        if self.per == "tensor":
            return (*experts, 1, 1)
        if self.per == "block":
            return (*experts, math.ceil(rows / BLOCK), math.ceil(columns / BLOCK))
        return (*experts, rows, columns // (self.group_size or columns))

    def __str__(self) -> str:
        if self.grid.in_gguf:
            return self.format
        name = self.format if self.symmetric else f"asymmetric {self.format}"
        if self.per == "group":
            return f"{name} in groups of {self.group_size}"
        if self.per == "block":
            return f"{name} in blocks of {BLOCK} x {BLOCK}"
        return f"{name} per {self.per}"


# Values to codes, and back


def to_codes(x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
    """Quantize float32 values. In a format that has an offset, `zero_point` holds that offset."""
    if grid.has_offset and zero_point is not None:
        return round_to_grid((x + zero_point) / scale, grid)
    return round_to_grid(x / scale, grid, zero_point)


def to_values(codes: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
    """Dequantize codes."""
    if grid.has_offset:
        assert zero_point is not None
        return codes * scale - zero_point
    return codes * scale


def round_to_grid(x: Tensor, grid: Format, zero_point: Tensor | None = None) -> Tensor:
    """Return the nearest code to each float32 `x`. Ties go to even, and what lies beyond the grid is clipped."""
    if zero_point is not None:
        return (x.round() + zero_point).clamp(grid.lowest, grid.highest) - zero_point
    if grid.levels:
        return nearest_level(x, grid.levels)
    x = x.clamp(grid.lowest, grid.highest)
    if grid.mantissa_bits is None:
        return x.round()
    step = float_step(x, grid)
    return (x / step).round() * step


def float_step(x: Tensor, grid: Format) -> Tensor:
    """Return a floating-point grid's quantization step around each `x`. The step doubles at every power of two."""
    assert grid.mantissa_bits is not None
    return power_of_two_below(x).clamp(min=grid.smallest_normal) * 2.0**-grid.mantissa_bits


# Scales


def round_scale(scale: Tensor, spec: Spec, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
    """Round a scale's magnitude to the nearest one that can be served. The float32 result is exact in `dtype`."""
    if global_scale is not None:  # NVFP4: an FP8 number times the global scale
        return round_to_grid(scale / global_scale, E4M3).clamp(min=2.0**-9) * global_scale
    scale = scale.clamp(min=SMALLEST_SCALE)
    if spec.grid.scale_type == "e8m0":  # MX formats: a power of two
        below = power_of_two_below(scale)
        return torch.where(scale > below * 2**0.5, below * 2, below)
    if spec.grid.mantissa_bits is None:  # integers: exact in float16 too, since some exports store that
        scale = scale.clamp(max=65280).half()
    return scale.to(dtype).float()


def global_scale_for(absmax: Tensor, spec: Spec) -> Tensor:
    """Return NVFP4's per-tensor scale, which brings the scales of the groups into FP8's range.

    We take a power of two. That loses nothing, since the scales under it are floats, and it is exact as a multiplier,
    as a divisor and in bfloat16.
    """
    smallest_that_fits = divide(absmax, spec.grid.highest * E4M3.highest)
    return power_of_two_above(smallest_that_fits.clamp(min=2.0**-60))


def static_scale(absmax: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    """Return the scale that is stored for static activations, from the largest magnitude that calibration saw."""
    absmax = absmax.float().where(absmax > 0, 1)  # no token came, or only zeros
    if spec.grid.scale_type == "e4m3":
        return global_scale_for(absmax, spec)
    return round_scale(divide(absmax, spec.grid.highest), spec, dtype)


def dynamic_scale(absmax: Tensor, spec: Spec, global_scale: Tensor | None = None) -> Tensor:
    """Return the float32 scale of a token or group of activations from its largest magnitude, as vLLM computes it."""
    scale = divide(absmax, spec.grid.highest)
    if global_scale is not None:
        return round_to_grid(scale / global_scale, E4M3) * global_scale
    if spec.grid.scale_type == "e8m0":
        return power_of_two_above(scale.clamp(min=2.0**-126))
    return scale


# Arithmetic that gives the same bits on every device


def power_of_two_below(x: Tensor) -> Tensor:
    """Return the largest power of two that is at most |x|, by clearing the float's sign and mantissa."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def power_of_two_above(x: Tensor) -> Tensor:
    """Return the smallest power of two that is at least x, for x > 0."""
    below = power_of_two_below(x)
    return torch.where(below < x, below * 2, below)


def divide(x: Tensor, divisor: float) -> Tensor:
    """Divide by a Python number. In float32, CUDA would multiply by the reciprocal, which rounds differently."""
    return (x.double() / divisor).float()

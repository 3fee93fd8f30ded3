"""The bytes of llama.cpp's blocks, from codes, scales and offsets. Export reads each back with the gguf library.

A packer gets the fields of one block in its last dimension, and that block's scales and offsets in theirs.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..quant.formats import SMALLEST_SCALE, Spec
from ..quant.gguf_types import SUPER_BLOCK
from ..quant.packing import to_fields
from .checked_writing import exponent_bytes
from .coded_model import CodedMatrix

_SAME_GRID = {"INT4": "Q4_0", "INT5": "Q5_0", "INT8": "Q8_0", "MXFP4": "MXFP4"}


def type_name(spec: Spec, columns: int) -> str | None:
    """Return llama.cpp's type that holds this format exactly, if any.

    A longer group repeats its scale in each block.
    """
    if spec.grid.in_gguf:
        return spec.format
    fits = spec.symmetric and spec.per != "block" and (spec.group_size or columns) % 32 == 0
    return _SAME_GRID.get(spec.format) if fits else None


def blocks(coded: CodedMatrix, spec: Spec) -> Tensor:
    """Pack a matrix's codes and scales into llama.cpp's blocks: uint8 [rows, bytes]."""
    rows, columns = coded.codes.shape
    name, count = type_name(spec, columns), columns // (SUPER_BLOCK if spec.grid.max_subscale else 32)
    assert name
    scale = coded.scale.expand(rows, -1).repeat_interleave(max(count // coded.scale.shape[-1], 1), 1)
    fields, offset = to_fields(coded.codes, spec).view(rows, count, -1), coded.zero_point
    offset = None if offset is None else offset.reshape(rows, count, -1)
    return torch.cat(_PACKERS[name](fields, scale.reshape(rows, count, -1), offset), -1).flatten(1)


def _spread(fields: Tensor, bits: int, stride: int) -> Tensor:
    """Pack the low `bits` of each field. A byte holds fields that are `stride` apart, the earliest lowest."""
    parts = (fields & 2**bits - 1).unflatten(-1, (-1, 8 // bits, stride)).unbind(-2)
    return reduce(torch.bitwise_or, (part << index * bits for index, part in enumerate(parts))).flatten(-2)


def _half(values: Tensor) -> Tensor:
    return values.half().view(torch.uint8)


def _in_units(values: Tensor, shift: int = 0) -> tuple[Tensor, Tensor]:
    """Return a super-block's float16 unit, and each value as a count of that unit, plus `shift`.

    The unit is the values' greatest common divisor.
    """
    whole = (values.double() / SMALLEST_SCALE).long()
    unit = reduce(torch.gcd, whole.abs().split(1, -1)).clamp(min=1)
    return _half(unit.double() * SMALLEST_SCALE), (whole // unit + shift).to(torch.uint8)


def _six_bit_pairs(scale: Tensor, offset: Tensor) -> list[Tensor]:
    """Pack the 6-bit scales and offsets of Q4_K and Q5_K.

    The last four of each keep their top bits in the bytes of the first four.
    """
    (unit, scales), (offset_unit, offsets) = _in_units(scale), _in_units(offset)
    firsts = [each[..., :4] | each[..., 4:] >> 4 << 6 for each in (scales, offsets)]
    return [unit, offset_unit, *firsts, scales[..., 4:] & 15 | offsets[..., 4:] << 4]


def _q2_k(fields: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
    (unit, scales), (offset_unit, offsets) = _in_units(scale), _in_units(offset)
    return [scales | offsets << 4, _spread(fields, 2, 32), unit, offset_unit]


def _q3_k(fields: Tensor, scale: Tensor, _: None) -> list[Tensor]:
    unit, scales = _in_units(scale, 32)
    return [
        _spread(fields >> 2, 1, 32),
        _spread(fields, 2, 32),
        _spread(scales, 4, 8),
        _spread(scales >> 4, 2, 4),
        unit,
    ]


def _q6_k(fields: Tensor, scale: Tensor, _: None) -> list[Tensor]:
    unit, scales = _in_units(scale)
    return [_spread(fields, 4, 64), _spread(fields >> 4, 2, 32), scales, unit]


def _iq4_xs(fields: Tensor, scale: Tensor, _: None) -> list[Tensor]:
    unit, scales = _in_units(scale, 32)
    return [unit, _spread(scales >> 4, 2, 1), _spread(scales, 4, 1), _spread(fields, 4, 16)]


_PACKERS: dict[str, Callable[[Tensor, Tensor, Any], list[Tensor]]] = {
    "Q4_0": lambda q, scale, _: [_half(scale), _spread(q, 4, 16)],
    "Q4_1": lambda q, scale, offset: [_half(scale), _half(-offset), _spread(q, 4, 16)],
    "Q5_0": lambda q, scale, _: [_half(scale), _spread(q >> 4, 1, 1), _spread(q, 4, 16)],
    "Q5_1": lambda q, scale, offset: [_half(scale), _half(-offset), _spread(q >> 4, 1, 1), _spread(q, 4, 16)],
    "Q8_0": lambda q, scale, _: [_half(scale), q ^ 128],
    "MXFP4": lambda q, scale, _: [exponent_bytes(scale), _spread(q, 4, 16)],
    "IQ4_NL": lambda q, scale, _: [_half(scale), _spread(q, 4, 16)],
    "IQ4_XS": _iq4_xs,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda q, scale, offset: [*_six_bit_pairs(scale, offset), _spread(q, 4, 32)],
    "Q5_K": lambda q, scale, offset: [*_six_bit_pairs(scale, offset), _spread(q >> 4, 1, 32), _spread(q, 4, 32)],
    "Q6_K": _q6_k,
}

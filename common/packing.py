"""Codes as bits. The layout is that of compressed-tensors: a little-endian stream along the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import Spec

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def to_fields(codes: Tensor, spec: Spec, zero_point: Tensor | None = None) -> Tensor:
    """Each code as the unsigned number that stores it. `zero_point` has the shape of the codes, or broadcasts."""
    if spec.is_integer:
        return ((codes if zero_point is None else codes + zero_point) - spec.grid.lowest).to(torch.uint8)
    codes = codes + 0.0  # one spelling of zero: -0.0 + 0.0 is 0.0
    if spec.grid.bits == 8:
        return codes.to(torch.float8_e4m3fn).view(torch.uint8)
    magnitude = torch.bucketize(codes.abs().contiguous(), codes.new_tensor(E2M1_MAGNITUDES), out_int32=True)
    return (magnitude + 8 * (codes < 0)).to(torch.uint8)


def from_fields(fields: Tensor, spec: Spec, zero_point: Tensor | None = None) -> Tensor:
    if spec.is_integer:
        codes = fields.float() + spec.grid.lowest
        return codes if zero_point is None else codes - zero_point
    if spec.grid.bits == 8:
        return fields.view(torch.float8_e4m3fn).float()
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=fields.device)
    return torch.cat([magnitudes, -magnitudes])[fields.int()]


def packed_width(columns: int, bits: int) -> int:
    return -(-columns * bits // 32)


def pack(fields: Tensor, bits: int) -> Tensor:
    """uint8 fields [..., K] as int32 words [..., ceil(K * bits / 32)]."""
    columns = fields.shape[-1]
    per_run, run_bytes = _run(bits)
    runs = F.pad(fields, (0, -columns % 32)).unflatten(-1, (-1, per_run))
    joined = torch.zeros(runs.shape[:-1], dtype=torch.int32 if run_bytes > 1 else torch.uint8, device=fields.device)
    for index in range(per_run):
        joined |= runs[..., index].to(joined.dtype) << index * bits
    stream = joined[..., None].view(torch.uint8)[..., :run_bytes].flatten(-2).contiguous()
    return stream.view(torch.int32)[..., : packed_width(columns, bits)].contiguous()


def unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    per_run, run_bytes = _run(bits)
    joined = words.contiguous().view(torch.uint8)
    if run_bytes > 1:
        runs = F.pad(joined, (0, -joined.shape[-1] % run_bytes)).unflatten(-1, (-1, run_bytes))
        joined = F.pad(runs, (0, 4 - run_bytes)).view(torch.int32)[..., 0]
    fields = torch.stack([(joined >> index * bits) & (2**bits - 1) for index in range(per_run)], dim=-1)
    return fields.to(torch.uint8).flatten(-2)[..., :columns]


def _run(bits: int) -> tuple[int, int]:
    """The fewest fields that fill whole bytes, and how many bytes they fill."""
    return (8, 3) if bits == 3 else (8 // bits, 1)

"""Matrix products that are quick on every device.

A CPU without bfloat16 instructions multiplies bfloat16 matrices 10 to 50 times more slowly than float32 ones. There the
factors are widened and the result is rounded, which is the arithmetic of the instructions that it lacks.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU = torch.cpu.get_capabilities()
CPU_LACKS_BF16 = not any(_CPU.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def widened(tensor: Tensor) -> Tensor:
    """The same numbers, in the dtype to multiply them in."""
    return tensor.float() if CPU_LACKS_BF16 and tensor.is_cpu else tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(widened(x), widened(weight), None if bias is None else widened(bias)).to(x.dtype)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """From [rows, heads, length, width] to [rows, length, heads, width].

    The CPU kernel skips the future only in tiles of 512 keys, so on short rows half of its work is masked away.
    """
    attend, length = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True), query.shape[2]
    if not 256 < length <= 512:
        return attend(query, key, value, is_causal=True).transpose(1, 2).contiguous()
    future, end, parts = query.new_full((length, length), -torch.inf).triu(1), 0, []
    for queries in query.chunk(4, 2):
        start, end = end, end + queries.shape[2]
        parts.append(attend(queries, key[:, :, :end], value[:, :, :end], future[start:end, :end]).transpose(1, 2))
    return torch.cat(parts, 1)

"""Kernels for causal attention within the documents of one packed sequence. Tensors are [tokens, heads, width].

`attend_by_kernel` uses the device's flash attention, which covers the usual case. `attend_in_pieces` covers all else,
such as soft caps and attention sinks, with a few queries at a time. Whatever loops over the documents is a custom
operator, so that the compiler does not unroll the loop.
"""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ..system.device import kind_of
from .matmul import upcast

_QUERIES_PER_PIECE = {"cpu": 64, "accelerator": 1024}
# torch 2.11 has no such argument, and lets query heads share keys without being asked.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Boundaries(NamedTuple):
    """Says where each document starts and the last one ends (flash attention's `cu_seqlens`).

    transformers hands this down to each attention module, as `documents`.
    """

    on_host: Tensor
    on_device: Tensor
    longest: int  # at least the longest document's length


# Flash attention


def attend_by_kernel(
    query: Tensor, key: Tensor, value: Tensor, bounds: Boundaries, scale: float, window: int | None
) -> Tensor | None:
    """Attend with the device's own kernel. Returns None where the device has none for this case."""
    width = query.shape[-1]
    if width != value.shape[-1]:
        return None
    if query.is_cpu and not window:
        output, _ = _attend_on_cpu(upcast(query), upcast(key), upcast(value), bounds.on_host, scale)
        return output.to(query.dtype)
    if not (query.is_cuda and query.dtype == torch.bfloat16 and width in range(8, 257, 8)):
        return None
    sizes = (bounds.on_device, bounds.on_device, bounds.longest, bounds.longest)
    reach = window - 1 if window else -1
    attended: Any = varlen_attn(query, key, value, *sizes, scale=scale, window_size=(reach, 0), **_GQA)
    return attended


def _for_each_document(kernel: Any, tensors: list[Tensor], bounds: Tensor, scale: float) -> list[Tensor]:
    """Call a causal kernel on each document, as [1, heads, tokens, ...], and join each of its results again."""
    results = []
    for start, end in pairwise(bounds.tolist()):
        parts = [tensor[None, start:end].transpose(1, 2) for tensor in tensors]
        results.append([result[0].transpose(0, 1) for result in kernel(*parts, 0.0, True, scale=scale)])
    return [torch.cat(parts).contiguous() for parts in zip(*results, strict=True)]


@torch.library.custom_op("nanoqat::attend_on_cpu", mutates_args=())
def _attend_on_cpu(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> list[Tensor]:
    """Return the output, and the logsumexp of each softmax, which the backward pass needs."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return _for_each_document(kernel, [query, key, value], bounds, scale)


@torch.library.custom_op("nanoqat::attend_on_cpu_backward", mutates_args=())
def _cpu_gradients(tensors: list[Tensor], bounds: Tensor, scale: float) -> list[Tensor]:
    """Return the gradients of query, key and value from [grad, query, key, value, output, logsumexp]."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return _for_each_document(kernel, tensors, bounds, scale)


def _save_for_cpu_backward(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    query, key, value, bounds, scale = inputs
    ctx.save_for_backward(query, key, value, *output, bounds)
    ctx.scale = scale


def _cpu_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *tensors, bounds = ctx.saved_tensors
    return *_cpu_gradients([grads[0], *tensors], bounds, ctx.scale), None, None


_attend_on_cpu.register_autograd(_cpu_backward, setup_context=_save_for_cpu_backward)
_attend_on_cpu.register_fake(lambda q, *_: [q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)])
_cpu_gradients.register_fake(lambda tensors, *_: [tensor.new_empty(tensor.shape) for tensor in tensors[1:4]])


# A few queries at a time


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """Copy [tokens, heads, width] to float32 [key heads, tokens, the heads that share one, width]."""
    regrouped = tensor.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return regrouped.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _by_token(tensor: Tensor, like: Tensor) -> Tensor:
    """Undo `_by_key_head`, into the dtype of `like`."""
    return like.new_empty(tensor.transpose(0, 1).shape).copy_(tensor.transpose(0, 1)).flatten(1, -2)


def _pieces(query: Tensor, key: Tensor, sinks: Any, bounds: Tensor, window: Any, cap: Any) -> Iterator[tuple]:
    """Yield a slice of queries, the slice of keys in their reach, the tanh of a soft cap, and the softmax weights.

    The last two are [key heads, queries * the heads that share a key head, keys].
    """
    size = min(_QUERIES_PER_PIECE[kind_of(query.device)], query.shape[1])
    future = query.new_full((size, size), -torch.inf).triu(1)[:, None]
    past = query.new_full((size, size), -torch.inf).tril(-1)[:, None]
    for begin, end in pairwise(bounds.tolist()):
        for start in range(begin, end, size):
            count = min(size, end - start)
            earliest = start + 1 - window if window else -size  # the first key in the first query's window
            queries = slice(start, start + count)
            keys = slice(max(begin, earliest), start + count)

            scores = query[:, queries].flatten(1, 2) @ key[:, keys].mT
            tanh = None
            if cap:
                tanh = scores.div_(cap).tanh_()
                scores = tanh * cap
            scores = scores.unflatten(1, (count, -1))
            scores[..., -count:] += future[:count, :, :count]
            edge = earliest + count - keys.start  # this many keys are outside the window of some of these queries
            if edge > 0:
                scores[..., :edge] += past[:count, :, count - edge : count]

            weights = scores.softmax(-1)
            if sinks is not None:
                weights *= (scores.logsumexp(-1) - sinks.view(len(query), 1, -1)).sigmoid()[..., None]
            yield queries, keys, tanh, weights.flatten(1, 2)


@torch.library.custom_op("nanoqat::attend_in_pieces", mutates_args=())
def attend_in_pieces(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    """Attend with plain matrix products, in float32, so that only a few queries' scores exist at a time."""
    q, k, v = (_by_key_head(tensor, key.shape[1]) for tensor in (query, key, value))
    output = q.new_empty(*q.shape[:-1], v.shape[-1])
    for queries, keys, _, weights in _pieces(q.mul_(scale), k[:, :, 0], sinks, bounds, window, cap):
        output[:, queries] = (weights @ v[:, keys, 0]).view_as(output[:, queries])
    return _by_token(output, query)


@torch.library.custom_op("nanoqat::attention_gradients", mutates_args=())
def _gradients_in_pieces(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> list[Tensor]:
    """Return the gradients of query, key and value, and of the sinks if there are any."""
    g, q, k, v = (_by_key_head(tensor, key.shape[1]) for tensor in (grad, query, key, value))
    q.mul_(scale)
    k = k[:, :, 0]
    v = v[:, :, 0]
    d_query = torch.empty_like(q)
    d_key = torch.zeros_like(k)
    d_value = torch.zeros_like(v)
    d_sinks = q.new_zeros(q.shape[0], q.shape[2])
    for queries, keys, tanh, weights in _pieces(q, k, sinks, bounds, window, cap):
        d_output = g[:, queries].flatten(1, 2)
        d_value[:, keys].baddbmm_(weights.mT, d_output)
        d_scores = torch._softmax_backward_data(d_output @ v[:, keys].mT, weights, -1, torch.float32)
        if sinks is not None:  # adding the same number to all scores and to the sink changes nothing
            d_sinks -= d_scores.sum(-1).unflatten(1, (-1, q.shape[2])).sum(1)
        if cap:
            d_scores = d_scores * (1 - tanh.square())
        d_query[:, queries] = (d_scores @ k[:, keys]).view_as(q[:, queries])
        d_key[:, keys].baddbmm_(d_scores.mT, q[:, queries].flatten(1, 2))
    gradients = [_by_token(d_query.mul_(scale), query), _by_token(d_key, key), _by_token(d_value, value)]
    if sinks is not None:
        gradients.append(d_sinks.flatten().to(sinks.dtype))
    return gradients


def _save_for_backward_in_pieces(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward_in_pieces(ctx: Any, grad: Tensor) -> tuple:
    d_query, d_key, d_value, *d_sinks = _gradients_in_pieces(grad, *ctx.saved_tensors, *ctx.settings)
    return d_query, d_key, d_value, d_sinks[0] if d_sinks else None, None, None, None, None


attend_in_pieces.register_autograd(_backward_in_pieces, setup_context=_save_for_backward_in_pieces)
attend_in_pieces.register_fake(lambda query, _, value, *rest: query.new_empty(*query.shape[:2], value.shape[2]))
_gradients_in_pieces.register_fake(lambda _, *inputs: [x.new_empty(x.shape) for x in inputs[:4] if x is not None])

"""Attention within each document of one long row, by its boundaries and without a mask; and quantized keys and values.

Devices have a kernel for the usual case. All else goes a few queries at a time, so memory grows as the row does.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..system.device import QUERIES_PER_PIECE, attend_by_kernel, is_widened, kind_of

_INTERFACE = "nanoqat"


class Boundaries(NamedTuple):
    """Where documents start, and the last one ends. transformers hands this down to attention as `documents`."""

    on_host: Tensor
    on_device: Tensor
    longest: int  # at least the longest document's length


def redirect(attention: Any) -> None:
    """Only this module changes. The model still builds the mask that its own implementation wants."""
    attention.own_config, attention.config = copy.copy(attention.config), copy.copy(attention.config)
    attention.config._attn_implementation_internal = _INTERFACE
    attention.quantize_kv = None


@contextmanager
def without_masks(config: Any) -> Iterator[None]:
    """In place of its mask, each layer gets the width of its sliding window, or None."""
    own, config._attn_implementation_internal = config._attn_implementation, _INTERFACE
    try:
        yield
    finally:
        config._attn_implementation_internal = own


def _run_attention(attention: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any) -> Any:
    mask = attention_mask  # some models pass it by that name
    if attention.quantize_kv:
        key, value = attention.quantize_kv(attention, key, value)
    if not (documents := more.pop("documents", None)):
        return _own_attention(attention, query, key, value, mask, **more)
    if more.get("position_bias") is not None or isinstance(mask, Tensor) or not attention.is_causal:
        raise NotImplementedError("This attention needs a mask.")  # the start-up probe then gives it one
    scale, cap, sinks = more.get("scaling") or query.shape[-1] ** -0.5, more.get("softcap"), more.get("s_aux")
    window = mask if mask and mask < documents.longest else None  # see `without_masks`
    query, key, value = (tensor.transpose(1, 2).squeeze(0) for tensor in (query, key, value))  # [tokens, heads, width]
    output = attend_by_kernel(query, key, value, documents, scale, window) if cap is None and sinks is None else None
    if output is None:
        output = attend_in_pieces(query, key, value, sinks, documents.on_host, scale, window, cap)
    return output[None], None


def _own_attention(attention: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **more: Any) -> Any:
    eager = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
    attend = AttentionInterface().get_interface(name := attention.own_config._attn_implementation, eager)
    if name == "sdpa" and is_widened(query):
        mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        return attend(attention, query.float(), key.float(), value.float(), mask, **more)[0].to(query.dtype), None
    if name in ("sdpa", "eager"):
        return attend(attention, query, key, value, mask, **more)
    redirected, attention.config = attention.config, attention.own_config  # other kernels look their name up there
    try:
        return attend(attention, query, key, value, mask, **more)
    finally:
        attention.config = redirected


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, width] as float32 [key heads, tokens, the heads that share one, width]."""
    regrouped = tensor.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return regrouped.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _by_token(tensor: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(tensor.transpose(0, 1).shape).copy_(tensor.transpose(0, 1)).flatten(1, -2)


def _pieces(query: Tensor, key: Tensor, sinks: Any, bounds: Tensor, window: Any, cap: Any) -> Iterator[tuple]:
    """A few queries, the keys in their reach, their scores and their weights [key heads, queries * group, keys]."""
    size = min(QUERIES_PER_PIECE[kind_of(query.device)], query.shape[1])
    future = query.new_full((size, size), -torch.inf).triu(1)[:, None]
    past = query.new_full((size, size), -torch.inf).tril(-1)[:, None]
    for begin, end in pairwise(bounds.tolist()):
        for start in range(begin, end, size):
            count, reach = min(size, end - start), start + 1 - window if window else -size
            rows, keys = slice(start, start + count), slice(max(begin, reach), start + count)
            scores = query[:, rows].flatten(1, 2) @ key[:, keys].mT
            capped = scores.div_(cap).tanh_() if cap else None
            scores = (scores * cap if cap else scores).unflatten(1, (count, -1))
            scores[..., -count:] += future[:count, :, :count]
            if (edge := reach + count - keys.start) > 0:
                scores[..., :edge] += past[:count, :, count - edge : count]
            weights = scores.softmax(-1)
            if sinks is not None:
                weights *= (scores.logsumexp(-1) - sinks.view(len(query), 1, -1)).sigmoid()[..., None]
            yield rows, keys, capped, weights.flatten(1, 2)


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
    """An operator, so that the compiler does not look at the loop. Tensors are [tokens, heads, width]."""
    q, k, v = (_by_key_head(tensor, key.shape[1]) for tensor in (query, key, value))
    output = q.new_empty(*q.shape[:-1], v.shape[-1])
    for rows, keys, _, weights in _pieces(q.mul_(scale), k[:, :, 0], sinks, bounds, window, cap):
        output[:, rows] = (weights @ v[:, keys, 0]).view_as(output[:, rows])
    return _by_token(output, query)


@torch.library.custom_op("nanoqat::attention_gradients", mutates_args=())
def _gradients(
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
    g, q, k, v = (_by_key_head(tensor, key.shape[1]) for tensor in (grad, query, key, value))
    q, k, v = q.mul_(scale), k[:, :, 0], v[:, :, 0]
    d_query, d_key, d_value, d_sinks = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v), 0 * q[:, 0, :, 0]
    for rows, keys, capped, weights in _pieces(q, k, sinks, bounds, window, cap):
        d_value[:, keys].baddbmm_(weights.mT, g[:, rows].flatten(1, 2))
        d_scores = torch._softmax_backward_data(g[:, rows].flatten(1, 2) @ v[:, keys].mT, weights, -1, torch.float32)
        if sinks is not None:  # adding the same to all scores and the sink changes nothing
            d_sinks -= d_scores.sum(-1).unflatten(1, (-1, q.shape[2])).sum(1)
        d_scores = d_scores * (1 - capped.square()) if cap else d_scores
        d_query[:, rows] = (d_scores @ k[:, keys]).view_as(q[:, rows])
        d_key[:, keys].baddbmm_(d_scores.mT, q[:, rows].flatten(1, 2))
    found = [_by_token(d_query.mul_(scale), query), _by_token(d_key, key), _by_token(d_value, value)]
    return found + ([] if sinks is None else [d_sinks.flatten().to(sinks.dtype)])


def _keep_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple:
    return (*_gradients(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5)[:8]


attend_in_pieces.register_autograd(_backward, setup_context=_keep_for_backward)
attend_in_pieces.register_fake(lambda query, _, value, *rest: query.new_empty(*query.shape[:2], value.shape[2]))
_gradients.register_fake(lambda _, *given: [each.new_empty(each.shape) for each in given[:4] if each is not None])
AttentionInterface.register(_INTERFACE, _run_attention)
AttentionMaskInterface.register(_INTERFACE, lambda local_size=None, **_: local_size)

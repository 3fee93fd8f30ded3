"""Our entry in transformers' attention interface. It does two things that the model's own attention cannot.

It fake-quantizes keys and values. And it attends within each document of one long packed sequence by the documents'
boundaries, with no mask (variable-length or "varlen" attention), so memory grows only linearly with the length.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .attention_kernels import attend_by_kernel, attend_in_pieces
from .matmul import needs_upcast

_INTERFACE = "nanoqat"


def redirect_attention(attention: Any) -> None:
    """Make one attention module call `_attend`. The model still builds the mask that its own implementation wants."""
    attention.own_config = copy.copy(attention.config)
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation_internal = _INTERFACE
    attention.quantize_kv = None


@contextmanager
def without_masks(config: Any) -> Iterator[None]:
    """Stop the model from building masks. In place of its mask, a layer gets its sliding window's width, or None."""
    own_implementation = config._attn_implementation
    config._attn_implementation_internal = _INTERFACE
    try:
        yield
    finally:
        config._attn_implementation_internal = own_implementation


def _attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    mask = attention_mask  # some models pass it by that name
    if attention.quantize_kv:
        key, value = attention.quantize_kv(attention, key, value)
    documents = kwargs.pop("documents", None)
    if not documents:
        return _own_attention(attention, query, key, value, mask, **kwargs)
    if kwargs.get("position_bias") is not None or isinstance(mask, Tensor) or not attention.is_causal:
        raise NotImplementedError("This attention needs a mask.")  # the start-up probe then gives it one

    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    soft_cap = kwargs.get("softcap")
    sinks = kwargs.get("s_aux")
    window = mask if mask and mask < documents.longest else None  # see `without_masks`
    query, key, value = (tensor.transpose(1, 2).squeeze(0) for tensor in (query, key, value))  # [tokens, heads, width]
    output = None
    if soft_cap is None and sinks is None:
        output = attend_by_kernel(query, key, value, documents, scale, window)
    if output is None:
        output = attend_in_pieces(query, key, value, sinks, documents.on_host, scale, window, soft_cap)
    return output[None], None


def _own_attention(attention: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    """Call the implementation that the module had before it was redirected."""
    name = attention.own_config._attn_implementation
    eager = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
    attend = AttentionInterface().get_interface(name, eager)
    if name == "sdpa" and needs_upcast(query):
        if mask is not None and mask.is_floating_point():
            mask = mask.float()
        output = attend(attention, query.float(), key.float(), value.float(), mask, **kwargs)[0]
        return output.to(query.dtype), None
    if name in ("sdpa", "eager"):
        return attend(attention, query, key, value, mask, **kwargs)
    redirected_config = attention.config
    attention.config = attention.own_config  # the other kernels look their name up there
    try:
        return attend(attention, query, key, value, mask, **kwargs)
    finally:
        attention.config = redirected_config


AttentionInterface.register(_INTERFACE, _attend)
AttentionMaskInterface.register(_INTERFACE, lambda local_size=None, **_: local_size)

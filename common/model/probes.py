"""Probes at start-up, which find out which fast paths give a model's own results.

Packing, chunked logits and variable-length attention can each be silently wrong on an architecture that nobody has
tried. So each is compared with the model's own forward pass on a few random tokens, and is turned off if it differs.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ..system.device import upload
from ..system.errors import UserError, first_line
from ..system.ranks import gather
from .architecture import find_attention
from .batch import Document, make_batch
from .language_model import LanguageModel
from .projection import Projection
from .special_layers import TiedHead


@torch.no_grad()
def choose_fast_paths(model: LanguageModel, packing: bool, attn_implementation: str | None) -> None:
    """Set the model's switches for the fast paths. Every rank must call this, and all reach the same answers."""
    vocabulary = model.model.config.get_text_config().vocab_size
    documents = [Document(ids, ids) for ids in np.random.RandomState(0).randint(vocabulary, size=(3, 6))]
    with refusing_if_it_fails(model.model, "does not run on text alone"):
        model.transformers_forward(input_ids=upload(documents[0].ids)[None], use_cache=False)

    # Coarse activations would magnify the rounding noise of another kernel until it passed for a leak.
    with _unquantized_activations(model):
        _probe(model, documents, packing, attn_implementation)
    model.reshard()


def _probe(model: LanguageModel, documents: list[Document], packing: bool, attn_implementation: str | None) -> None:
    model.takes_positions = model.takes_positions and _counts_positions_from_zero(model, documents[0])
    model.can_pack = model.takes_positions
    model.chunks_logits = model.chunks_logits and _head_gives_the_logits(model, documents[0])
    if model.can_pack and not attn_implementation and may_use_varlen_attention(model.model):
        model.uses_varlen = _varlen_attention_works(model, *documents)
    if packing and not model.uses_varlen:
        model.can_pack = model.can_pack and _keeps_documents_apart(model, *documents)


@contextmanager
def _unquantized_activations(model: LanguageModel) -> Iterator[None]:
    quantizers = [(layer, "input_spec") for layer in model.layers.values()]
    quantizers += [(model.model.get_submodule(name), "quantize_kv") for name in model.plan.kv]
    with ExitStack() as undo:
        for module, attribute in quantizers:
            undo.callback(setattr, module, attribute, getattr(module, attribute))
            setattr(module, attribute, None)
        yield


@contextmanager
def refusing_if_it_fails(model: Any, problem: str) -> Iterator[None]:
    """Turn the failure of a first forward pass into a UserError.

    Some models need a picture, and some use their layers in ways that a Projection does not support.
    """
    try:
        yield
    except (torch.OutOfMemoryError, UserError):
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError, AssertionError, StopIteration) as error:
        raise UserError(f"{type(model).__name__} {problem} ({first_line(error)}). Use another model.") from None


def may_use_varlen_attention(model: Any) -> bool:
    """Return whether a transformers model's config allows our attention.

    It must not have attention dropout, or attention in chunks of thousands of tokens, which a short probe would miss.
    """
    settings = model.config.get_text_config().to_dict()
    is_unusual = any(value for key, value in settings.items() if re.search("att.*(drop|chunk)", key))
    return model._supports_attention_backend and bool(find_attention(model)) and not is_unusual


def _on_any_rank(condition: Any) -> bool:
    return any(gather(bool(condition)))


def _counts_positions_from_zero(model: LanguageModel, document: Document) -> bool:
    """Return whether position ids 0, 1, 2, ... give the logits that the model gives without position ids."""
    ids = upload(document.ids)[None]
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    expected = model.transformers_forward(input_ids=ids, use_cache=False).logits
    found = model.transformers_forward(input_ids=ids, use_cache=False, position_ids=positions).logits
    return not _on_any_rank((found - expected).norm() > 0.01 * expected.norm())


def _head_gives_the_logits(model: LanguageModel, document: Document) -> bool:
    """Return whether the head and its LogitTransform are all that lies between the decoder and the logits."""
    widths: list[int] = []
    decoder, head = model.decoder_and_head
    with decoder.register_forward_hook(lambda _, __, output: widths.append(output[0].shape[-1])):
        expected = model.transformers_forward(input_ids=upload(document.ids)[None], use_cache=False).logits[0]
    if [expected.shape[-1], *widths] != list(_unpacked_shape(head)):
        return False
    difference = model(make_batch([[document]])).logits() - expected
    tolerance = (2 * torch.finfo(expected.dtype).eps + 1e-5) * (expected.abs() + expected.abs().mean())
    return not _on_any_rank((difference.abs() > tolerance).any())


def _unpacked_shape(head: Any) -> tuple[int, ...]:
    layer = head.embedding if isinstance(head, TiedHead) else head
    return layer.shape if isinstance(layer, Projection) else layer.weight.shape


def _varlen_attention_works(model: LanguageModel, first: Document, other: Document, last: Document) -> bool:
    """Return whether, with our attention, a packed document gets the hidden states that it gets alone."""
    expected = model(make_batch([[last]])).hidden.float()
    model.uses_varlen = True
    try:
        packed = model(make_batch([[first, last]])).hidden[len(first.ids) :].float()
    except Exception:  # a model may compute with its mask, and an old GPU lacks the kernel
        return False
    if _on_any_rank((packed - expected).norm() > 0.2 * expected.norm()):
        return False
    return _keeps_documents_apart(model, first, other, last)


def _keeps_documents_apart(model: LanguageModel, first: Document, other: Document, last: Document) -> bool:
    """Return whether a packed document is blind to the one before it.

    It replaces `first` by `other`, and compares the effect on `last` when they are packed and when they are one text.
    """
    joined = [np.concatenate([start.ids, last.ids]) for start in (first, other)]
    sequences = [[first, last], [other, last], *([Document(ids, ids)] for ids in joined)]
    hidden = model(make_batch(sequences)).hidden.view(4, len(joined[0]), -1)[:, len(first.ids) :].float()
    leak = (hidden[0] - hidden[1]).norm()
    effect_of_context = (hidden[2] - hidden[3]).norm()
    # Experts multiply matrices whose shapes depend on all tokens, which adds rounding noise but no leak.
    has_experts = any(len(layer.shape) == 3 for layer in model.layers.values())
    tolerance = 0.05 if has_experts else 1e-3
    return not _on_any_rank(leak > effect_of_context * tolerance)

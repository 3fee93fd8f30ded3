"""Load a model into FSDP2 shards, and find out which fast paths give its own results."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from ..quant.plan import Plan, Reader
from ..system.device import device, upload
from ..system.errors import UserError, first_line
from ..system.ranks import gather, together, world_size
from ..system.shards import allocate, device_mesh, fill, sharded_like_fsdp
from .architecture import find_attention, find_blocks, unique_tensors
from .batch import Document, make_batch
from .installing import install
from .language_model import LanguageModel
from .projection import TRAINING_ONLY, Projection, TiedHead

_FLOATS_ONLY = torch.__version__ < "2.13"


@dataclass(frozen=True)
class Placement:
    shard_size: int = 0  # ranks per copy of the model; 0 is all
    cpu_offload: bool = False
    packing: bool = True  # whether a row may hold several documents
    model_max_length: int = 2048
    attn_implementation: str | None = None  # one that is asked for is used as it is


class Trained(NamedTuple):
    learn_scales: bool = True
    recompute_blocks: bool = False
    router_weight: float | None = None  # None is the model's own


def load_sharded(plain: Any, plan: Plan, read: Reader, how: Placement, trained: Trained | None = None) -> LanguageModel:
    """From a transformers model whose parameters are on the meta device. Without `trained` it is frozen."""
    layers = install(plain, plan, bool(trained and trained.learn_scales))
    for name, parameter in plain.named_parameters():
        is_ours = name.rpartition(".")[2] in TRAINING_ONLY
        if is_trained := bool(trained) and (is_ours or (parameter.requires_grad and not plan.adapter)):
            parameter.data = parameter.data.float()  # the master; FSDP2 casts it for each forward pass
        parameter.requires_grad_(is_trained)
    if trained and trained.recompute_blocks:
        plain.gradient_checkpointing_enable({"use_reentrant": False})
    # A recomputed block keeps its weights for a moment only, and a lone rank holds every master anyway.
    is_alone = world_size() == 1 and not how.cpu_offload
    for layer in layers.values():
        layer.keeps_weight = bool(trained and (trained.recompute_blocks or (is_alone and not plan.adapter)))

    model = LanguageModel(plain, layers, plan, how.model_max_length, trained.router_weight if trained else 0).eval()
    for buffer in plain.buffers():
        torch.utils.swap_tensors(buffer, buffer.to(device(), copy=True))
    _shard(model, how, is_alone)
    for parameter in plain.parameters():
        allocate(parameter, torch.device("cpu") if how.cpu_offload else device())
    model.tensors, model.aliases = unique_tensors(plain)
    together(lambda: fill(model.tensors, read))

    # Each fast path can be silently wrong on an architecture that nobody tried.
    vocabulary = plain.config.get_text_config().vocab_size
    documents = [Document(ids, ids) for ids in np.random.RandomState(0).randint(vocabulary, size=(3, 6))]
    with torch.no_grad(), refusing_if_it_fails(plain, "does not run on text alone"):
        model.own_forward(input_ids=upload(documents[0].ids)[None], use_cache=False)
    model.packs = model.takes_positions = model.takes_positions and _counts_positions_from_zero(model, documents[0])
    model.chunks_logits = model.chunks_logits and _head_gives_the_logits(model, documents[0])
    if model.packs and not how.attn_implementation and may_attend_by_boundaries(plain):
        model.by_boundaries = _attends_by_boundaries(model, *documents)
    if how.packing and not model.by_boundaries:
        model.packs = model.packs and _keeps_documents_apart(model, *documents)
    model.release()
    return model


@contextmanager
def refusing_if_it_fails(model: Any, problem: str) -> Iterator[None]:
    """Around a first forward pass. Some models need a picture, and some use their layers in ways that ours lack."""
    try:
        yield
    except (torch.OutOfMemoryError, UserError):
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError, AssertionError, StopIteration) as error:
        raise UserError(f"{type(model).__name__} {problem} ({first_line(error)}). Use another model.") from None


def _shard(model: LanguageModel, how: Placement, is_alone: bool) -> None:
    """Each block is an FSDP2 unit, and the root is one with all that is outside them."""
    # Inputs are left alone: casting would round the rotary tables, and wrap position ids for nothing.
    precision = MixedPrecisionPolicy(model.model.config.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": device_mesh(how.shard_size), "mp_policy": precision}
    options |= {"offload_policy": CPUOffloadPolicy(device().type != "cpu")} if how.cpu_offload else {}
    options["ignored_params"] = _keep_from_fsdp(model, options["mesh"], is_alone)
    model.units = [fully_shard(block, **options) for block in find_blocks(model.model)[1]]
    # The loss uses the head after the forward pass, so the root stays gathered until backward ends.
    model.units.append(fully_shard(model, reshard_after_forward=False, **options))
    register_fsdp_forward_method(model, "own_forward")
    for unit in model.units if world_size() > 1 else []:
        # Losses are already divided by the step's global token count, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def _keep_from_fsdp(model: LanguageModel, mesh: Any, is_alone: bool) -> set[Any]:
    """A projection gathers and casts these itself.

    On a lone rank FSDP2 would copy each weight for nothing, and before torch 2.13 it cannot hold integers.
    """
    kept = set()
    for layer in model.layers.values():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            is_own_weight = name == "weight" and layer.kind not in ("head", "embedding")
            if is_alone and is_own_weight and not parameter.requires_grad:
                kept.add(parameter)
            elif (is_alone and is_own_weight and layer.spec) or (_FLOATS_ONLY and not parameter.is_floating_point()):
                setattr(layer, name, sharded_like_fsdp(parameter, mesh))
                kept.add(getattr(layer, name))
    return kept


@torch.no_grad()
def _counts_positions_from_zero(model: LanguageModel, document: Document) -> bool:
    ids = upload(document.ids)[None]
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    own, told = (
        model.own_forward(input_ids=ids, use_cache=False, **more).logits for more in ({}, {"position_ids": positions})
    )
    return not any(gather(bool((told - own).norm() > 0.01 * own.norm())))


@torch.no_grad()
def _head_gives_the_logits(model: LanguageModel, document: Document) -> bool:
    widths: list[int] = []
    decoder, head = model.ends
    with decoder.register_forward_hook(lambda _, __, output: widths.append(output[0].shape[-1])):
        own = model.own_forward(input_ids=upload(document.ids)[None], use_cache=False).logits[0]
    if [own.shape[-1], *widths] != list(_shape_of(head)):
        return False
    difference = model(make_batch([[document]])).logits() - own
    tolerance = (2 * torch.finfo(own.dtype).eps + 1e-5) * (own.abs() + own.abs().mean())
    return not any(gather(bool((difference.abs() > tolerance).any())))


def _shape_of(head: Any) -> tuple[int, ...]:
    """A packed weight has another."""
    layer = head.tables[0] if isinstance(head, TiedHead) else head
    return layer.shape if isinstance(layer, Projection) else layer.weight.shape


def may_attend_by_boundaries(plain: Any) -> bool:
    """A short probe would not show dropout, or attention in chunks of thousands of tokens."""
    settings = plain.config.get_text_config().to_dict()
    is_unusual = any(value for key, value in settings.items() if re.search("att.*(drop|chunk)", key))
    return plain._supports_attention_backend and bool(find_attention(plain)) and not is_unusual


@torch.no_grad()
def _attends_by_boundaries(model: LanguageModel, first: Document, other: Document, last: Document) -> bool:
    own = model(make_batch([[last]])).hidden.float()
    model.by_boundaries = True
    try:
        packed = model(make_batch([[first, last]])).hidden[len(first.ids) :].float()
    except Exception:  # a model may compute with its mask, and an old GPU lacks the kernel
        return False
    is_own = not any(gather(bool((packed - own).norm() > 0.2 * own.norm())))
    return is_own and _keeps_documents_apart(model, first, other, last)


@torch.no_grad()
def _keeps_documents_apart(model: LanguageModel, first: Document, other: Document, last: Document) -> bool:
    """Compare what a change of the first document does to the last one when packed, and when they are one text."""
    joined = [np.concatenate([start.ids, last.ids]) for start in (first, other)]
    rows = [[first, last], [other, last], *([Document(ids, ids)] for ids in joined)]
    hidden = model(make_batch(rows)).hidden.view(4, len(joined[0]), -1)[:, len(first.ids) :].float()
    leak, context = (hidden[0] - hidden[1]).norm(), (hidden[2] - hidden[3]).norm()
    # Experts multiply matrices whose shapes depend on all tokens, which adds rounding noise but no leak.
    has_experts = any(len(layer.shape) == 3 for layer in model.layers.values())
    return not any(gather(bool(leak > context * (0.05 if has_experts else 1e-3))))

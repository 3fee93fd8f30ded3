"""Load weights straight into FSDP2 shards, and check the fast paths against the model's own forward pass."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import register_fsdp_forward_method

from .architecture import Site, empty_model, find_blocks, unique_tensors
from .batches import make_batch
from .flags import AllFlags
from .language_model import LanguageModel, transform_logits
from .plan import Plan
from .process import device, gather, say, stop_alone_if_requested, together
from .projection import TRAINING_ONLY
from .rows import Document
from .sharding import allocate, fill, shard
from .stored import Stored
from .surgery import install
from .weights import Reader

_say_once = cache(say)  # the teacher and the original are probed too


def load_sharded(
    config: Any, sites: dict[str, Site], plan: Plan, read: Reader, flags: AllFlags, training: bool = False
) -> LanguageModel:
    plain = empty_model(config, config.dtype, flags)
    layers = install(plain, sites, plan, learn_scales=training and flags.scale_learning_rate > 0)
    for name, parameter in plain.named_parameters():
        is_ours = name.rpartition(".")[2] in TRAINING_ONLY
        trained = training and (is_ours or (parameter.requires_grad and not plan.adapter))
        if trained:
            parameter.data = parameter.data.float()  # the master; FSDP2 casts it for each forward pass
        parameter.requires_grad_(trained)
    if training and flags.gradient_checkpointing:
        plain.gradient_checkpointing_enable({"use_reentrant": False})

    model = LanguageModel(plain, layers).eval()
    model.units = shard(model, find_blocks(plain)[1], config.dtype, flags)
    register_fsdp_forward_method(model, "own_forward")
    for parameter in plain.parameters():
        allocate(parameter, torch.device("cpu") if flags.cpu_offload else device())
    for buffer in plain.buffers():
        buffer.data = buffer.to(device())
    model.tensors, model.aliases = unique_tensors(plain)

    def read_unless_stopped(name: str) -> Tensor:
        stop_alone_if_requested()
        return read(name)

    together(lambda: fill(model.tensors, read_unless_stopped))

    # Both fast paths can be silently wrong on an architecture that nobody tried.
    name, vocabulary = type(plain).__name__, config.get_text_config().vocab_size
    documents = [Document(ids, ids) for ids in np.random.RandomState(0).randint(vocabulary, size=(3, 6))]
    model.chunks_logits = model.chunks_logits and _head_gives_the_logits(model, documents[0])
    if not model.chunks_logits:
        _say_once(f"{name} computes its logits in a way of its own, so they are taken whole. That needs more memory.")
    if flags.packing and not (model.packs and _keeps_documents_apart(model, *documents)):
        model.packs = False
        _say_once(f"Packed documents would see each other in {name}, so each gets a padded row. That is slower.")
    model.release()
    return model


def load_frozen(stored: Stored, flags: AllFlags) -> LanguageModel:
    together(stored.check_files)
    return load_sharded(stored.config, stored.sites, stored.plan, stored.read, flags)


@torch.no_grad()
def _head_gives_the_logits(model: LanguageModel, document: Document) -> bool:
    widths: list[int] = []
    with model.model.get_decoder().register_forward_hook(lambda _, __, output: widths.append(output[0].shape[-1])):
        own = model.own_forward(input_ids=torch.from_numpy(document.ids).to(device())[None], use_cache=False).logits[0]
    if [own.shape[-1], *widths] != list(model.model.get_output_embeddings().weight.shape):
        return False
    output = model(make_batch([[document]]))
    difference = transform_logits(output.head.product(output.hidden), output.head.transform) - own
    tolerance = (2 * torch.finfo(own.dtype).eps + 1e-5) * (own.abs() + own.abs().mean())
    return not any(gather(bool((difference.abs() > tolerance).any())))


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

"""Load a model into FSDP2 shards, so that no rank ever holds all of it.

The model is built on the meta device, wrapped in FSDP2, and only then given memory and values, one tensor at a time.
Each block is an FSDP2 unit: its parameters are gathered and cast to the model's dtype just before it computes, and are
freed after it. So a weight is cast before it is fake-quantized, exactly as it is when it is saved.

A trained parameter is stored in float32 (the master weight). A frozen one stays in the model's dtype.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from ..quant.plan import Plan, Reader
from ..system.device import device
from ..system.ranks import together, world_size
from ..system.shards import allocate, device_mesh, fill, move_buffers, sharded_like_fsdp
from .architecture import find_blocks, unique_tensors
from .language_model import LanguageModel
from .prepare import prepare_model
from .probes import choose_fast_paths
from .projection import TRAINING_ONLY
from .streaming import load_streamed

_FSDP_SHARDS_ONLY_FLOATS = torch.__version__ < "2.13"


@dataclass(frozen=True)
class LoadOptions:
    shard_size: int = 0  # ranks per copy of the model; 0 is all of them
    cpu_offload: bool = False
    packing: bool = True  # whether a sequence may hold several documents
    model_max_length: int = 2048
    attn_implementation: str | None = None  # one that is asked for is used as it is
    streams_blocks: bool = False  # a frozen model then stays on disk: see streaming.py


class TrainOptions(NamedTuple):
    learn_scales: bool = True
    recomputed_blocks: int = 0  # how many have gradient checkpointing
    router_weight: float | None = None  # of the experts' load-balancing loss; None is the model's own


def load_sharded(
    empty_model: Any, plan: Plan, read: Reader, options: LoadOptions, training: TrainOptions | None = None
) -> LanguageModel:
    """Apply `plan` to a transformers model on the meta device, shard it, and fill the shards from `read`.

    Without `training`, the model is frozen.
    """
    if options.streams_blocks and not training:
        return load_streamed(
            empty_model, plan, read, options.model_max_length, options.packing, options.attn_implementation
        )

    # Put a Projection in place of each linear layer, and choose what is trained.
    layers = prepare_model(empty_model, plan, learn_scales=bool(training and training.learn_scales))
    is_only_rank = world_size() == 1 and not options.cpu_offload
    if training:
        _choose_trained_parameters(empty_model, plan)
        recomputed = _recompute_blocks(empty_model, training.recomputed_blocks)
        # Keeping the fake-quantized weights saves computing them twice. That is affordable where a recomputed block
        # keeps them for a moment only, and where a single rank holds every master weight anyway.
        for layer in layers.values():
            layer.keeps_weight_for_backward = layer in recomputed or (is_only_rank and not plan.adapter)
    else:
        empty_model.requires_grad_(False)
    router_weight = training.router_weight if training else 0
    model = LanguageModel(empty_model, layers, plan, options.model_max_length, router_weight).eval()

    # Shard the parameters while they take no memory. Buffers stay whole on every rank.
    move_buffers(model)
    _wrap_in_fsdp(model, options, is_only_rank)

    # Allocate this rank's shards, and read their values.
    for parameter in model.parameters():
        allocate(parameter, torch.device("cpu") if options.cpu_offload else device())
    model.tensors, model.aliases = unique_tensors(model.model)
    together(lambda: fill(model.tensors, read))

    choose_fast_paths(model, options.packing, options.attn_implementation)
    return model


def _recompute_blocks(model: Any, count: int) -> set[torch.nn.Module]:
    """Have the backward pass compute the first `count` blocks again, and return the modules in those."""
    blocks: Any = find_blocks(model)[1]
    if count:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # its new name
        enable({"use_reentrant": False})
    for block in blocks[count:]:
        if hasattr(block, "gradient_checkpointing"):  # a model's own code may have only one switch for all blocks
            block.gradient_checkpointing = False
    return {module for block in blocks[:count] for module in block.modules()}


def _choose_trained_parameters(model: Any, plan: Plan) -> None:
    """Train the adapter if there is one, and else all weights. Learned scales are trained in either case."""
    for name, parameter in model.named_parameters():
        is_adapter_or_scale = name.rpartition(".")[2] in TRAINING_ONLY
        is_trained = is_adapter_or_scale or (parameter.requires_grad and not plan.adapter)
        if is_trained:
            parameter.data = parameter.data.float()  # the master weight
        parameter.requires_grad_(is_trained)


def _wrap_in_fsdp(model: LanguageModel, options: LoadOptions, is_only_rank: bool) -> None:
    """Make each block an FSDP2 unit. The root is one more unit, with all that is outside the blocks."""
    mesh = device_mesh(options.shard_size)  # with a --shard_size below the number of ranks, this is 2-D (HSDP)
    precision = MixedPrecisionPolicy(
        param_dtype=model.model.config.dtype,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # a cast would round the rotary embeddings
    )
    settings: dict[str, Any] = {"mesh": mesh, "mp_policy": precision}
    if options.cpu_offload:
        settings["offload_policy"] = CPUOffloadPolicy(pin_memory=device().type != "cpu")
    settings["ignored_params"] = _keep_from_fsdp(model, mesh, is_only_rank)

    _, blocks = find_blocks(model.model)
    model.fsdp_units = [fully_shard(block, **settings) for block in blocks]
    # The loss uses the head after the forward pass has returned, so the root stays gathered until backward ends.
    model.fsdp_units.append(fully_shard(model, reshard_after_forward=False, **settings))
    register_fsdp_forward_method(model, "transformers_forward")

    if world_size() > 1:
        # A loss is already divided by the step's token count on all ranks, so gradients are summed and not averaged.
        for unit in model.fsdp_units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)


def _keep_from_fsdp(model: LanguageModel, mesh: Any, is_only_rank: bool) -> set[Any]:
    """Return the parameters that FSDP2 must ignore. Their Projection gathers and casts them itself.

    On a single rank FSDP2 would copy each weight for nothing. And before torch 2.13 it cannot hold integers, which
    masks and packed codes are.
    """
    ignored = set()
    for layer in model.layers.values():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            needs_no_copy = is_only_rank and name == "weight" and layer.kind not in ("head", "embedding")
            is_unsupported = _FSDP_SHARDS_ONLY_FLOATS and not parameter.is_floating_point()
            if needs_no_copy and not parameter.requires_grad:
                ignored.add(parameter)
            elif (needs_no_copy and layer.spec) or is_unsupported:
                sharded = sharded_like_fsdp(parameter, mesh)
                setattr(layer, name, sharded)
                ignored.add(sharded)
    return ignored

"""Estimate the memory and the disk that a run needs, from the model's shapes alone."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..calibration.algorithms import algorithm_named
from ..calibration.output_hessian import output_hessian_bytes
from ..model.architecture import describe_layers, find_blocks, text_size
from ..model.probes import may_use_varlen_attention
from ..quant.plan import Plan
from ..system.device import LOGITS_PER_CHUNK
from ..system.files import existing_parent
from ..system.ranks import warn


@dataclass(frozen=True)
class MemoryOptions:
    """Each field means what the flag of its name means."""

    do_train: bool
    gradient_checkpointing: bool | None
    do_eval: bool = True
    scale_learning_rate: float = 5e-4
    calib_algorithm: str | None = None
    attn_implementation: str | None = None
    model_max_length: int = 2048
    cpu_offload: bool = False
    save_steps: int = 500
    save_total_limit: int = 2


class Workload(NamedTuple):
    shards: int  # the ranks that share one copy of the model
    batch_tokens: int  # in one rank's batch
    calibration_tokens: int  # on all ranks; 0 if nothing is calibrated
    steps: int
    device_kind: str


class Needs(NamedTuple):
    """All are in bytes, and the first five are one rank's memory."""

    memory: float
    shards: float  # weights, gradients and optimizer state
    working: float  # gathered blocks, activations and logits
    calibration: float
    on_host: float  # the activations that calibration keeps
    checkpoint: float
    disk: float  # at its fullest


def estimate(model: Any, teacher: Any, plan: Plan, options: MemoryOptions, work: Workload) -> Needs:
    """Estimate a run's needs. `model` and `teacher` are transformers models without weights."""
    config = model.config.get_text_config()
    itemsize = model.config.dtype.itemsize
    stack, blocks = find_blocks(model)
    layers = describe_layers(model)
    sizes = {name: math.prod(info.shape) for name, info in layers.items()}
    first_block = [info for name, info in layers.items() if name.startswith(f"{stack}.0.")]

    # Numbers of parameters.
    total = text_size(model)
    largest_block = max(sum(parameter.numel() for parameter in block.parameters()) for block in blocks)
    outside_blocks = total - sum(parameter.numel() for parameter in blocks.parameters())
    scales = sum(math.prod(spec.scale_shape(layers[name].shape)) for name, spec in plan.weights.items())
    adapter = plan.adapter_size(layers)
    trains_weights = options.do_train and not adapter
    trained = 0
    if options.do_train:
        trained = (adapter or total) + (scales if options.scale_learning_rate else 0)

    # The shards. A trained number is a float32 master, a gradient and two moments.
    stored: float = (total + scales) * itemsize + sum(sizes[name] for name in plan.masks)
    if plan.packed:
        stored -= sum(sizes[name] * (itemsize - spec.grid.bits / 8) for name, spec in plan.weights.items())
    frozen = stored - total * itemsize if trains_weights else stored
    of_teacher = text_size(teacher) * itemsize if teacher else 0
    of_original = total * itemsize if options.do_eval and not teacher else 0  # it is never there with the gradients
    shards = (frozen + 12 * trained + of_teacher + max(4 * trained, of_original)) / work.shards

    # The activations. Backward keeps each layer's input and output, and an expert sees its share of the tokens.
    experts_per_token = getattr(config, "num_experts_per_tok", 1)
    widths = [sum(info.shape[-2:]) * (experts_per_token if info.kind == "expert" else 1) for info in first_block]
    per_block = work.batch_tokens * itemsize * sum(widths)
    kept = per_block * len(blocks)
    if options.gradient_checkpointing:
        kept = work.batch_tokens * itemsize * config.hidden_size * len(blocks) + per_block
    elif work.shards == 1 and not adapter:
        kept += sum(sizes[name] for name in plan.weights) * itemsize  # a lone rank keeps its fake-quantized weights
    if not may_use_varlen_attention(model) or options.attn_implementation in ("eager", "sdpa"):
        squares = 1  # the mask
        if model.config._attn_implementation == "eager":  # which also keeps every head's weights
            squares += 3 * getattr(config, "num_attention_heads", 0)
        blocks_kept = 1 if options.gradient_checkpointing else len(blocks)
        kept += work.batch_tokens * options.model_max_length * itemsize * squares * blocks_kept

    gathered = (outside_blocks + 2 * largest_block) * itemsize * (2 if teacher or options.do_eval else 1)
    reducing = (outside_blocks + largest_block) * (itemsize + 4) if trains_weights else 0
    logits = 12 * min(work.batch_tokens * config.vocab_size, LOGITS_PER_CHUNK[work.device_kind])
    working = gathered + reducing + per_block + logits + (kept if options.do_train else 0)

    # Calibration. Reconstruction also measures output Hessians, and keeps the original's stream and two targets.
    reconstructs = algorithm_named(options.calib_algorithm).reconstructs
    calibration = 0
    if work.calibration_tokens:
        hessians = sum(math.prod(info.shape[:-2]) * info.shape[-1] ** 2 for info in first_block)
        largest_layer = max((math.prod(info.shape) for info in first_block), default=0)
        calibration = (outside_blocks + largest_block) * itemsize + 12 * hessians + 20 * largest_layer
        if reconstructs:
            calibration += sum(output_hessian_bytes(info.shape[0]) for info in first_block if info.kind != "expert")
    on_host = (4 if reconstructs else 1) * work.calibration_tokens / work.shards * config.hidden_size * itemsize

    # The disk holds the result, any fake-quantized copy of it, the calibrated start, and the checkpoints.
    checkpoint = 12 * trained + (0 if adapter else frozen)
    copies = 1 + bool(plan.weights and plan.is_plain_model) + bool(work.calibration_tokens)
    disk = stored * copies + checkpoint * _checkpoints_at_once(options, work.steps)
    return Needs(max(shards + working, calibration), shards, working, calibration, on_host, checkpoint, disk)


def _checkpoints_at_once(options: MemoryOptions, steps: int) -> int:
    """Count those that are kept, and the one being written. A signal or the clock can always ask for one."""
    if not options.do_train:
        return 0
    planned = max(steps // options.save_steps if options.save_steps else 0, 1)
    return min(planned, options.save_total_limit + 1) if options.save_total_limit else planned


def describe_needs(needs: Needs, options: MemoryOptions, shards: int) -> str:
    size = {name: f"{value / 1e9:.2f} GB" for name, value in needs._asdict().items()}
    where = " in host memory" if options.cpu_offload else ""
    checkpoint = f"; a checkpoint is {size['checkpoint']}" if options.do_train else ""
    return (
        f"Memory per rank: about {size['memory']} beyond the interpreter's own, with the model sharded over {shards} "
        "(--shard_size N shows it for N).\n"
        f"  {size['shards']} of shards{where} and {size['working']} to work in; {size['calibration']} to "
        f"calibrate, which also keeps {size['on_host']} of activations in host memory.\n"
        f"Disk: about {size['disk']}{checkpoint}."
    )


def warn_if_disk_is_short(needs: Needs, folder: Path) -> None:
    used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    needed = needs.disk - used
    free = shutil.disk_usage(existing_parent(folder)).free
    if needed > free:
        fix = "Free some space, lower --save_total_limit, or choose another --output_dir."
        warn(f"the disk of {folder} has {free / 1e9:.3g} GB free, and this run needs {needed / 1e9:.3g} GB. {fix}")

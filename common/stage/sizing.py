"""The memory and disk that a run needs, from the model's shapes alone."""

import math
import shutil
from typing import Any, NamedTuple

from ..calibration.algorithms import algorithm_named
from ..calibration.output_hessian import output_hessian_bytes
from ..model.architecture import describe_layers, find_blocks, text_size
from ..model.probes import may_use_varlen_attention
from ..quant.plan import Plan
from ..system.device import LOGITS_PER_CHUNK, device, kind_of
from ..system.files import existing_parent
from ..system.ranks import warn, world_size
from .flags import Settings
from .run import Run
from .settings import calibration_tokens


class Needs(NamedTuple):
    """In bytes. The first five are one rank's memory."""

    memory: float
    shards: float  # weights, gradients and optimizer state
    working: float  # gathered blocks, activations and logits
    calibration: float
    on_host: float  # the activations that calibration keeps
    checkpoint: float
    stage: float


def estimate(
    model: Any,
    plan: Plan,
    flags: Settings,
    ranks: int,
    tokens: int,
    teacher: Any,
    device_type: str,
    calibration_tokens: int,
) -> Needs:
    """`model` and `teacher` have no weights. `tokens` is what one rank's batch holds."""
    config, size = model.config.get_text_config(), 2 if flags.bf16 else 4
    (stack, blocks), sites = find_blocks(model), describe_layers(model)
    total, block = text_size(model), max(sum(p.numel() for p in block.parameters()) for block in blocks)
    outside = total - sum(parameter.numel() for parameter in blocks.parameters())
    count = {name: math.prod(site.shape) for name, site in sites.items()}

    scales = sum(math.prod(spec.scale_shape(sites[name].shape)) for name, spec in plan.weights.items())
    stored: float = total * size + scales * size + sum(count[name] for name in plan.masks)
    if plan.packed:
        stored -= sum(count[name] * (size - spec.grid.bits / 8) for name, spec in plan.weights.items())
    adapter = plan.adapter_size(sites)
    trained = ((adapter or total) + scales * (flags.scale_learning_rate > 0)) * flags.do_train
    frozen = stored - (total * size if trained and not adapter else 0)

    # A trained number is a float32 master, a gradient and two moments. The original, loaded to evaluate, takes the
    # place of the gradients unless it is there as the teacher.
    others = text_size(teacher) * size if teacher else 0
    shards: float = frozen + 12 * trained + others + max(4 * trained, total * size * (flags.do_eval and not teacher))
    shards /= flags.shard_size or ranks

    # Backward keeps each layer's input and output. An expert sees its share of the tokens.
    first = [site for name, site in sites.items() if name.startswith(f"{stack}.0.")]
    chosen = getattr(config, "num_experts_per_tok", 1)
    per_block = tokens * size * sum(sum(site.shape[-2:]) * (chosen if site.kind == "expert" else 1) for site in first)
    kept = per_block * len(blocks)
    if flags.gradient_checkpointing:
        kept = tokens * size * config.hidden_size * len(blocks) + per_block
    elif (flags.shard_size or ranks) == 1 and not adapter:
        kept += sum(count[name] for name in plan.weights) * size  # a lone rank keeps its served weights
    gathered = (outside + 2 * block) * size * (2 if teacher or flags.do_eval else 1)
    reducing = (outside + block) * (size + 4) if trained and not adapter else 0
    logits = min(tokens * config.vocab_size, LOGITS_PER_CHUNK[device_type]) * 12
    if not may_use_varlen_attention(model) or flags.attn_implementation in ("eager", "sdpa"):
        # A mask for each row. Eager attention also keeps every head's weights.
        heads = 3 * getattr(config, "num_attention_heads", 0) * (model.config._attn_implementation == "eager")
        kept += (
            tokens * flags.model_max_length * size * (1 + heads) * (1 if flags.gradient_checkpointing else len(blocks))
        )
    working = gathered + reducing + per_block + kept * flags.do_train + logits

    hessians = sum(math.prod(site.shape[:-2]) * site.shape[-1] ** 2 for site in first)
    largest = max((math.prod(site.shape) for site in first), default=0)
    # Reconstruction also measures output Hessians, and keeps the original's stream and two targets.
    reconstructs = algorithm_named(flags.calib_algorithm).reconstructs
    of_outputs = sum(output_hessian_bytes(site.shape[0]) for site in first if site.kind != "expert") * reconstructs
    calibration = ((outside + block) * size + 12 * hessians + 20 * largest + of_outputs) * bool(calibration_tokens)
    copies = 4 if reconstructs else 1
    on_host = copies * calibration_tokens / (flags.shard_size or ranks) * config.hidden_size * size
    checkpoint = 12 * trained + (0 if adapter else frozen)
    return Needs(max(shards + working, calibration), shards, working, calibration, on_host, checkpoint, stored)


def needs_of(run: Run) -> Needs:
    flags, teacher = run.flags, run.teacher.skeleton if run.teacher else None
    row = flags.row_length or (int(run.data.train.lengths.max()) if flags.dataset else flags.own_length)
    rows = flags.per_device_train_batch_size if flags.do_train else flags.per_device_eval_batch_size
    read = round(calibration_tokens(flags, run.data) / (1 - (flags.own_text_share or 0)))
    read = (read if run.calibration.reads_data(run.plan) else 1) if run.calibration else 0
    return estimate(run.input.skeleton, run.plan, flags, world_size(), rows * row, teacher, kind_of(device()), read)


def disk_bytes(run: Run) -> float:
    """At its fullest: the calibrated start, the result, and the checkpoints kept plus the one being written."""
    flags, needs = run.flags, needs_of(run)
    planned = run.steps // flags.save_steps if flags.save_steps else 0
    most = flags.save_total_limit + 1 if flags.save_total_limit else max(planned, 1)
    checkpoints = min(max(planned, flags.do_train), most)  # a signal or the clock can always ask for one
    copies = 1 + bool(run.calibration) + bool(run.plan.weights and run.plan.is_plain_model)
    return needs.stage * copies + needs.checkpoint * checkpoints


def describe_needs(run: Run) -> str:
    needs, ranks = needs_of(run), run.flags.shard_size or world_size()
    sizes = [f"{size / 1e9:.2f} GB" for size in (*needs, disk_bytes(run))]
    memory, shards, working, calibration, on_host, checkpoint, _, disk = sizes
    return (
        f"Memory per rank: about {memory} beyond the interpreter's own, with the model sharded over {ranks} "
        "(--shard_size N shows it for N).\n"
        f"  {shards} of shards{' in host memory' * run.flags.cpu_offload} and {working} to work in; {calibration} to "
        f"calibrate, which also keeps {on_host} of activations in host memory.\n"
        f"Disk: about {disk}" + (f"; a checkpoint is {checkpoint}." if run.flags.do_train else ".")
    )


def warn_if_disk_is_short(run: Run) -> None:
    used = sum(path.stat().st_size for path in run.folder.rglob("*") if path.is_file())
    needed, free = disk_bytes(run) - used, shutil.disk_usage(existing_parent(run.folder)).free
    if needed > free:
        fix = "Free some space, lower --save_total_limit, or choose another --output_dir."
        warn(f"the disk of {run.folder} has {free / 1e9:.3g} GB free, and this run needs {needed / 1e9:.3g} GB. {fix}")

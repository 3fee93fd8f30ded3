"""From the flags as given to a Run: check them against each other and the model, and fill in what depends on it."""

import hashlib
import json
import textwrap
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .architecture import find_blocks
from .errors import UserError
from .extras import require
from .flags import ADAPTER_LEARNING_RATE, RIDING_SCALE_LEARNING_RATE, AllFlags, ModelFlags, TrainingFlags
from .folders import FORMAT_VERSION
from .modifiers import Settings
from .plan import Plan
from .planning import check_teacher, make_plan
from .process import device, on_main, say, together, world_size
from .resuming import global_batch_size
from .run import Run
from .stored import Stored, open_original, open_stored

_ONLY_WITH = {
    "lora": ["lora_rank", "lora_alpha", "lora_target_modules"],
    "teacher_model": ["temperature", "label_loss_weight", "block_loss_weight"],
    "do_eval": ["load_best_model_at_end", "eval_steps"],
    "dataset": ["streaming", "dataset_weights", "dataset_split"],
}


def completed(script_flags: ModelFlags) -> AllFlags:
    """A script's flags with the defaults of all others, once they are known to make sense together."""
    flags = AllFlags()
    for field in fields(script_flags):
        setattr(flags, field.name, getattr(script_flags, field.name))
    flags.do_train &= isinstance(script_flags, TrainingFlags)

    if flags.shard_size and world_size() % flags.shard_size and not flags.dry_run:
        raise UserError(f"--shard_size {flags.shard_size} does not divide the {world_size()} ranks. Choose another.")
    for name, limit in (("label_loss_weight", 1), ("adam_beta1", 1 - 1e-9), ("adam_beta2", 1 - 1e-9)):
        if getattr(flags, name) > limit:
            raise UserError(f"--{name} {getattr(flags, name)} is too large. Give a value between 0 and 1.")
    for needed, names in _ONLY_WITH.items():
        for name in flags.given.intersection(names):
            if not getattr(flags, needed) and getattr(flags, name) != getattr(AllFlags(), name):
                raise UserError(f"--{name} has no effect without --{needed}. Add that, or leave --{name} out.")
    if (flags.dataset_config or flags.eval_split) and not (flags.dataset or flags.eval_dataset):
        raise UserError("--dataset_config and --eval_split have no effect without --dataset. Add one.")
    if flags.do_train and flags.max_steps <= 0:
        if flags.streaming:
            raise UserError("--streaming cannot tell how long the data is. Add --max_steps.")
        if not flags.num_train_epochs or not flags.max_steps:
            raise UserError("--max_steps or --num_train_epochs is 0. To calibrate only, pass --do_train false.")
    for logger in sorted(set(flags.report_to) - {"none"}):
        require(logger, f"--report_to {logger}")
    return flags


def resolve(flags: AllFlags, recipe: Settings, asked: dict[str, Any], earlier: dict[str, Any] | None) -> Run:
    """`asked` is the script's name and its flags as given; `earlier` is the run.json of the run to resume."""
    # A resume reads the revision that the run began with, whatever the hub has now.
    revision = earlier["input_revision"] if earlier else None
    model = together(lambda: open_stored(flags.model_name_or_path, flags, revision=revision))
    _resolve_from_model(flags, model)
    plan, how, config = make_plan(flags, recipe, model, needs_masks="recipe" in asked and not flags.recipe)
    flags.calib_algorithm, flags.prune_algorithm = how.algorithm or flags.calib_algorithm, how.prune_algorithm
    if not (plan.is_quantized or plan.masks):
        if "do_train" not in asked:
            raise UserError(f"There is nothing to do to {model.name}. Pass --quant_cfg (such as INT4_W) or --sparsity.")
        say("There is no --quant_cfg and the model is not quantized, so this is a plain fine-tune.")

    has_data = flags.dataset or (flags.eval_dataset and not flags.do_train)
    needs_original = flags.do_eval or flags.teacher_model == "self" or flags.original_model or not has_data
    original = together(lambda: open_original(model, flags)) if needs_original else model
    teacher, watched = None, []
    if flags.teacher_model and flags.do_train:
        teacher = together(lambda: _open_teacher(flags, original))
        if flags.block_loss_weight:
            stack, blocks = find_blocks(model.skeleton)
            watched = recipe.distill_modules or [f"{stack}.{index}" for index in range(len(blocks))]
        check_teacher(teacher, model, watched)
    ramps_scales = earlier.get("ramps_scales", False) if earlier else False
    if teacher is original and not earlier and "scale_learning_rate" not in flags.given and _scales_ride(plan):
        flags.scale_learning_rate, ramps_scales = RIDING_SCALE_LEARNING_RATE, True

    resolved = {name: getattr(flags, name, value) for name, value in asked.items()}
    shown = ", ".join(f"{name}={value}" for name, value in resolved.items() if value not in (None, []))
    say(f"Settings, on {world_size()} x {device().type}:")
    say(textwrap.indent(textwrap.fill(shown, 118, break_long_words=False, break_on_hyphens=False), "  "))
    settings = resolved | {
        "format_version": FORMAT_VERSION,
        "given": [name for name in asked if name in flags.given],
        "unresolved": {name: value for name, value in asked.items() if value != resolved[name]},
        "ramps_scales": ramps_scales,
        "global_batch_size": global_batch_size(flags, earlier),
        "resume_from_checkpoint": flags.resume_from_checkpoint and str(Path(flags.resume_from_checkpoint)),
        "started": earlier["started"] if earlier else on_main(lambda: datetime.now(UTC).isoformat(timespec="seconds")),
        "input_revision": model.revision,
        "plan_fingerprint": hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest()[:16],
    }
    return Run(flags, recipe, model, original, teacher, watched, config, plan, how, settings)


def _resolve_from_model(flags: AllFlags, model: Stored) -> None:
    is_bf16 = model.record["dtype"] == "bfloat16"
    if "bf16" in flags.given and flags.bf16 != is_bf16:
        raise UserError(
            f"--bf16 {str(flags.bf16).lower()} differs from {model.name}, which is {model.record['dtype']}. "
            "A chain has one dtype, or its codes would change. Leave --bf16 out."
        )
    flags.bf16 = is_bf16
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or flags.model_max_length
    if flags.model_max_length > limit > 0:
        say(f"--model_max_length {flags.model_max_length} is lowered to {limit}, the most that the model takes.")
        flags.model_max_length = limit
    if flags.do_train and flags.do_eval and not flags.dataset and "load_best_model_at_end" not in flags.given:
        flags.load_best_model_at_end = True  # a few steps on a little sampled text can as easily lose as gain
    if flags.lora and "learning_rate" not in flags.given:
        flags.learning_rate = ADAPTER_LEARNING_RATE
    can_recompute = model.skeleton.supports_gradient_checkpointing
    if flags.gradient_checkpointing is None:
        flags.gradient_checkpointing = can_recompute and model.skeleton.num_parameters() >= 1e9
    elif flags.gradient_checkpointing and not can_recompute:
        raise UserError(f"{model.name} cannot recompute its blocks. Pass --gradient_checkpointing false.")


def _scales_ride(plan: Plan) -> bool:
    """Whether every scale can move by small amounts without changing a code; see steady_codes.py."""
    rides = [spec.is_integer and spec.scales_within_rows for spec in plan.weights.values()]
    return bool(rides) and all(rides) and not (plan.adapter or plan.masks)


def _open_teacher(flags: AllFlags, original: Stored) -> Stored:
    if flags.teacher_model == "self":
        return original
    teacher = open_stored(str(flags.teacher_model), flags, "--teacher_model")
    return original if teacher.name == original.name else teacher

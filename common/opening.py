"""Open a run: make every check that costs seconds before any work that costs hours."""

import gc
import hashlib
import json
import math
import os
import textwrap
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from . import own_text, resuming
from .architecture import find_blocks
from .batches import TrainingRows
from .command_line import as_dict, script_name
from .compiling import set_compiling
from .data import Data, describe_row, prepare_data
from .engines import warnings_for
from .errors import UserError
from .flags import ADAPTER_LEARNING_RATE, AllFlags, ModelFlags, SparseTrainingFlags, TrainingFlags
from .folders import FORMAT_VERSION, check_output_dir, lock, read_json, remove, write_json
from .gradual_pruning import pruning_window
from .log import check_loggers
from .modifiers import Settings
from .planning import check_teacher, make_plan, warn_of_unkept_zeros
from .plan import LayerSpecs
from .process import device, on_main, say, together, warn, world_size
from .report import closing_words, describe_plan
from .run import Run
from .sizing import describe_needs, warn_if_disk_is_short
from .stored import Stored, open_original, open_stored


def open_run(script_flags: ModelFlags, recipe: Settings | None = None) -> Run | None:
    """Returns None when there is nothing to do: after --dry_run, or when the run is already finished."""
    flags = AllFlags(
        **{
            field.name: getattr(script_flags, field.name)
            for field in fields(script_flags)
            if hasattr(AllFlags(), field.name)
        }
    )
    flags.do_train &= isinstance(script_flags, TrainingFlags)
    asked, folder = {"script": script_name(), **as_dict(script_flags)}, Path(flags.output_dir)
    _check_flags(flags)
    if Path(flags.model_name_or_path).parent != folder / "stages":  # a recipe keeps its earlier stages there
        on_main(lambda: check_output_dir(flags, (flags.teacher_model,)))
    earlier = on_main(lambda: resuming.earlier_settings(flags))
    if earlier:
        resuming.check_same_flags(asked, earlier, folder)
        if on_main((folder / "nanoqat.json").exists) and not flags.overwrite_output_dir:
            say(f"{folder} is already finished; --overwrite_output_dir would run it again.")
            say(closing_words(folder, read_json(folder / "metrics.json")))
            return None

    run = _plan_run(flags, recipe or Settings(), asked, earlier, isinstance(script_flags, SparseTrainingFlags))
    writes_text = not flags.dataset and (
        flags.do_train or (not flags.eval_dataset and (flags.do_eval or run.compression.reads_data(run.plan)))
    )
    _read_data(run, flags, writes_text)
    if flags.dry_run:
        _describe_dry_run(run)
        return None

    for model in (run.input, run.original if flags.do_eval or writes_text else None, run.teacher):
        if model:
            together(model.check_files)
    run.settings["input_fingerprint"] = on_main(run.input.fingerprint)
    on_main(lambda: warn_of_unkept_zeros(run.input, run.plan))
    _claim_folder(run, earlier)
    _set_up_torch(flags)
    if writes_text:
        _read_data(run, own_text.with_own_text(flags, run.original, run.input.tokenizer), False)
        gc.collect()  # FSDP2's reference cycles would keep the model that wrote it
        if earlier:
            resuming.check_same_inputs(run.settings, earlier)
        on_main(lambda: write_json(folder / "run.json", run.settings))
    return run


def _check_flags(flags: AllFlags) -> None:
    if flags.shard_size and world_size() % flags.shard_size and not flags.dry_run:
        raise UserError(
            f"--shard_size {flags.shard_size} does not divide the {world_size()} ranks. Choose one that does."
        )
    for name, limit in (("label_loss_weight", 1), ("adam_beta1", 1 - 1e-9), ("adam_beta2", 1 - 1e-9)):
        if getattr(flags, name) > limit:
            raise UserError(f"--{name} {getattr(flags, name)} is too large. Give a value between 0 and 1.")
    needs = {
        "lora": (flags.lora, ["lora_rank", "lora_alpha", "lora_target_modules"]),
        "teacher_model": (flags.teacher_model, ["temperature", "label_loss_weight", "block_loss_weight"]),
        "do_eval": (flags.do_eval, ["load_best_model_at_end", "eval_steps"]),
        "dataset": (flags.dataset, ["streaming", "dataset_weights", "dataset_split"]),
    }
    for needed, (present, names) in needs.items():
        for name in names:
            if not present and name in flags.given and getattr(flags, name) not in (getattr(AllFlags(), name), False):
                raise UserError(f"--{name} has no effect without --{needed}. Add that, or leave --{name} out.")
    if flags.do_train and flags.streaming and flags.max_steps <= 0:
        raise UserError("--streaming cannot tell how long the data is. Add --max_steps.")
    if flags.do_train and flags.max_steps <= 0 and flags.num_train_epochs == 0:
        raise UserError("--num_train_epochs 0 leaves no step to take. To calibrate only, pass --do_train false.")
    check_loggers(flags.report_to)


def _plan_run(flags: AllFlags, recipe: Settings, asked: dict[str, Any], earlier: Any, keeps_zeros: bool) -> Run:
    """Open the models' configs, decide what to do, and print the resolved settings."""
    # A resume reads the revision that the run began with, whatever the hub has now.
    revision = earlier and earlier["input_revision"]
    model = together(lambda: open_stored(flags.model_name_or_path, flags, revision=revision))
    if "bf16" in flags.given and flags.bf16 != (model.config.dtype == torch.bfloat16):
        raise UserError(
            f"--bf16 {str(flags.bf16).lower()} differs from {model.name}, which is {model.record['dtype']}. A chain has "
            "one dtype, or its codes would change. Leave --bf16 out."
        )
    flags.bf16 = model.config.dtype == torch.bfloat16
    needs_original = (
        flags.do_eval
        or flags.teacher_model == "self"
        or flags.original_model
        or not (flags.dataset or flags.eval_dataset and not flags.do_train)
    )
    original = together(lambda: open_original(model, flags)) if needs_original else None
    plan, how, config = make_plan(flags, recipe, model, keeps_zeros and not flags.recipe)

    teacher = original if flags.teacher_model == "self" and flags.do_train else None
    if flags.teacher_model not in (None, "self") and flags.do_train:
        teacher = together(lambda: open_stored(str(flags.teacher_model), flags, "--teacher_model"))
        teacher = original if original and teacher.name == original.name else teacher
    stack, blocks = find_blocks(model.skeleton)
    watched = recipe.distill_modules or [f"{stack}.{index}" for index in range(len(blocks))]
    watched = watched if teacher and flags.block_loss_weight else []
    if teacher:
        check_teacher(teacher, model, watched)

    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or flags.model_max_length
    if flags.model_max_length > limit:
        say(f"--model_max_length {flags.model_max_length} is lowered to {limit}, the most that the model takes.")
        flags.model_max_length = limit
    if flags.lora and "learning_rate" not in flags.given:
        flags.learning_rate = ADAPTER_LEARNING_RATE
    if flags.gradient_checkpointing is None:
        flags.gradient_checkpointing = (
            model.skeleton.supports_gradient_checkpointing and model.skeleton.num_parameters() >= 1e9
        )
    flags.calib_algorithm, flags.prune_algorithm = how.algorithm or flags.calib_algorithm, how.prune_algorithm
    if not (plan.is_quantized or plan.masks):
        if not isinstance(asked.get("do_train"), bool):
            raise UserError(f"There is nothing to do to {model.name}. Pass --quant_cfg (such as INT4_W) or --sparsity.")
        say("There is no --quant_cfg and the model is not quantized, so this is a plain fine-tune.")
    if how.algorithm:
        specs = {
            name: LayerSpecs(s.shape, plan.weights.get(name), plan.inputs.get(name), s.kind)
            for name, s in model.sites.items()
        }
        for warning in warnings_for(specs):
            warn(warning)

    resolved = {name: getattr(flags, name, value) for name, value in asked.items()}
    settings = resolved | {
        "format_version": FORMAT_VERSION,
        "unresolved": {name: value for name, value in asked.items() if value != resolved[name]},
        "global_batch_size": resuming.global_batch_size(flags, earlier),
        "resume_from_checkpoint": flags.resume_from_checkpoint and str(Path(flags.resume_from_checkpoint)),
        "input_revision": model.revision,
        "given": [name for name in asked if name in flags.given],
        "started": earlier["started"] if earlier else on_main(lambda: datetime.now(UTC).isoformat(timespec="seconds")),
        "plan_fingerprint": hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest()[:16],
    }
    shown = [f"{name}={value}" for name, value in resolved.items() if value not in (None, [])]
    say(
        textwrap.fill(
            f"Settings, on {world_size()} x {device().type}: {', '.join(shown)}",
            120,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    )
    return Run(flags, recipe, model, original or model, teacher, watched, config, plan, how, settings)


def _read_data(run: Run, flags: AllFlags, writes_text: bool) -> None:
    """Tokenize, and count the steps. For the model's own text this is called before it exists, and again after."""
    vocabulary, is_own = run.config.get_text_config().vocab_size, not run.flags.dataset
    run.data = prepare_data(flags, run.input.tokenizer, vocabulary, training=flags.do_train, evaluating=flags.do_eval)
    run.row_length = flags.model_max_length if flags.packing and not is_own else None
    if writes_text:
        rows = own_text.planned_rows(flags)
        say(
            f"No --dataset: the original model writes its own text, {rows['train']} rows of up to {own_text.ROW_TOKENS} "
            f"tokens and {rows['eval']} to evaluate on."
            + (
                ""
                if flags.train_size
                else " That is demo-sized: for a real run, raise --train_size or give a --dataset."
            )
        )
        run.steps_per_epoch = -(-rows["train"] // run.settings["global_batch_size"])
    else:
        run.settings["data_fingerprint"] = run.data.fingerprint
    if flags.dataset == run.flags.dataset and (flags.dataset or flags.eval_dataset):
        say(run.data.summary)
    if not flags.do_train:
        return
    if not writes_text:
        run.rows = TrainingRows(run.data, flags.seed, run.row_length, run.settings["global_batch_size"])
        run.steps_per_epoch = flags.max_steps if flags.streaming else run.rows.steps_per_epoch
    run.steps = flags.max_steps if flags.max_steps > 0 else math.ceil(flags.num_train_epochs * run.steps_per_epoch)
    if flags.streaming and flags.recipe:
        say(f"For the recipe, the stream counts as one epoch of --max_steps {flags.max_steps}.")
    if run.compression.gradual and (end := pruning_window(run)[1]) > run.steps:
        raise UserError(
            f"Pruning would end at step {end} (--prune_steps, or the recipe's `end`), after the run's {run.steps}. "
            "Prune sooner, or train longer."
        )


def _describe_dry_run(run: Run) -> None:
    if run.input.revision is None:
        together(run.input.check_files)
    if documents := run.data.train if len(run.data.train) else run.data.eval:
        say(f"\nThe first row:\n{describe_row(documents[0], run.input.tokenizer)}\n")
    if run.flags.do_train:
        say(f"{run.steps} steps of {run.settings['global_batch_size']} rows, {run.steps_per_epoch} to an epoch.")
    say(describe_plan(run))
    say(describe_needs(run))
    warn_if_disk_is_short(run)
    say("That was --dry_run: no weights were loaded, and nothing was written to --output_dir.")


def _claim_folder(run: Run, earlier: dict[str, Any] | None) -> None:
    on_main(lambda: lock(run.folder))
    if earlier:
        resuming.check_same_inputs(run.settings, earlier)
        run.checkpoint = resuming.checkpoint_to_resume(run.flags, run.folder)

    def prepare() -> None:
        if run.flags.overwrite_output_dir or not earlier:
            resuming.clear(run.folder, keep=run.input.name)
        remove(run.folder, "*.partial")
        write_json(run.folder / "run.json", (earlier or {}) | run.settings)
        if run.checkpoint:
            resuming.adopt(run.checkpoint, run.folder)
        warn_if_disk_is_short(run)

    on_main(prepare)


def _set_up_torch(flags: AllFlags) -> None:
    if flags.full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    set_compiling(flags.torch_compile)

"""Open a run: make every check that costs seconds before any work that costs hours."""

import gc
import math
import os
from pathlib import Path
from typing import Any

import torch

from . import own_text, resuming
from .batches import TrainingRows
from .calibration_rows import chosen_rows
from .command_line import as_dict, script_name
from .compiling import set_compiling
from .data import describe_row, prepare_data
from .engines import warnings_for
from .errors import UserError
from .flags import AllFlags, ModelFlags
from .folders import check_output_dir, lock, read_json, remove, write_json
from .gradual_pruning import pruning_window
from .modifiers import Settings
from .plan import LayerSpecs
from .planning import warn_of_unkept_zeros
from .process import on_main, say, together, warn
from .report import closing_words, describe_plan
from .resolving import completed, resolve
from .run import Run
from .sizing import describe_needs, warn_if_disk_is_short

_TOKENS_TO_RECONSTRUCT = 8192


def open_run(script_flags: ModelFlags, recipe: Settings | None = None) -> Run | None:
    """Returns None when there is nothing to do: after --dry_run, or when the run is already finished."""
    flags, asked = completed(script_flags), {"script": script_name(), **as_dict(script_flags)}
    folder = Path(flags.output_dir)
    if not (flags.recipe and Path(flags.model_name_or_path).parent == folder / "stages"):  # a recipe's own stages
        on_main(lambda: check_output_dir(flags, (flags.teacher_model,)))
    if earlier := on_main(lambda: resuming.earlier_settings(flags)):
        resuming.keep_earlier_defaults(flags, asked, earlier)
        resuming.check_same_flags(asked, earlier, folder)
        if on_main((folder / "nanoqat.json").exists) and not flags.overwrite_output_dir:
            say(f"{folder} is already finished; --overwrite_output_dir would run it again.")
            say(closing_words(folder, read_json(folder / "metrics.json")))
            return None

    run = resolve(flags, recipe or Settings(), asked, earlier)
    _warn_of_missing_kernels(run)
    needs_rows = flags.do_eval or run.compression.reads_data(run.plan)
    writes_text = not flags.dataset and (flags.do_train or (needs_rows and not flags.eval_dataset))
    _read_data(run, flags)
    if run.data.summary:
        say(run.data.summary)
    if writes_text:
        say(own_text.announcement(flags))
    _count_steps(run)
    _keep_small_calibrations_quick(run, writes_text)
    if flags.dry_run:
        _describe_dry_run(run)
        return None

    for model in filter(None, (run.input, run.original, run.teacher)):
        together(model.check_files)
    on_main(lambda: warn_of_unkept_zeros(run.input, run.plan))
    run.settings["input_fingerprint"] = on_main(run.input.fingerprint)
    run.settings["data_fingerprint"] = run.data.fingerprint
    _claim_folder(run, earlier)

    if flags.full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    set_compiling(flags.torch_compile)
    if writes_text:
        _read_data(run, own_text.with_own_text(flags, run.original, run.input.tokenizer))
        gc.collect()  # FSDP2's reference cycles would keep the model that wrote it
    return run


def _warn_of_missing_kernels(run: Run) -> None:
    plan, sites = run.plan, run.input.sites
    layers = {n: LayerSpecs(s.shape, plan.weights.get(n), plan.inputs.get(n), s.kind) for n, s in sites.items()}
    for warning in warnings_for(layers) if run.compression.algorithm else []:
        warn(warning)


def _read_data(run: Run, flags: AllFlags) -> None:
    vocabulary = run.config.get_text_config().vocab_size
    run.data = prepare_data(flags, run.input.tokenizer, vocabulary, training=flags.do_train, evaluating=flags.do_eval)
    # Packed, the model's own short text would make only a handful of steps.
    run.row_length = flags.model_max_length if flags.packing and run.flags.dataset else None
    if flags.do_train and len(run.data.train):
        run.rows = TrainingRows(run.data, flags.seed, run.row_length, run.settings["global_batch_size"])


def _count_steps(run: Run) -> None:
    flags = run.flags
    if not flags.do_train:
        return
    if flags.streaming:
        run.steps_per_epoch = flags.max_steps
        if flags.recipe:
            say(f"For the recipe, the stream counts as one epoch of --max_steps {flags.max_steps}.")
    elif run.rows:
        run.steps_per_epoch = run.rows.steps_per_epoch
    else:  # the model's own text, which is not written yet
        run.steps_per_epoch = math.ceil(own_text.planned_rows(flags)["train"] / run.settings["global_batch_size"])
    run.steps = flags.max_steps if flags.max_steps > 0 else math.ceil(flags.num_train_epochs * run.steps_per_epoch)
    if run.compression.gradual and (end := pruning_window(run)[1]) > run.steps:
        raise UserError(
            f"Pruning would end at step {end} (--prune_steps, or the recipe's `end`), after the run's {run.steps}. "
            "Prune sooner, or train longer."
        )


def _keep_small_calibrations_quick(run: Run, writes_text: bool) -> None:
    """Reconstruction takes longer than GPTQ alone, and someone who gives little text or none is trying things out."""
    flags = run.flags
    if run.compression.algorithm_was_chosen:
        return
    if writes_text:
        rows = min(flags.calib_size, own_text.planned_rows(flags)["train"])
        tokens = rows * min(own_text.ROW_TOKENS, flags.model_max_length)
    else:
        tokens = sum(map(len, chosen_rows(run.data.for_calibration, flags.calib_size, flags.seed)))
    is_demo = writes_text and not flags.train_size
    if is_demo or tokens < _TOKENS_TO_RECONSTRUCT:
        run.compression.algorithm = flags.calib_algorithm = run.settings["calib_algorithm"] = "gptq"
        why = "The text is demo-sized" if is_demo else f"There are {tokens:,} tokens, under {_TOKENS_TO_RECONSTRUCT:,}"
        say(f"{why}, so calibration is gptq. --calib_algorithm reconstruct is slower and more accurate.")


def _describe_dry_run(run: Run) -> None:
    for model in filter(None, (run.input, run.teacher)):
        if model.revision is None:  # weights on the hub are not fetched for this
            together(model.check_files)
    if documents := run.data.for_calibration:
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
        write_json(run.folder / "run.json", run.settings)
        if run.checkpoint:
            resuming.adopt(run.checkpoint, run.folder)
        warn_if_disk_is_short(run)

    on_main(prepare)

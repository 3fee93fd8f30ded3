"""Decide a run: open its models and its data, make its plan, and give calibration and training their settings."""

import math
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..calibration.options import Calibration
from ..data.batches import TrainingSequences
from ..data.own_text import OwnText
from ..data.rows import added_prefix
from ..data.selection import Data
from ..flags import defaults, schedule
from ..flags.settings import DECIDED, Settings
from ..model.architecture import text_size
from ..planning.fitting import SamplingFit, fit_sampling
from ..planning.layers import Lora, Quantization, make_plan
from ..planning.memory import Sizes
from ..planning.pruning import Pruning, layers_to_prune, layers_with_zeros, mask_schedule
from ..planning.target_size import budget_for
from ..quant.plan import Plan
from ..schemes.presets import parse_sparsity
from ..schemes.rules import Scheme
from ..storage.hub import Access
from ..storage.model_folder import ModelFolder, open_model, open_original, open_teacher
from ..storage.stage_files import plan_from_json
from ..system.commands import as_words
from ..system.device import device
from ..system.errors import UserError
from ..system.files import FORMAT_VERSION
from ..system.machine import Machine
from ..system.ranks import on_main, say, together, world_size
from ..training.loop import Training
from .provenance import read_data
from .run import Run


def decide(asked: Settings, flags: Settings, earlier: dict[str, Any] | None, towards: str | None, recipe: Any) -> Run:
    """Return the Run. `flags` are the `asked` ones, or in a resume those of the `earlier` run.json."""
    # A resume reads the revisions that the run began with, whatever the hub has now, and it keeps its plan.
    stored = earlier or {}
    model = together(
        partial(open_model, flags.model_name_or_path, flags.picked(Access), revision=stored.get("input_revision"))
    )
    size = f"{text_size(model.skeleton) / 1e6:,.1f}M parameters, {model.record['dtype']}"
    say(f"Model: {model.name} ({size}), on {world_size()} x {device().type}")
    say(f"Flags: {as_words({name: getattr(asked, name) for name in asked.taken if name in asked.given}) or 'none'}")
    flags = defaults.for_model(flags, model)

    pruning = flags.picked(Pruning)
    to_prune = layers_to_prune(model, pruning)
    if stored.get("plan"):
        plan, scheme = plan_from_json(stored["plan"]), None
        to_prune = [name for name in to_prune if name in plan.masks]
    else:
        flags, plan, scheme = _new_plan(flags, model, to_prune, [], is_sized=bool(earlier))
    original, teacher = together(partial(_open_others, flags, model, towards, stored.get("teacher_revision")))
    data = read_data(flags, model)
    # Looking for zeros comes last, since it needs the weights, which may have to be fetched.
    if not stored.get("plan") and (with_zeros := layers_with_zeros(model, pruning, may_fetch=not flags.dry_run)):
        flags, plan, scheme = _new_plan(flags, model, to_prune, with_zeros, is_sized=bool(earlier))

    flags = defaults.for_calibration(flags, model, plan, scheme, data, pruning.is_gradual)
    calibration = _calibration(flags, model, plan, [] if pruning.is_gradual else to_prune)
    if towards == "labels" or flags.learning_rate is None:  # a script may leave the rate to that schedule
        flags, rules = schedule.for_labels(flags, model, data)
        if rules and flags.do_train:
            say("\n  ".join(["Defaults for this fine-tune:", *rules]))
    calibrates_on_text = bool(calibration and calibration.reads_data(plan))
    can_sample = on_main(lambda: sampling_fit(original, flags).fits)
    flags = defaults.for_data(flags, plan, data, calibrates_on_text, can_sample)
    steps, steps_per_epoch = _length(flags, data)
    if towards == "labels":
        flags = schedule.for_length(flags, steps, steps_per_epoch)
    training = _training(flags, steps, steps_per_epoch, plan, to_prune)
    if "quantize_after" in flags.taken:
        can_delay = bool(calibration and not (plan.packed or model.already_on_their_grid(plan)))
        flags = schedule.with_delay(flags, plan, training.steps, can_delay)
    flags = defaults.for_rates(flags, model, plan, training.steps * _tokens_per_step(flags, data), towards)

    used = {name: getattr(flags, name) for name in (*flags.taken, *DECIDED)}
    settings = {"format_version": FORMAT_VERSION, "script": flags.script_name, "towards": towards, **used}
    settings["hub_datasets"] = list(data.hub_names)
    settings["given"] = [name for name in flags.taken if name in flags.given]
    settings["unresolved"] = {name: getattr(asked, name) for name in flags.taken if getattr(asked, name) != used[name]}
    settings["resume_from_checkpoint"] = flags.resume_from_checkpoint and str(Path(flags.resume_from_checkpoint))
    settings["started"] = stored.get("started") or on_main(lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    settings |= {"input_revision": model.revision, "teacher_revision": teacher and teacher.revision}
    return Run(flags, recipe, model, original, teacher, plan, data, calibration, training, settings)


def _new_plan(
    flags: Settings, model: ModelFolder, to_prune: list[str], with_zeros: list[str], is_sized: bool
) -> tuple[Settings, Plan, Scheme | None]:
    if flags.target_size and flags.quant_cfg and not is_sized:  # for now, as if every weight mattered alike
        budget = budget_for(model, flags.picked(Quantization), flags.picked(Lora), to_prune + with_zeros)
        flags = flags.having(sized_rules=budget.rules())
    plan, scheme = make_plan(model, flags.picked(Quantization), flags.picked(Lora), to_prune, with_zeros)
    if not (plan.is_quantized or plan.masks or "do_train" in flags.taken):
        raise UserError(f"There is nothing to do to {model.name}. Pass --quant_cfg (such as INT4_W) or --sparsity.")
    return flags, plan, scheme


def _open_others(
    flags: Settings, model: ModelFolder, towards: str | None, teacher_revision: str | None
) -> tuple[ModelFolder, ModelFolder | None]:
    """Return the original and the teacher. A run that has no use for the original gets its input in that place."""
    if towards not in (None, "labels", "teacher", "original"):
        raise UserError(f'open_run got towards={towards!r}. Give "labels", "teacher" or "original".')
    has_data = flags.dataset or (flags.eval_dataset and not flags.do_train)
    needs_original = flags.do_eval or flags.teacher_model == "self" or flags.original_model or not has_data
    original = open_original(model, flags.original_model) if needs_original else model
    if not (flags.teacher_model and flags.do_train):
        return original, None
    return original, open_teacher(flags.teacher_model, teacher_revision, model, original, bool(flags.block_loss_weight))


def _calibration(flags: Settings, model: ModelFolder, plan: Plan, to_prune: list[str]) -> Calibration | None:
    quantizes = plan.is_quantized and not model.plan.is_quantized
    if not (quantizes or to_prune):
        return None
    calibration = Calibration(dampening=flags.dampening, opening_tokens=len(added_prefix(model.tokenizer)) + 1)
    if quantizes:
        calibration = replace(calibration, algorithm=flags.calib_algorithm, casts_kv=flags.casts_kv)
        calibration = replace(calibration, smoothing_strength=flags.smoothing_strength)
    if flags.sparsity and to_prune:
        calibration = replace(calibration, sparsity=parse_sparsity(flags.sparsity), prune_layers=to_prune)
        calibration = replace(calibration, prune_algorithm=flags.prune_algorithm)
    return calibration


def sampling_fit(model: ModelFolder, flags: Settings) -> SamplingFit:
    return fit_sampling(Sizes(model.skeleton), flags.picked(OwnText).length, flags.picked(Machine))


def sequence_length(flags: Settings) -> int | None:
    """Return None without packing. Packed, the model's own short text would make only a handful of steps."""
    return flags.model_max_length if flags.packing and flags.dataset else None


def training_sequences(flags: Settings, data: Data) -> TrainingSequences:
    """Return the order of the training data. Own text is mixed in only where a teacher says what to learn from it."""
    own = flags.picked(OwnText)
    count = own.beside(int(data.train.lengths.sum())) if flags.teacher_model else 0
    length = sequence_length(flags) and (flags.packed_length or flags.model_max_length)
    return TrainingSequences(data, flags.seed, length, flags.global_batch_size, np.full(count, own.length))


def _tokens_per_step(flags: Settings, data: Data) -> float:
    if not flags.dataset:
        return flags.global_batch_size * flags.picked(OwnText).length
    return flags.global_batch_size * (sequence_length(flags) or float(data.train.lengths.mean()))


def _length(flags: Settings, data: Data) -> tuple[int, int]:
    """Return the steps of the run, and of one epoch."""
    if not flags.do_train:
        return 0, 1
    if flags.streaming:
        steps_per_epoch = flags.max_steps
    elif flags.dataset:
        steps_per_epoch = training_sequences(flags, data).steps_per_epoch
    else:
        steps_per_epoch = math.ceil(flags.picked(OwnText).to_train / flags.global_batch_size)
    steps = flags.max_steps if flags.max_steps > 0 else math.ceil(flags.num_train_epochs * steps_per_epoch)
    return steps, steps_per_epoch


def _training(flags: Settings, steps: int, steps_per_epoch: int, plan: Plan, to_prune: list[str]) -> Training:
    if not steps:
        return Training(steps=0)
    keeps_best = bool(flags.load_best_model_at_end)
    return Training(
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        schedule=flags.lr_scheduler_type,
        warmup_steps=math.ceil(flags.warmup_steps * steps if flags.warmup_steps < 1 else flags.warmup_steps),
        max_grad_norm=flags.max_grad_norm,
        seed=flags.seed,
        masks=mask_schedule(flags.picked(Pruning), plan, to_prune, steps, steps_per_epoch),
        keeps_best=keeps_best,
        log_every=flags.logging_steps,
        evaluate_every=flags.eval_steps or (flags.save_steps if keeps_best else 0),
        save_every=flags.save_steps,
        save_minutes=flags.save_minutes,
    )

"""The training loop: all that lies between one step and the next. The steps are the caller's."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from ..model.batch import PackedSequence
from ..model.language_model import LanguageModel
from ..system.compiling import agree_on_compiling
from ..system.errors import Interrupted, UserError
from ..system.ranks import on_main, progress_bar, stop_requested, sum_over_ranks, warn
from ..system.shards import Optimizers, stepping_whole_tensors
from .checkpoints import Checkpoints, Progress
from .evaluation import perplexity
from .pruning import MaskSchedule, update_masks
from .step import Step, Stepping, step_maker

_BAD_STEPS_IN_A_ROW = 5


@dataclass(frozen=True)
class Training(Stepping):
    masks: MaskSchedule = MaskSchedule()
    keeps_best: bool = False
    log_every: int = 1  # of the intervals, 0 is never
    evaluate_every: int = 0
    save_every: int = 0
    save_minutes: float = 0


def training_steps(
    model: LanguageModel,
    optimizers: Optimizers,
    data: Iterator[tuple[int, list[list[PackedSequence]]]],
    how: Training,
    progress: Progress,
    log: Callable[[int, dict[str, float]], None],
    evaluate: Callable[[], tuple[dict[str, float], dict[str, float]]] | None = None,
    checkpoints: Checkpoints | None = None,
) -> Generator[Step, None, None]:
    """Goes on from `progress`, and updates it. `data` gives the position after a step, and each batch's rows."""
    new_step = step_maker(model, optimizers, how)  # before a checkpoint replaces the peak rates
    if checkpoints and checkpoints.resume:
        checkpoints.resume()
    elif how.steps:
        update_masks(model, how.masks, 0)
    first_step, saved_step, saved_at = progress.step, progress.step, time.monotonic()

    def every(steps: int) -> bool:
        return steps > 0 and progress.step % steps == 0

    with ExitStack() as during:
        bar = during.enter_context(progress_bar("training", how.steps, progress.step, shown=how.steps > 0))
        for optimizer in optimizers:
            during.enter_context(stepping_whole_tensors(optimizer))
        while True:
            # Ranks see different clocks and signals, so they vote.
            overdue = sum_over_ranks(0 < how.save_minutes * 60 < time.monotonic() - saved_at)[0] > 0
            stopping, is_best = stop_requested(), False
            is_due = every(how.evaluate_every) or progress.step in (0, how.steps)
            if evaluate and is_due and progress.evaluated_step < progress.step and not stopping:
                try:
                    _note_evaluation(*evaluate(), how, progress, log)
                    is_best = progress.best_step == progress.step not in (0, how.steps)  # the ends need no checkpoint
                except Interrupted:
                    stopping = True
            agree_on_compiling()
            # While steps are failing, the good checkpoints are not rotated away.
            is_routine = (overdue or every(how.save_every)) and not progress.bad_steps
            if checkpoints and (is_best or (progress.step > saved_step and (stopping or is_routine))):
                checkpoints.save()
                saved_step, saved_at = progress.step, time.monotonic()
            if stopping:
                raise Interrupted
            if progress.step >= how.steps:
                return

            began = time.monotonic()
            progress.position, rows = next(data)
            with new_step(progress.step + 1, rows) as step:
                progress.step += 1
                yield step
            _count_update(step, how, progress)
            update_masks(model, how.masks, progress.step, progress.step == how.steps)

            tokens, seconds = step.batches[0].step_tokens, time.monotonic() - began
            if progress.step > first_step + 1 or how.steps == 1:  # the first step compiles
                progress.timed_tokens += tokens
                progress.timed_seconds += seconds
            bar.set_postfix(loss=f"{step.figures['loss']:.4f}", refresh=False)
            bar.update()
            if every(how.log_every) or progress.step == how.steps:
                more = {"perplexity": perplexity(step.figures["label_loss"])} if "label_loss" in step.figures else {}
                more |= {"learning_rate": optimizers[0].param_groups[0]["lr"], "tokens_per_second": tokens / seconds}
                on_main(partial(log, progress.step, step.figures | more))


def _count_update(step: Step, how: Training, progress: Progress) -> None:
    if not step.figures:
        raise UserError(f"Step {step.number} did not call step.clip_gradients(). Call it before optimizer.step().")
    if step.is_finite:
        progress.updates, progress.bad_steps = progress.updates + 1, 0
        return
    progress.bad_steps += 1
    warn(f"step {step.number} is skipped: loss {step.figures['loss']}, gradient norm {step.figures['grad_norm']}.")
    ends_badly = step.number == how.steps and progress.bad_steps >= min(2, how.steps)
    if progress.bad_steps == _BAD_STEPS_IN_A_ROW or ends_badly:
        raise FloatingPointError(f"The loss or gradient was not finite for {progress.bad_steps} steps in a row.")


def _note_evaluation(figures: dict, original: dict, how: Training, progress: Progress, log: Callable) -> None:
    on_main(partial(log, progress.step, {f"eval_{name}": value for name, value in figures.items()}))
    known, progress.evaluated_step = progress.evaluations, progress.step
    known |= {"original": original, "start": known.get("start", figures), "latest": figures}
    is_candidate = how.keeps_best and how.steps and progress.step >= how.masks.prune_until
    if is_candidate and ("best" not in known or figures[progress.criterion] < known["best"][progress.criterion]):
        known["best"], progress.best_step = figures, progress.step

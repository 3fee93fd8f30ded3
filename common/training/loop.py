"""The training loop: all that lies between one step and the next. What happens within a step is the script's.

Before a step, the loop evaluates and saves if either is due, and stops if a signal asked it to. After a step, it
updates the masks and logs. All its state is in one `Progress`, which a checkpoint stores.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..model.batch import PackedSequence
from ..model.language_model import LanguageModel
from ..system.compiling import agree_on_compiling
from ..system.errors import Interrupted, UserError
from ..system.ranks import on_main, progress_bar, stop_requested, sum_over_ranks, warn
from .evaluation import Figures, perplexity
from .optimizers import Optimizers, stepping_whole_tensors
from .pruning import MaskSchedule, update_masks
from .step import Step, StepMaker, StepSettings

_MOST_BAD_STEPS = 5  # one after another


@dataclass(frozen=True)
class Training(StepSettings):
    masks: MaskSchedule = MaskSchedule()
    first_step: int = 0  # a phase of a run may begin later than the schedule, or pause before its end
    pause_at: int | None = None
    keeps_best: bool = False
    log_every: int = 1  # for each of the intervals, 0 is never
    evaluate_every: int = 0
    save_every: int = 0
    save_minutes: float = 0


@dataclass
class Progress:
    """Holds all of a run's state that is not a tensor."""

    step: int = 0
    position: int = 0  # in the data
    updates: int = 0  # the steps that reached the weights
    bad_steps: int = 0  # the steps since the last whose loss and gradient were finite
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    evaluated_step: int = -1
    best_step: int | None = None
    evaluations: dict[str, Figures] = field(default_factory=dict)  # "original", "start", "latest" and "best"
    criterion: str = "objective"  # the evaluation's figure that training is to lower

    @property
    def tokens_per_second(self) -> float:
        return self.timed_tokens / self.timed_seconds if self.timed_seconds else 0.0

    def is_at_multiple_of(self, steps: int) -> bool:
        return steps > 0 and self.step % steps == 0


class Checkpoints(NamedTuple):
    """The loop says when to call these. Its caller knows where the files go."""

    save: Callable[[], None]
    resume: Callable[[], None] | None = None


def training_steps(
    model: LanguageModel,
    optimizers: Optimizers,
    data: Iterator[tuple[int, list[list[PackedSequence]]]],
    training: Training,
    progress: Progress,
    log: Callable[[int, Figures], None],
    evaluate: Callable[[], tuple[Figures, Figures]] | None = None,
    checkpoints: Checkpoints | None = None,
) -> Generator[Step, None, None]:
    """Yield the steps from `progress` on, and update it. `data` gives the position after each step, and its batches."""
    maker = StepMaker(model, optimizers, training)  # it notes the peak rates, which a checkpoint is about to replace
    if checkpoints and checkpoints.resume:
        checkpoints.resume()
    elif training.steps:
        update_masks(model, training.masks, step=0)
    first_step = saved_step = progress.step
    saved_at = time.monotonic()

    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar("training", training.steps, progress.step, shown=training.steps > 0))
        for optimizer in optimizers:
            stack.enter_context(stepping_whole_tensors(optimizer))
        while True:
            # Ranks see different clocks and signals, so they vote.
            is_late_here = 0 < training.save_minutes * 60 < time.monotonic() - saved_at
            is_save_overdue = sum_over_ranks(is_late_here)[0] > 0
            is_stopping = stop_requested()

            # Evaluate at the start, at the end, and every so many steps.
            is_at_an_end = progress.step in (training.first_step, training.pause_at, training.steps)
            is_evaluation_due = is_at_an_end or progress.is_at_multiple_of(training.evaluate_every)
            is_new_best = False
            if evaluate and is_evaluation_due and progress.evaluated_step < progress.step and not is_stopping:
                try:
                    figures, of_original = evaluate()
                except Interrupted:
                    is_stopping = True
                else:
                    on_main(partial(log, progress.step, {f"eval_{name}": value for name, value in figures.items()}))
                    _note_evaluation(figures, of_original, training, progress)
                    # The start and the end need no checkpoint.
                    is_new_best = progress.best_step == progress.step and not is_at_an_end
            agree_on_compiling()

            # Save. While steps are failing, routine saves pause, so that the good checkpoints are not rotated away.
            is_routine = (is_save_overdue or progress.is_at_multiple_of(training.save_every)) and not progress.bad_steps
            has_unsaved_steps = progress.step > saved_step
            is_pausing = progress.step == training.pause_at
            if checkpoints and (is_new_best or (has_unsaved_steps and (is_stopping or is_pausing or is_routine))):
                checkpoints.save()
                saved_step, saved_at = progress.step, time.monotonic()
            if is_stopping:
                raise Interrupted
            if is_pausing or progress.step >= training.steps:
                return

            # The script takes the step.
            began = time.monotonic()
            progress.position, sequences_by_batch = next(data)
            with maker.step(progress.step + 1, sequences_by_batch) as step:
                progress.step += 1
                yield step
            is_last = progress.step == training.steps
            _count_update(step, training, progress)
            update_masks(model, training.masks, progress.step, is_last)

            # Log.
            tokens = step.batches[0].step_tokens
            seconds = time.monotonic() - began
            if progress.step > first_step + 1 or training.steps == 1:  # the first step compiles, so it is not timed
                progress.timed_tokens += tokens
                progress.timed_seconds += seconds
            bar.set_postfix(loss=f"{step.figures['loss']:.4f}", refresh=False)
            bar.update()
            if is_last or progress.is_at_multiple_of(training.log_every):
                line = dict(step.figures)
                if "label_loss" in line:
                    line["perplexity"] = perplexity(line["label_loss"])
                line["learning_rate"] = optimizers[0].param_groups[0]["lr"]
                line["tokens_per_second"] = tokens / seconds
                on_main(partial(log, progress.step, line))


def _count_update(step: Step, training: Training, progress: Progress) -> None:
    """Count a finished step. One that is not finite was skipped, and several of those stop the run."""
    if not step.figures:
        raise UserError(f"Step {step.number} did not call step.clip_gradients(). Call it before optimizer.step().")
    if step.is_finite:
        progress.updates += 1
        progress.bad_steps = 0
        return
    progress.bad_steps += 1
    warn(f"step {step.number} is skipped: loss {step.figures['loss']}, gradient norm {step.figures['grad_norm']}.")
    ends_badly = step.number == training.steps and progress.bad_steps >= min(2, training.steps)
    if progress.bad_steps == _MOST_BAD_STEPS or ends_badly:
        raise FloatingPointError(f"The loss or gradient was not finite for {progress.bad_steps} steps in a row.")


def _note_evaluation(figures: Figures, of_original: Figures, training: Training, progress: Progress) -> None:
    evaluations = progress.evaluations
    evaluations.setdefault("start", figures)
    evaluations["latest"] = figures
    evaluations["original"] = of_original
    progress.evaluated_step = progress.step

    # Until gradual pruning ends, the model is not yet the one that was asked for.
    if not (training.keeps_best and training.steps and progress.step >= training.masks.prune_until):
        return
    if "best" not in evaluations or figures[progress.criterion] < evaluations["best"][progress.criterion]:
        evaluations["best"] = figures
        progress.best_step = progress.step

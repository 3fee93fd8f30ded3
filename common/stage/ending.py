"""Choose the weights that a run ends on: its last, its best, or its start if training made the model worse."""

import statistics
from collections.abc import Callable
from dataclasses import replace

from ..model.language_model import LanguageModel
from ..storage.checkpoint_files import check_whole_together, read_state
from ..system.errors import UserError
from ..system.ranks import on_main, say, together, warn
from ..system.shards import fill
from ..training.checkpoints import Progress, restore
from ..training.pruning import update_masks
from .calibrating import starting_weights
from .log import read_log
from .run import Run


def choose_final_weights(run: Run, model: LanguageModel, progress: Progress, save_last: Callable[[], None]) -> str:
    """Load them into `model`, and return the name of their evaluation in `progress`."""
    if progress.best_step not in (None, 0, progress.step) and _load_best(run, model, progress):
        say(f"The best weights are those of step {progress.best_step}; the run ends on them.")
        return "best"
    if not progress.step or run.training.masks.prune_until:  # gradual pruning starts dense, and is meant to cost
        return "latest"
    began, ended = (progress.evaluations[moment][progress.criterion] for moment in ("start", "latest"))
    if ended <= began and progress.best_step != 0:
        return "latest"

    problem = (
        f"Training did not improve the model: its loss on the evaluation data went from {began:.4g} to {ended:.4g}."
    )
    problem += f"\n{on_main(lambda: _likely_cause(run, began))}"
    if run.flags.load_best_model_at_end is False:
        run.metrics["setback"] = f"{problem}\nThe stage has the last weights, as --load_best_model_at_end is false."
        return "latest"
    run.metrics["setback"] = f"{problem}\nSo the run ends on its start, the model as it was before training."
    if not run.training.keeps_best:
        save_last()
        run.metrics["setback"] += f" The last weights are in its checkpoint-{progress.step}."
    together(lambda: fill(model.tensors, starting_weights(run, model.plan)))
    update_masks(model, replace(run.training.masks, hold_layers=()), 0)
    return "start"


def _likely_cause(run: Run, began: float) -> str:
    losses = [line["loss"] for line in read_log(run.folder) if line.get("loss") is not None]
    if losses and statistics.median(losses[len(losses) * 3 // 4 :]) < began:
        return "It is lower on the training data, so that is likely too little. Give more data, or take fewer steps."
    rates = f"--learning_rate ({run.flags.learning_rate:g}) or --scale_learning_rate"
    return f"It is no lower on the training data, so the rate is likely too high. Lower {rates}."


def _load_best(run: Run, model: LanguageModel, progress: Progress) -> bool:
    folders = [run.folder, *([run.checkpoint.parent] if run.checkpoint else [])]
    paths = [folder / f"checkpoint-{progress.best_step}" for folder in folders]
    best = next((path for path in paths if path.exists()), paths[0])
    try:
        check_whole_together(best)
    except UserError as error:
        warn(f"the best checkpoint cannot be used, so the run ends on the better of its start and its end. ({error})")
        return False
    together(lambda: restore(read_state(best), model))
    return True

"""Delayed quantization: train the first steps unquantized, then calibrate what they made, and train the rest quantized.

Inside a quantizer a small update changes no code, so a model or an adapter learns faster without one. Both phases
share the run's folder, its order of rows and its one falling rate (Dremov et al., "Compute-Optimal
Quantization-Aware Training", 2025). The first ends on a checkpoint, which is the model that the second calibrates.
"""

import gc
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from ..storage.model_folder import ModelFolder, open_model
from ..system.errors import UserError
from ..system.ranks import joined, on_main, say, together
from .checkpointing import read_progress
from .run import Run


def phases(run: Run) -> Iterator[Run]:
    """Yield the runs to train in turn: the run itself, or its two phases if it has a --quantize_after."""
    boundary = int(run.flags.quantize_after or 0)
    if not boundary:
        yield run
        return
    checkpoint = run.checkpoint
    if not checkpoint or read_progress(checkpoint).step < boundary:
        with run.working():
            on_main(lambda: run.output.remove("start/*"))  # it was calibrated from steps that are now taken again
        yield _unquantized(run, boundary)
        gc.collect()  # FSDP2's reference cycles would keep that phase's model
        checkpoint = run.folder / f"checkpoint-{boundary}"
    second = replace(run, checkpoint=checkpoint, training=replace(run.training, first_step=boundary))
    yield replace(second, fine_tuned=_model_to_calibrate(second, checkpoint))


def _unquantized(run: Run, boundary: int) -> Run:
    plan = replace(run.input.plan, adapter=run.plan.adapter)
    plan = replace(plan, masks=run.plan.masks, masks_from_zeros=run.plan.masks_from_zeros)
    training = replace(run.training, pause_at=boundary, keeps_best=False)
    settings = run.settings | {"plan": asdict(run.plan)}  # for a resume from one of its checkpoints alone
    return replace(run, plan=plan, calibration=None, training=training, settings=settings)


@joined()
def _model_to_calibrate(run: Run, checkpoint: Path) -> ModelFolder | None:
    """Return the first phase's result. Return None if it is calibrated already, or is worse than the input."""
    boundary = run.training.first_step
    if not on_main(checkpoint.exists):
        raise UserError(f"The script left its loop before step {boundary}. To do that, pass --quantize_after 0.")
    progress = read_progress(checkpoint)
    if progress.step > boundary:
        return None
    if progress.evaluations and run.flags.load_best_model_at_end is not False:
        began, ended = (progress.evaluations[moment][progress.criterion] for moment in ("start", "latest"))
        if ended > began:
            problem = (
                f"The first {boundary} steps raised the loss on the evaluation data from {began:.4g} to {ended:.4g}"
            )
            run.metrics["dropped_steps"] = f"{problem}, so they were dropped. Lower --learning_rate, or give more data."
            say(run.metrics["dropped_steps"])
            return None
    say(f"The model of step {boundary} is now quantized, and the run goes on from there.")
    model = together(lambda: open_model(str(checkpoint), run.input.access))
    model.check_files_together()
    return model

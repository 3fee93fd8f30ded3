"""Hand a run to the training loop: its data, its log, its evaluation and its checkpoints."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch.optim import Optimizer

from ..data.batches import batches_for_rank
from ..model.architecture import find_blocks
from ..model.language_model import LanguageModel
from ..model.losses import distillation_loss, label_loss
from ..system.compiling import compiled_blocks
from ..system.device import device
from ..system.errors import UserError
from ..system.ranks import on_main, say, waiting_at_most, world_size
from ..system.shards import Optimizers
from ..training.checkpoints import Checkpoints, Progress
from ..training.evaluation import Loss
from ..training.loop import training_steps
from ..training.steady_codes import typical_cell
from ..training.step import Step, grouped_parameters
from .checkpointing import read_progress, resume_from, save_checkpoint
from .ending import choose_final_weights
from .evidence import Evidence, record_figures
from .log import Log
from .run import Run
from .settings import training_rows

_STEPS_THAT_REPAY_COMPILING = 200
_WORK_THAT_REPAYS_COMPILING = 5e12  # on a CPU: parameters times one rank's tokens


def parameter_groups(run: Run, model: LanguageModel) -> list[dict[str, Any]]:
    """For any torch optimizer, each with its peak rate and decay. The first is the blocks' 2-D matrices alone."""
    flags = run.flags
    code_rate = flags.cells_a_step * typical_cell(model) if flags.cells_a_step and model.plan.weights else None
    return grouped_parameters(model, flags.learning_rate, flags.scale_learning_rate, flags.weight_decay, code_rate)


def train(run: Run, model: LanguageModel, loss: Loss | None = None, teacher: LanguageModel | None = None) -> None:
    """The loop of the stock scripts, for one that changes only the loss. With no loss, this only evaluates."""
    flags, betas = run.flags, (run.flags.adam_beta1, run.flags.adam_beta2)
    optimizer = torch.optim.AdamW(parameter_groups(run, model), betas=betas, eps=flags.adam_epsilon, fused=True)
    for step in steps(run, model, optimizer if loss else [], teacher, loss):
        for batch in step.batches:
            terms = cast(Loss, loss)(batch)
            terms["loss"].backward()
            step.record(terms)
        if step.clip_gradients():
            optimizer.step()
        optimizer.zero_grad()


def steps(
    run: Run,
    model: LanguageModel,
    optimizers: Optimizer | Optimizers,
    teacher: LanguageModel | None = None,
    loss: Loss | None = None,
) -> Iterator[Step]:
    """The steps that are left. Between them it sets the rates, holds the masks, evaluates, logs and saves.

    The run is judged by `loss` on its evaluation data. By default that is the distillation loss, or else the labels'.
    """
    flags, optimizers = run.flags, [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    how, progress, resume = run.training, Progress(), None
    if not (optimizers and flags.do_train):
        optimizers, how = [], replace(how, steps=0)
    elif run.checkpoint:
        progress, resume = read_progress(run.checkpoint), partial(resume_from, run.checkpoint, model, optimizers)
        say(f"Resuming from {run.checkpoint}, at step {progress.step} of {how.steps}.")
    checkpoints = Checkpoints(partial(save_checkpoint, run, model, optimizers, progress), resume)
    order = training_rows(flags, run.data)

    def save_last() -> None:
        if not on_main((run.folder / f"checkpoint-{progress.step}").exists):
            checkpoints.save()

    reasons = {each: _why_eager(run, each) for each in (model, teacher) if each}
    blocks = [block for each, why in reasons.items() if not why for block in find_blocks(each.model)[1]]
    if how.steps:
        say(f"The blocks are not compiled: {reasons[model]}." if reasons[model] else "The blocks are compiled.")
    evidence = Evidence(run, model, teacher, _objective(run, model, teacher, loss) if how.steps else None)
    evaluation = evidence.measure if flags.do_eval else None
    with run.working(), closing(Log(run, keep_until=progress.step or -1)) as log:
        rows = (
            (after, batches_for_rank(each, flags.per_device_train_batch_size))
            for after, each in order(progress.position)
        )
        loop = training_steps(model, optimizers, rows, how, progress, log.write, evaluation, checkpoints)
        try:
            while True:
                with waiting_at_most(flags.ddp_timeout):  # not around the script's own lines, which may take hours
                    step = next(loop, None)
                if not step:
                    break
                with compiled_blocks(blocks):
                    yield step
        except FloatingPointError as error:
            fix = f"Lower --learning_rate ({flags.learning_rate}) or --scale_learning_rate, or check the data."
            raise UserError(f"{error} Earlier checkpoints are whole. {fix}") from None
        finally:  # also when the script leaves the loop early
            loop.close()
            speed = progress.timed_tokens / progress.timed_seconds if progress.timed_seconds else 0.0
            run.metrics.update(steps=progress.step, tokens_per_second=speed)
            for moment in ("original", "start") if progress.evaluations else []:
                record_figures(run, moment, progress.evaluations[moment])
        if flags.do_eval:
            record_figures(run, "final", progress.evaluations[choose_final_weights(run, model, progress, save_last)])
            evidence.record_answers()


def _why_eager(run: Run, model: LanguageModel) -> str | None:
    """The shapes of lone experts change with every batch, and a hook inside a block is compiled anew for each."""
    # A GPU's steps are so short that only their number counts. For a stream, the work is underestimated.
    tokens = int(run.data.train.lengths.sum()) * run.steps / run.training.steps_per_epoch / world_size()
    work = tokens * sum(tensor.numel() for tensor in model.tensors.values()) if device().type == "cpu" else 0
    repays = run.steps >= _STEPS_THAT_REPAY_COMPILING or work >= _WORK_THAT_REPAYS_COMPILING
    stack = find_blocks(model.model)[0]
    reasons = {
        "--torch_compile is false": not run.flags.torch_compile,
        "their experts run one by one": any(".experts.0." in name for name in model.tensors),
        "modules inside them are compared": any(name.rpartition(".")[0] != stack for name in run.watched),
        "the run is short, and --torch_compile is not given": not (repays or "torch_compile" in run.flags.chosen),
    }
    return next(filter(reasons.get, reasons), None)


def _objective(run: Run, model: LanguageModel, teacher: LanguageModel | None, loss: Loss | None) -> Loss:
    """Return the loss by which the run is judged on its evaluation data."""
    if loss and run.flags.keep_columns and run.flags.do_eval and not run.data.eval[0].columns:
        say("--keep_columns does not reach the evaluation data, so the run is not judged by the script's own loss.")
    elif loss:
        return loss
    if teacher:
        return lambda batch: distillation_loss(model(batch), teacher(batch), batch, run.flags)
    return lambda batch: {"loss": label_loss(model(batch), batch)}

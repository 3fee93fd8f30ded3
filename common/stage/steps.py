"""Hand a run to the training loop, with its data, its log, its evaluation and its checkpoints."""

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
from ..reports.log import Log, read_log
from ..reports.results import add_figures, describe_setback
from ..storage.kept_outputs import FrozenModel
from ..system.compiling import compiled_blocks
from ..system.device import device
from ..system.errors import UserError
from ..system.ranks import on_main, say, together, waiting_at_most, world_size
from ..system.shards import fill
from ..training.evaluation import Loss
from ..training.learning_rates import Rates, RelativeRates, absolute_rates, grouped_parameters
from ..training.loop import Checkpoints, Progress, training_steps
from ..training.optimizers import Optimizers
from ..training.pruning import update_masks
from ..training.step import Step
from .calibrating import calibrated_errors, starting_weights
from .checkpointing import load_best, read_progress, resume_from, save_checkpoint
from .deciding import training_sequences
from .evaluating import Evaluation
from .frozen import keep_teachers_outputs
from .run import Run

_STEPS_THAT_REPAY_COMPILING = 200
_WORK_THAT_REPAYS_COMPILING = 5e12  # on a CPU: parameters times one rank's tokens


def parameter_groups(run: Run, model: LanguageModel) -> list[dict[str, Any]]:
    """Group the trained parameters for any torch optimizer. The first group is the blocks' 2-D matrices alone."""
    flags = run.flags
    rates = Rates(matrices=flags.learning_rate, vectors=flags.learning_rate, scales=flags.scale_learning_rate)
    if flags.relative_rates and model.plan.weights:
        errors = on_main(lambda: list(calibrated_errors(run).values()))
        rates = absolute_rates(model, RelativeRates(**flags.relative_rates), errors, rates)
        of_weights = f"{rates.quantized:.2g} for quantized weights, {rates.matrices:.2g} for other matrices"
        say(f"The peak rates are {of_weights}, {rates.vectors:.2g} for norms and {rates.scales:.2g} for scales.")
    return grouped_parameters(model, rates, flags.weight_decay)


def train(run: Run, model: LanguageModel, loss: Loss | None = None, teacher: FrozenModel | None = None) -> None:
    """Run the loop of the stock scripts, for one that changes only the loss. With no loss, this only evaluates."""
    betas = (run.flags.adam_beta1, run.flags.adam_beta2)
    optimizer = torch.optim.AdamW(parameter_groups(run, model), betas=betas, eps=run.flags.adam_epsilon, fused=True)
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
    teacher: FrozenModel | None = None,
    loss: Loss | None = None,
) -> Iterator[Step]:
    """Yield the steps that are left. Between them, set the rates, hold the masks, evaluate, log and save.

    The run is judged by `loss` on its evaluation data. By default that is the distillation loss, or else the labels'.
    """
    flags, training = run.flags, run.training
    optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    progress, resume = Progress(), None
    if not (optimizers and flags.do_train):
        optimizers, training = [], replace(training, steps=0)
    elif run.checkpoint and (progress := read_progress(run.checkpoint)).step > training.first_step:
        resume = partial(resume_from, run.checkpoint, model, optimizers)
        say(f"Resuming from {run.checkpoint}, at step {progress.step} of {training.steps}.")
    else:  # a second phase goes on with the first one's rows, and has a start of its own
        progress = replace(progress, evaluated_step=-1, evaluations={})
    checkpoints = Checkpoints(partial(save_checkpoint, run, model, optimizers, progress), resume)
    objective = _objective(run, model, teacher, loss) if training.steps else None
    with run.working(), waiting_at_most(flags.ddp_timeout):
        evaluation = Evaluation(run, model, teacher, objective) if flags.do_eval else None
        if teacher and training.steps:
            keep_teachers_outputs(run, teacher)
    blocks = _blocks_to_compile(run, model, teacher) if training.steps else []
    sequences = training_sequences(flags, run.data)(progress.position)
    data = ((position, batches_for_rank(each, flags.per_device_train_batch_size)) for position, each in sequences)
    datasets = list(run.data.eval.by_source) if flags.dataset or flags.eval_dataset else []

    with run.working(), closing(Log(run.output, flags.report_to, run.settings, progress.step or -1)) as log:
        evaluate = evaluation.measure if evaluation else None
        loop = training_steps(model, optimizers, data, training, progress, log.write, evaluate, checkpoints)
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
            run.metrics.update(steps=progress.step, tokens_per_second=progress.tokens_per_second)
            for moment in ("original", "start") if progress.evaluations else []:
                add_figures(run.metrics, moment, progress.evaluations[moment], datasets)
        if evaluation and not training.pause_at:
            ending = _choose_final_weights(run, model, progress, checkpoints)
            add_figures(run.metrics, "final", progress.evaluations[ending], datasets)
            if answers := evaluation.answers():
                run.metrics["answers"] = answers


def _objective(run: Run, model: LanguageModel, teacher: FrozenModel | None, loss: Loss | None) -> Loss:
    """Return the loss by which the run is judged on its evaluation data."""
    if loss and run.flags.keep_columns and run.flags.do_eval and not run.data.eval[0].columns:
        say("--keep_columns does not reach --eval_dataset, so the run is not judged by the script's own loss.")
    elif loss:
        return loss
    if teacher:
        return lambda batch: distillation_loss(model(batch), teacher(batch), batch, run.flags)
    return lambda batch: {"loss": label_loss(model(batch), batch)}


def _choose_final_weights(run: Run, model: LanguageModel, progress: Progress, checkpoints: Checkpoints) -> str:
    """Load the weights that the run ends on, and return the name of their evaluation: latest, best or start."""
    first_step = run.training.first_step
    if progress.best_step not in (None, first_step, progress.step) and load_best(run, model, progress):
        say(f"The best weights are those of step {progress.best_step}; the run ends on them.")
        return "best"
    if not progress.step or run.training.masks.prune_until:  # gradual pruning starts dense, and is meant to cost
        return "latest"
    began = progress.evaluations["start"][progress.criterion]
    ended = progress.evaluations["latest"][progress.criterion]
    if ended <= began and progress.best_step != first_step:
        return "latest"

    if first_step:
        setback = f"After step {first_step}, the loss on the evaluation data went from {began:.4g} to {ended:.4g}."
        start = "the model that was calibrated at that step"
    else:
        setback = on_main(lambda: describe_setback(began, ended, read_log(run.folder), run.flags.learning_rate))
        start = "the model as it was before training"
    if run.flags.load_best_model_at_end is False:
        run.metrics["setback"] = f"{setback}\nThe stage has the last weights, as --load_best_model_at_end is false."
        return "latest"
    run.metrics["setback"] = f"{setback}\nSo the run ends on its start, {start}."
    if not run.training.keeps_best:
        if not on_main((run.folder / f"checkpoint-{progress.step}").exists):
            checkpoints.save()
        run.metrics["setback"] += f" The last weights are in its checkpoint-{progress.step}."
    together(lambda: fill(model.tensors, starting_weights(run, model.plan)))
    update_masks(model, replace(run.training.masks, hold_layers=()), 0)
    return "start"


def _blocks_to_compile(run: Run, model: LanguageModel, teacher: FrozenModel | None) -> list[torch.nn.Module]:
    reason = _why_eager(run, model)
    say(f"The blocks are not compiled, since {reason}." if reason else "The blocks are compiled.")
    models = [model, teacher.loaded()] if teacher and teacher.is_loaded else [model]
    compiled = [each for each in models if not _why_eager(run, each)]
    return [block for each in compiled for block in find_blocks(each.model)[1]]


def _why_eager(run: Run, model: LanguageModel) -> str | None:
    if not run.flags.torch_compile:
        return "--torch_compile is false"
    if any(".experts.0." in name for name in model.tensors):  # their shapes change with every batch
        return "their experts run one by one"
    stack = find_blocks(model.model)[0]
    if any(name.rpartition(".")[0] != stack for name in run.watched):  # each such hook would be compiled anew
        return "modules inside them are compared"
    # A GPU's steps are so short that only their number counts. For a stream, the work is underestimated.
    tokens = int(run.data.train.lengths.sum()) * run.steps / run.training.steps_per_epoch / world_size()
    work = tokens * sum(tensor.numel() for tensor in model.tensors.values()) if device().type == "cpu" else 0
    if run.steps >= _STEPS_THAT_REPAY_COMPILING or work >= _WORK_THAT_REPAYS_COMPILING:
        return None
    return None if "torch_compile" in run.flags.chosen else "compiling would take longer than it saves"

"""Hand a run to the training loop: its data, its log, its evaluation and its checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..data.batches import dealt
from ..model.architecture import find_blocks
from ..model.batch import Batch
from ..model.language_model import LanguageModel
from ..system.checkpoint_files import check_whole_together
from ..system.compiling import compiled_blocks
from ..system.device import device
from ..system.errors import UserError
from ..system.files import holding
from ..system.ranks import say, together, waiting_at_most, warn, world_size
from ..system.shards import Optimizers, fill
from ..training.checkpoints import Progress, load_checkpoint, read_progress
from ..training.loop import training_steps
from ..training.pruning import update_masks
from ..training.steady_codes import typical_cell
from ..training.step import Step, grouped_parameters
from .calibrating import starting_weights
from .evidence import Evidence, record_figures
from .log import Log
from .run import Run
from .saving import checkpoints_of
from .settings import training_rows

# Returns this batch's share of the step's "loss", and of any other terms to log. Shares are summed over batches and
# ranks, so divide by batch.step_tokens or batch.step_labels, and not by the batch's own size.
Loss = Callable[[Batch], dict[str, Tensor]]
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
    for step in steps(run, model, optimizer if loss else [], teacher):
        for batch in step.batches:
            terms = cast(Loss, loss)(batch)
            terms["loss"].backward()
            step.record(terms)
        if step.clip_gradients():
            optimizer.step()
        optimizer.zero_grad()


def steps(
    run: Run, model: LanguageModel, optimizers: Optimizer | Optimizers, teacher: LanguageModel | None = None
) -> Iterator[Step]:
    """The steps that are left. Between them it sets the rates, holds the masks, evaluates, logs and saves."""
    flags, optimizers = run.flags, [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    if not (optimizers and flags.do_train):
        optimizers, how, checkpoints = [], replace(run.training, steps=0), None
    else:
        how, checkpoints = run.training, checkpoints_of(run, model)
    order = training_rows(flags, run.data)
    progress = read_progress(run.checkpoint) if checkpoints and run.checkpoint else Progress()
    reasons = {each: _why_eager(run, each) for each in (model, teacher) if each}
    blocks = [block for each, why in reasons.items() if not why for block in find_blocks(each.model)[1]]
    if how.steps:
        say(f"The blocks are not compiled: {reasons[model]}." if reasons[model] else "The blocks are compiled.")
    evidence = Evidence(run, model, teacher)
    evaluation = evidence.measure if flags.do_eval else None
    with holding(run.folder), closing(Log(run, keep_until=progress.step or -1)) as log:
        rows = ((after, dealt(each, flags.per_device_train_batch_size)) for after, each in order(progress.position))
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
            _end_on_best_or_last(run, model, progress)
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


def _end_on_best_or_last(run: Run, model: LanguageModel, progress: Progress) -> None:
    is_earlier = progress.best_step not in (None, progress.step)
    ending = "best" if is_earlier and _load_best(run, model, progress) else "latest"
    record_figures(run, "final", progress.evaluations[ending])
    criterion = run.training.criterion
    began, ended = (run.metrics[moment][criterion] for moment in ("start", "final"))
    if progress.step and not ended <= began and not run.training.masks.sparsity:
        fix = "Lower --learning_rate, give it more data, or pass --load_best_model_at_end."
        warn(f"the run ended worse than it began: its {criterion} rose from {began:.4f} to {ended:.4f}. {fix}")


def _load_best(run: Run, model: LanguageModel, progress: Progress) -> bool:
    if progress.best_step == 0:
        together(lambda: fill(model.tensors, starting_weights(run, model.plan)))
        update_masks(model, run.training.masks, 0)
    else:
        folders = [run.folder, *([run.checkpoint.parent] if run.checkpoint else [])]
        paths = [folder / f"checkpoint-{progress.best_step}" for folder in folders]
        best = next((path for path in paths if path.exists()), paths[0])
        try:
            check_whole_together(best)
        except UserError as error:
            warn(f"the best checkpoint cannot be used, so the run ends on its last weights. ({error})")
            return False
        load_checkpoint(best, model)
    say(f"The best weights are those of step {progress.best_step}; the run ends on them.")
    return True

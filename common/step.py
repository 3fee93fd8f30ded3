"""One optimizer step."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .architecture import find_blocks
from .batches import Batch
from .checkpoints import Progress
from .compiling import compiled_blocks
from .errors import UserError
from .evaluation import perplexity
from .gradual_pruning import update_masks
from .language_model import LanguageModel
from .optimizer import gradient_norm, gradients, make_optimizer, rate_tables, slow_down_scales
from .process import device, rank, warn, world_size
from .run import Run
from .sharding import device_mesh
from .steady_codes import RidingScales

# Returns this batch's share of the step's "loss", and of any other terms to log. Shares are summed over batches and
# ranks, so divide by batch.step_tokens or batch.step_labels, and not by the batch's own size.
Loss = Callable[[Batch], dict[str, Tensor]]
_BAD_STEPS_IN_A_ROW = 5
_STEPS_THAT_REPAY_COMPILING = 200
_WORK_THAT_REPAYS_COMPILING = 5e12  # on a CPU: parameters times one rank's tokens


class Stepper:
    def __init__(self, run: Run, model: LanguageModel, teacher: LanguageModel | None) -> None:
        self.run, self.model = run, model
        self.optimizer, self.scales = make_optimizer(model.tensors, run.flags), RidingScales(model)
        self.rates = rate_tables(self.optimizer, run.flags, run.steps, ramp=run.settings["ramps_scales"])
        self.compiled = [block for each in filter(None, (model, teacher)) for block in _blocks_to_compile(run, each)]

    def step(self, loss: Loss, batches: list[Batch], progress: Progress) -> dict[str, float]:
        """Returns what to log."""
        run, optimizer = self.run, self.optimizer
        for group, rates in zip(optimizer.param_groups, self.rates, strict=True):
            group["lr"] = float(rates[progress.step])
        values = self._find_gradients(loss, batches, progress.step)
        progress.step += 1
        # Both numbers are sums over all ranks, so all ranks skip or none does.
        if math.isfinite(values["loss"] + values["grad_norm"]):
            if 0 < run.flags.max_grad_norm < values["grad_norm"]:
                torch._foreach_mul_(gradients(optimizer), run.flags.max_grad_norm / values["grad_norm"])
            if run.settings["ramps_scales"]:
                slow_down_scales(optimizer, values["loss"])
            with self.scales.carrying_weights():
                optimizer.step()
            progress.updates, progress.bad_steps = progress.updates + 1, 0
        else:
            _skip(run, progress, values)
        optimizer.zero_grad()
        update_masks(run, self.model, progress.step)
        return values | {"learning_rate": optimizer.param_groups[0]["lr"]}

    def _find_gradients(self, loss: Loss, batches: list[Batch], step: int) -> dict[str, float]:
        flags, shares = self.run.flags, []
        self.model.train()
        # Dropout depends on the step alone, so there is no generator to save.
        torch.manual_seed(int(np.random.SeedSequence([flags.seed, step, rank()]).generate_state(1)[0]))
        with compiled_blocks(self.compiled):
            for batch in batches:
                batch.epoch = step / self.run.steps_per_epoch
                terms = loss(batch)
                terms["loss"].backward()
                shares.append(torch.stack([term.detach().to(device(), torch.float64) for term in terms.values()]))
        self.scales.complete_gradients()
        totals = torch.stack(shares).sum(0)
        dist.all_reduce(totals)
        norm = gradient_norm(self.optimizer, device_mesh(flags.shard_size).get_group("shard"))
        values = dict(zip([*terms, "grad_norm"], torch.cat([totals, norm[None]]).tolist(), strict=True))
        return values | ({"perplexity": perplexity(values["label_loss"])} if "label_loss" in values else {})


def _blocks_to_compile(run: Run, model: LanguageModel) -> list[nn.Module]:
    """Experts' shapes change with every batch, and a hook inside a block would be compiled anew for each."""
    stack, blocks = find_blocks(model.model)
    pays = "torch_compile" in run.flags.given or _repays_compiling(run, model)
    is_watched_inside = any(name.rpartition(".")[0] != stack for name in run.watched)
    has_experts = any("expert" in name for name in model.tensors)
    return list(blocks) if pays and not (is_watched_inside or has_experts) else []


def _repays_compiling(run: Run, model: LanguageModel) -> bool:
    """A GPU's steps are so short that only their number counts. For a stream, the work is underestimated."""
    tokens = int(run.data.train.lengths.sum()) * run.steps / run.steps_per_epoch / world_size()
    work = tokens * sum(tensor.numel() for tensor in model.tensors.values()) if device().type == "cpu" else 0
    return run.steps >= _STEPS_THAT_REPAY_COMPILING or work >= _WORK_THAT_REPAYS_COMPILING


def _skip(run: Run, progress: Progress, values: dict[str, float]) -> None:
    progress.bad_steps += 1
    warn(f"step {progress.step} is skipped: loss {values['loss']}, gradient norm {values['grad_norm']}.")
    ends_badly = progress.step == run.steps and progress.bad_steps >= min(2, run.steps)
    if progress.bad_steps == _BAD_STEPS_IN_A_ROW or ends_badly:
        raise UserError(
            f"The loss or gradient was not finite for {progress.bad_steps} steps in a row. "
            f"Earlier checkpoints are whole. Lower --learning_rate ({run.flags.learning_rate}) or "
            "--scale_learning_rate, or check the data and the model."
        )

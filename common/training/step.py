"""One optimizer step: the object that a script is handed, and what is set up around it.

The script runs each batch forwards and backwards, records its loss, calls `clip_gradients`, and steps its optimizer.
Each loss is already divided by the step's token count on all ranks, so FSDP2 only has to sum the gradients.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from transformers import get_scheduler

from ..model.batch import Batch, Document, PackedSequence, batches_of_a_step
from ..model.language_model import LanguageModel
from ..system.device import upload
from ..system.errors import UserError
from ..system.ranks import rank
from ..system.shards import local, shard_group
from .learned_scales import WeightRescaler
from .learning_rates import kind_of_parameter
from .optimizers import Optimizers, parameters_of


@dataclass(frozen=True)
class StepSettings:
    steps: int
    steps_per_epoch: int = 1
    schedule: str = "linear"  # of the learning rate, by transformers' name
    warmup_steps: int = 0
    max_grad_norm: float = 1.0
    seed: int = 0


@dataclass
class Step:
    """Take each batch's gradient and `record` its terms. Then `clip_gradients` says whether to update the weights."""

    number: int  # from 1
    batches: list[Batch]  # this rank's; there are several under gradient accumulation
    _maker: "StepMaker"
    _recorded: int = 0
    _terms: dict[str, Tensor] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)  # the whole step's, once the gradients are clipped

    def record(self, terms: Mapping[str, Tensor | float]) -> None:
        """Add one batch's share of the step's "loss", and of anything else to log. All ranks give the same names."""
        for name, term in terms.items():
            self._terms[name] = self._terms.get(name, 0) + upload(term).detach().double()
        self._recorded += 1
        # Under HSDP, the copies of the model exchange gradients only in a step's last batch.
        self._maker.model.set_requires_all_reduce(self._recorded >= len(self.batches) - 1)

    def clip_gradients(self) -> bool:
        """Complete the scales' gradients (learned_scales.py), and clip the norm of all gradients.

        Return False, on every rank alike, if the loss or a gradient is not finite.
        """
        if "loss" not in self._terms or self.figures or self._recorded < len(self.batches):
            raise UserError('Call step.record({"loss": ...}) for each batch, and then step.clip_gradients() once.')
        parameters = self._maker.parameters
        self._maker.rescaler.complete_gradients()

        totals = torch.stack(list(self._terms.values()))  # [terms]
        dist.all_reduce(totals)
        gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
        squared_norm = upload(nn.utils.get_total_norm(gradients)).square()  # of this rank's shards
        dist.all_reduce(squared_norm, group=shard_group(parameters[0]))
        *sums, norm = torch.cat([totals, squared_norm.sqrt()[None]]).tolist()  # the step's one wait for the device
        self.figures = dict(zip(self._terms, sums, strict=True)) | {"grad_norm": norm}

        max_norm = self._maker.settings.max_grad_norm
        if self.is_finite and 0 < max_norm < norm:
            torch._foreach_mul_(gradients, max_norm / norm)
        return self.is_finite

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.figures["loss"] + self.figures["grad_norm"])

    def replace_documents(self, change: Callable[[list[Document]], list[Document]]) -> None:
        """Train on what `change` makes of each batch's documents. Every rank must call this, before any loss."""
        sequences = [[[document] for document in change(batch.documents)] for batch in self.batches]
        self.batches = batches_of_a_step(sequences, self.batches[0].epoch)


class StepMaker:
    """Sets up each step: its learning rates, its random numbers, and the weights that move with their scales.

    All of that is a function of the step's number, so a resume has no scheduler and no generator to restore.
    """

    def __init__(self, model: LanguageModel, optimizers: Optimizers, settings: StepSettings) -> None:
        self.model = model
        self.settings = settings
        trained = {name: tensor for name, tensor in model.tensors.items() if tensor.requires_grad}
        if optimizers:
            _check_parameters(optimizers, trained, model)
        names = sorted(trained, key=lambda name: kind_of_parameter(name, trained[name]))
        self.parameters = [trained[name] for name in names]
        self.rescaler = WeightRescaler(model)

        self.groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.peak_rates = [float(group["lr"]) for group in self.groups]
        schedule = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
        placeholder = optim.SGD([torch.zeros(1)], lr=1.0)  # transformers gives a schedule only for an optimizer
        self.rate_factor = get_scheduler(schedule, placeholder, settings.warmup_steps, settings.steps).lr_lambdas[0]

    @contextmanager
    def step(self, number: int, sequences_by_batch: list[list[PackedSequence]]) -> Iterator[Step]:
        steps_done = number - 1
        for group, peak_rate in zip(self.groups, self.peak_rates, strict=True):
            group["lr"] = peak_rate * self.rate_factor(steps_done)
        seed = np.random.SeedSequence([self.settings.seed, steps_done, rank()]).generate_state(1)[0]
        torch.manual_seed(int(seed))  # for dropout and sampling

        batches = batches_of_a_step(sequences_by_batch, epoch=steps_done / self.settings.steps_per_epoch)
        self.model.train()
        self.model.set_requires_all_reduce(len(batches) == 1)
        with self.rescaler.following_scales():
            yield Step(number, batches, self)


def _check_parameters(optimizers: Optimizers, trained: dict[str, Tensor], model: LanguageModel) -> None:
    counts = Counter(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
    for name, tensor in trained.items():
        if counts[tensor] != 1:
            fix = "Put each trained parameter in one. To hold it still, give its group a rate of 0."
            raise UserError(f"{name} is in {counts[tensor]} of the optimizers' groups. {fix}")
    if counts.keys() - set(model.tensors.values()):
        raise UserError("An optimizer has a parameter that is not the model's. Take all from parameter_groups().")

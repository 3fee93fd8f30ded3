"""One step: what a script is handed, and what any torch optimizer needs around it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from transformers import get_scheduler

from ..model.architecture import find_blocks
from ..model.batch import Batch, Document, PackedSequence, batches_of_a_step
from ..model.language_model import LanguageModel
from ..system.device import upload
from ..system.errors import UserError
from ..system.ranks import rank
from ..system.shards import Optimizers, local, parameters_of, shard_group
from .steady_codes import RidingScales

MATRIX, VECTOR, SCALE = range(3)


@dataclass(frozen=True)
class Stepping:
    steps: int
    steps_per_epoch: int = 1
    schedule: str = "linear"  # by transformers' name
    warmup_steps: int = 0
    max_grad_norm: float = 1.0
    seed: int = 0


@dataclass
class Step:
    """Take each batch's gradient and `record` its terms. Then `clip_gradients` says whether to update the weights."""

    number: int  # from 1
    batches: list[Batch]
    _parameters: list[Tensor]
    _max_grad_norm: float
    _riding: RidingScales
    _model: LanguageModel
    _recorded: int = 0
    _terms: dict[str, Tensor] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)  # the whole step's, once the gradients are clipped

    def replace_documents(self, change: Callable[[list[Document]], list[Document]]) -> None:
        """Train on what `change` makes of each batch's documents. Every rank must call this, before any loss."""
        rows = [[[document] for document in change(batch.documents)] for batch in self.batches]
        self.batches = batches_of_a_step(rows, self.batches[0].epoch)

    def record(self, terms: Mapping[str, Tensor | float]) -> None:
        """One batch's share of the step's "loss", and of anything else to log. Every rank must give the same names."""
        for name, term in terms.items():
            self._terms[name] = self._terms.get(name, 0) + upload(term).detach().double()
        self._recorded += 1
        self._model.set_requires_all_reduce(self._recorded >= len(self.batches) - 1)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.figures["loss"] + self.figures["grad_norm"])

    def clip_gradients(self) -> bool:
        """False if the loss or a gradient is not finite. Both are sums over all ranks, so all skip or none does."""
        if "loss" not in self._terms or self.figures or self._recorded < len(self.batches):
            raise UserError('Call step.record({"loss": ...}) for each batch, and then step.clip_gradients() once.')
        self._riding.complete_gradients()
        totals = torch.stack(list(self._terms.values()))
        dist.all_reduce(totals)
        gradients = [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        squared = upload(nn.utils.get_total_norm(gradients)).square()
        dist.all_reduce(squared, group=shard_group(self._parameters[0]))
        *sums, norm = torch.cat([totals, squared.sqrt()[None]]).tolist()
        self.figures = dict(zip(self._terms, sums, strict=True)) | {"grad_norm": norm}
        if self.is_finite and 0 < self._max_grad_norm < norm:
            torch._foreach_mul_(gradients, self._max_grad_norm / norm)
        return self.is_finite


def step_maker(model: LanguageModel, optimizers: Optimizers, how: Stepping) -> Callable:
    """What is set up around each step: its rates, its random numbers, and weights that ride on their scales."""
    held = Counter(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
    trained = {name: tensor for name, tensor in model.tensors.items() if tensor.requires_grad}
    if optimizers and (wrong := [name for name, tensor in trained.items() if held[tensor] != 1]):
        fix = "Put each trained parameter in one. To hold it still, give its group a rate of 0."
        raise UserError(f"{wrong[0]} is in {held[trained[wrong[0]]]} of the optimizers' groups. {fix}")
    if held.keys() - set(model.tensors.values()):
        raise UserError("An optimizer has a parameter that is not the model's. Take all from parameter_groups().")
    kinds = {tensor: kind_of_parameter(name, tensor) for name, tensor in trained.items()}
    parameters, riding = sorted(kinds, key=kinds.__getitem__), RidingScales(model)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    peaks = [float(group["lr"]) for group in groups]
    name = "constant_with_warmup" if how.schedule == "constant" else how.schedule
    # As a function of the step, a schedule has no state to save.
    factor = get_scheduler(name, optim.SGD([torch.zeros(1)], lr=1.0), how.warmup_steps, how.steps).lr_lambdas[0]

    @contextmanager
    def new_step(number: int, rows: list[list[PackedSequence]]) -> Iterator[Step]:
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak * factor(number - 1)
        batches = batches_of_a_step(rows, (number - 1) / how.steps_per_epoch)
        model.train()
        # Dropout and sampling depend on the step alone, so there is no generator to save.
        torch.manual_seed(int(np.random.SeedSequence([how.seed, number - 1, rank()]).generate_state(1)[0]))
        model.set_requires_all_reduce(len(batches) == 1)
        with riding.carrying_weights():
            yield Step(number, batches, parameters, how.max_grad_norm, riding, model)

    return new_step


def kind_of_parameter(name: str, tensor: Tensor) -> int:
    if name.endswith((".log_scale", ".log_input_scale")):
        return SCALE
    return MATRIX if tensor.ndim > 1 and not name.endswith("bias") else VECTOR


def grouped_parameters(
    model: LanguageModel, rate: float, scale_rate: float, decay: float, code_rate: float | None = None
) -> list[dict[str, Any]]:
    """Four groups: the blocks' 2-D matrices; embeddings, head and stacks of experts; vectors; and the scales.

    A `code_rate` is for quantized weights. The first group then has no others, and a fifth has those of the second.
    """
    stack = find_blocks(model.model)[0] + "."
    settings = [(code_rate or rate, decay), (rate, decay), (rate, 0.0), (scale_rate, 0.0), (code_rate, decay)]
    groups: list[dict[str, Any]] = [{"params": [], "lr": lr, "weight_decay": weight} for lr, weight in settings]
    in_blocks, *by_kind, with_codes = groups
    for name, tensor in model.tensors.items():
        kind = kind_of_parameter(name, tensor)
        has_codes = name.removesuffix(".weight") in model.plan.weights
        if kind == MATRIX and tensor.ndim == 2 and name.startswith(stack) and (has_codes or not code_rate):
            group = in_blocks
        elif code_rate and has_codes:
            group = with_codes
        else:
            group = by_kind[kind]
        if tensor.requires_grad:
            group["params"].append(tensor)
    return groups if with_codes["params"] else groups[:4]

"""Losses over the vocabulary, a chunk of tokens at a time, so that no model's full logits ever exist.

Each chunk's gradient is taken while its logits are there, so backward does not compute them again.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.compiling import run_fused
from ..system.device import LOGITS_PER_CHUNK, kind_of, upload, widened
from .batch import IGNORED, Batch
from .language_model import Head, Output, transform_logits

# From a chunk's float32 logits, the teacher's (or None) and the targets, to a vector of sums over its tokens.
Sums = Callable[[Tensor, Any, Tensor], Tensor]
Divergence = Callable[[Tensor, Tensor], Tensor]


class Weights(Protocol):
    temperature: float
    label_loss_weight: float
    block_loss_weight: float


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def forward_kl(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher || student) of each token, in nats."""
    teacher = teacher_logits.log_softmax(-1)
    return (teacher.exp() * (teacher - student_logits.log_softmax(-1))).sum(-1)


def label_loss(output: Output, batch: Batch) -> Tensor:
    """This batch's share of the step's mean cross-entropy. The head runs only where there are labels."""
    return sum_over_tokens(_label_sums, [1 / batch.step_labels], batch.labelled, batch, output)[0]


def _label_sums(logits: Tensor, _teacher: None, targets: Tensor) -> Tensor:
    return cross_entropy(logits, targets)[None]


def distillation_loss(
    student: Output, teacher: Output, batch: Batch, flags: Weights, divergence: Divergence = forward_kl
) -> dict[str, Tensor]:
    """This batch's share of the step's `loss`, and of its unweighted parts, for the log.

    `divergence` takes both models' logits [tokens, vocabulary], after the temperature, and gives a value per token.
    """
    temperature, share = flags.temperature, flags.label_loss_weight

    def sums(logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
        shared = min(logits.shape[-1], teacher_logits.shape[-1])  # the rest pads one model's vocabulary
        softened = divergence(logits[:, :shared] / temperature, teacher_logits[:, :shared] / temperature)
        on_labels = cross_entropy(logits if share else logits.detach(), targets)
        return torch.stack([softened.sum() * temperature**2, on_labels])

    weights = [(1 - share) / batch.step_tokens, share / batch.step_labels]
    loss, (distilled, labelled) = sum_over_tokens(sums, weights, batch.tokens, batch, student, teacher)
    terms = {"distill_loss": distilled / batch.step_tokens, "label_loss": labelled / batch.step_labels}
    if student.watched:
        terms["block_loss"] = block_loss(student, teacher, batch)
        loss = loss + flags.block_loss_weight * terms["block_loss"]
    return {"loss": loss + student.router_loss, **terms}


def block_loss(student: Output, teacher: Output, batch: Batch) -> Tensor:
    """SquareHead (Kurtic et al.): the blocks' squared errors, each relative to the teacher's mean square.

    The ratio is taken for each token. Taken over a batch, it would depend on how the step is split, and the few
    tokens with huge activations would be all that counts.
    """
    size, pairs = partial(Tensor.norm, dim=-1, dtype=torch.float32), zip(student.watched, teacher.watched, strict=True)
    errors = [size(ours - theirs).square() / size(theirs).square().clamp(min=1e-12) for ours, theirs in pairs]
    return torch.stack(errors).mean(0)[batch.tokens].sum() / batch.step_tokens


def sum_over_tokens(
    losses: Sums, weights: list[float], positions: Tensor, batch: Batch, student: Output, teacher: Output | None = None
) -> tuple[Tensor, Tensor]:
    """The weighted total of `losses` at these positions, with its gradient, and their plain sums, without."""
    hidden, head = student.hidden[positions], student.head.for_many_products()
    factors = upload(weights)
    inputs = (hidden, student.head.weight, head.bias)
    gradients: list[Any] = [
        torch.zeros_like(like) if torch.is_grad_enabled() and like is not None and tensor.requires_grad else None
        for tensor, like in zip(cast(Any, inputs), (hidden, head.weight, head.bias), strict=True)
    ]

    sums = torch.zeros(len(weights), dtype=torch.float64, device=hidden.device)
    with torch.no_grad():
        for part, logits, rest in _chunks(losses, hidden, head, positions, batch, teacher):
            if all(gradient is None for gradient in gradients):
                sums += run_fused(_chunk_sums, logits, *rest)
                continue
            gradient, chunk_sums = run_fused(_chunk_gradient, logits, factors, *rest)
            sums += chunk_sums
            if gradients[0] is not None:
                gradients[0][part] = gradient if head.weight is None else gradient @ head.weight
            if gradients[1] is not None:
                gradients[1].addmm_(gradient.T, widened(hidden[part]))
            if gradients[2] is not None:
                gradients[2] += gradient.sum(0)
    return _KnownGradients.apply((sums * factors).sum().float(), gradients, *inputs), sums


def for_each_label(measure: Sums, batch: Batch, student: Output, teacher: Output) -> list[Tensor]:
    """What `measure` gives for each chunk of the labelled positions, in order. For use without gradients."""
    hidden, head = student.hidden[batch.labelled], student.head.for_many_products()
    chunks = _chunks(measure, hidden, head, batch.labelled, batch, teacher)
    return [run_fused(_chunk_sums, logits, *rest) for _, logits, rest in chunks]


def _chunks(
    losses: Sums, hidden: Tensor, head: Head, positions: Tensor, batch: Batch, teacher: Output | None
) -> Iterator[tuple[slice, Tensor, tuple]]:
    """Each one's part of `hidden`, its product with the head, and the other arguments of `_chunk_sums`."""
    their_head, targets = teacher.head.for_many_products() if teacher else None, batch.targets[positions]
    vocabulary = hidden.shape[-1] if head.weight is None else len(head.weight)
    chunks = max(-(-len(hidden) * vocabulary // LOGITS_PER_CHUNK[kind_of(hidden.device)]), 1)
    size = max(-(-len(hidden) // chunks), 1)
    transforms = (hidden.dtype, head.transform), teacher and (teacher.hidden.dtype, teacher.head.transform)
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        theirs = their_head.product(teacher.hidden[positions[part]]) if teacher and their_head else None
        yield part, head.product(hidden[part]), (theirs, targets[part].clone(), losses, *transforms)


def _chunk_sums(logits: Tensor, theirs: Any, targets: Tensor, losses: Sums, own: Any, other: Any) -> Tensor:
    return losses(transform_logits(logits, *own), None if theirs is None else transform_logits(theirs, *other), targets)


def _chunk_gradient(logits: Tensor, factors: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    def total(logits: Tensor) -> tuple[Tensor, Tensor]:
        sums = _chunk_sums(logits, *rest)
        return (sums * factors).sum(), sums

    gradient, sums = torch.func.grad(total, has_aux=True)(logits)
    return widened(gradient), sums


class _KnownGradients(torch.autograd.Function):
    """Attach gradients that are already computed to a value."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor | None], *_inputs: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(None if gradient is None else gradient.mul_(grad) for gradient in gradients)

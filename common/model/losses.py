"""Losses over the vocabulary, a chunk of tokens at a time, so that no model's full logits ever exist.

Each chunk's gradient is taken while its logits are there, so the backward pass does not compute them again.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.compiling import run_fused
from ..system.device import LOGITS_PER_CHUNK, kind_of, upload
from .batch import IGNORED, Batch
from .language_model import Head, Output, transform_logits
from .matmul import upcast

# Takes a chunk's float32 logits, the teacher's (or None) and the targets. Returns a vector of sums over its tokens.
ChunkLosses = Callable[[Tensor, Any, Tensor], Tensor]
Divergence = Callable[[Tensor, Tensor], Tensor]


class DistillationSettings(Protocol):
    temperature: float
    label_loss_weight: float
    block_loss_weight: float


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy, summed over the tokens that have a target."""
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def forward_kl(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return KL(teacher || student) for each token, in nats."""
    teacher = teacher_logits.log_softmax(-1)
    return (teacher.exp() * (teacher - student_logits.log_softmax(-1))).sum(-1)


def label_loss(output: Output, batch: Batch) -> Tensor:
    """Return this batch's share of the step's mean cross-entropy. Logits are computed only where there are labels."""
    loss, _ = sum_over_tokens(_label_sums, [1 / batch.step_labels], batch.labelled, batch, output)
    return loss


def _label_sums(logits: Tensor, _teacher: None, targets: Tensor) -> Tensor:
    return cross_entropy(logits, targets)[None]


def distillation_loss(
    student: Output,
    teacher: Output,
    batch: Batch,
    flags: DistillationSettings | None = None,
    divergence: Divergence = forward_kl,
) -> dict[str, Tensor]:
    """Return this batch's share of the step's `loss`, and of its unweighted parts, which are for the log.

    `divergence` takes both models' logits [tokens, vocabulary], after the temperature, and gives a value per token.
    Without `flags`, the loss is that divergence alone, at temperature 1.
    """
    temperature = flags.temperature if flags else 1.0
    label_weight = flags.label_loss_weight if flags else 0.0

    def sums(logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
        shared = min(logits.shape[-1], teacher_logits.shape[-1])  # the rest pads one model's vocabulary
        per_token = divergence(logits[:, :shared] / temperature, teacher_logits[:, :shared] / temperature)
        on_labels = cross_entropy(logits if label_weight else logits.detach(), targets)
        return torch.stack([per_token.sum() * temperature**2, on_labels])

    weights = [(1 - label_weight) / batch.step_tokens, label_weight / batch.step_labels]
    loss, (distill_sum, label_sum) = sum_over_tokens(sums, weights, batch.tokens, batch, student, teacher)
    terms = {"distill_loss": distill_sum / batch.step_tokens, "label_loss": label_sum / batch.step_labels}
    if flags and student.watched:
        terms["block_loss"] = block_loss(student, teacher, batch)
        loss = loss + flags.block_loss_weight * terms["block_loss"]
    return {"loss": loss + student.router_loss, **terms}


def block_loss(student: Output, teacher: Output, batch: Batch) -> Tensor:
    """Return the squared error of the blocks' outputs, relative to the teacher's (SquareHead; Kurtic et al., 2023).

    The ratio is taken for each token. Taken over a batch, it would depend on how the step is split, and the few
    tokens with huge activations would be all that counts.
    """
    errors = []
    for student_hidden, teacher_hidden in zip(student.watched, teacher.watched, strict=True):
        squared_error = (student_hidden - teacher_hidden).norm(dim=-1, dtype=torch.float32).square()
        squared_size = teacher_hidden.norm(dim=-1, dtype=torch.float32).square()
        errors.append(squared_error / squared_size.clamp(min=1e-12))
    return torch.stack(errors).mean(0)[batch.tokens].sum() / batch.step_tokens


def sum_over_tokens(
    losses: ChunkLosses,
    weights: list[float],
    positions: Tensor,
    batch: Batch,
    student: Output,
    teacher: Output | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the weighted total of `losses` at these positions, which has a gradient, and their plain sums."""
    hidden = student.hidden[positions]
    head = student.head.for_many_products()
    factors = upload(weights)
    grad_hidden = _gradient_buffer(hidden, like=hidden)
    grad_weight = _gradient_buffer(student.head.weight, like=head.weight)
    grad_bias = _gradient_buffer(head.bias, like=head.bias)
    gradients = [grad_hidden, grad_weight, grad_bias]

    sums = torch.zeros(len(weights), dtype=torch.float64, device=hidden.device)
    with torch.no_grad():
        for chunk, logits, arguments in _chunks(losses, hidden, head, positions, batch, teacher):
            if all(gradient is None for gradient in gradients):
                sums += run_fused(_chunk_sums, logits, *arguments)
                continue
            grad_logits, chunk_sums = run_fused(_chunk_gradient, logits, factors, *arguments)
            sums += chunk_sums
            if grad_hidden is not None:
                grad_hidden[chunk] = grad_logits if head.weight is None else grad_logits @ head.weight
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, upcast(hidden[chunk]))
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
    total = (sums * factors).sum().float()
    return _PrecomputedGradients.apply(total, gradients, hidden, student.head.weight, head.bias), sums


def _gradient_buffer(tensor: Tensor | None, like: Any) -> Tensor | None:
    """Return zeros to add a tensor's gradient up in, or None if it needs none."""
    if tensor is None or not (torch.is_grad_enabled() and tensor.requires_grad):
        return None
    return torch.zeros_like(like)


def for_each_label(measure: ChunkLosses, batch: Batch, student: Output, teacher: Output) -> list[Tensor]:
    """Return what `measure` gives for each chunk of the labelled positions, in order. Use it without gradients."""
    hidden = student.hidden[batch.labelled]
    chunks = _chunks(measure, hidden, student.head.for_many_products(), batch.labelled, batch, teacher)
    return [run_fused(_chunk_sums, logits, *arguments) for _, logits, arguments in chunks]


def _chunks(
    losses: ChunkLosses, hidden: Tensor, head: Head, positions: Tensor, batch: Batch, teacher: Output | None
) -> Iterator[tuple[slice, Tensor, tuple]]:
    """Yield each chunk's slice of `hidden`, its product with the head, and the other arguments of `_chunk_sums`."""
    teacher_head = teacher.head.for_many_products() if teacher else None
    targets = batch.targets[positions]
    transform = (hidden.dtype, head.transform)
    teacher_transform = (teacher.hidden.dtype, teacher.head.transform) if teacher else None

    vocabulary = hidden.shape[-1] if head.weight is None else len(head.weight)
    count = max(math.ceil(len(hidden) * vocabulary / LOGITS_PER_CHUNK[kind_of(hidden.device)]), 1)
    size = max(math.ceil(len(hidden) / count), 1)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        teacher_logits = teacher_head.product(teacher.hidden[positions[chunk]]) if teacher and teacher_head else None
        arguments = (teacher_logits, targets[chunk].clone(), losses, transform, teacher_transform)
        yield chunk, head.product(hidden[chunk]), arguments


def _chunk_sums(
    logits: Tensor, teacher_logits: Any, targets: Tensor, losses: ChunkLosses, transform: Any, teacher_transform: Any
) -> Tensor:
    logits = transform_logits(logits, *transform)
    if teacher_logits is not None:
        teacher_logits = transform_logits(teacher_logits, *teacher_transform)
    return losses(logits, teacher_logits, targets)


def _chunk_gradient(logits: Tensor, factors: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the gradient of the weighted total with respect to a chunk's logits, and the chunk's sums."""

    def total(logits: Tensor) -> tuple[Tensor, Tensor]:
        sums = _chunk_sums(logits, *arguments)
        return (sums * factors).sum(), sums

    gradient, sums = torch.func.grad(total, has_aux=True)(logits)
    return upcast(gradient), sums


class _PrecomputedGradients(torch.autograd.Function):
    """Attaches gradients that are already computed to a value."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor | None], *_inputs: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        return None, None, *(None if gradient is None else gradient.mul_(grad) for gradient in gradients)

"""Measure the loss, the KL from the original and the share of exact answers, over all the data and each data set."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.batch import IGNORED, Batch, Document
from ..model.language_model import LanguageModel, Output
from ..model.losses import for_each_label, forward_kl
from ..system.ranks import gather, progress_bar, stop_if_requested, sum_over_ranks

Figures = dict[str, float]
# Returns this batch's share of the step's "loss", and of any other terms to log. Shares are summed over batches and
# ranks, so divide by batch.step_tokens or batch.step_labels, and not by the batch's own size.
Loss = Callable[[Batch], dict[str, Tensor]]
LOSS, ORIGINAL_LOSS, KL, AGREES, IS_RIGHT, ORIGINAL_IS_RIGHT = range(6)  # what is measured of each token
_NO_TOKENS = torch.zeros(0, 6)


class Measured(NamedTuple):
    document: Document
    tokens: Tensor  # [labels, 6]


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def evaluate(
    model: LanguageModel, original: Callable[[Batch], Output], batches: Sequence[Batch], sources: Sequence[str]
) -> tuple[Figures, Figures]:
    """Return the model's figures and the original's. Every rank must give the same number of batches.

    Of several sources, each has its own figures too, as "<source>/kl" and so on.
    """
    measured = measure_documents(model, batches, map(original, batches))
    figures, of_original = _figures(measured)
    for source in sources if len(sources) > 1 else []:
        its_own = [each for each in measured if each.document.source == source]
        for pooled, own in zip((figures, of_original), _figures(its_own), strict=True):
            pooled |= {f"{source}/{name}": value for name, value in own.items()}
    return figures, of_original


@torch.no_grad()
def measure_documents(
    model: Any, batches: Sequence[Batch], original_outputs: Iterable[Output] | None
) -> list[Measured]:
    """Measure each labelled token of this rank's documents. `model` is a LanguageModel, or is called like one.

    Without `original_outputs`, the model is its own original.
    """
    model.eval()
    measured: list[Measured] = []
    originals: Iterable[Output | None] = original_outputs or (None for _ in batches)
    try:
        with progress_bar("evaluating", len(batches)) as progress:
            for batch, original in zip(batches, originals, strict=True):
                stop_if_requested()
                output = model(batch)
                chunks = for_each_label(_measure, batch, output, original or output)
                tokens = torch.cat([_NO_TOKENS, *map(Tensor.cpu, chunks)])
                sizes = [int((document.labels[1:] != IGNORED).sum()) for document in batch.documents]
                measured += map(Measured, batch.documents, tokens.split(sizes))
                progress.update()
    finally:
        model.reshard()
    return measured


def _measure(logits: Tensor, original_logits: Tensor, targets: Tensor) -> Tensor:
    """Return [tokens, 6], in the order of the columns' names at the top."""
    loss = F.cross_entropy(logits, targets, reduction="none")
    original_loss = F.cross_entropy(original_logits, targets, reduction="none")
    shared = min(logits.shape[-1], original_logits.shape[-1])  # the rest pads one model's vocabulary
    kl = forward_kl(logits[:, :shared], original_logits[:, :shared])
    likeliest = logits.argmax(-1)
    originals_likeliest = original_logits.argmax(-1)
    matches = [likeliest == originals_likeliest, likeliest == targets, originals_likeliest == targets]
    return torch.stack([loss, original_loss, kl, *(match.float() for match in matches)], -1)


def _figures(measured: list[Measured]) -> tuple[Figures, Figures]:
    """Return the model's and the original's means over all ranks' tokens."""
    tokens = torch.cat([_NO_TOKENS, *(each.tokens for each in measured)])
    *sums, count = sum_over_ranks(*tokens.sum(0, dtype=torch.float64).tolist(), len(tokens))
    means = [total / count for total in sums]

    worst_count = int(count) // 100 + 1  # no rank has to send more of its tokens than these
    worst_here = tokens[:, KL].topk(min(worst_count, len(tokens))).values
    kl_p99 = float(torch.cat(gather(worst_here)).topk(worst_count).values[-1])
    figures = {"loss": means[LOSS], "perplexity": perplexity(means[LOSS])}
    figures |= {"kl": means[KL], "kl_p99": kl_p99, "agreement": means[AGREES]}
    of_original = {"loss": means[ORIGINAL_LOSS], "perplexity": perplexity(means[ORIGINAL_LOSS])}

    # Greedy decoding gives an answer exactly if each of its tokens is the likeliest, so nothing has to be generated.
    answers = [each.tokens for each in measured if each.document.has_answer]
    exact_here = (sum(bool(answer[:, column].all()) for answer in answers) for column in (IS_RIGHT, ORIGINAL_IS_RIGHT))
    exact, originals_exact, answer_count = sum_over_ranks(*exact_here, len(answers))
    if answer_count:
        figures["exact"] = exact / answer_count
        of_original["exact"] = originals_exact / answer_count
    return figures, of_original


@torch.no_grad()
def evaluate_loss(model: LanguageModel, loss: Loss, batches: Sequence[Batch]) -> float:
    """Return a script's own loss on the evaluation data, as if all ranks' batches were one step."""
    tokens, labels = sum_over_ranks(sum(len(b.tokens) for b in batches), sum(len(b.labelled) for b in batches))
    total = 0.0
    model.eval()
    try:
        for batch in batches:
            stop_if_requested()
            total += float(loss(replace(batch, step_tokens=int(tokens), step_labels=int(labels)))["loss"])
    finally:
        model.reshard()
    return sum_over_ranks(total)[0]

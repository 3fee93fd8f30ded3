"""Loss, perplexity and distance from the original, over all predicted tokens and over each data set's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.batch import IGNORED, Batch
from ..model.language_model import LanguageModel, Output
from ..model.losses import for_each_label, forward_kl
from ..system.ranks import gather, progress_bar, stop_if_requested, sum_over_ranks

Figures = dict[str, float]
# Returns this batch's share of the step's "loss", and of any other terms to log. Shares are summed over batches and
# ranks, so divide by batch.step_tokens or batch.step_labels, and not by the batch's own size.
Loss = Callable[[Batch], dict[str, Tensor]]


def perplexity(loss: float) -> float:
    return math.exp(loss) if not loss > 700 else math.inf


@torch.no_grad()
def evaluate(
    model: LanguageModel, count: int, batches: Iterable[tuple[Batch, Output]], sources: Sequence[str]
) -> tuple[Figures, Figures]:
    """The model's figures and the original's. Of several sources, each has its own too, as "<source>/kl" and so on.

    Every rank must have `count` batches, each with the original's output.
    """
    model.eval()
    none = torch.zeros(0, 4)
    measured = {source: [none] for source in sources}
    try:
        with progress_bar("evaluating", count) as progress:
            for batch, original in batches:
                stop_if_requested()
                tokens = torch.cat([none, *map(Tensor.cpu, for_each_label(_measure, batch, model(batch), original))])
                sizes = [int((document.labels[1:] != IGNORED).sum()) for document in batch.documents]
                for document, its_tokens in zip(batch.documents, tokens.split(sizes), strict=True):
                    measured[document.source].append(its_tokens)
                progress.update()
    finally:
        model.reshard()
    figures, of_original = _figures("", [tokens for each in measured.values() for tokens in each])
    for source in sources if len(sources) > 1 else []:
        its_own, its_original = _figures(f"{source}/", measured[source])
        figures, of_original = figures | its_own, of_original | its_original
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


def _measure(logits: Tensor, original: Tensor, targets: Tensor) -> Tensor:
    """[tokens, 4]: both losses, the KL, and whether the likeliest token is the same."""
    losses = (F.cross_entropy(each, targets, reduction="none") for each in (logits, original))
    return torch.stack([*losses, forward_kl(logits, original), (logits.argmax(-1) == original.argmax(-1)).float()], -1)


def _figures(prefix: str, measured: list[Tensor]) -> tuple[Figures, Figures]:
    tokens = torch.cat(measured)
    *sums, count = sum_over_ranks(*tokens.sum(0, dtype=torch.float64).tolist(), len(tokens))
    loss, original_loss, kl, agreement = (total / count for total in sums)
    worst = int(count) // 100 + 1  # no rank has to send more of its tokens than these
    percentile = torch.cat(gather(tokens[:, 2].topk(min(worst, len(tokens))).values)).topk(worst).values[-1]
    figures = {"loss": loss, "perplexity": perplexity(loss), "kl": kl, "kl_p99": float(percentile)}
    both = figures | {"agreement": agreement}, {"loss": original_loss, "perplexity": perplexity(original_loss)}
    ours, theirs = ({prefix + name: value for name, value in each.items()} for each in both)
    return ours, theirs

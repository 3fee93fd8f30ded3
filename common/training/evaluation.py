"""Loss, perplexity and KL from the original, as means over all predicted tokens."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..model.batch import Batch
from ..model.language_model import LanguageModel, Output
from ..model.losses import cross_entropy, forward_kl, sum_over_tokens
from ..system.ranks import progress_bar, stop_if_requested, sum_over_ranks


def perplexity(loss: float) -> float:
    return math.exp(loss) if not loss > 700 else math.inf


@torch.no_grad()
def evaluate(model: LanguageModel, count: int, batches: Iterable[tuple[Batch, Output]]) -> tuple[dict, dict]:
    """The model's figures and the original's. Every rank must have `count` batches, each with the original's output."""
    model.eval()
    totals, tokens = torch.zeros(3, dtype=torch.float64), 0
    try:
        with progress_bar("evaluating", count) as progress:
            for batch, original in batches:
                stop_if_requested()
                _, sums = sum_over_tokens(_sums, [0, 0, 0], batch.labelled, batch, model(batch), original)
                totals, tokens = totals + sums.cpu(), tokens + len(batch.labelled)
                progress.update()
    finally:
        model.release()
    *overall, all_tokens = sum_over_ranks(*totals.tolist(), tokens)
    loss, original_loss, kl = (total / all_tokens for total in overall)
    figures = {"loss": loss, "perplexity": perplexity(loss), "kl": kl}
    return figures, {"loss": original_loss, "perplexity": perplexity(original_loss)}


def _sums(logits: Tensor, original: Tensor, targets: Tensor) -> Tensor:
    losses = cross_entropy(logits, targets), cross_entropy(original, targets)
    return torch.stack([*losses, forward_kl(logits, original).sum()])

"""Measure the loss, the perplexity and the KL from the original, over all predicted tokens and over each data set's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.batch import IGNORED, Batch
from ..model.language_model import LanguageModel, Output
from ..model.losses import for_each_label, forward_kl
from ..system.device import device, upload
from ..system.ranks import gather, progress_bar, stop_if_requested, sum_over_ranks

Figures = dict[str, float]
# Returns this batch's share of the step's "loss", and of any other terms to log. Shares are summed over batches and
# ranks, so divide by batch.step_tokens or batch.step_labels, and not by the batch's own size.
Loss = Callable[[Batch], dict[str, Tensor]]
_BYTES_OF_KEPT_OUTPUTS = 8 << 30  # on one rank


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


class Evaluator:
    """Compares a model with its original. That runs once, and its last hidden states stay on the host if they fit."""

    def __init__(self, model: LanguageModel, load_original: Callable[[], LanguageModel], tokens_to_keep: float | None):
        """Wrap the model.

        `tokens_to_keep` is a rank's share of the evaluation data, or None if there will be no second evaluation.
        """
        self.model = model
        self.load_original = load_original
        self.tokens_to_keep = tokens_to_keep
        self.kept: list[Output] = []

    def measure(self, batches: Sequence[Batch], sources: Sequence[str]) -> tuple[Figures, Figures]:
        """Return the model's figures and the original's. Every rank must give the same number of batches.

        Of several sources, each has its own figures too, as "<source>/kl" and so on.
        """
        if self.kept:
            head = self.kept[0].head.to(device())
            return _evaluate(
                self.model, batches, (Output(upload(each.hidden), head, []) for each in self.kept), sources
            )
        original = self.load_original()
        try:
            return _evaluate(self.model, batches, self._outputs_of(original, batches), sources)
        finally:
            original.reshard()

    def _outputs_of(self, original: LanguageModel, batches: Sequence[Batch]) -> Iterator[Output]:
        for batch in batches:
            output = original(batch)
            if (
                self.tokens_to_keep is not None
                and self.tokens_to_keep * output.hidden[0].nbytes < _BYTES_OF_KEPT_OUTPUTS
            ):
                head = self.kept[0].head if self.kept else output.head.to("cpu")
                self.kept.append(Output(output.hidden.cpu(), head, []))
            yield output


@torch.no_grad()
def _evaluate(
    model: LanguageModel, batches: Sequence[Batch], original_outputs: Iterable[Output], sources: Sequence[str]
) -> tuple[Figures, Figures]:
    model.eval()
    no_tokens = torch.zeros(0, 4)
    by_source = {source: [no_tokens] for source in sources}
    try:
        with progress_bar("evaluating", len(batches)) as progress:
            for batch, original in zip(batches, original_outputs, strict=True):
                stop_if_requested()
                chunks = for_each_label(_measure, batch, model(batch), original)
                tokens = torch.cat([no_tokens, *map(Tensor.cpu, chunks)])  # [labels, 4]
                sizes = [int((document.labels[1:] != IGNORED).sum()) for document in batch.documents]
                for document, its_tokens in zip(batch.documents, tokens.split(sizes), strict=True):
                    by_source[document.source].append(its_tokens)
                progress.update()
    finally:
        model.reshard()

    figures, of_original = _figures([tokens for each in by_source.values() for tokens in each])
    for source in sources if len(sources) > 1 else []:
        for pooled, own in zip((figures, of_original), _figures(by_source[source]), strict=True):
            pooled |= {f"{source}/{name}": value for name, value in own.items()}
    return figures, of_original


def _measure(logits: Tensor, original_logits: Tensor, targets: Tensor) -> Tensor:
    """Return [tokens, 4]: both losses, the KL, and whether the likeliest token is the same."""
    loss = F.cross_entropy(logits, targets, reduction="none")
    original_loss = F.cross_entropy(original_logits, targets, reduction="none")
    agrees = (logits.argmax(-1) == original_logits.argmax(-1)).float()
    return torch.stack([loss, original_loss, forward_kl(logits, original_logits), agrees], -1)


def _figures(measured: list[Tensor]) -> tuple[Figures, Figures]:
    """Return the model's and the original's means over all ranks' tokens."""
    tokens = torch.cat(measured)
    *sums, count = sum_over_ranks(*tokens.sum(0, dtype=torch.float64).tolist(), len(tokens))
    loss, original_loss, kl, agreement = (total / count for total in sums)

    worst_count = int(count) // 100 + 1  # no rank has to send more of its tokens than these
    worst_here = tokens[:, 2].topk(min(worst_count, len(tokens))).values
    kl_p99 = float(torch.cat(gather(worst_here)).topk(worst_count).values[-1])
    figures = {"loss": loss, "perplexity": perplexity(loss), "kl": kl, "kl_p99": kl_p99, "agreement": agreement}
    return figures, {"loss": original_loss, "perplexity": perplexity(original_loss)}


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

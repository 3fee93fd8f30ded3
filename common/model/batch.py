"""What the model is given. A document is one tokenized example, and a sequence is documents that are packed together.

A batch is the sequences of one forward pass on one rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..system.device import upload
from ..system.ranks import sum_over_ranks

IGNORED = -100  # the label of a token that is not learned


@dataclass(frozen=True)
class Document:
    ids: np.ndarray
    labels: np.ndarray  # aligned with ids, not shifted; IGNORED where nothing is learned, and always at position 0
    columns: Mapping[str, Any] = field(default_factory=dict)  # what else was kept of its row in the data file
    source: str = ""  # its data set's name

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.ids, self.labels))

    @property
    def prompt(self) -> np.ndarray:
        """The tokens before the first one that is learned. In a plain text, that is just one token."""
        return self.ids[: np.argmax(self.labels != IGNORED)]

    @property
    def has_answer(self) -> bool:
        """Whether it has a prompt and an answer to it, unlike a plain text."""
        return len(self.prompt) > 1

    def with_answer(self, answer: Sequence[int]) -> "Document":
        """Return a document with the same prompt, followed by `answer` as the tokens to learn."""
        ids = np.array([*self.prompt, *answer], np.int64)
        is_prompt = np.arange(len(ids)) < len(self.prompt)
        return replace(self, ids=ids, labels=np.where(is_prompt, IGNORED, ids))


PackedSequence = list[Document]  # its documents do not attend to each other
# A rank that has no sequences left computes on this. It must still call the model, as the others wait for its shards.
_FILLER = Document(np.zeros(2, np.int64), np.full(2, IGNORED))


@dataclass
class Batch:
    """Holds one rank's sequences for one forward pass. Its tensors list the tokens in order, without padding."""

    sequences: list[PackedSequence]
    targets: Tensor  # the token that each position should predict, or -100
    tokens: Tensor  # the positions of all real tokens
    labelled: Tensor  # the positions that have a target
    step_tokens: int = 1  # these two count the whole step, on all ranks: divide a loss by one of them
    step_labels: int = 1
    epoch: float = 0.0

    @property
    def documents(self) -> list[Document]:
        return [document for document in chain(*self.sequences) if document is not _FILLER]

    def per_token(self, values: Sequence[float]) -> Tensor:
        """Turn one number for each document into one number for each position in `targets`."""
        if not len(self.tokens):
            return upload(torch.zeros(len(_FILLER.ids)))
        lengths = [len(document.ids) for document in self.documents]
        return upload(np.repeat(np.array(values, np.float32), lengths))


def make_batch(sequences: list[PackedSequence]) -> Batch:
    """Make a batch on this rank's device. Without sequences, it has no tokens and adds nothing to a loss."""
    filled = sequences or [[_FILLER]]
    shifted = [np.append(document.labels[1:], IGNORED) for document in chain(*filled)]
    targets = torch.from_numpy(np.concatenate(shifted).astype(np.int64))
    tokens = torch.arange(len(targets) if sequences else 0)
    labelled = (targets != IGNORED).nonzero()[:, 0]
    return Batch(filled, upload(targets), upload(tokens), upload(labelled))


def batches_of_a_step(sequences_by_batch: list[list[PackedSequence]], epoch: float) -> list[Batch]:
    """Make this rank's batches for one optimizer step, and tell each the step's token counts on all ranks.

    Every rank must call this, with the same number of batches.
    """
    batches = [make_batch(sequences) for sequences in sequences_by_batch]
    my_tokens = sum(len(batch.tokens) for batch in batches)
    my_labels = sum(len(batch.labelled) for batch in batches)
    tokens, labels = sum_over_ranks(my_tokens, my_labels)
    tokens = max(int(tokens), 1)  # a step with none has a loss of 0, and not 0 / 0
    labels = max(int(labels), 1)
    return [replace(batch, step_tokens=tokens, step_labels=labels, epoch=epoch) for batch in batches]

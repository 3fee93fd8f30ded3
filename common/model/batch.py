"""What the model is given: documents, in rows, in batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
    columns: Mapping[str, Any] = field(default_factory=dict)  # what else was kept of its row in the data
    source: str = ""  # its data set's name

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.ids, self.labels))

    @property
    def prompt(self) -> np.ndarray:
        """The tokens before the first that is learned. Of a plain text, that is just one."""
        return self.ids[: np.argmax(self.labels != IGNORED)]

    def with_answer(self, answer: Sequence[int]) -> "Document":
        """The prompt, and then these tokens as the ones to learn."""
        ids = np.array([*self.prompt, *answer], np.int64)
        return replace(self, ids=ids, labels=np.where(np.arange(len(ids)) < len(self.prompt), IGNORED, ids))


Row = list[Document]  # which do not see each other
# For a rank that has no rows left. It must still run the model, since the others wait for its shards.
_FILLER = Document(np.zeros(2, np.int64), np.full(2, IGNORED))


@dataclass
class Batch:
    """One rank's rows for one forward pass. Tensors list its tokens in order, without padding."""

    rows: list[Row]
    targets: Tensor  # the token that each position should predict, or -100
    tokens: Tensor  # the positions of all real tokens
    labelled: Tensor  # the positions that have a target
    step_tokens: int = 1  # these two count the whole step, on all ranks: divide a loss by one of them
    step_labels: int = 1
    epoch: float = 0.0

    @property
    def documents(self) -> list[Document]:
        return [document for row in self.rows for document in row if document is not _FILLER]

    def per_token(self, values: Sequence[float]) -> Tensor:
        """From a number for each document to one for each position in `targets`."""
        spread = np.repeat(np.array(values, np.float32), np.array([len(d.ids) for d in self.documents], int))
        return upload(spread if len(self.tokens) else torch.zeros(2))


def make_batch(rows: list[Row]) -> Batch:
    filled = rows or [[_FILLER]]
    shifted = [np.append(document.labels[1:], IGNORED) for row in filled for document in row]
    targets = torch.from_numpy(np.concatenate(shifted).astype(np.int64))
    tokens, labelled = torch.arange(len(targets) if rows else 0), (targets != IGNORED).nonzero()[:, 0]
    return Batch(filled, upload(targets), upload(tokens), upload(labelled))


def batches_of_a_step(rows_by_batch: list[list[Row]], epoch: float) -> list[Batch]:
    """Every rank must call this, with the same number of batches."""
    batches = list(map(make_batch, rows_by_batch))
    tokens, labels = sum_over_ranks(sum(len(b.tokens) for b in batches), sum(len(b.labelled) for b in batches))
    tokens, labels = max(int(tokens), 1), max(int(labels), 1)  # a step with none has a loss of 0, and not 0 / 0
    return [replace(batch, step_tokens=tokens, step_labels=labels, epoch=epoch) for batch in batches]

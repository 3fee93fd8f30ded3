"""From documents to the rows of a step, of an evaluation and of calibration, and to each rank's share of them.

The rows of a step depend on the seed, the step and the global batch size alone; ranks and accumulation only decide
who computes which of them.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.batch import Batch, Document, Row, make_batch
from ..system.ranks import rank, world_size
from .selection import Data, Documents

_OPEN_ROWS = 32
_CALIBRATION_TOKENS_PER_BATCH = 2048
_TOKENS_PER_OPENING = 16


def dealt(rows: list[Any], batch_size: int) -> list[list[Any]]:
    """This rank's share, in batches. Every rank gets the same number of them, so some may be empty."""
    mine, most = rows[rank() :: world_size()], -(-len(rows) // world_size())
    return [mine[start : start + batch_size] for start in range(0, most, batch_size)]


def pack_rows(lengths: np.ndarray, order: np.ndarray, row_length: int | None) -> list[list[int]]:
    """Each document goes whole into the first of a few recent rows that has room. No length means no packing."""
    if row_length is None:
        return [[index] for index in order.tolist()]
    rows: list[list[int]] = []
    room: list[int] = []
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        recent = range(max(len(rows) - _OPEN_ROWS, 0), len(rows))
        row = next((row for row in recent if room[row] >= length), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(row_length)
        rows[row].append(index)
        room[row] -= length
    return rows


def shuffled(size: int, *seed: int) -> np.ndarray:
    return np.random.RandomState([each % 2**32 for each in seed]).permutation(
        size
    )  # numpy promises never to change this generator


class TrainingRows:
    """Calling it gives each step's rows, with the position from which a resume goes on.

    An epoch also has a document of the model's own for each of `own_lengths`. They repeat if there are fewer.
    """

    def __init__(
        self, data: Data, seed: int, row_length: int | None, rows_per_step: int, own_lengths: Any = ()
    ) -> None:
        self.data, self.seed, self.row_length, self.rows_per_step = data, seed, row_length, rows_per_step
        lengths = np.append(data.train.lengths, own_lengths).astype(np.int64)
        self.rows = pack_rows(lengths, shuffled(len(lengths), seed), row_length)
        self.steps_per_epoch = -(-len(self.rows) // rows_per_step)

    def __call__(self, position: int) -> Iterator[tuple[int, list[Row]]]:
        return self._from_stream(position) if self.data.stream else self._from_epochs(position)

    def _from_epochs(self, position: int) -> Iterator[tuple[int, list[Row]]]:
        for epoch in count(position // self.steps_per_epoch):
            order = shuffled(len(self.rows), self.seed, epoch)
            for step in range(position % self.steps_per_epoch, self.steps_per_epoch):
                position += 1
                chosen = order[step * self.rows_per_step : (step + 1) * self.rows_per_step]
                yield position, [list(map(self._document, self.rows[row])) for row in chosen]

    def _document(self, index: int) -> Document:
        given, own = self.data.train, self.data.own
        return given[index] if index < len(given) else own[index % len(own)]

    def _from_stream(self, position: int) -> Iterator[tuple[int, list[Row]]]:
        assert self.data.stream
        rows: list[Row] = []
        room = 0
        for next_position, document in self.data.stream(position):
            if len(document.ids) > room:
                if len(rows) == self.rows_per_step:
                    yield position, rows
                    rows = []
                rows.append([])
                room = self.row_length or 0
            rows[-1].append(document)
            position, room = next_position, room - len(document.ids)


def evaluation_batches(documents: Documents, row_length: int | None, batch_size: int) -> tuple[int, Iterator[Batch]]:
    mine = dealt(pack_rows(documents.lengths, np.arange(len(documents)), row_length), batch_size)
    return len(mine), (make_batch([[documents[index] for index in row] for row in rows]) for rows in mine)


def chosen_rows(documents: Documents, size: int, seed: int) -> list[np.ndarray]:
    return [documents[index].ids for index in shuffled(len(documents), seed)[:size].tolist()]


def openings(rows: list[np.ndarray], prefix: list[int], seed: int) -> list[np.ndarray]:
    """Many more beginnings of a text: the tokenizer's `prefix`, if it adds one, and one token drawn from the rows.

    A model turns its first token into an attention sink, with activations unlike any other token's, and every later
    token attends to it. Rows give one example each, too few for a solver, which then leaves its errors just there.
    """
    tokens = np.concatenate(rows)
    drawn = tokens[shuffled(len(tokens), seed)[: len(tokens) // _TOKENS_PER_OPENING // (len(prefix) + 1)]]
    return [np.array([*prefix, token]) for token in drawn]


def in_batches(rows: list[np.ndarray], tokens_in_the_first: int | None = None) -> list[Tensor]:
    """Token ids [rows, length], longest first. Only rows of one length share a batch, so no padding is observed."""
    batches: list[list[np.ndarray]] = []
    for ids in sorted(rows, key=lambda ids: -len(ids)):
        last = batches[-1] if batches else []
        room = tokens_in_the_first if tokens_in_the_first and len(batches) == 1 else _CALIBRATION_TOKENS_PER_BATCH
        if not last or len(last[0]) != len(ids) or (len(last) + 1) * len(ids) > room:
            batches.append([])
        batches[-1].append(ids)
    return [torch.from_numpy(np.stack(batch).astype(np.int64)) for batch in batches]

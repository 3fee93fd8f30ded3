"""Packs documents into sequences for training and evaluation, picks calibration samples, and shares them among ranks.

The sequences of a step depend on the seed, the step and the global batch size alone; ranks and gradient accumulation
only decide who computes which of them.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, count, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.batch import Batch, Document, PackedSequence, batches_of_a_step, make_batch
from ..system.ranks import rank, world_size
from .selection import Data, Documents

_OPEN_SEQUENCES = 32
_CALIBRATION_TOKENS_PER_BATCH = 2048
_TOKENS_PER_SINK_TOKEN = 16  # attention sink samples add one token for this many of the ordinary samples


def batches_for_rank(items: list[Any], batch_size: int) -> list[list[Any]]:
    """Return this rank's share of `items`, in batches. Every rank gets as many batches, so some may be empty."""
    mine = items[rank() :: world_size()]
    largest_share = math.ceil(len(items) / world_size())
    return [mine[start : start + batch_size] for start in range(0, largest_share, batch_size)]


def pack_documents(lengths: np.ndarray, order: np.ndarray, sequence_length: int | None) -> list[list[int]]:
    """Pack documents into sequences, and return the indices of each sequence's documents.

    This is first-fit packing: a document goes whole into the first of a few recent sequences that has room for it.
    Without a `sequence_length`, each document is a sequence of its own.
    """
    if sequence_length is None:
        return [[index] for index in order.tolist()]
    sequences: list[list[int]] = []
    room: list[int] = []  # the tokens that each sequence can still take
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        recent = range(max(len(sequences) - _OPEN_SEQUENCES, 0), len(sequences))
        chosen = next((candidate for candidate in recent if room[candidate] >= length), None)
        if chosen is None:
            chosen = len(sequences)
            sequences.append([])
            room.append(sequence_length)
        sequences[chosen].append(index)
        room[chosen] -= length
    return sequences


def shuffled(size: int, *seed: int) -> np.ndarray:
    """Return a permutation of range(size). It uses RandomState, which numpy promises never to change."""
    generator = np.random.RandomState([part % 2**32 for part in seed])
    return generator.permutation(size)


class TrainingSequences:
    """Gives the sequences of each training step, without end.

    Beside the user's documents, an epoch has one that the model wrote itself for each of `own_lengths`. Those repeat
    if the model wrote fewer.
    """

    def __init__(
        self, data: Data, seed: int, sequence_length: int | None, sequences_per_step: int, own_lengths: Any = ()
    ) -> None:
        self.data = data
        self.seed = seed
        self.sequence_length = sequence_length
        self.sequences_per_step = sequences_per_step
        lengths = np.append(data.train.lengths, own_lengths).astype(np.int64)
        self.sequences = pack_documents(lengths, shuffled(len(lengths), seed), sequence_length)
        self.steps_per_epoch = math.ceil(len(self.sequences) / sequences_per_step)

    def __call__(self, position: int) -> Iterator[tuple[int, list[PackedSequence]]]:
        """Start at `position`, and yield for each step the position to resume from after it, and its sequences."""
        return self._from_stream(position) if self.data.stream else self._from_epochs(position)

    def _from_epochs(self, position: int) -> Iterator[tuple[int, list[PackedSequence]]]:
        """Shuffle the packed sequences anew in every epoch. Here a position counts steps."""
        for epoch in count(position // self.steps_per_epoch):
            order = shuffled(len(self.sequences), self.seed, epoch)
            for step in range(position % self.steps_per_epoch, self.steps_per_epoch):
                position += 1
                start = step * self.sequences_per_step
                chosen = order[start : start + self.sequences_per_step]
                yield position, [self._documents_of(self.sequences[index]) for index in chosen]

    def _documents_of(self, sequence: list[int]) -> list[Document]:
        """Look up a sequence's documents. Indices past the user's documents stand for the model's own."""
        train, own = self.data.train, self.data.own
        return [train[index] if index < len(train) else own[index % len(own)] for index in sequence]

    def _from_stream(self, position: int) -> Iterator[tuple[int, list[PackedSequence]]]:
        """Pack documents in the order in which they come. Here a position counts the rows that the stream has read."""
        assert self.data.stream
        sequences: list[PackedSequence] = []
        room = 0
        for next_position, document in self.data.stream(position):
            if len(document.ids) > room:
                if len(sequences) == self.sequences_per_step:
                    yield position, sequences
                    sequences = []
                sequences.append([])
                room = self.sequence_length or 0
            sequences[-1].append(document)
            room -= len(document.ids)
            position = next_position


def evaluation_batches(
    documents: Documents | Sequence[Document], sequence_length: int | None, batch_size: int
) -> list[Batch]:
    """Return the batches that this rank evaluates. Each document is in one rank's batches."""
    lengths = np.array([len(documents[index].ids) for index in range(len(documents))])
    sequences = pack_documents(lengths, np.arange(len(documents)), sequence_length)
    mine = batches_for_rank(sequences, batch_size)
    return [make_batch([[documents[index] for index in sequence] for sequence in batch]) for batch in mine]


def documents_to_show(documents: Documents, wanted: int) -> list[Document]:
    """Take documents from each data set in turn."""
    in_turn = chain.from_iterable(zip_longest(*(indices[:wanted] for indices in documents.by_source.values())))
    return [documents[index] for index in in_turn if index is not None][:wanted]


def one_step_of(samples: list[np.ndarray], batch_tokens: int) -> list[Batch]:
    """Return this rank's share of the samples as one step's batches, each of at most this many tokens."""
    sequences = [[Document(ids, ids)] for ids in samples]
    return batches_of_a_step(batches_for_rank(sequences, batch_tokens // max(map(len, samples))), 0)


def calibration_samples(documents: Documents, size: int, seed: int) -> list[np.ndarray]:
    """Return the token ids of `size` documents, drawn at random."""
    chosen = shuffled(len(documents), seed)[:size]
    return [documents[index].ids for index in chosen.tolist()]


def attention_sink_samples(samples: list[np.ndarray], prefix: list[int], seed: int) -> list[np.ndarray]:
    """Make many very short calibration samples: the tokenizer's `prefix`, if any, and one token drawn from `samples`.

    A model turns its first token into an attention sink, with activations unlike any other token's, and every later
    token attends to it. An ordinary sample has only one first token. That is too few for a solver, which then leaves
    its errors just there.
    """
    tokens = np.concatenate(samples)
    size = len(tokens) // _TOKENS_PER_SINK_TOKEN // (len(prefix) + 1)
    drawn = tokens[shuffled(len(tokens), seed)[:size]]
    return [np.array([*prefix, token]) for token in drawn]


def batch_by_length(samples: list[np.ndarray], first_batch_tokens: int | None = None) -> list[Tensor]:
    """Stack calibration samples into batches of token ids [samples, length], longest first.

    Only samples of one length share a batch, so that calibration sees no padding. `first_batch_tokens` gives the first
    batch a size of its own.
    """
    batches: list[list[np.ndarray]] = []
    for ids in sorted(samples, key=len, reverse=True):
        last = batches[-1] if batches else []
        most_tokens = _CALIBRATION_TOKENS_PER_BATCH
        if first_batch_tokens and len(batches) == 1:
            most_tokens = first_batch_tokens
        if not last or len(last[0]) != len(ids) or (len(last) + 1) * len(ids) > most_tokens:
            batches.append([])
        batches[-1].append(ids)
    return [torch.from_numpy(np.stack(batch).astype(np.int64)) for batch in batches]

"""The batches that calibration runs on."""

import numpy as np
import torch
from torch import Tensor

from .batches import shuffled
from .data import Documents

_TOKENS_PER_BATCH = 2048
_TOKENS_PER_OPENING = 16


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


def in_batches(rows: list[np.ndarray]) -> list[Tensor]:
    """Token ids [rows, length], longest first. Only rows of one length share a batch, so no padding is observed."""
    batches: list[list[np.ndarray]] = []
    for ids in sorted(rows, key=lambda ids: -len(ids)):
        if not batches or len(batches[-1][0]) != len(ids) or (len(batches[-1]) + 1) * len(ids) > _TOKENS_PER_BATCH:
            batches.append([])
        batches[-1].append(ids)
    return [torch.from_numpy(np.stack(batch).astype(np.int64)) for batch in batches]

"""Text that the original writes itself (Liu et al., LLM-QAT): in place of a --dataset, or to widen a narrow one."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.architecture import first_tensor
from ..model.language_model import LanguageModel
from ..model.sampling import Sampling, sample_tokens
from .own_prompts import Prompts

USUAL_SIZE = {"cpu": (128, 128), "accelerator": (4096, 512)}  # documents, and tokens in each
_SPLITS = ("train", "eval", "calibration")


@dataclass(frozen=True)
class OwnText:
    """Says how much text the model writes. Each field means what the flag of its name means."""

    own_text_size: Sequence[int]  # one of USUAL_SIZE: that of the device on which the run began
    own_text_share: float | None
    model_max_length: int
    train_size: int
    eval_size: int
    do_eval: bool
    eval_dataset: list[str]

    @property
    def length(self) -> int:
        return min(self.own_text_size[1], self.model_max_length)

    @property
    def is_demo_sized(self) -> bool:
        return not self.train_size and self.own_text_size[0] <= USUAL_SIZE["cpu"][0]

    @property
    def to_train(self) -> int:
        """Return the number of documents to train on, if there is no --dataset."""
        return self.train_size or self.own_text_size[0]

    @property
    def to_evaluate(self) -> int:
        if not self.do_eval or self.eval_dataset:
            return 0
        return self.eval_size or max(self.own_text_size[0] // 32, 16)

    def beside(self, tokens: int) -> int:
        """Count the documents that make --own_text_share of the whole, beside this much of the user's text."""
        share = self.own_text_share or 0
        return math.ceil(tokens * share / (1 - share) / self.length)


class Part(NamedTuple):
    """Some documents of a split, which are sampled together. Their text does not depend on which rank does that."""

    split: str
    start: int
    end: int
    total: int  # the documents in the whole split


def parts_of(split: str, count: int, size: int) -> list[Part]:
    return [Part(split, start, min(start + size, count), count) for start in range(0, count, size)]


def write_part(
    model: LanguageModel, prompts: Prompts, part: Part | None, seed: int, is_gathered: bool, progress: Any
) -> tuple[str, list[tuple[list[int], Tensor]]]:
    """Sample a part. Return it as JSON Lines, and each document's ids with the model's last hidden states on them.

    Every rank must call this. One that has no part left still lends the others its shards.
    """
    split, start, end, total = part or Part(_SPLITS[0], 0, 0, 1)
    random = np.random.RandomState([seed % 2**32, _SPLITS.index(split), start])
    tokens = random.choice(prompts.ordinary, end - start).tolist()
    beginnings = [prompts(index / total, token) for index, token in enumerate(tokens, start)]

    # One token more is drawn than is kept, so that the model has also read the last one.
    length = prompts.length + 1
    sampling = Sampling(length, length, vocabulary=len(prompts.tokenizer), stays_gathered=is_gathered)
    answers: list[list[int]] = []
    latest: list[Tensor] = []
    states: list[Tensor] = []  # [documents, tokens, width]: of the padded prompts, and then of each new token
    decoder, _ = model.decoder_and_head
    with decoder.register_forward_hook(lambda _, __, output: latest.append(first_tensor(output))):
        for answers in sample_tokens(model, beginnings, sampling, random.rand):  # noqa: B007
            if part:
                states.append(latest[-1][:, -1:].clone() if states else latest[-1])
            latest.clear()
            progress.update()

    rows = [prompts.row(beginning, answer[:-1]) for beginning, answer in zip(beginnings, answers, strict=True)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    width = max(map(len, beginnings), default=0)
    if not (part and model.chunks_logits and states[0].shape[:2] == (len(rows), width)):
        return text, []  # this decoder gives something else than one state for each token
    joined = torch.cat(states, 1).to(model.model.config.dtype)
    without_padding = [each[width - len(ids) :][: prompts.length] for each, ids in zip(joined, beginnings, strict=True)]
    return text, [(row["input_ids"], hidden) for row, hidden in zip(rows, without_padding, strict=True)]

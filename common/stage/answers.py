"""Greedy answers to the rows of a data set, for a run's report and for compare.py."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data.batches import batches_for_rank
from ..model.batch import IGNORED, Document
from ..model.language_model import LanguageModel
from ..model.sampling import Sampling, sample_tokens
from ..system.ranks import gather, progress_bar

_MOST_PROMPTS_AT_ONCE = 64
_SPARE_TOKENS = 16


class Question(NamedTuple):
    prompt: list[int]
    expected: list[int]  # through its stop token, unless the row was truncated


def question_in(document: Document) -> Question | None:
    """Return a document's last answer and all that precedes it, or None for plain text."""
    if not document.has_answer:
        return None
    has_label = document.labels != IGNORED
    end = int(np.flatnonzero(has_label)[-1]) + 1
    start = int(np.flatnonzero(~has_label[:end])[-1]) + 1
    return Question(document.ids[:start].tolist(), document.ids[start:end].tolist())


def room_to_answer(questions: Sequence[Question]) -> int:
    """Return the number of tokens after which an answer counts as never ending."""
    return 2 * max(len(question.expected) for question in questions) + _SPARE_TOKENS


def greedy_answers(
    model: LanguageModel, prompts: Sequence[list[int]], sampling: Sampling, tokens: int
) -> list[list[int]]:
    """Return the answer to each prompt. All ranks give the same prompts, share the work, and get all the answers.

    A rank keeps about `tokens` in its KV cache at a time.
    """
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # so that little is padded
    longest = min(len(prompts[by_length[-1]]) + sampling.new_tokens, sampling.longest)
    batches = batches_for_rank(by_length, min(max(tokens // longest, 1), _MOST_PROMPTS_AT_ONCE))
    mine: list[list[int]] = []
    with progress_bar("answering", len(batches)) as progress:
        for batch in batches:
            so_far = list(sample_tokens(model, [prompts[index] for index in batch], sampling, _middle))
            mine += so_far[-1] if so_far else []
            progress.update()
    by_rank = gather(mine)
    in_order: list[list[int]] = [[]] * len(prompts)
    for place, index in enumerate(by_length):  # the prompts were dealt out to the ranks in turn
        in_order[index] = by_rank[place % len(by_rank)][place // len(by_rank)]
    return in_order


def _middle(count: int) -> np.ndarray:
    """Stand in for random draws, so that even a tie between two tokens always goes the same way."""
    return np.full(count, 0.5)


def as_text(answer: Sequence[int], tokenizer: Any, stop_tokens: Sequence[int]) -> tuple[str, bool]:
    """Return an answer's text before its stop token, and whether it has one."""
    end = next((place for place, token in enumerate(answer) if token in stop_tokens), None)
    return decoded(answer[:end], tokenizer), end is not None


def decoded(tokens: Sequence[int], tokenizer: Any) -> str:
    """Return the very text of some tokens. By default some tokenizers would tidy its spaces."""
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

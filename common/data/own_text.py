"""Text that the original writes itself (Liu et al., LLM-QAT): in place of a --dataset, or to widen a narrow one."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..model.language_model import LanguageModel
from ..model.sampling import Sampling, sample_tokens
from ..system.ranks import gather, progress_bar, stop_if_requested
from .batches import batches_for_rank
from .own_prompts import Prompts

USUAL_SIZE = {"cpu": (128, 128), "accelerator": (4096, 512)}  # documents, and tokens in each
_DOCUMENTS_AT_ONCE = 64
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


def write_own_text(model: LanguageModel, prompts: Prompts, counts: dict[str, int], seed: int) -> dict[str, str]:
    """Sample this many documents for each split, as JSON Lines. The result does not depend on the number of ranks."""
    jobs = [(split, start) for split in counts for start in range(0, counts[split], _DOCUMENTS_AT_ONCE)]
    sampling = Sampling(prompts.length, prompts.length, vocabulary=len(prompts.tokenizer))
    texts: dict[Any, str] = {}
    rounds = batches_for_rank(jobs, 1)
    with progress_bar("writing text", len(rounds) * prompts.length) as progress:
        for number, mine in enumerate(rounds, 1):
            # A rank that has no job left still takes part, with no prompts, since the others need its shards.
            split, start = (mine or jobs)[0]
            size = min(_DOCUMENTS_AT_ONCE, counts[split] - start) if mine else 0
            random = np.random.RandomState([seed % 2**32, _SPLITS.index(split), start])
            tokens = random.choice(prompts.ordinary, size).tolist()
            beginnings = [prompts(index / counts[split], token) for index, token in enumerate(tokens, start)]
            for answers in sample_tokens(model, beginnings, sampling, random.rand):  # noqa: B007
                stop_if_requested()
                progress.update()
            progress.update(number * prompts.length - progress.n)  # the prompts' tokens
            if mine:
                rows = map(prompts.row, beginnings, answers)
                texts[split, start] = "".join(json.dumps(row) + "\n" for row in rows)
    texts = {job: text for part in gather(texts) for job, text in part.items()}
    return {split: "".join(texts[job] for job in jobs if job[0] == split) for split in counts}

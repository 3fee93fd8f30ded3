"""Text that the original writes itself (Liu et al., LLM-QAT): in place of a --dataset, or to widen a narrow one.

The run keeps a copy, since other hardware would sample other text.
"""

import gc
import hashlib
import json
from functools import partial
from typing import Any

import numpy as np

from ..data.batches import batches_for_rank
from ..data.own_prompts import Prompts
from ..model.language_model import LanguageModel
from ..model.sampling import Sampling, sample_tokens
from ..system.files import cache_folder, write_text
from ..system.ranks import gather, on_main, progress_bar, stop_if_requested
from .models import load_frozen
from .run import Run

_ROWS_AT_ONCE = 64
_SPLITS = ("train", "eval", "calibration")


def own_text_files(run: Run, rows: dict[str, int]) -> dict[str, str]:
    """A JSON Lines file for each split that has rows, written unless the run or the cache has it."""
    flags, original, length = run.flags, run.original, run.flags.own_length
    identity = [on_main(lambda: original.identity), str(original.config.dtype), flags.seed, length]
    identity.append(run.input.tokenizer.chat_template)
    cache = cache_folder(flags.cache_dir) / "own-text" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    kept = {split: run.folder / "own-text" / f"{split}.jsonl" for split in rows if rows[split]}
    cached = {split: cache / f"{split}-{rows[split]}.jsonl" for split in kept}

    if missing := on_main(lambda: {s: rows[s] for s in kept if not (kept[s].exists() or cached[s].exists())}):
        prompts = Prompts(run.input.tokenizer, length)
        written = _write_rows(load_frozen(original, flags), prompts, missing, flags.seed)
        gc.collect()  # FSDP2's reference cycles would keep the model
        for split in missing:
            on_main(partial(write_text, cached[split], written[split]))
    for split in on_main(lambda: [each for each in kept if not kept[each].exists()]):
        on_main(partial(run.output.write_text, f"own-text/{split}.jsonl", on_main(cached[split].read_text)))
    return {split: str(path) for split, path in kept.items()}


def _write_rows(model: LanguageModel, prompts: Prompts, rows: dict[str, int], seed: int) -> dict[str, str]:
    """Each split as JSON lines. Batches are cut and seeded the same way for any number of ranks."""
    jobs = [(split, start) for split in rows for start in range(0, rows[split], _ROWS_AT_ONCE)]
    how = Sampling(prompts.length, prompts.length, vocabulary=len(prompts.tokenizer))
    done: dict[Any, str] = {}
    turns = batches_for_rank(jobs, 1)
    with progress_bar("writing text", len(turns) * prompts.length) as progress:
        for turn, mine in enumerate(turns, 1):
            split, start = (mine or jobs)[0]
            random = np.random.RandomState([seed % 2**32, _SPLITS.index(split), start])
            tokens = random.choice(prompts.ordinary, min(_ROWS_AT_ONCE, rows[split] - start) if mine else 0).tolist()
            beginnings = [prompts(row / rows[split], token) for row, token in enumerate(tokens, start)]
            for answers in sample_tokens(model, beginnings, how, random.rand):  # noqa: B007
                stop_if_requested()
                progress.update()
            progress.update(turn * prompts.length - progress.n)  # the prompts' tokens
            if mine:
                lines = map(prompts.row, beginnings, answers)
                done[split, start] = "".join(json.dumps(line) + "\n" for line in lines)
    done = {job: text for part in gather(done) for job, text in part.items()}
    return {split: "".join(done[job] for job in jobs if job[0] == split) for split in rows}

"""With no --dataset, the original model writes its own text (Liu et al., LLM-QAT), which is what it knows."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .data import cache_folder
from .flags import AllFlags
from .folders import write_text
from .language_model import LanguageModel
from .loading import load_frozen
from .process import device, gather, on_main, progress_bar, rank, stop_if_requested, world_size
from .rows import added_prefix
from .stored import Stored

TRAIN_ROWS, EVAL_ROWS, ROW_TOKENS = 128, 16, 128
_ROWS_AT_ONCE = 64
_SMALL_MODEL_BYTES = 2 << 30
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def planned_rows(flags: AllFlags) -> dict[str, int]:
    wants_eval = flags.do_eval and not flags.eval_dataset
    return {"train": flags.train_size or TRAIN_ROWS, "eval": (flags.eval_size or EVAL_ROWS) if wants_eval else 0}


def announcement(flags: AllFlags) -> str:
    rows, length = planned_rows(flags), min(ROW_TOKENS, flags.model_max_length)
    size = f"{rows['train']} rows of {length} tokens, and {rows['eval']} more to evaluate on"
    advice = "" if flags.train_size else " That is demo-sized: for a real run, raise --train_size or give a --dataset."
    return f"No --dataset, so the original model writes its own text: {size}.{advice}"


def with_own_text(flags: AllFlags, original: Stored, tokenizer: Any) -> AllFlags:
    """Flags that name the text as the data. The run keeps a copy, since other hardware would sample other text."""
    rows, length = planned_rows(flags), min(ROW_TOKENS, flags.model_max_length)
    identity = [original.name, original.fingerprint(), str(original.config.dtype), flags.seed, length]
    cache = cache_folder(flags) / "own-text" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    kept = {split: Path(flags.output_dir, "own-text", f"{split}.jsonl") for split in rows if rows[split]}
    cached = {split: cache / f"{split}-{rows[split]}.jsonl" for split in kept}

    if missing := on_main(lambda: [split for split in kept if not (kept[split].exists() or cached[split].exists())]):
        written = _write_rows(
            load_frozen(original, flags), tokenizer, {s: rows[s] for s in missing}, length, flags.seed
        )
        for split in missing:
            on_main(partial(write_text, cached[split], written[split]))

    def keep_copies() -> None:
        for split in (split for split in kept if not kept[split].exists()):
            write_text(kept[split], cached[split].read_text())

    on_main(keep_copies)
    eval_dataset = [str(kept["eval"])] if "eval" in kept else flags.eval_dataset
    return replace(flags, dataset=[str(kept["train"])], eval_dataset=eval_dataset)


@torch.no_grad()
def _write_rows(model: LanguageModel, tokenizer: Any, rows: dict[str, int], length: int, seed: int) -> dict[str, str]:
    """Each split as JSON lines. Batches are cut and seeded the same way for any number of ranks."""
    jobs = [
        (split, start, min(_ROWS_AT_ONCE, rows[split] - start))
        for split in rows
        for start in range(0, rows[split], _ROWS_AT_ONCE)
    ]
    # Gathering every block again for every token is slow, and a small model need not be spared the memory.
    stays_gathered = sum(tensor.nbytes for tensor in model.tensors.values()) < _SMALL_MODEL_BYTES
    if stays_gathered:
        for unit in model.units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), list(tokenizer.added_tokens_decoder))
    opening = added_prefix(tokenizer)[: length - 2]

    done = {}
    with progress_bar("writing text", -(-len(jobs) // world_size()) * (length - len(opening) - 1)) as progress:
        for first in range(0, len(jobs), world_size()):
            is_spare = first + rank() >= len(jobs)
            split, start, count = jobs[first if is_spare else first + rank()]
            random = np.random.RandomState([seed, split == "eval", start])
            # A random first token spreads the rows over topics.
            ids = torch.tensor([[*opening, token] for token in random.choice(ordinary, count)], device=device())
            ids = ids[:1] if is_spare else ids
            memory: dict[str, Any] = {}
            while ids.shape[1] < length:
                stop_if_requested()
                if is_spare and stays_gathered:
                    ids = torch.cat([ids, ids[:, :1]], dim=1)
                    continue
                result = model.own_forward(input_ids=ids[:, -1:] if memory else ids, use_cache=True, **memory)
                # Models with code of their own use the older names. Asking a result for one would print a warning.
                memory = {name: value for name, value in result.items() if name in _CACHE_NAMES}
                cumulative = result.logits[:, -1, : len(tokenizer)].float().softmax(-1).cumsum(-1)
                draws = torch.from_numpy(random.rand(len(ids), 1)).to(cumulative) * cumulative[:, -1:]
                ids = torch.cat([ids, torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[-1] - 1)], dim=1)
                progress.update()
            if not is_spare:
                done[split, start] = "".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist())
    done = {job: text for part in gather(done) for job, text in part.items()}
    return {split: "".join(done[job[:2]] for job in jobs if job[0] == split) for split in rows}

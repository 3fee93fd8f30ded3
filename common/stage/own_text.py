"""Give a run the text that its original writes. The run keeps a copy, since other hardware would sample other text."""

import gc
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..data.own_prompts import Prompts
from ..data.own_text import OwnText, write_own_text
from ..data.selection import Documents
from ..flags.defaults import calibration_tokens
from ..flags.settings import Settings
from ..model.sharding import LoadOptions
from ..storage.identity import digest_of
from ..storage.model_folder import ModelFolder
from ..system.files import cache_folder, write_text
from ..system.ranks import on_main
from .provenance import read_data
from .run import Run


def has_only_own_text(run: Run) -> bool:
    flags = run.flags
    reads_text = flags.do_eval or flags.target_size or (run.calibration and run.calibration.reads_data(run.plan))
    return not flags.dataset and (flags.do_train or bool(reads_text and not flags.eval_dataset))


def with_own_text(run: Run) -> Run:
    flags, own = run.flags, run.flags.picked(OwnText)

    def documents_in(file: str) -> Documents:
        plain = Settings(dataset=[file], do_eval=False, model_max_length=own.length, cache_dir=flags.cache_dir)
        return read_data(plain, run.input).train

    if flags.own_text_share:
        tokens = int(run.data.train.lengths.sum()) if run.teacher else calibration_tokens(flags, run.data)
        files = _own_text_files(run, {"train": min(own.beside(tokens), own.own_text_size[0])})
        return replace(run, data=replace(run.data, own=documents_in(files["train"])))
    if not has_only_own_text(run):
        return run

    # A solver fits its own text much better than any other, so that has little left to teach. It gets its own split.
    counts = {"train": own.to_train, "eval": own.to_evaluate}
    will_solve = (
        run.calibration and run.calibration.solves_codes and not on_main((run.start_folder / "plan.json").exists)
    )
    if will_solve and run.steps:
        counts["calibration"] = min(flags.calib_size, own.to_train)
    files = _own_text_files(run, counts)
    to_evaluate = [files["eval"]] if "eval" in files else flags.eval_dataset
    data = read_data(flags.having(dataset=[files["train"]], eval_dataset=to_evaluate), run.input)
    if "calibration" in files:
        data = replace(data, calibration=documents_in(files["calibration"]))
    return replace(run, data=data)


def _own_text_files(run: Run, counts: dict[str, int]) -> dict[str, str]:
    """Return a JSON Lines file for each split that has documents. The run keeps its own copy, for a resume."""
    kept = {split: run.folder / "own-text" / f"{split}.jsonl" for split in counts if counts[split]}
    missing = on_main(lambda: {split: counts[split] for split in kept if not kept[split].exists()})
    for split, file in sampled_files(run.original, run.flags, missing).items():
        on_main(partial(run.output.write_text, f"own-text/{split}.jsonl", on_main(file.read_text)))
    return {split: str(path) for split, path in kept.items()}


def sampled_files(source: ModelFolder, flags: Settings, counts: dict[str, int]) -> dict[str, Path]:
    """Return a file in the cache for each split, with this many documents. The model writes what is missing."""
    tokenizer, length = source.tokenizer, flags.picked(OwnText).length
    key = [on_main(lambda: source.identity), source.config.dtype, flags.seed, length, tokenizer.chat_template]
    cache = cache_folder(flags.cache_dir) / "own-text" / digest_of(key)[:24]
    cached = {split: cache / f"{split}-{counts[split]}.jsonl" for split in counts}
    if missing := on_main(lambda: {split: counts[split] for split in counts if not cached[split].exists()}):
        model = source.load_frozen(flags.picked(LoadOptions))
        texts = write_own_text(model, Prompts(tokenizer, length), missing, flags.seed)
        del model
        gc.collect()  # FSDP2's reference cycles would keep it
        for split in missing:
            on_main(partial(write_text, cached[split], texts[split]))
    return cached

"""Give a run the text that its original writes. The run keeps a copy, since other hardware would sample other text."""

import gc
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from torch import Tensor

from ..calibration.sensitivity import SAMPLES_FOR_SENSITIVITY
from ..data.own_prompts import Prompts
from ..data.own_text import OwnText, Part, parts_of, write_part
from ..data.selection import Documents
from ..flags.defaults import calibration_tokens
from ..flags.settings import Settings
from ..model.sharding import LoadOptions
from ..storage.identity import digest_of
from ..storage.kept_outputs import write_hidden_states
from ..storage.model_folder import ModelFolder
from ..system.files import cache_folder, write_text
from ..system.ranks import gather, on_main, progress_bar, rank, together, world_size
from .deciding import sampling_fit
from .frozen import teachers_bytes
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
        if run.steps:  # a short run reads only a part of its data; twice that part keeps repeats rare
            in_steps = 2 * run.steps * flags.global_batch_size * flags.model_max_length
            tokens = min(tokens, max(in_steps, calibration_tokens(flags, run.data)))
        files = _own_text_files(run, {"train": min(own.beside(tokens), own.own_text_size[0])})
        return replace(run, data=replace(run.data, own=documents_in(files["train"])))
    if not has_only_own_text(run):
        return run

    # A solver fits its own text much better than any other, so that has little left to teach. It gets its own split.
    has_two_splits = bool(run.calibration and run.calibration.solves_codes and run.steps)
    counts = {"train": _documents_in_use(run, has_two_splits), "eval": own.to_evaluate}
    if has_two_splits and not on_main((run.start_folder / "plan.json").exists):
        counts["calibration"] = min(flags.calib_size, own.to_train)
    keeps_states = run.teacher is run.original and teachers_bytes(run) > 0
    files = _own_text_files(run, counts, keeps_states)
    to_evaluate = [files["eval"]] if "eval" in files else flags.eval_dataset
    data = read_data(flags.having(dataset=[files["train"]], eval_dataset=to_evaluate), run.input)
    if "calibration" in files:
        data = replace(data, calibration=documents_in(files["calibration"]))
    folders = [_cache_of(run.original, flags) / f"train-{counts['train']}"] if keeps_states else []
    return replace(run, data=data, sampled_states=folders)


def _documents_in_use(run: Run, calibrates_on_others: bool) -> int:
    """Count the training documents that the steps or calibration will read. No others are written."""
    flags = run.flags
    to_calibrate = (0 if calibrates_on_others else flags.calib_size) + SAMPLES_FOR_SENSITIVITY * bool(flags.target_size)
    return min(max(run.steps * flags.global_batch_size, to_calibrate), flags.picked(OwnText).to_train)


def _own_text_files(run: Run, counts: dict[str, int], keeps_states: bool = False) -> dict[str, str]:
    """Return a JSON Lines file for each split that has documents. The run keeps its own copy, for a resume."""
    kept = {split: run.folder / "own-text" / f"{split}.jsonl" for split in counts if counts[split]}
    missing = on_main(lambda: {split: counts[split] for split in kept if not kept[split].exists()})
    for split, file in sampled_files(run.original, run.flags, missing, keeps_states).items():
        on_main(partial(run.output.write_text, f"own-text/{split}.jsonl", on_main(file.read_text)))
    return {split: str(path) for split, path in kept.items()}


def _cache_of(source: ModelFolder, flags: Settings) -> Path:
    length = flags.picked(OwnText).length
    key = [on_main(lambda: source.identity), source.config.dtype, flags.seed, length, source.tokenizer.chat_template]
    return cache_folder(flags.cache_dir) / "own-text" / digest_of(key)[:24]


def sampled_files(
    source: ModelFolder, flags: Settings, counts: dict[str, int], keeps_states: bool = False
) -> dict[str, Path]:
    """Return a file in the cache for each split, with this many documents. The model writes what is missing.

    `keeps_states` also caches the model's hidden states on the training split, which are a teacher's outputs.
    """
    cache, fit = _cache_of(source, flags), on_main(lambda: sampling_fit(source, flags))
    files = {split: cache / f"{split}-{count}.jsonl" for split, count in counts.items()}
    parts = {split: parts_of(split, count, fit.documents) for split, count in counts.items()}

    def is_missing(part: Part) -> bool:
        if keeps_states and _lacks_states(cache, part):
            return True
        return not (files[part.split].exists() or _file_of(cache, part, "jsonl").exists())

    if missing := on_main(lambda: list(filter(is_missing, chain(*parts.values())))):
        _write_parts(source, flags, missing, fit.is_gathered, keeps_states)
        gc.collect()  # FSDP2's reference cycles would keep the model

    def join_parts() -> None:
        for split, file in files.items():
            texts = [_file_of(cache, part, "jsonl") for part in parts[split]]
            if (missing or not file.exists()) and all(map(Path.exists, texts)):
                write_text(file, "".join(map(Path.read_text, texts)))

    on_main(join_parts)
    return files


def _file_of(cache: Path, part: Part, suffix: str) -> Path:
    return cache / f"{part.split}-{part.total}" / f"{part.start}-{part.end}.{suffix}"


def _lacks_states(cache: Path, part: Part) -> bool:
    return part.split == "train" and not _file_of(cache, part, "safetensors").exists()


def _write_parts(
    source: ModelFolder, flags: Settings, parts: list[Part], is_gathered: bool, keeps_states: bool
) -> None:
    """Have each rank sample one part in a round. Each round is stored, so an interrupted run goes on from there."""
    cache, length = _cache_of(source, flags), flags.picked(OwnText).length
    prompts = Prompts(source.tokenizer, source.vocab_size, length)
    model = source.load_frozen(replace(flags.picked(LoadOptions), streams_blocks=False))
    rounds = [parts[start : start + world_size()] for start in range(0, len(parts), world_size())]
    with progress_bar("writing text", len(rounds) * length) as progress:
        for number, of_all_ranks in enumerate(rounds, 1):
            part = of_all_ranks[rank()] if rank() < len(of_all_ranks) else None
            text, states = write_part(model, prompts, part, flags.seed, is_gathered, progress)
            progress.update(number * length - progress.n)  # the prompts' tokens
            together(partial(_store_states, cache, part if keeps_states else None, states))
            on_main(partial(_store_texts, cache, of_all_ranks, gather(text)))


def _store_states(cache: Path, part: Part | None, states: list[tuple[list[int], Tensor]]) -> None:
    if part and _lacks_states(cache, part):
        write_hidden_states(_file_of(cache, part, "safetensors"), states)


def _store_texts(cache: Path, parts: list[Part], texts: list[str]) -> None:
    for part, text in zip(parts, texts, strict=False):  # in the last round, some ranks have no part
        write_text(_file_of(cache, part, "jsonl"), text)

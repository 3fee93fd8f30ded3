"""Chooses the documents to train on and to evaluate on, mixes or streams their sources, and summarizes the result.

A stream has equal shares of its sources unless they are weighted, and calibration takes its first rows. A broken row in
it is left out with a warning when it is reached.
"""

import hashlib
import random
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count, groupby, islice, pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from ..model.batch import IGNORED, Document
from ..system.errors import UserError
from ..system.files import cache_folder
from ..system.ranks import gather, on_main, together, warn
from .rows import normalize_name, parse_columns
from .served_turns import PLAIN_TURNS
from .sources import Source, find_source, read_source
from .tokenizing import EncodedRow, Encoder, TokenFile, cached_tokens, digest

# Without evaluation data, one row in 20 is held out, and at most 256.
_HOLD_OUT_ONE_IN = 20
_MOST_HELD_OUT = 256
_FEW_EVALUATION_ROWS = 10
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GOLDEN_RATIO = 0.6180339887498949  # its fractional part


@dataclass(frozen=True)
class DataSettings:
    """Says which data to read, and how. Each field means what the flag of its name means."""

    dataset: Sequence[str] = ()
    dataset_weights: Sequence[float] = ()
    dataset_config: str | None = None
    dataset_split: str | None = None
    eval_dataset: Sequence[str] = ()
    eval_split: str | None = None
    columns: Sequence[str] = ()
    keep_columns: Sequence[str] = ()
    encoding: str | None = None
    train_size: int = 0
    eval_size: int = 0
    calib_size: int = 512
    model_max_length: int = 2048
    streaming: bool = False
    seed: int = 42
    cache_dir: str | None = None
    do_train: bool = True
    do_eval: bool = True


class _Part(NamedTuple):
    """Holds some of the documents of one source."""

    source: Source
    file: TokenFile
    indices: np.ndarray  # into the file's documents

    @property
    def size(self) -> int:
        return len(self.indices)

    def column(self, name: str) -> np.ndarray:
        """Return one field of the file's index, such as "length", for each document."""
        return self.file.index[name][self.indices]

    def first(self, size: int) -> "_Part":
        return self._replace(indices=self.indices[:size])


_Parts = list[_Part]


class Documents:
    """Lists memory-mapped documents, in the order of their sources and files."""

    def __init__(self, parts: _Parts) -> None:
        self._parts = parts
        self._starts = np.cumsum([0] + [part.size for part in parts]).tolist()
        self.by_source: dict[str, range] = {}  # the indices of each source's documents
        for part, (start, end) in zip(parts, pairwise(self._starts), strict=True):
            if part.size:
                self.by_source[part.source.given] = range(start, end)
        self.lengths = np.concatenate([np.zeros(0, np.int64)] + [part.column("length") for part in parts])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Document:
        index = range(len(self))[index]  # as a list does, this counts negative indices from the end
        which = bisect_right(self._starts, index) - 1
        part = self._parts[which]
        document = part.file.document(part.indices[index - self._starts[which]])
        return replace(document, source=part.source.given)


@dataclass
class Data:
    """Holds a run's documents. With a stream, `train` is only the start of it."""

    train: Documents
    eval: Documents
    summary: str
    fingerprint: str  # of the tokens and labels selected
    stream: Callable[[int], Iterator[tuple[int, Document]]] | None  # from a position: (next position, document), ...
    streamed_files: Sequence[str] = ()  # the fingerprint knows only their start
    hub_names: Sequence[str] = ()  # of the training data
    has_plain_turns: bool = False  # conversations to train on were written in `plain_template`
    own: Documents = field(default_factory=lambda: Documents([]))  # text that the model wrote, to mix in
    calibration: Documents = field(default_factory=lambda: Documents([]))  # documents for calibration alone, if any

    @property
    def for_calibration(self) -> Documents:
        """Return the calibration documents, or else the training documents, or else those for evaluation."""
        return self.calibration or self.train or self.eval


def prepare_data(settings: DataSettings, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int] = ()) -> Data:
    """Find, tokenize and select the data. Every rank must call this, and all get the same data."""
    _check_settings(settings)
    stops = tuple(tokenizer.convert_ids_to_tokens(list(stop_tokens)))
    columns = parse_columns(settings.columns)
    train_sources, eval_sources = on_main(lambda: _find_sources(settings))

    @cache
    def select() -> Data:
        new_encoder = partial(Encoder, tokenizer, vocab_size, settings.model_max_length, columns, stops)
        encoder = new_encoder(tuple(settings.keep_columns))
        eval_encoder = new_encoder(()) if settings.keep_columns else encoder
        return _select(settings, encoder, eval_encoder, train_sources, eval_sources)

    # The main rank tokenizes first. The others find the cache filled, unless their node has a disk of its own.
    on_main(lambda: select().fingerprint)
    data = together(select)
    if len(set(gather(data.fingerprint))) > 1:
        raise UserError("The nodes see different data under the same names. Give them all the same files.")
    return data


def describe_document(document: Document, tokenizer: Any) -> str:
    """Decode a document, with the tokens that have labels between ⟦ and ⟧."""
    tokens = zip(document.ids.tolist(), document.labels != IGNORED, strict=True)
    shown = ""
    for has_label, span in groupby(tokens, key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in span])
        shown += f"⟦{text}⟧" if has_label else text
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], shown)  # or a terminal would obey them


def _check_settings(settings: DataSettings) -> None:
    weights, names = settings.dataset_weights, settings.dataset
    if weights and (len(weights) != len(names) or not all(0 < weight < np.inf for weight in weights)):
        raise UserError(f"--dataset_weights {weights}: give a positive number for each of --dataset {names}.")
    encoding = settings.encoding or "utf-8"
    try:
        b"a".decode(encoding, "ignore")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Examples are utf-8, cp1251 and shift_jis.") from None


def _find_sources(settings: DataSettings) -> tuple[list[Source], list[Source]]:
    """Return the sources to train on, and those to evaluate on."""
    config = settings.dataset_config

    def find(names: Sequence[str], split: str | None, for_eval: bool) -> list[Source]:
        sources = [
            find_source(name, config, split, for_eval, settings.cache_dir)._replace(given=name) for name in names
        ]
        if split and names and not any(source.splits for source in sources):
            flag = "--eval_split" if for_eval else "--dataset_split"
            raise UserError(f"{flag} {split}: {names[0]} has no splits, as folders and hub data do. Drop the flag.")
        return sources

    train_sources = find(settings.dataset, settings.dataset_split, for_eval=False)
    eval_sources = []
    if settings.do_eval and settings.eval_dataset:
        eval_sources = find(settings.eval_dataset, settings.eval_split, for_eval=True)
    elif settings.do_eval and settings.eval_split:  # that split of each --dataset that has splits
        found = find(settings.dataset, settings.eval_split, for_eval=True)
        eval_sources = [source for source in found if source.splits]
    if config and settings.dataset and not any(source.config for source in train_sources + eval_sources):
        raise UserError(f"--dataset_config {config}: {settings.dataset[0]} has no configs. Drop the flag.")
    return train_sources, eval_sources


def _encode_source(
    settings: DataSettings, encoder: Encoder, source: Source, lazily: bool, skip: int = 0
) -> Iterator[EncodedRow]:
    records = read_source(source, encoder.columns, settings.encoding, settings.cache_dir, lazily)
    return encoder.encode(records, skip)


def _load(settings: DataSettings, encoder: Encoder, source: Source, limit: int) -> _Part:
    """Tokenize the first `limit` usable rows of a source (all, if it is 0), or find them in the cache."""
    split = source.splits if source.kind != "files" else None  # which files are read is in the stamp
    key = digest(source.stamp, source.config, split, encoder.identity, settings.encoding, limit)
    # `datasets` downloads every split or none, which only pays when the whole training split is wanted.
    lazily = limit > 0 or not any("train" in split for split in source.splits)
    rows = _encode_source(settings, encoder, source, lazily)
    file = cached_tokens(cache_folder(settings.cache_dir) / f"{key}.tokens", rows, limit)
    if not len(file.index):
        reasons = "; ".join(_left_out(file)) or "it is empty"
        raise UserError(f"{source.name} has nothing to learn from: {reasons}. Give rows with text, answers or labels.")
    return _Part(source, file, np.arange(len(file.index)))


def _select(
    settings: DataSettings,
    encoder: Encoder,
    eval_encoder: Encoder,
    train_sources: list[Source],
    eval_sources: list[Source],
) -> Data:
    """Load the sources, and choose from them the documents for training and for evaluation."""
    weights = list(settings.dataset_weights) or [1.0] * len(train_sources)
    limit = settings.train_size or (settings.calib_size if settings.streaming else 0)
    holding_out = settings.do_eval and not eval_sources
    if holding_out:
        loaded, evaluation = _hold_out(settings, encoder, train_sources, weights, limit)
    else:
        evaluation = [_load(settings, eval_encoder, source, settings.eval_size) for source in eval_sources]
        loaded = [_load(settings, encoder, source, limit) for source in train_sources]
    _check_columns_used(settings, encoder, loaded + evaluation)

    title = "Training data" if settings.do_train else "Calibration data"
    stream = None
    streamed_sources = []
    if settings.streaming and loaded:
        rows_from = _interleave(settings, encoder, loaded, evaluation if holding_out else [], weights)
        # The start of the stream is cached like any other data, for calibration and for the summary.
        size = min(settings.calib_size, limit, _size(loaded))
        key = digest([(part.file.path, part.indices.tolist()) for part in loaded], weights, settings.train_size, size)
        rows = (row for _, row in rows_from(0))
        start = cached_tokens(cache_folder(settings.cache_dir) / f"{key}.tokens", rows, size)
        train = [_Part(train_sources[0], start, np.arange(size))]
        by_source = loaded
        title += ", the start of a stream"
        streamed_sources = train_sources

        def stream(position: int) -> Iterator[tuple[int, Document]]:
            return ((next_position, cast(Document, row.document)) for next_position, row in rows_from(position))
    elif settings.dataset_weights:
        train = by_source = _mix(loaded, settings.train_size, weights)
    else:
        train = by_source = _take_in_turns(loaded, settings.train_size)

    lines = _summary(title, train, by_source)
    if holding_out:
        lines += _summary("Evaluation data, held out", evaluation, [])
    else:
        lines += _summary("Evaluation data", evaluation, evaluation)
    notes = sorted({notice for part in by_source + evaluation for notice in part.file.report["notices"]})
    notes += _notes(settings, train, evaluation)
    lines += [f"Note: {note}." for note in notes]

    # Of the rows that a stream has yet to read, only the version of their source is known.
    versions = [source.version for source in streamed_sources]
    fingerprint = digest([_checksum(train), _checksum(evaluation)], versions)
    streamed_files = [file for source in streamed_sources for file in source.files]
    data = Data(Documents(train), Documents(evaluation), "\n".join(lines), fingerprint, stream, streamed_files)
    data.hub_names = [source.given for source in train_sources if source.kind == "hub"]
    data.has_plain_turns = any(PLAIN_TURNS in part.file.report["notices"] for part in by_source)
    return data


def _size(parts: _Parts) -> int:
    return sum(part.size for part in parts)


def _column(parts: _Parts, name: str) -> np.ndarray:
    return np.concatenate([part.column(name) for part in parts])


def _checksum(parts: _Parts) -> str:
    return hashlib.sha256(b"".join(part.column("digest").tobytes() for part in parts)).hexdigest()


def _hold_out(
    settings: DataSettings, encoder: Encoder, sources: list[Source], weights: list[float], limit: int
) -> tuple[_Parts, _Parts]:
    """Split each source into documents to train on and documents that are held out for evaluation.

    The held-out ones are drawn from the source's first rows, so they are the same however much more of it is read.
    """
    train, held_out = [], []
    quotas = _shares(settings.eval_size or _MOST_HELD_OUT, weights)
    for source, quota in zip(sources, quotas, strict=True):
        candidates = _HOLD_OUT_ONE_IN * quota
        part = _load(settings, encoder, source, max(limit + quota, candidates) if limit else 0)
        candidates = min(candidates, part.size)
        size = quota if settings.eval_size else min(quota, max(1, round(candidates / _HOLD_OUT_ONE_IN)))
        if size >= part.size:
            fix = "Give more data, a smaller --eval_size or --model_max_length, an --eval_dataset, or --do_eval false."
            raise UserError(f"{source.name} has {part.size} usable rows, too few to hold out {size}. {fix}")
        drawn = random.Random(settings.seed).sample(range(candidates), size)
        chosen = np.array(sorted(drawn), np.int64)
        held_out.append(part._replace(indices=chosen))
        train.append(part._replace(indices=np.delete(part.indices, chosen)))
    return train, held_out


def _notes(settings: DataSettings, train: _Parts, evaluation: _Parts) -> Iterator[str]:
    """Yield the notes of the summary: where the data falls short of the flags, or may mislead."""
    if train and not settings.streaming and _size(train) < settings.train_size:
        yield f"--train_size {settings.train_size} is lowered to the {_size(train):,} rows that there are"
    # --eval_size holds for each source that the user named, and for held-out rows together.
    eval_is_given = settings.eval_dataset or settings.eval_split
    eval_sets = [[part] for part in evaluation] if eval_is_given else [evaluation]
    for parts in eval_sets:
        if parts and _size(parts) < settings.eval_size:
            where = f" in {parts[0].source.name}" if len(eval_sets) > 1 else ""
            yield f"--eval_size {settings.eval_size} is lowered to the {_size(parts):,} rows that there are{where}"
    if not (eval_is_given or settings.eval_size) and 0 < _size(evaluation) < _FEW_EVALUATION_ROWS:
        yield "so few rows are held out that the run's figures will be rough. For better ones, give an --eval_dataset"
    if train and evaluation:
        duplicates = np.isin(_column(evaluation, "digest"), _column(train, "digest")).sum()
        if duplicates:
            yield f"{duplicates:,} evaluation rows are identical to training rows, which flatters the evaluation"
    if eval_is_given and not settings.do_eval:
        yield "the evaluation data is not read, since nothing is evaluated"


def _check_columns_used(settings: DataSettings, encoder: Encoder, parts: _Parts) -> None:
    """Refuse a --columns pair that no row uses.

    A source that lacks the named column is read by the usual names, so a misspelt name would otherwise go unnoticed.
    """
    used = sorted({name for part in parts for name in part.file.report["columns"]})
    for pair, (row_field, column) in zip(settings.columns, encoder.columns, strict=True):
        if parts and column not in map(normalize_name, used):
            raise UserError(
                f"--columns {pair}: no row has its {row_field} there; the rows use {used}. Correct or drop it."
            )


def _shares(total: int, weights: list[float]) -> list[int]:
    """Split `total` into whole numbers that are in proportion to the weights and add up to it."""
    fractions = np.cumsum([0, *weights]) / (sum(weights) or 1)
    boundaries = np.round(fractions * total)
    return np.diff(boundaries).astype(int).tolist()


def _take_in_turns(parts: _Parts, total: int) -> _Parts:
    """Take `total` documents, one from each part in turn. A total of 0 takes all."""
    if not total or not parts:
        return parts
    # Document i of part p comes up at turn i * len(parts) + p.
    turns = np.concatenate([np.arange(part.size) * len(parts) + which for which, part in enumerate(parts)])
    taken = np.sort(turns)[:total]
    sizes = np.bincount(taken % len(parts), minlength=len(parts))
    return [part.first(size) for part, size in zip(parts, sizes, strict=True)]


def _mix(parts: _Parts, total: int, weights: list[float]) -> _Parts:
    """Thin or repeat each part evenly to its share of `total` documents. A total of 0 means as many as there are."""
    mixed = []
    sizes = _shares(total or _size(parts), weights)
    for part, size in zip(parts, sizes, strict=True):
        available = part.indices[:size] if total else part.indices
        evenly_spaced = np.arange(size) * len(available) // max(size, 1)
        mixed.append(part._replace(indices=available[evenly_spaced]))
    return mixed


def _interleave(
    settings: DataSettings, encoder: Encoder, parts: _Parts, held_out: _Parts, weights: list[float]
) -> Callable[[int], Iterator[tuple[int, EncodedRow]]]:
    """Return a function that streams the sources' usable rows without end, mixed by weight, from a given position.

    A position counts the rows read, usable or not, so that a resume can skip them without tokenizing them. `parts` are
    the rows at the start of each source, which are already loaded.
    """
    held_out_numbers = [set(part.column("number").tolist()) for part in held_out] or [set() for _ in parts]
    boundaries = (np.cumsum(weights) / sum(weights))[:-1].tolist()
    ends: list[int | None] = [None] * len(parts)  # the number of the row at which each source starts over
    if settings.train_size:
        for which, size in enumerate(_shares(settings.train_size, weights)):
            numbers = parts[which].first(max(size, 1)).column("number")
            ends[which] = int(numbers[-1]) + 1
    reported = {reason for part in parts for reason in part.file.report["left_out"]}

    def source_at(position: int) -> int:
        # Multiples of the golden ratio spread evenly, so every stretch of the stream has close to the right mix.
        return bisect_right(boundaries, position * _GOLDEN_RATIO % 1)

    def cycle(which: int, skip: int) -> Iterator[EncodedRow | None]:
        """Read one source over and over, after `skip` rows. A held-out row comes as None."""
        source = parts[which].source
        while True:
            length = 0
            rows = _encode_source(settings, encoder, source, lazily=True, skip=skip)
            for row in islice(rows, ends[which]):
                length += 1
                if row.number >= skip:
                    yield None if row.number in held_out_numbers[which] else row
            if not length:
                raise UserError(f"{source.name} became empty during the run. Restore it.")
            skip = skip % length if skip > length else 0

    def rows_from(start: int) -> Iterator[tuple[int, EncodedRow]]:
        already_read = Counter(map(source_at, range(start)))
        readers = [cycle(which, already_read[which]) for which in range(len(parts))]
        for position in count(start):
            row = next(readers[source_at(position)])
            if row is None:
                continue
            if isinstance(row.document, Document):
                yield position + 1, row
            elif row.document.is_broken:
                warn(f"{row.document.reason} It is left out, so that the run can go on.")
            elif row.document.reason not in reported:
                reported.add(row.document.reason)
                warn(f"{row.place} is left out {row.document.reason}, as are any later rows like it")

    return rows_from


def _left_out(file: TokenFile) -> list[str]:
    reasons = file.report["left_out"].items()
    return [f"{number:,} left out {reason} (first: {place})" for reason, (number, place) in reasons]


def _summary(title: str, parts: _Parts, by_source: _Parts) -> list[str]:
    """Return a line with the totals of `parts`, and then one for each of `by_source`.

    The two are the same list, except for a stream, where `by_source` has the rows that were checked at the start.
    """
    if not parts:
        return []
    tokens = _column(parts, "length").sum()
    labelled = _column(parts, "labelled").sum()
    truncated = _column(parts, "truncated").sum()
    totals = f"{_size(parts):,} rows, {tokens:,} tokens of which {labelled / tokens:.0%} are to be predicted"
    lines = [f"{title}: {totals}, {truncated:,} rows truncated"]
    for part in by_source:
        if by_source is parts:
            distinct = np.count_nonzero(np.diff(part.indices, prepend=-1))  # the indices are sorted
            repeats = f" ({distinct:,} different ones)" if distinct < part.size else ""
            amount = f"{part.size:,} rows{repeats}"
        else:
            amount = f"{len(part.file.index):,} rows checked,"
        columns = ", ".join(part.file.report["columns"])
        origin = f"from {columns}" if columns else "cut from running text"
        facts = [f"{amount} {origin}", part.source.note, *_left_out(part.file)]
        lines.append(f"  {part.source.name}: {'; '.join(filter(None, facts))}")
    return lines

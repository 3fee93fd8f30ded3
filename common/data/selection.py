"""From sources to documents: which rows train, which are held out, how sources mix, and a summary of it."""

import hashlib
import random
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
from .rows import LeftOut, folded, parse_columns
from .sources import Source, find_source, read_source
from .tokenizing import Encoder, TokenFile, TokenRow, cached, digest

_MOST_HELD_OUT, _ONE_IN = 256, 20


@dataclass(frozen=True)
class DataSettings:
    """Each means what the flag of its name means."""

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
    """Some rows of one source."""

    source: Source
    file: TokenFile
    rows: np.ndarray

    def column(self, name: str) -> np.ndarray:
        return self.file.index[name][self.rows]


_Parts = list[_Part]


class Documents:
    """Memory-mapped documents, in the order of their sources and files."""

    def __init__(self, parts: _Parts) -> None:
        self._parts = parts
        self._starts = np.cumsum([0] + [len(part.rows) for part in parts]).tolist()
        spans = zip(parts, pairwise(self._starts), strict=True)
        self.by_source = {part.source.given: range(*span) for part, span in spans if len(part.rows)}
        self.lengths = np.concatenate([np.zeros(0, np.int64)] + [part.column("length") for part in parts])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Document:
        index = range(len(self))[index]
        which = bisect_right(self._starts, index) - 1
        part = self._parts[which]
        return replace(part.file.document(part.rows[index - self._starts[which]]), source=part.source.given)


@dataclass
class Data:
    train: Documents
    eval: Documents
    summary: str
    fingerprint: str  # of the tokens and labels selected
    stream: Callable[[int], Iterator[tuple[int, Document]]] | None  # from a position: (next position, document), ...
    streamed_files: Sequence[str] = ()  # the fingerprint knows only their start
    own: Documents = field(default_factory=lambda: Documents([]))  # the model's text, to mix in
    calibration: Documents = field(default_factory=lambda: Documents([]))  # rows for that alone, if there are any

    @property
    def for_calibration(self) -> Documents:
        return next(filter(len, (self.calibration, self.train)), self.eval)


def prepare_data(how: DataSettings, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int] = ()) -> Data:
    """Every rank calls this, and gets the same data."""
    _check(how)
    stops = tuple(tokenizer.convert_ids_to_tokens(list(stop_tokens)))
    encoder = cache(partial(Encoder, tokenizer, vocab_size, how.model_max_length, parse_columns(how.columns), stops))
    train_sources, eval_sources = on_main(lambda: _find_sources(how))
    select = cache(lambda: _select(how, encoder(tuple(how.keep_columns)), encoder(()), train_sources, eval_sources))
    on_main(lambda: select().fingerprint)
    # The others find the cache filled, unless they are on a node with a disk of its own.
    if len(set(gather(together(select).fingerprint))) > 1:
        raise UserError("The nodes see different data under the same names. Give them all the same files.")
    return select()


def describe_row(document: Document, tokenizer: Any) -> str:
    """The row as text, with what is learned between ⟦ and ⟧."""
    spans = groupby(zip(document.ids.tolist(), document.labels != IGNORED, strict=True), key=lambda pair: pair[1])
    texts = ((learned, tokenizer.decode([token for token, _ in span])) for learned, span in spans)
    return "".join(f"⟦{text}⟧" if learned else text for learned, text in texts)


def _check(how: DataSettings) -> None:
    weights = how.dataset_weights
    if weights and (len(weights) != len(how.dataset) or not all(0 < weight < np.inf for weight in weights)):
        raise UserError(f"--dataset_weights {weights}: give a positive number for each of --dataset {how.dataset}.")
    try:
        b"a".decode(how.encoding or "utf-8", "ignore")
    except LookupError:
        raise UserError(f"--encoding {how.encoding} is unknown. Examples are utf-8, cp1251 and shift_jis.") from None


def _find_sources(how: DataSettings) -> tuple[list[Source], list[Source]]:
    eval_names = (how.eval_dataset or (how.dataset if how.eval_split else [])) if how.do_eval else []
    groups = []
    for flag, names in (("dataset_split", how.dataset), ("eval_split", eval_names)):
        split, for_eval = getattr(how, flag), flag == "eval_split"
        sources = [find_source(name, how.dataset_config, split, for_eval, how.cache_dir) for name in names]
        sources = [source._replace(given=name) for source, name in zip(sources, names, strict=True)]
        if split and names and not any(source.splits for source in sources):
            raise UserError(f"--{flag} {split}: {names[0]} has no splits, as folders and hub data do. Drop the flag.")
        groups.append([source for source in sources if source.splits or not for_eval or how.eval_dataset])
    if how.dataset_config and how.dataset and not any(source.config for source in groups[0] + groups[1]):
        raise UserError(f"--dataset_config {how.dataset_config}: {how.dataset[0]} has no configs. Drop the flag.")
    return groups[0], groups[1]


def _rows(how: DataSettings, encoder: Encoder, source: Source, lazily: bool, skip: int = 0) -> Iterator[TokenRow]:
    return encoder.rows(read_source(source, encoder.columns, how.encoding, how.cache_dir, lazily), skip)


def _load(how: DataSettings, encoder: Encoder, source: Source, limit: int) -> _Part:
    """The first `limit` usable rows of a source, or all of them."""
    split = source.splits if source.kind != "files" else None  # which files are read is in the stamp
    key = digest(source.stamp, source.config, split, encoder.identity, how.encoding, limit)
    # `datasets` downloads every split or none, which only pays when the whole training split is wanted.
    lazily = limit > 0 or not any("train" in split for split in source.splits)
    file = cached(cache_folder(how.cache_dir) / f"{key}.tokens", _rows(how, encoder, source, lazily), limit)
    if not len(file.index):
        reasons = "; ".join(_left_out(file)) or "it is empty"
        raise UserError(f"{source.name} has nothing to learn from: {reasons}. Give rows with text, answers or labels.")
    return _Part(source, file, np.arange(len(file.index)))


def _select(
    how: DataSettings, encoder: Encoder, eval_encoder: Encoder, train_sources: list[Source], eval_sources: list[Source]
) -> Data:
    weights = list(how.dataset_weights) or [1.0] * len(train_sources)
    wanted = how.train_size or (how.calib_size if how.streaming else 0)
    if holding_out := how.do_eval and not eval_sources:
        train, held = _hold_out(how, encoder, train_sources, weights, wanted)
    else:
        held = [_load(how, eval_encoder, source, how.eval_size) for source in eval_sources]
        train = [_load(how, encoder, source, wanted) for source in train_sources]
    _check_columns_used(how, encoder, train + held)

    title, stream, versions = "Training data" if how.do_train else "Calibration data", None, []
    if how.streaming and train:
        rows_from = _interleave(how, encoder, train, held if holding_out else [], weights)
        size = min(how.calib_size, wanted, sum(len(part.rows) for part in train))
        key = digest([(part.file.path, part.rows.tolist()) for part in train], weights, how.train_size, size)
        start = cached(cache_folder(how.cache_dir) / f"{key}.tokens", (row for _, row in rows_from(0)), size)
        sources, train = train, [_Part(train_sources[0], start, np.arange(size))]
        title, versions = f"{title}, the start of a stream", [each.version for each in train_sources]

        def stream(position: int) -> Iterator[tuple[int, Document]]:
            return ((after, cast(Document, row.document)) for after, row in rows_from(position))
    elif how.dataset_weights:
        sources = train = _mix(train, how.train_size, weights)
    else:
        sources = train = _first(train, how.train_size)

    lines = _summary(title, train, sources)
    lines += _summary("Evaluation data, held out", held, []) if holding_out else _summary("Evaluation data", held, held)
    notes = sorted({notice for part in sources + held for notice in part.file.report["notices"]})
    notes += _notes(how, train, held)
    hashes = [hashlib.sha256(b"".join(part.column("digest").tobytes() for part in parts)) for parts in (train, held)]
    # Of the rows that a stream has yet to read, only the version of their source is known.
    fingerprint = digest([each.hexdigest() for each in hashes], versions)
    summary = "\n".join(lines + [f"Note: {note}." for note in notes])
    streamed_files = [file for source in train_sources for file in source.files] if how.streaming else []
    return Data(Documents(train), Documents(held), summary, fingerprint, stream, streamed_files)


def _hold_out(
    how: DataSettings, encoder: Encoder, sources: list[Source], weights: list[float], wanted: int
) -> tuple[_Parts, _Parts]:
    """Rows to train on, and rows held out. These come from each source's head, however much more of it is read."""
    train, held = [], []
    for source, quota in zip(sources, _shares(how.eval_size or _MOST_HELD_OUT, weights), strict=True):
        part = _load(how, encoder, source, max(wanted + quota, _ONE_IN * quota) if wanted else 0)
        head = min(len(part.rows), _ONE_IN * quota)
        size = quota if how.eval_size else min(quota, max(1, round(head / _ONE_IN)))
        if size >= len(part.rows):
            fix = "Give more data, a smaller --eval_size or --model_max_length, an --eval_dataset, or --do_eval false."
            raise UserError(f"{source.name} has {len(part.rows)} usable rows, too few to hold out {size}. {fix}")
        chosen = np.array(sorted(random.Random(how.seed).sample(range(head), size)), np.int64)
        held.append(part._replace(rows=chosen))
        train.append(part._replace(rows=np.delete(part.rows, chosen)))
    return train, held


def _notes(how: DataSettings, train: _Parts, held: _Parts) -> Iterator[str]:
    apart = [[part] for part in held] if how.eval_dataset or how.eval_split else [held]
    for flag, parts in (("train_size", [] if how.streaming else train), *(("eval_size", each) for each in apart)):
        if parts and (size := sum(len(part.rows) for part in parts)) < getattr(how, flag):
            where = f" in {parts[0].source.name}" if flag == "eval_size" and len(apart) > 1 else ""
            yield f"--{flag} {getattr(how, flag)} is lowered to the {size:,} rows that there are{where}"
    if train and held:
        trained, scored = (np.concatenate([part.column("digest") for part in parts]) for parts in (train, held))
        if twins := np.isin(scored, trained).sum():
            yield f"{twins:,} evaluation rows are identical to training rows, which flatters the evaluation"
    if (how.eval_dataset or how.eval_split) and not how.do_eval:
        yield "the evaluation data is not read, since nothing is evaluated"


def _check_columns_used(how: DataSettings, encoder: Encoder, parts: _Parts) -> None:
    """Sources without the named columns are read by the usual names, but a misspelt name must not pass for that."""
    used = sorted({name for part in parts for name in part.file.report["columns"]})
    for pair, (part_of_row, column) in zip(how.columns, encoder.columns, strict=True):
        if parts and column not in map(folded, used):
            raise UserError(
                f"--columns {pair}: no row has its {part_of_row} there; the rows use {used}. Correct or drop it."
            )


def _shares(total: int, weights: list[float]) -> list[int]:
    return np.diff(np.round(np.cumsum([0, *weights]) / (sum(weights) or 1) * total)).astype(int).tolist()


def _first(parts: _Parts, total: int) -> _Parts:
    """`total` rows, taken from the parts in turn; all if it is 0."""
    if not total or not parts:
        return parts
    turns = np.sort(np.concatenate([np.arange(len(part.rows)) * len(parts) + at for at, part in enumerate(parts)]))
    sizes = np.bincount(turns[:total] % len(parts), minlength=len(parts))
    return [part._replace(rows=part.rows[:size]) for part, size in zip(parts, sizes, strict=True)]


def _mix(parts: _Parts, total: int, weights: list[float]) -> _Parts:
    """Each part thinned or repeated evenly to its share of `total` rows, or of as many as there are."""
    mixed = []
    for part, size in zip(parts, _shares(total or sum(len(part.rows) for part in parts), weights), strict=True):
        rows = part.rows[:size] if total else part.rows
        mixed.append(part._replace(rows=rows[np.arange(size) * len(rows) // max(size, 1)]))
    return mixed


def _interleave(
    how: DataSettings, encoder: Encoder, heads: _Parts, held: _Parts, weights: list[float]
) -> Callable[[int], Iterator[tuple[int, TokenRow]]]:
    """Endless rows from a position, which counts the rows read, used or not, so that a resume can skip them cheaply."""
    hidden = [set(part.column("number").tolist()) for part in held] or [set() for _ in heads]
    bounds = (np.cumsum(weights) / sum(weights))[:-1].tolist()
    ends: list[int | None] = [None] * len(heads)
    if how.train_size:
        sizes = _shares(how.train_size, weights)
        heads = [head._replace(rows=head.rows[: max(size, 1)]) for head, size in zip(heads, sizes, strict=True)]
        ends = [int(head.column("number")[-1]) + 1 for head in heads]
    reported = {reason for head in heads for reason in head.file.report["left_out"]}

    def turn(position: int) -> int:
        # Multiples of the golden ratio spread evenly, so every stretch of the stream has close to the right mix.
        return bisect_right(bounds, position * 0.6180339887498949 % 1)

    def endless(which: int, skip: int) -> Iterator[TokenRow | None]:
        while True:
            length = 0
            for row in islice(_rows(how, encoder, heads[which].source, True, skip), ends[which]):
                length += 1
                if row.number >= skip:
                    yield None if row.number in hidden[which] else row
            if not length:
                raise UserError(f"{heads[which].source.name} became empty during the run. Restore it.")
            skip = skip % length if skip > length else 0

    def rows_from(start: int) -> Iterator[tuple[int, TokenRow]]:
        done = Counter(map(turn, range(start)))
        readers = [endless(which, done[which]) for which in range(len(heads))]
        for position in count(start):
            row = next(readers[turn(position)])
            if row and isinstance(row.document, Document):
                yield position + 1, row
            elif row and isinstance(row.document, LeftOut) and row.document.is_broken:
                warn(f"{row.document.reason} It is left out, so that the run can go on.")
            elif row and isinstance(row.document, LeftOut) and row.document.reason not in reported:
                reported.add(row.document.reason)
                warn(f"{row.place} is left out {row.document.reason}, as are any later rows like it")

    return rows_from


def _left_out(file: TokenFile) -> list[str]:
    reasons = file.report["left_out"].items()
    return [f"{number:,} left out {reason} (first: {place})" for reason, (number, place) in reasons]


def _summary(title: str, parts: _Parts, sources: _Parts) -> list[str]:
    if not parts:
        return []
    tokens, labelled, cut = (sum(p.column(name).sum() for p in parts) for name in ("length", "labelled", "truncated"))
    size = sum(len(part.rows) for part in parts)
    lines = [f"{title}: {size:,} rows, {tokens:,} tokens, {labelled / tokens:.0%} with labels, {cut:,} rows truncated"]
    for part in sources:
        distinct = np.count_nonzero(np.diff(part.rows, prepend=-1))
        repeats = f" ({distinct:,} different ones)" if distinct < len(part.rows) else ""
        columns = ", ".join(part.file.report["columns"])
        rows = f"{len(part.rows):,} rows{repeats}" if sources is parts else f"{len(part.file.index):,} rows checked,"
        facts = [f"{rows} {f'from {columns}' if columns else 'cut from running text'}", part.source.note]
        lines.append(f"  {part.source.name}: {'; '.join(filter(None, facts + _left_out(part.file)))}")
    return lines

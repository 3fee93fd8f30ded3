"""From a source's records to tokens and labels, once, into a memory-mapped file that ranks, stages and jobs share."""

import hashlib
import json
import operator
import os
import re
import shutil
import socket
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np

from ..model.batch import IGNORED, Document
from ..system.errors import UserError
from ..system.files import sync
from ..system.ranks import progress_bar, stop_alone_if_requested
from .chat import ChatTemplate
from .files import Records, broken
from .rows import Columns, Conversation, LeftOut, Passage, Remark, added_prefix, kept_columns, parse_row
from .served_turns import as_served

READER_VERSION = 2  # raise this when the same row would give other tokens or labels
_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1 << 20  # what the tokenizer's threads share at a time
_CHARACTERS_PER_TOKEN = 64  # far above any text's mean, so the rest of a long row need not be tokenized to be cut off
_INDEX = np.dtype([(name, "<i8") for name in ("start", "length", "labelled", "truncated", "number", "digest")])


class TokenRow(NamedTuple):
    number: int  # its rank among all that the source gave, kept or not
    place: str
    document: Document | LeftOut
    truncated: bool = False
    origin: tuple[str, ...] = ()  # the columns that it was made from
    notices: tuple[str, ...] = ()


class _Pending(NamedTuple):
    place: str
    content: Any  # a str, Passage, Conversation, Document or LeftOut
    text: str = ""
    origin: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    answers: list[tuple[int, int]] | None = None  # of a conversation, as places in its text
    record: Any = None


class Encoder:
    """Turns records into rows of tokens and labels."""

    def __init__(
        self, tokenizer: Any, vocab_size: int, max_length: int, columns: Columns, stops: tuple, keep: tuple
    ) -> None:
        self.tokenizer, self.vocab_size, self.max_length, self.columns = tokenizer, vocab_size, max_length, columns
        self.stops, self.keep = stops, keep
        self.templates: dict[bool, ChatTemplate] = {}
        self.leading = added_prefix(tokenizer)
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        special = self.leading, tokenizer.bos_token, tokenizer.eos_token, tokenizer.split_special_tokens
        settings = tokenizer.chat_template, vocab_size, max_length, columns, stops, *keep
        self.identity = digest(READER_VERSION, rules, special, *settings)

    def rows(self, records: Records, skip: int = 0) -> Iterator[TokenRow]:
        """Every row, in order. The first `skip` may come back empty, which saves tokenizing them."""
        number, remarks = 0, list[str]()
        records = _taking_remarks(records, remarks)
        for place, record in records:
            if number >= skip or isinstance(record, Passage):  # only its tokens tell how many rows a text has
                records = chain([(place, record)], records)
                break
            yield TokenRow(number, place, LeftOut("as skipped"))
            number += 1
        running: list[int] = []
        for pending, ids, tokens_before in self._tokenized(records):
            if isinstance(pending.content, Passage):
                before, text, after = pending.content
                end = tokens_before(len(before) + len(text)) if after else len(ids)
                running += ids[tokens_before(len(before)) if before else 0 : end]
                size = self.max_length - len(self.leading)
                taken = len(running) - len(running) % size if after else len(running)
                pieces = [self.leading + running[at : at + size] for at in range(0, taken, size)]
                documents, running = [Document(np.array(piece), np.array(piece)) for piece in pieces], running[taken:]
            else:
                documents = [self._document(pending, ids, tokens_before)]
            for document in documents:
                try:
                    row = self._finish(number, pending, document)
                except UserError as error:
                    row = TokenRow(number, pending.place, broken(pending.place, str(error)))
                yield row._replace(notices=(*row.notices, *remarks))
                number += 1

    def _tokenized(self, records: Records) -> Iterator[tuple[_Pending, list[int], Callable[[int], int]]]:
        batch, characters = [], 0
        try:
            for place, record in records:
                try:
                    pending = _if_decodable(self._prepare(place, record)._replace(record=record))
                except UserError as error:
                    pending = _Pending(place, broken(place, str(error)))
                batch.append(pending)
                characters += len(pending.content.ids if isinstance(pending.content, Document) else pending.text)
                if len(batch) >= _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
                    yield from self._tokenize(batch)
                    batch, characters = [], 0
        except UserError:
            yield from self._tokenize(batch)  # a caller that has enough before the broken row never hears of it
            raise
        yield from self._tokenize(batch)

    def _tokenize(self, batch: list[_Pending]) -> Iterator[tuple[_Pending, list[int], Callable[[int], int]]]:
        """Each row's ids, and a function that counts those which end at or before a position in its text."""
        texts = [pending.text[: self._enough(pending)] for pending in batch]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = self.tokenizer(texts, **options) if texts else None
        for index, pending in enumerate(batch):
            ids = encoded["input_ids"][index]  # type: ignore[index]

            def tokens_before(position: int, index: int = index, ids: list[int] = ids) -> int:
                if not self.tokenizer.is_fast:  # it has no offsets
                    shorter = self.tokenizer(texts[index][:position], **options)["input_ids"]
                    return sum(takewhile(bool, map(operator.eq, ids, shorter)))
                span_of = encoded.encodings[index].token_to_chars  # type: ignore[union-attr]
                return bisect_right(range(len(ids)), position, key=lambda token: span_of(token)[1])

            yield pending, ids, tokens_before

    def _enough(self, pending: _Pending) -> int:
        return len(pending.text) if isinstance(pending.content, Passage) else _CHARACTERS_PER_TOKEN * self.max_length

    def _prepare(self, place: str, record: Any) -> _Pending:
        if isinstance(record, LeftOut):
            return _Pending(place, record)
        if isinstance(record, Passage):
            return _Pending(place, record, "".join(record))
        content, origin = parse_row(record, self.columns, self.vocab_size)
        if not isinstance(content, Conversation):
            return _Pending(place, content, content if isinstance(content, str) else "", origin)
        written = as_served(self._template(content), content, self.max_length)
        return _Pending(place, content, written.text, origin, written.notices, written.answers)

    def _template(self, conversation: Conversation) -> ChatTemplate:
        with_tools = bool(conversation.tools)
        if with_tools not in self.templates:
            self.templates[with_tools] = ChatTemplate(self.tokenizer, with_tools, self.stops)
        return self.templates[with_tools]

    def _document(self, pending: _Pending, ids: list[int], tokens_before: Callable[[int], int]) -> Any:
        content = pending.content
        if isinstance(content, Document | LeftOut):
            return content
        leading = [] if ids[: len(self.leading)] == self.leading else self.leading
        if isinstance(content, str):
            end = self.tokenizer.eos_token_id
            is_closed = end is None or ids[-1:] == [end] or len(content) > self._enough(pending)
            ids = leading + ids + ([] if is_closed else [end])
            return Document(np.array(ids), np.array(ids))
        template, labels = self._template(content), [IGNORED] * len(ids)
        for start, end in pending.answers or ():
            first, last = tokens_before(start), max(tokens_before(end), tokens_before(end - 1) + 1)
            if first >= min(len(ids), self.max_length):
                break
            labels[first:last] = ids[first:last]
        leading = leading if template.is_plain else []  # a model's own template writes the first token itself
        return Document(np.array(leading + ids), np.array([IGNORED] * len(leading) + labels))

    def _finish(self, number: int, pending: _Pending, document: Any) -> TokenRow:
        if isinstance(document, LeftOut):
            return TokenRow(number, pending.place, document)
        truncated = len(document.ids) > self.max_length or len(pending.text) > self._enough(pending)
        ids, labels = (array[: self.max_length].astype(np.int64) for array in document)
        labels[:1] = IGNORED
        if (labels == IGNORED).all():
            reason = f"with no label within --model_max_length {self.max_length}" if truncated else "with no label"
            return TokenRow(number, pending.place, LeftOut(reason))
        if ids.max() >= self.vocab_size:
            raise UserError(
                f"the tokenizer gives the id {ids.max()}, outside the model's vocabulary (0 to "
                f"{self.vocab_size - 1}). Resize the model's embeddings, or use the tokenizer that belongs to it."
            )
        kept = kept_columns(pending.record, self.keep) if self.keep else {}
        return TokenRow(number, pending.place, Document(ids, labels, kept), truncated, pending.origin, pending.notices)


def _taking_remarks(records: Records, remarks: list[str]) -> Records:
    for place, record in records:
        if isinstance(record, Remark):
            remarks.append(record.text)
        else:
            yield place, record


def _if_decodable(pending: _Pending) -> _Pending:
    if pending.text.isascii() or not (found := re.search("[\ud800-\udfff]", pending.text)):
        return pending
    near = pending.text[max(found.start() - 30, 0) : found.end() + 10]
    place = pending.place
    if isinstance(pending.content, Passage):
        name, _, line = place.rpartition(" ")
        place = f"{name} {int(line) + pending.text.count(chr(10), len(pending.content.before), found.start())}"
    return _Pending(place, broken(place, f"a broken character in {near!r}. Correct it, or name the file's --encoding."))


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


class TokenFile:
    """(id, label) pairs, an index of the rows, any kept columns as JSON Lines, a JSON report, and its length."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = np.memmap(path, np.uint8, "r").view(np.ndarray)
        report_start = len(content) - 8 - int.from_bytes(content[-8:].tobytes(), "little")
        self.report = json.loads(content[max(report_start, 0) : -8][: 1 << 20].tobytes())
        self.pairs = content[: 8 * self.report["tokens"]].view("<i4").reshape(-1, 2)
        kept_start = report_start - self.report["kept_bytes"]
        self.index, self.kept = content[self.pairs.nbytes : kept_start].view(_INDEX), content[kept_start:report_start]
        self.line_starts = np.append(0, np.flatnonzero(self.kept == ord("\n")) + 1)

    def document(self, row: int) -> Document:
        start, length = self.index["start"][row], self.index["length"][row]
        ids, labels = self.pairs[start : start + length].T.astype(np.int64, order="C")
        line = self.kept[slice(*self.line_starts[row : row + 2])].tobytes() if len(self.kept) else "{}"
        return Document(ids, labels, json.loads(line))


def cached(path: Path, rows: Iterator[TokenRow], limit: int) -> TokenFile:
    """The first `limit` usable rows, or all if it is 0. `rows` is only read if nobody has written `path`."""
    with suppress(OSError, ValueError):
        return TokenFile(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            lock = filelock.FileLock(path.with_suffix(".lock"), fallback_to_soft=False)
            held.callback(lock.release)
            # Some cluster file systems lock within a node only, or not at all. Then work is repeated, but not mixed.
            draft = path.with_suffix(f".{socket.gethostname() if _wait_for(lock) else os.urandom(4).hex()}.partial")
            with suppress(OSError, ValueError):
                return TokenFile(path)
            held.callback(draft.unlink, missing_ok=True)
            spills = [held.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in ("index", "kept")]
            with open(draft, "wb") as file:
                _write(file, spills[0], spills[1], rows, limit)
            return TokenFile(sync(draft).replace(path))
    except OSError as error:
        raise UserError(f"Cannot write tokens to {path.parent}: {error.strerror}. Give another --cache_dir.") from None


def _wait_for(lock: filelock.BaseFileLock) -> bool:
    while True:
        try:
            return bool(lock.acquire(timeout=0.2))
        except filelock.Timeout:
            stop_alone_if_requested()
        except OSError:
            return False


def _write(file: IO[bytes], index: IO[bytes], kept: IO[bytes], rows: Iterator[TokenRow], limit: int) -> None:
    tokens, written, columns, notices = 0, 0, {}, set[str]()
    left_out: dict[str, list[Any]] = {}  # for each reason, the count and the first place
    with progress_bar("Tokenizing rows", limit) as bar:
        for row in rows:
            stop_alone_if_requested()
            if isinstance(row.document, LeftOut) and row.document.is_broken:
                raise UserError(row.document.reason)
            if isinstance(row.document, LeftOut):
                left_out.setdefault(row.document.reason, [0, row.place])[0] += 1
                continue
            ids, labels = row.document
            file.write(pairs := np.stack([ids, labels], axis=1).astype("<i4").tobytes())
            kept.write(line := f"{json.dumps(row.document.columns)}\n".encode() if row.document.columns else b"")
            checksum = int.from_bytes(hashlib.sha256(pairs + line).digest()[:7])
            entry = tokens, len(ids), np.count_nonzero(labels != IGNORED), row.truncated, row.number, checksum
            index.write(np.array(entry, "<i8").tobytes())
            tokens, written = tokens + len(ids), written + 1
            columns.update(dict.fromkeys(row.origin))
            notices.update(row.notices)
            bar.update()
            if written == limit:
                break
    for spilled in (index, kept):
        spilled.seek(0)
        shutil.copyfileobj(spilled, file)
    report = {"tokens": tokens, "left_out": left_out, "columns": [*columns], "notices": sorted(notices)}
    text = json.dumps(report | {"kept_bytes": kept.tell()}).encode()
    file.write(text + len(text).to_bytes(8, "little"))

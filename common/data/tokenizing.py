"""Turns a source's rows into documents, and caches those in a memory-mapped file that ranks, stages and jobs share."""

import hashlib
import json
import operator
import os
import re
import shutil
import socket
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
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
from .rows import Columns, Conversation, LeftOut, Passage, Remark, added_prefix, check_token_id, kept_columns, parse_row
from .served_turns import render_as_served

READER_VERSION = 2  # raise this when the same row would give other tokens or labels
# The tokenizer's threads get this many rows at a time, or fewer if they have this many characters.
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 1 << 20
_CHARACTERS_PER_TOKEN = 64  # far above any text's mean, so the rest of a long row need not be tokenized to be cut off
_INDEX = np.dtype([(name, "<i8") for name in ("start", "length", "labelled", "truncated", "number", "digest")])


class EncodedRow(NamedTuple):
    """Holds what became of one row: its document, or the reason why it has none."""

    number: int  # counts all the rows of the source, kept or not
    place: str  # its file and line, for messages
    document: Document | LeftOut
    truncated: bool = False
    origin: tuple[str, ...] = ()  # the columns that it was made from
    notices: tuple[str, ...] = ()


class _Pending(NamedTuple):
    """Holds a row that is parsed, and waits for the tokenizer."""

    place: str
    content: Any  # a str, Passage, Conversation, Document or LeftOut
    text: str = ""  # what the tokenizer gets
    origin: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    answers: list[tuple[int, int]] | None = None  # where a conversation's answers start and end in the text
    record: Any = None  # the row as it was read


# A row, the ids of its text, and a function that counts the ids which end at or before a position in that text.
_Tokenized = tuple[_Pending, list[int], Callable[[int], int]]


class Encoder:
    """Turns rows into documents of tokens and labels."""

    def __init__(
        self, tokenizer: Any, vocab_size: int, max_length: int, columns: Columns, stops: tuple, keep: tuple
    ) -> None:
        """Keep the settings.

        `stops` are the tokens at which an engine stops, and `keep` are the names in --keep_columns.
        """
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.max_length = max_length
        self.columns = columns
        self.stops = stops
        self.keep = keep
        self.templates: dict[bool, ChatTemplate] = {}  # for conversations with tools, and without
        self.prefix = added_prefix(tokenizer)
        # The cache's key has everything that decides a row's tokens.
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        special = self.prefix, tokenizer.bos_token, tokenizer.eos_token, tokenizer.split_special_tokens
        settings = tokenizer.chat_template, vocab_size, max_length, columns, stops, *keep
        self.identity = digest(READER_VERSION, rules, special, *settings)

    def encode(self, records: Records, skip: int = 0) -> Iterator[EncodedRow]:
        """Yield every row, in order. The first `skip` may come without a document, which saves tokenizing them."""
        number = 0
        remarks: list[str] = []
        records = _split_off_remarks(records, remarks)
        for place, record in records:
            if number >= skip or isinstance(record, Passage):  # only its tokens tell how many rows a text has
                records = chain([(place, record)], records)
                break
            yield EncodedRow(number, place, LeftOut("as skipped"))
            number += 1
        leftover: list[int] = []  # the tokens of a running text that have not filled a document yet
        for pending, ids, tokens_before in self._tokenize_in_batches(records):
            documents: Sequence[Document | LeftOut]
            if isinstance(pending.content, Passage):
                documents, leftover = self._cut_passage(pending.content, ids, tokens_before, leftover)
            else:
                documents = [self._document(pending, ids, tokens_before)]
            for document in documents:
                try:
                    row = self._truncate_and_check(number, pending, document)
                except UserError as error:
                    row = EncodedRow(number, pending.place, broken(pending.place, str(error)))
                yield row._replace(notices=(*row.notices, *remarks))
                number += 1

    def _cut_passage(
        self, passage: Passage, ids: list[int], tokens_before: Callable[[int], int], leftover: list[int]
    ) -> tuple[list[Document], list[int]]:
        """Cut the tokens of a passage into full documents. Return those, and the tokens left for the next passage."""
        before, text, after = passage
        start = tokens_before(len(before)) if before else 0
        end = tokens_before(len(before) + len(text)) if after else len(ids)
        tokens = leftover + ids[start:end]
        size = self.max_length - len(self.prefix)
        taken = len(tokens) - len(tokens) % size if after else len(tokens)  # a file's last document may be short
        pieces = [self.prefix + tokens[at : at + size] for at in range(0, taken, size)]
        return [Document(np.array(piece), np.array(piece)) for piece in pieces], tokens[taken:]

    def _tokenize_in_batches(self, records: Records) -> Iterator[_Tokenized]:
        batch: list[_Pending] = []
        characters = 0
        try:
            for place, record in records:
                try:
                    pending = self._parse(place, record)._replace(record=record)
                    pending = _refuse_undecodable(pending)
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

    def _tokenize(self, batch: list[_Pending]) -> Iterator[_Tokenized]:
        if not batch:
            return
        texts = [pending.text[: self._most_characters(pending)] for pending in batch]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = self.tokenizer(texts, **options)

        def tokens_before(index: int, position: int) -> int:
            ids = encoded["input_ids"][index]
            if not self.tokenizer.is_fast:  # it has no offsets, so count the ids shared with the text up to there
                shorter = self.tokenizer(texts[index][:position], **options)["input_ids"]
                return sum(takewhile(bool, map(operator.eq, ids, shorter)))
            span_of = encoded.encodings[index].token_to_chars
            return bisect_right(range(len(ids)), position, key=lambda token: span_of(token)[1])

        for index, pending in enumerate(batch):
            yield pending, encoded["input_ids"][index], partial(tokens_before, index)

    def _most_characters(self, pending: _Pending) -> int:
        """Return how much of a row's text is worth tokenizing. The rest would be truncated anyway."""
        return len(pending.text) if isinstance(pending.content, Passage) else _CHARACTERS_PER_TOKEN * self.max_length

    def _parse(self, place: str, record: Any) -> _Pending:
        """Work out what a row holds, and which text the tokenizer gets for it."""
        if isinstance(record, LeftOut):
            return _Pending(place, record)
        if isinstance(record, Passage):
            return _Pending(place, record, record.before + record.text + record.after)
        content, origin = parse_row(record, self.columns, self.vocab_size)
        if not isinstance(content, Conversation):
            return _Pending(place, content, content if isinstance(content, str) else "", origin)
        rendered = render_as_served(self._template(content), content, self.max_length)
        return _Pending(place, content, rendered.text, origin, rendered.notices, rendered.answers)

    def _template(self, conversation: Conversation) -> ChatTemplate:
        with_tools = bool(conversation.tools)
        if with_tools not in self.templates:
            self.templates[with_tools] = ChatTemplate(self.tokenizer, with_tools, self.stops)
        return self.templates[with_tools]

    def _document(self, pending: _Pending, ids: list[int], tokens_before: Callable[[int], int]) -> Document | LeftOut:
        """Give a row's tokens their labels: all the tokens of a text, and only the answers of a conversation."""
        content = pending.content
        if isinstance(content, Document | LeftOut):
            return content
        if isinstance(content, str):
            prefix = [] if ids[: len(self.prefix)] == self.prefix else self.prefix
            eos = self.tokenizer.eos_token_id
            is_cut = len(content) > self._most_characters(pending)
            ending = [] if eos is None or ids[-1:] == [eos] or is_cut else [eos]
            ids = prefix + ids + ending
            return Document(np.array(ids), np.array(ids))
        labels = [IGNORED] * len(ids)
        for start, end in pending.answers or ():
            first = tokens_before(start)
            last = max(tokens_before(end), tokens_before(end - 1) + 1)  # a token may reach past the answer's end
            if first >= min(len(ids), self.max_length):
                break
            labels[first:last] = ids[first:last]
        return Document(np.array(ids), np.array(labels))  # a template writes the first token itself

    def _truncate_and_check(self, number: int, pending: _Pending, document: Document | LeftOut) -> EncodedRow:
        if isinstance(document, LeftOut):
            return EncodedRow(number, pending.place, document)
        truncated = len(document.ids) > self.max_length or len(pending.text) > self._most_characters(pending)
        ids = document.ids[: self.max_length].astype(np.int64)
        labels = document.labels[: self.max_length].astype(np.int64)
        labels[:1] = IGNORED  # nothing comes before the first token, so it cannot be predicted
        if (labels == IGNORED).all():
            reason = f"with no label within --model_max_length {self.max_length}" if truncated else "with no label"
            return EncodedRow(number, pending.place, LeftOut(reason))
        check_token_id(ids.max(), self.vocab_size)
        kept = kept_columns(pending.record, self.keep) if self.keep else {}
        document = Document(ids, labels, kept)
        return EncodedRow(number, pending.place, document, truncated, pending.origin, pending.notices)


def _split_off_remarks(records: Records, remarks: list[str]) -> Records:
    """Yield the rows, and append the remarks among them to `remarks`."""
    for place, record in records:
        if isinstance(record, Remark):
            remarks.append(record.text)
        else:
            yield place, record


def _refuse_undecodable(pending: _Pending) -> _Pending:
    """Mark a row as broken if its text has a surrogate, which is what files.py makes of a byte that does not decode."""
    found = None if pending.text.isascii() else re.search("[\ud800-\udfff]", pending.text)
    if not found:
        return pending
    near = pending.text[max(found.start() - 30, 0) : found.end() + 10]
    place = pending.place
    if isinstance(pending.content, Passage):  # its place names only its first line
        name, _, first_line = place.rpartition(" ")
        lines_before = pending.text.count("\n", len(pending.content.before), found.start())
        place = f"{name} {int(first_line) + lines_before}"
    return _Pending(place, broken(place, f"a broken character in {near!r}. Correct it, or name the file's --encoding."))


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


class TokenFile:
    """Reads one file of the token cache, which has these parts in order:

    1. an (id, label) pair of int32 for each token;
    2. an `_INDEX` entry for each document;
    3. with --keep_columns, a line of JSON for each document;
    4. a report in JSON, which gives the sizes of parts 1 and 3;
    5. the length of the report, in 8 bytes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        content = np.memmap(path, np.uint8, "r").view(np.ndarray)
        report_length = int.from_bytes(content[-8:].tobytes(), "little")
        report_start = len(content) - 8 - report_length
        report = content[max(report_start, 0) : -8][: 1 << 20]  # a damaged file can claim any length
        self.report = json.loads(report.tobytes())
        self.pairs = content[: 8 * self.report["tokens"]].view("<i4").reshape(-1, 2)
        kept_start = report_start - self.report["kept_bytes"]
        self.index = content[self.pairs.nbytes : kept_start].view(_INDEX)
        self.kept = content[kept_start:report_start]
        self.line_starts = np.append(0, np.flatnonzero(self.kept == ord("\n")) + 1)

    def document(self, index: int) -> Document:
        start, length = self.index["start"][index], self.index["length"][index]
        ids, labels = self.pairs[start : start + length].T.astype(np.int64, order="C")
        if not len(self.kept):
            return Document(ids, labels)
        line = self.kept[self.line_starts[index] : self.line_starts[index + 1]]
        return Document(ids, labels, json.loads(line.tobytes()))


def cached_tokens(path: Path, rows: Iterator[EncodedRow], limit: int) -> TokenFile:
    """Open the token file at `path`. If nobody has written it, write the first `limit` usable rows (0 is all) there."""
    with suppress(OSError, ValueError):
        return TokenFile(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            lock = filelock.FileLock(path.with_suffix(".lock"), fallback_to_soft=False)
            stack.callback(lock.release)
            # Some cluster file systems lock within a node only, or not at all. Then work is repeated, but not mixed.
            writer = socket.gethostname() if _wait_for(lock) else os.urandom(4).hex()
            draft = path.with_suffix(f".{writer}.partial")
            with suppress(OSError, ValueError):
                return TokenFile(path)  # another job wrote it while this one waited
            stack.callback(draft.unlink, missing_ok=True)
            index = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
            kept = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
            with open(draft, "wb") as file:
                _write(file, index, kept, rows, limit)
            return TokenFile(sync(draft).replace(path))
    except OSError as error:
        raise UserError(f"Cannot write tokens to {path.parent}: {error.strerror}. Give another --cache_dir.") from None


def _wait_for(lock: filelock.BaseFileLock) -> bool:
    """Wait until the lock is ours, and return True. Return False if the file system has no locks."""
    while True:
        try:
            return bool(lock.acquire(timeout=0.2))
        except filelock.Timeout:
            stop_alone_if_requested()
        except OSError:
            return False


def _write(file: IO[bytes], index: IO[bytes], kept: IO[bytes], rows: Iterator[EncodedRow], limit: int) -> None:
    """Write a token file. Its index and kept columns wait in the scratch files `index` and `kept` until the end."""
    tokens = written = 0
    columns: dict[str, None] = {}  # an ordered set
    notices: set[str] = set()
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
            pairs = np.stack([ids, labels], axis=1).astype("<i4").tobytes()
            line = f"{json.dumps(row.document.columns)}\n".encode() if row.document.columns else b""
            file.write(pairs)
            kept.write(line)
            checksum = int.from_bytes(hashlib.sha256(pairs + line).digest()[:7])
            entry = tokens, len(ids), np.count_nonzero(labels != IGNORED), row.truncated, row.number, checksum
            index.write(np.array(entry, "<i8").tobytes())
            tokens += len(ids)
            written += 1
            columns.update(dict.fromkeys(row.origin))
            notices.update(row.notices)
            bar.update()
            if written == limit:
                break
    for scratch in (index, kept):
        scratch.seek(0)
        shutil.copyfileobj(scratch, file)
    report = {"tokens": tokens, "left_out": left_out, "columns": [*columns], "notices": sorted(notices)}
    text = json.dumps(report | {"kept_bytes": kept.tell()}).encode()
    file.write(text + len(text).to_bytes(8, "little"))

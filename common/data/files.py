"""Reads the rows of one file: JSON, a table, Parquet, Arrow or running text, compressed or not.

Each row comes with its *place*, which is its file and line as a message names them.

A table's cell can hold a list as JSON. In Parquet and Arrow, a null inside an object counts as a key that is not there,
since they fill such keys in. A file of an unknown kind is a running text, unless it begins as JSON or a table does.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ..system.errors import UserError
from ..system.textfiles import detect_encoding
from .rows import Columns, LeftOut, Passage, Remark, match_columns, unknown_columns

MAX_ROW_CHARACTERS = 32_000_000
_PASSAGE = 1 << 14  # the characters of a running text that are tokenized at once
_CONTEXT = 1 << 9  # the tokenizer also sees this many on each side, so that the cuts change no token
_BYTES_TO_DETECT = 256 << 20  # these are held in memory. A later byte that does not fit is refused with its line
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_TOO_LONG = f"a row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or save the file as JSON Lines."

Records = Iterator[tuple[str, Any]]  # a place, and a dict, Passage, LeftOut or Remark


def kind_of(name: str) -> str:
    """Return the suffix that tells a file's format, such as ".jsonl" for rows.jsonl.gz."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def broken(place: str, problem: str) -> LeftOut:
    return LeftOut(f"{place}: {problem}", is_broken=True)


def numbered(name: str, rows: Any) -> Records:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _open(name: str) -> Any:
    """Open a file as bytes. Its first bytes, and not its name, tell whether it must be decompressed."""
    with open(name, "rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(name, compression="zstd"))
    if magic.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(name) as archive:
            members = [member for member in archive.namelist() if not re.search(r"/$|^__MACOSX", member)]
            if len(members) != 1:
                raise UserError(f"{name} is a workbook or an archive of several files. Save it as CSV, or unpack it.")
            return archive.open(members[0])
    for start, opener in ((rb"\x1f\x8b", gzip.open), (rb"BZh\d1AY&SY", bz2.open), (rb"\xfd7zXZ", lzma.open)):
        if re.match(start, magic):
            return opener(name)
    return open(name, "rb")


def _without_null_keys(value: Any) -> Any:
    """Drop the keys whose values are null, at any depth.

    Arrow gives every object in a column the keys of all the others, with nulls. The same rows in JSON have none.
    """
    if isinstance(value, dict):
        return {key: _without_null_keys(each) for key, each in value.items() if each is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_null_keys, value)) if is_nested else value


def arrow_rows(name: str, rows: Any) -> Records:
    """Number the rows that come from Parquet, Arrow or `datasets`, and make them what they would be in JSON."""

    def tidy(row: dict[str, Any]) -> dict[str, Any]:
        # pandas writes an empty cell as NaN, which alone differs from itself.
        return {key: _without_null_keys(cell) if cell == cell else None for key, cell in row.items()}

    return numbered(name, map(tidy, rows))


def _bytes_to_detect(file: IO[bytes]) -> bytes:
    """Read the start of a file, from which its encoding is detected."""
    content = io.BytesIO()
    while content.tell() < _BYTES_TO_DETECT and content.write(file.read(1 << 20)):
        pass
    content.write(file.readline(_PASSAGE))  # so as to end on a whole character
    return content.getvalue()


def read_file(name: str, columns: Columns, encoding: str | None) -> Records:
    """Yield the rows of a file. Its suffix tells the format, or else the way that its text begins."""
    with _open(name) as file:
        kind = kind_of(file.name if isinstance(file, zipfile.ZipExtFile) else name)
        if kind == ".parquet":
            import pyarrow.parquet

            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(batch_size=256)
            yield from arrow_rows(name, chain.from_iterable(batch.to_pylist() for batch in batches))
            return
        if kind == ".arrow":
            import datasets

            yield from arrow_rows(name, datasets.Dataset.from_file(name))
            return
        if not encoding:
            fix = "If that is wrong, name its encoding, as in --encoding cp1251."
            encoding, remark = detect_encoding(_bytes_to_detect(file), name, fix)
            if remark:
                yield name, Remark(remark)
    # A byte that does not decode is kept as a surrogate, and refused where its row is known.
    with io.TextIOWrapper(_open(name), encoding, errors="surrogateescape") as text:
        head = text.read(_PASSAGE).removeprefix("\ufeff")
        if head.startswith("version https://git-lfs"):
            raise UserError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        first_cells = head.partition("\n")[0].split("\t")  # a spreadsheet's "Text" format is TSV named .txt
        if kind in (".csv", ".tsv") or (len(first_cells) > 1 and _is_header(first_cells, columns, name)):
            yield from _read_table(name, head, text, columns)
        elif kind in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:', head):
            yield from _read_json(name, head, text, columns)
        else:
            yield from _read_running_text(name, head, text)


def _read_running_text(name: str, head: str, file: IO[str]) -> Records:
    """Yield a plain text in passages, each of which ends at a line end if there is one nearby."""
    before = ""
    text = head + file.readline(_PASSAGE)
    line = 1
    while text:
        following = file.read(_PASSAGE) + file.readline(_PASSAGE)
        if before or following or text.strip():
            yield f"{name}, line {line}", Passage(before, text, following[:_CONTEXT])
        line += text.count("\n")
        before, text = text[-_CONTEXT:], following


def _read_json(name: str, buffer: str, file: IO[str], columns: Columns) -> Records:
    """Yield the rows of JSON Lines, of one JSON list, or of objects one after another, without holding the file."""
    decoder = json.JSONDecoder()
    gap = re.compile(r"[\s,\ufeff\x1a]*")
    has_a_list_per_line = re.match(r"\s*\[.*\]\s*\n\s*\[", buffer)
    opening = None if has_a_list_per_line else re.match(r"\s*\[", buffer)
    in_list = bool(opening)
    at = opening.end() if opening else 0  # how far into the buffer the rows are read
    line = 1 + buffer.count("\n", 0, at)
    while True:
        start = gap.match(buffer, at).end()  # type: ignore[union-attr]
        line += buffer.count("\n", at, start)
        at = start
        place = f"{name}, line {line}"
        if in_list and buffer.startswith("]", at):
            in_list = False
            at += 1
            continue
        try:
            value, end = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            # No JSON string holds a line end, so only an error in the last line may be cured by reading on.
            size = len(buffer) - at
            if buffer.find("\n", error.pos) < 0:
                if size > MAX_ROW_CHARACTERS:
                    raise UserError(f"{place}: {_TOO_LONG}") from None
                more = file.read(min(max(size, 1 << 16), MAX_ROW_CHARACTERS + 1 - size))
                if more:
                    buffer, at = buffer[at:] + more, 0
                    continue
            if size:
                near = buffer[max(at, error.pos - 30) : error.pos + 10]
                cause = f"{error.msg.removesuffix(' at')}, near {near!r}"
            elif in_list:
                cause = "the file ends inside a list"
                in_list = False
            else:
                return
            problem = f"not valid JSON ({cause}). Correct or remove this row."
        except (RecursionError, ValueError):
            problem = "a value is nested too deep, or has too many digits. Remove this row."
        else:
            yield from _rows_in_json_value(name, place, value, columns)
            line += buffer.count("\n", at, end)
            at = end
            continue
        yield place, broken(place, problem)
        # A stream goes on after a broken row, with the next line.
        if "\n" not in buffer[at:]:
            buffer += file.readline()
        buffer, at = buffer[at:].partition("\n")[2], 0
        line += 1


def _rows_in_json_value(name: str, place: str, row: Any, columns: Columns) -> Records:
    """Yield a JSON value as one row, unless it only wraps the rows, as {"version": 1, "data": [...]} does."""
    if isinstance(row, str):
        row = {"text": row}
    elif isinstance(row, list):
        row = {"messages": row}
    elif not isinstance(row, dict):
        yield place, broken(place, f'a row must be an object such as {{"text": "..."}}, not {row!r:.60}.')
        return
    tables = [value for value in row.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1 and not _is_header(row, columns, place) and _is_header(tables[0][0], columns, place):
        yield from numbered(name, tables[0])
    else:
        yield place, row


def _is_header(names: Any, columns: Columns, place: str) -> bool:
    """Say whether these are the column names of a row that we can learn from."""
    try:
        return bool(match_columns(tuple(names), columns)[0])
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _find_header(name: str, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Find the first line with known column names. Return the number of lines above it, its delimiter and its cells."""
    rejected = []
    for above, line in enumerate(lines[:30]):
        for delimiter in "\x1f,;\t|":  # the first is in no text: a lone column's commas need no quotes
            cells = next(csv.reader([line[:_PASSAGE]], delimiter=delimiter, skipinitialspace=True), [])
            if _is_header(cells, columns, f"{name}, line {above + 1}"):
                return above, delimiter, cells
            rejected.append((above, cells))

    def likelihood(candidate: tuple[int, list[str]]) -> tuple[bool, bool]:
        """Rank a line with several short names first, and an empty one last."""
        _, cells = candidate
        short_names = sum(0 < len(cell.split()) < 3 for cell in cells)
        return short_names > 1, bool(cells)

    above, cells = max(rejected, key=likelihood)
    raise UserError(f"{name}, line {above + 1}: {unknown_columns(tuple(cells))}")


def _read_table(name: str, head: str, file: IO[str], columns: Columns) -> Records:
    """Yield the rows of a CSV or TSV file, whose header shows the delimiter."""
    if not head.strip():
        return
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = io.StringIO(head + file.readline(MAX_ROW_CHARACTERS)).readlines()
    above, delimiter, header = _find_header(name, lines, columns)
    if any(line.strip(",;|\t \n") for line in lines[:above]):
        yield f"{name}, line 1", LeftOut("as a title above the header")
    row_lines: list[str] = []  # the lines that the reader took for the present row

    def lines_below_header() -> Iterator[str]:
        for line in chain(lines[above + 1 :], iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")):
            if len(line) > MAX_ROW_CHARACTERS:
                raise csv.Error("over the limit")
            row_lines.append(line)
            yield line

    has_spaces = f"{delimiter} " in lines[above]
    reader = csv.reader(lines_below_header(), delimiter=delimiter, strict=True, skipinitialspace=has_spaces)
    needed = max(index for index, column in enumerate(header) if column.strip()) + 1  # up to the last named column
    while True:
        place = f"{name}, line {above + reader.line_num + 2}"
        row_lines.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise UserError(f"{place}: {_TOO_LONG}") from None
            if delimiter not in "\t\x1f" or len(row_lines) != 1:
                fix = 'Put a cell that holds quotes in quotes, and double those inside it: "a ""b"" c".'
                yield place, broken(place, f"a quote is not closed where its cell ends. {fix}")
                continue
            cells = row_lines[0].rstrip("\n").split(delimiter)  # much TSV knows no quoting, so the quotes are text
        if cells is None:
            return
        if not "".join(cells).strip(" \t\x1a"):
            continue
        if len(cells) < needed or "".join(cells[len(header) :]).strip():
            fix = f"Give it one for each column, and put quotes around any that holds {delimiter!r} or a line end."
            yield place, broken(place, f"the row has {len(cells)} cells and the header {len(header)}. {fix}")
            continue
        if cells == header:
            yield place, LeftOut("as a repeated header")
        else:
            yield place, dict(zip(header, cells, strict=False))

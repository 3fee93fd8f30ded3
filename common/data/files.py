"""The rows of one file: JSON, a table, Parquet, Arrow or running text, compressed or not. Each comes with its place."""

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
_PASSAGE, _CONTEXT = 1 << 14, 1 << 9  # characters of a running text tokenized at once, and seen on each side of them
_BYTES_TO_DETECT = 256 << 20  # these are held in memory. A later byte that does not fit is refused with its line
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_TOO_LONG = f"a row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it, or save the file as JSON Lines."

Records = Iterator[tuple[str, Any]]  # a place, and a dict, Passage, LeftOut or Remark


def kind_of(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def broken(place: str, problem: str) -> LeftOut:
    return LeftOut(f"{place}: {problem}", is_broken=True)


def numbered(name: str, rows: Any) -> Records:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _open(name: str) -> Any:
    """The file's bytes, decompressed according to how they begin."""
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


def _without_fillers(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all, with nulls. Other formats of the same rows have none."""
    if isinstance(value, dict):
        return {key: _without_fillers(each) for key, each in value.items() if each is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_fillers, value)) if is_nested else value


def columnar(name: str, rows: Any) -> Records:
    """pandas writes an empty cell as NaN, which alone differs from itself."""
    tidy = ({key: _without_fillers(cell) if cell == cell else None for key, cell in row.items()} for row in rows)
    return numbered(name, tidy)


def _bytes_to_detect(file: IO[bytes]) -> bytes:
    content = io.BytesIO()
    while content.tell() < _BYTES_TO_DETECT and content.write(file.read(1 << 20)):
        pass
    content.write(file.readline(_PASSAGE))  # so as to end on a whole character
    return content.getvalue()


def read_file(name: str, columns: Columns, encoding: str | None) -> Records:
    with _open(name) as file:
        kind = kind_of(file.name if isinstance(file, zipfile.ZipExtFile) else name)
        if kind == ".parquet":
            import pyarrow.parquet

            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(batch_size=256)
            yield from columnar(name, chain.from_iterable(batch.to_pylist() for batch in batches))
            return
        if kind == ".arrow":
            import datasets

            yield from columnar(name, datasets.Dataset.from_file(name))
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
    before, text, line = "", head + file.readline(_PASSAGE), 1
    while text:
        following = file.read(_PASSAGE) + file.readline(_PASSAGE)
        if before or following or text.strip():
            yield f"{name}, line {line}", Passage(before, text, following[:_CONTEXT])
        before, text, line = text[-_CONTEXT:], following, line + text.count("\n")


def _read_json(name: str, buffer: str, file: IO[str], columns: Columns) -> Records:
    """JSON Lines, a list of rows, or objects one after another, without holding the file."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff\x1a]*")
    opening = None if re.match(r"\s*\[.*\]\s*\n\s*\[", buffer) else re.match(r"\s*\[", buffer)
    in_list, at = bool(opening), opening.end() if opening else 0
    line = 1 + buffer.count("\n", 0, at)
    while True:
        start = gap.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        place = f"{name}, line {line}"
        if in_list and buffer.startswith("]", at):
            in_list, at = False, at + 1
            continue
        try:
            row, end = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            # No JSON string holds a line end, so only an error in the last line may be cured by reading on.
            size = len(buffer) - at
            if buffer.find("\n", error.pos) < 0:
                if size > MAX_ROW_CHARACTERS:
                    raise UserError(f"{place}: {_TOO_LONG}") from None
                if more := file.read(min(max(size, 1 << 16), MAX_ROW_CHARACTERS + 1 - size)):
                    buffer, at = buffer[at:] + more, 0
                    continue
            if not size and not in_list:
                return
            near = buffer[max(at, error.pos - 30) : error.pos + 10]
            problem = f"{error.msg.removesuffix(' at')}, near {near!r}" if size else "the file ends inside a list"
            row, end = broken(place, f"not valid JSON ({problem}). Correct or remove this row."), -1
            in_list &= bool(size)
        except (RecursionError, ValueError):
            row, end = broken(place, "a value is nested too deep, or has too many digits. Remove this row."), -1
        if end < 0:  # a reader that goes on does so with the next line
            yield place, row
            buffer += "" if "\n" in buffer[at:] else file.readline()
            buffer, at, line = buffer[at:].partition("\n")[2], 0, line + 1
            continue
        if isinstance(row, str | list):
            row = {"text" if isinstance(row, str) else "messages": row}
        elif not isinstance(row, dict):
            yield place, broken(place, f'a row must be an object such as {{"text": "..."}}, not {row!r:.60}.')
            line, at = line + buffer.count("\n", at, end), end
            continue
        tables = [value for value in row.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(tables) == 1 and not _is_header(row, columns, place) and _is_header(tables[0][0], columns, place):
            yield from numbered(name, tables[0])  # as in {"version": 1, "data": [...]}
        else:
            yield place, row
        line, at = line + buffer.count("\n", at, end), end


def _is_header(names: Any, columns: Columns, place: str) -> bool:
    try:
        return bool(match_columns(tuple(names), columns)[0])
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _read_table(name: str, head: str, file: IO[str], columns: Columns) -> Records:
    """CSV or TSV. The header is the first line with known column names, and it shows the delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = io.StringIO(head + file.readline(MAX_ROW_CHARACTERS)).readlines()
    candidates = [
        (above, delimiter, next(csv.reader([line[:_PASSAGE]], delimiter=delimiter, skipinitialspace=True), []))
        for above, line in enumerate(lines[:30])
        for delimiter in "\x1f,;\t|"  # the first is in no text: a lone column's commas need no quotes
    ]
    found = next((each for each in candidates if _is_header(each[2], columns, f"{name}, line {each[0] + 1}")), None)
    if not found:
        if not head.strip():
            return
        # The likeliest header has several short names.
        likely = [each for each in candidates if sum(0 < len(cell.split()) < 3 for cell in each[2]) > 1]
        above, _, header = likely[0] if likely else next((each for each in candidates if each[2]), candidates[0])
        raise UserError(f"{name}, line {above + 1}: {unknown_columns(tuple(header))}")
    above, delimiter, header = found
    if any(line.strip(",;|\t \n") for line in lines[:above]):
        yield f"{name}, line 1", LeftOut("as a title above the header")
    row_lines: list[str] = []

    def rest() -> Iterator[str]:
        for line in chain(lines[above + 1 :], iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")):
            if len(line) > MAX_ROW_CHARACTERS:
                raise csv.Error("over the limit")
            row_lines.append(line)
            yield line

    reader = csv.reader(rest(), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in lines[above])
    needed = max(index for index, column in enumerate(header) if column.strip()) + 1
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
        yield place, LeftOut("as a repeated header") if cells == header else dict(zip(header, cells, strict=False))

"""Text files as editors and spreadsheets save them, and the YAML or JSON of config, rule and recipe files."""

import codecs
import json
import re
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from .errors import UserError

MAX_SETTINGS_BYTES = 4 << 20
MAX_NESTING = 64
MAX_SETTINGS_VALUES = 1_000_000

# UTF-32's mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8-sig"}
_BYTE_ORDER_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of a byte that is not UTF-8


def detect_encoding(blocks: Iterable[bytes], origin: str, fix: str = "Save it as UTF-8.") -> str:
    """The encoding of a file, given its bytes in blocks: by its mark, else UTF-16, UTF-8 or Windows-1252."""
    blocks = iter(blocks)
    head = next(blocks, b"")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Spaces, digits and line ends put a zero in every other byte of UTF-16, and none in the bytes between.
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(head[:4096]) // 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    if head[:4096].count(0) > 2 + len(head[:4096]) // 1000:
        raise UserError(f"{origin} is a binary file, not text. {fix}")
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    line, first_stray_line, stray, sound, in_runs = 1, 0, 0, 0, 0
    for block in chain([head], blocks, [b""]):
        text = decoder.decode(block, final=not block)
        if not text.isascii():
            found = len(_STRAY_BYTE.findall(text))
            if found and not stray:
                first_stray_line = line + _STRAY_BYTE.split(text, 1)[0].count("\n")
            stray += found
            sound += len(text) - len(text.encode("ascii", "ignore")) - found
            in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block))) if found else 0
        line += text.count("\n")
    if not stray:
        return "utf-8"
    # Western text has lone accents. Whole words of high bytes are Cyrillic, Greek or Asian, in a code page that the
    # bytes do not reveal; stray bytes beside sound UTF-8 are damage. Reading either as Windows-1252 would garble it.
    if in_runs > stray // 4 or sound > stray // 20:
        raise UserError(f"{origin}, line {first_stray_line}: this is not UTF-8, nor Western Windows text. {fix}")
    return "cp1252"


def read_settings(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_SETTINGS_BYTES:
        raise UserError(f"{path} is larger than the {MAX_SETTINGS_BYTES >> 20} MB that settings may take. Wrong file?")
    encoding = detect_encoding([content], str(path))
    try:
        return parse_settings(re.sub("\r\n?", "\n", content.decode(encoding)), str(path))
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not valid {encoding}. Save it as UTF-8.") from None


def parse_settings(text: str, origin: str) -> Any:
    """The value of a YAML or JSON text; None if it is empty. `origin` names the file or flag in messages."""
    if len(text) > MAX_SETTINGS_BYTES:
        raise UserError(f"{origin} is larger than the {MAX_SETTINGS_BYTES >> 20} MB that settings may take.")
    if (bare := re.sub(r"(?m)^[ \t]*//.*", "", text)).lstrip().startswith(("{", "[")):
        text = bare.replace("\t", " ")  # people give JSON comment lines and tabs, and YAML allows neither
    try:
        # YAML knows the line of a repeated key, so it reads first; JSON has the last word on its own escapes.
        value = yaml.load(text, _SettingsLoader)
    except RecursionError:
        raise UserError(f"{origin}: values are nested more than {MAX_NESTING} deep. Flatten them.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{place}: {problem}. Correct the YAML or JSON there.") from None
    try:
        return json.loads(text)
    except ValueError:
        return value


class _SettingsLoader(yaml.SafeLoader):
    """Safe YAML with limits, no repeated keys, and numbers as people mean them: `1e-4` is one, and `2:4` is not."""

    def construct_document(self, node: Any) -> Any:
        """Aliases can stand for far more values than the text has, so those are counted first, a level at a time."""
        level, room = [node], MAX_SETTINGS_VALUES
        for _ in range(MAX_NESTING):
            level = list(islice(chain.from_iterable(map(_children, level)), room + 1))
            room -= len(level)
            _require(room >= 0, f"aliases expand to more than {MAX_SETTINGS_VALUES:,} values", node)
        if level:
            raise RecursionError
        return super().construct_document(node)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+", value):
                return "tag:yaml.org,2002:float"
            # YAML 1.1 reads 2:4 in base 60, 010 in base 8, and 2025-01-01 as a date.
            if ":" in value or re.fullmatch(r"[-+]?0\d+", value) or tag.endswith((":timestamp", ":value")):
                return "tag:yaml.org,2002:str"
        return tag

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # as from `!!int x`
            problem = f"{str(node.value)[:40]!r} is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def _children(node: yaml.Node) -> list[yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    keys = set()
    for key, _ in node.value:
        _require(isinstance(key, yaml.ScalarNode), "a key must be a name or a number", key)
        _require(key.value not in keys, f"the key {key.value!r} is given twice", key)
        keys.add(key.value)
    return [child for pair in node.value for child in pair]


def _require(holds: bool, problem: str, node: yaml.Node) -> None:
    if not holds:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)

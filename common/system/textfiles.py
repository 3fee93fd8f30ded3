"""Reads text as editors and spreadsheets save it, and parses the YAML or JSON of config, rule and recipe files."""

import codecs
import io
import json
import re
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from .errors import UserError

MAX_SETTINGS_BYTES = 4 << 20
MAX_NESTING = 64
MAX_SETTINGS_VALUES = 1_000_000


def detect_encoding(content: bytes, origin: str, fix: str) -> tuple[str, str]:
    """Return the encoding of `content`, and a remark for the user, which is empty if the encoding is Unicode.

    Nothing tells one code page from another reliably, so the remark shows the first line that depends on the guess.
    """
    if content.isascii() and b"\0" not in content:  # `make gpu-check` runs without chardet
        return "utf-8", ""
    import chardet

    encoding = chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content))["encoding"]
    if not encoding:
        raise UserError(f"{origin} is a binary file, not text. {fix}")
    if re.match("utf|ascii", codecs.lookup(encoding).name):
        return "utf-8" if encoding == "ascii" else encoding, ""
    lines = enumerate(io.TextIOWrapper(io.BytesIO(content), encoding, "replace"), 1)
    number, line = next(((number, line.strip()) for number, line in lines if not line.isascii()), (1, ""))
    first_doubtful = next((at for at, character in enumerate(line) if not character.isascii()), 0)
    start = max(first_doubtful - 60, 0)
    shown = f"line {number} then reads {line[start : start + 160]!r}"
    return encoding, f"{origin} is not Unicode, and was taken to be {encoding}; {shown}. {fix.removesuffix('.')}"


def read_settings(path: str | Path) -> Any:
    """Return the value that a YAML or JSON file holds."""
    return parse_settings(read_settings_text(path), str(path))


def read_settings_text(path: str | Path) -> str:
    """Return the text of a settings file, whatever its encoding and line ends."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_SETTINGS_BYTES:
        raise UserError(f"{path} is larger than the {MAX_SETTINGS_BYTES >> 20} MB that settings may take. Wrong file?")
    encoding, remark = detect_encoding(content, str(path), "If that is wrong, save it as UTF-8.")
    if remark:
        from .ranks import warn  # it imports torch, which --help does without

        warn(f"{remark}.")
    try:
        return re.sub("\r\n?", "\n", content.decode(encoding).removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not valid {encoding.lower()}. Save it as UTF-8.") from None


def parse_settings(text: str, origin: str) -> Any:
    """Return the value of a YAML or JSON text, or None if it is empty. `origin` names the file or flag in messages."""
    if len(text) > MAX_SETTINGS_BYTES:
        raise UserError(f"{origin} is larger than the {MAX_SETTINGS_BYTES >> 20} MB that settings may take.")
    # People give JSON comment lines and tabs, and YAML allows neither.
    without_comments = re.sub(r"(?m)^[ \t]*//.*", "", text)
    if without_comments.lstrip().startswith(("{", "[")):
        text = without_comments.replace("\t", " ")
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
    """Loads safe YAML with limits, no repeated keys, and numbers as people mean them: `1e-4` is one, `2:4` is not."""

    def construct_document(self, node: Any) -> Any:
        """Check the depth and the number of values, a level at a time, and only then build the document.

        A few aliases can stand for far more values than the text has.
        """
        level = [node]
        room = MAX_SETTINGS_VALUES
        for _ in range(MAX_NESTING):
            children = chain.from_iterable(map(_children, level))
            level = list(islice(children, room + 1))
            room -= len(level)
            _require(room >= 0, f"aliases expand to more than {MAX_SETTINGS_VALUES:,} values", node)
        if level:
            raise RecursionError
        return super().construct_document(node)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Choose the type of a value that has no tag. `implicit[0]` says that it has no quotes either."""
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


# llm-compressor saves this for a field that was not given.
_SettingsLoader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:llmcompressor.sentinel.Sentinel", lambda *_: None
)


def _children(node: yaml.Node) -> list[yaml.Node]:
    """Return the nodes directly below one, and refuse a mapping that repeats a key."""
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

"""ModelOpt's YAML as it is published: `imports` of other files, and rules under `quantize` beside `metadata`."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from ..system.errors import UserError
from ..system.textfiles import MAX_SETTINGS_VALUES, parse_settings, read_settings_text
from .presets import STOCK_EXCLUSIONS

_DEEPEST_IMPORT = 16
_FP8, _INT8 = {"num_bits": "e4m3", "axis": None}, {"num_bits": 8, "axis": None}
_NVFP4 = {"num_bits": "e2m1", "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": "e4m3"}}
_MX = {"block_sizes": {-1: 32, "type": "dynamic", "scale_bits": "e8m0"}}


def _rules(cfg: dict[str, Any], *quantizers: str) -> list[dict[str, Any]]:
    return [{"quantizer_name": f"*{name}_quantizer", "cfg": cfg} for name in quantizers]


# What the commonest imports mean, for a file that was copied away from the others.
_NUMERICS = {"fp8": _FP8, "int8": _INT8, "int8_per_channel": _INT8 | {"axis": 0}, "nvfp4": _NVFP4}
_NUMERICS |= {"mxfp4": _MX | {"num_bits": "e2m1"}, "mxfp8": _MX | {"num_bits": "e4m3"}, "nvfp4_static": _NVFP4}
_NUMERICS |= {"int4_per_block": {"num_bits": 4, "block_sizes": {-1: 128}}}
_UNITS = {
    "base_disable_all": {"quantizer_name": "*", "enable": False},
    "default_disabled_quantizers": [{"quantizer_name": pattern, "enable": False} for pattern in STOCK_EXCLUSIONS],
    "w8a8_fp8_fp8": _rules(_FP8, "weight", "input"),
    "w4a4_nvfp4_nvfp4": _rules(_NVFP4, "weight", "input"),
    "w4_nvfp4": _rules(_NVFP4, "weight"),
    "kv_fp8": _rules(_FP8, "[kv]_bmm"),
    "kv_fp8_cast": _rules(_FP8 | {"use_constant_amax": True}, "[kv]_bmm"),
}
_KNOWN = {f"configs/numerics/{name}": value for name, value in _NUMERICS.items()}
_KNOWN |= {f"configs/ptq/units/{name}": value for name, value in _UNITS.items()}


def documents_in(file: Path) -> list[Any]:
    """At least one. Each keeps its line numbers."""
    documents, above = [], 0
    for text in re.split(r"(?m)^---[ \t]*$", read_settings_text(file)):
        documents.append(parse_settings("\n" * above + text, str(file)))
        above += text.count("\n")
    return [document for document in documents if document is not None] or [None]


def is_as_published(content: Any) -> bool:
    return isinstance(content, dict) and bool(content.keys() & {"imports", "metadata", "quantize"})


def plain_rules(content: dict[str, Any], file: Path, where: str) -> Any:
    """The `quant_cfg` and `algorithm` that it comes to."""
    content = _Importer(where).resolved(content, None, file, 0)
    if "quant_cfg" in content:
        return {key: value for key, value in content.items() if key != "metadata"}
    if others := sorted(map(str, content.keys() - {"metadata", "quantize"})):
        advice = " --target_size chooses formats for a size." * ("auto_quantize" in others)
        raise UserError(f"{where}: nanoqat has nothing for `{others[0]}`. Give a recipe with only `quantize`.{advice}")
    return content.get("quantize")


def with_its_imports(file: Path) -> list[Any]:
    """All that a file of rules says, whichever other files it draws on."""
    documents = documents_in(file)
    return [plain_rules(each, file, f"--quant_cfg {file}") if is_as_published(each) else each for each in documents]


class _Importer:
    def __init__(self, where: str) -> None:
        self.where, self.room = where, MAX_SETTINGS_VALUES

    def resolved(self, head: Any, body: Any, file: Path, depth: int) -> Any:
        """A list is the `body`, with its imports in the `head`. A mapping is the head, and has no body."""
        paths = head.get("imports") or {} if isinstance(head, dict) else {}
        if not isinstance(paths, dict) or depth > _DEEPEST_IMPORT:
            raise UserError(f"{self.where}: the imports of {file} must map names to files, and not form a circle.")
        imported = {name: self._load(str(path), file, depth + 1) for name, path in paths.items()}
        if body is None:
            body = {key: value for key, value in head.items() if key != "imports"} if isinstance(head, dict) else head
        return self._filled(body, imported)

    def _load(self, name: str, importer: Path, depth: int) -> Any:
        package = importlib.util.find_spec("modelopt_recipes")
        roots = [
            Path(),
            *importer.resolve().parents,
            *map(Path, (package and package.submodule_search_locations) or ()),
        ]
        files = (root / f"{name}{ending}" for root in roots for ending in ("", ".yml", ".yaml"))
        if file := next(filter(Path.is_file, files), None):
            head, *rest = documents_in(file)
            return self.resolved(head, rest[-1] if rest else None, file, depth)
        if (known := _KNOWN.get(re.sub(r"\.ya?ml$", "", name))) is None:
            fix = "Give the recipe where it lies in ModelOpt's modelopt_recipes folder, or install ModelOpt."
            raise UserError(f"{self.where}: {importer.name} imports {name}, and there is no such file. {fix}")
        return known

    def _filled(self, value: Any, imported: dict[str, Any]) -> Any:
        self.room -= 1
        if self.room < 0:
            raise UserError(f"{self.where}: its imports expand to more than {MAX_SETTINGS_VALUES:,} values.")
        if isinstance(value, list):
            items = [(item, self._filled(item, imported)) for item in value]
            spliced = (new if isinstance(old, dict) and isinstance(new, list) else [new] for old, new in items)
            return [item for part in spliced for item in part]
        if not isinstance(value, dict):
            return value
        names = value.get("$import", [])
        parts = []
        for name in names if isinstance(names, list) else [names]:
            if str(name) not in imported:
                raise UserError(f"{self.where}: `$import: {name}` is not among its imports, {list(imported)}. Add it.")
            parts.append(self._filled(imported[str(name)], {}))
        if len(parts) == len(value) == 1:
            return parts[0]
        if not all(isinstance(part, dict) for part in parts):
            raise UserError(f"{self.where}: `$import: {names}` is a list, and must be an item of a list by itself.")
        own = {key: self._filled(item, imported) for key, item in value.items() if key != "$import"}
        return {key: item for part in (*parts, own) for key, item in part.items()}

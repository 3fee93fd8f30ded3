"""Reads ModelOpt's YAML as it is published: with `imports` of other files, and with the rules under `quantize`.

An import is looked for from the working directory, from each folder above the file, and in an installed ModelOpt. The
commonest ones are known here, so most general recipes also work when copied alone. `use_constant_amax` gives the KV
cache a scale of 1. `layerwise` and `fp8_scale_sweep` change nothing, since calibration always goes by blocks and `mse`
always searches.
"""

import importlib.util
import re
from pathlib import Path
from typing import Any

from ..system.errors import UserError
from ..system.textfiles import MAX_SETTINGS_VALUES, parse_settings, read_settings_text
from .presets import STOCK_EXCLUSIONS

_DEEPEST_IMPORT = 16
_FP8 = {"num_bits": "e4m3", "axis": None}
_INT8 = {"num_bits": 8, "axis": None}
_NVFP4 = {"num_bits": "e2m1", "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": "e4m3"}}
_MX = {"block_sizes": {-1: 32, "type": "dynamic", "scale_bits": "e8m0"}}


def _rules(cfg: dict[str, Any], *quantizers: str) -> list[dict[str, Any]]:
    return [{"quantizer_name": f"*{name}_quantizer", "cfg": cfg} for name in quantizers]


# What the commonest imports mean, for a file that was copied away from the others.
_NUMERICS = {
    "fp8": _FP8,
    "int8": _INT8,
    "int8_per_channel": _INT8 | {"axis": 0},
    "int4_per_block": {"num_bits": 4, "block_sizes": {-1: 128}},
    "nvfp4": _NVFP4,
    "nvfp4_static": _NVFP4,
    "mxfp4": _MX | {"num_bits": "e2m1"},
    "mxfp8": _MX | {"num_bits": "e4m3"},
}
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


def read_yaml_documents(file: Path) -> list[Any]:
    """Return the values that `---` separates in a YAML file. An empty file gives [None]."""
    values = []
    lines_above = 0
    for text in re.split(r"(?m)^---[ \t]*$", read_settings_text(file)):
        values.append(parse_settings("\n" * lines_above + text, str(file)))  # so that messages name the right line
        lines_above += text.count("\n")
    return [value for value in values if value is not None] or [None]


def is_modelopt_recipe(content: Any) -> bool:
    return isinstance(content, dict) and bool(content.keys() & {"imports", "metadata", "quantize"})


def rules_of_modelopt_recipe(content: dict[str, Any], file: Path, where: str) -> Any:
    """Fill in a recipe's imports, and return its `quant_cfg` and `algorithm` as a plain rule file has them."""
    content = _Importer(where).resolve(content, None, file, 0)
    if "quant_cfg" in content:
        return {key: value for key, value in content.items() if key != "metadata"}
    others = sorted(map(str, content.keys() - {"metadata", "quantize"}))
    if others:
        advice = " --target_size chooses formats for a size." if "auto_quantize" in others else ""
        raise UserError(f"{where}: nanoqat has nothing for `{others[0]}`. Give a recipe with only `quantize`.{advice}")
    return content.get("quantize")


def with_its_imports(file: Path) -> list[Any]:
    """Return all that a rule file says, including what it takes from other files."""
    values = read_yaml_documents(file)
    where = f"--quant_cfg {file}"
    return [rules_of_modelopt_recipe(value, file, where) if is_modelopt_recipe(value) else value for value in values]


class _Importer:
    """Replaces each `$import` with what it names, up to a limit on the number of values."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.room = MAX_SETTINGS_VALUES

    def resolve(self, head: Any, body: Any, file: Path, depth: int) -> Any:
        """Return a file's value with its imports filled in.

        A mapping lists its own imports, and comes as `head` alone. A list cannot, so its file has the imports in a
        `head`, then `---`, and then the list as the `body`.
        """
        has_fields = isinstance(head, dict)
        paths = (head.get("imports") or {}) if has_fields else {}
        if not isinstance(paths, dict) or depth > _DEEPEST_IMPORT:
            raise UserError(f"{self.where}: the imports of {file} must map names to files, and not form a circle.")
        imported = {name: self._load(str(path), file, depth + 1) for name, path in paths.items()}
        if body is None:
            body = {key: value for key, value in head.items() if key != "imports"} if has_fields else head
        return self._expand(body, imported)

    def _load(self, name: str, importer: Path, depth: int) -> Any:
        """Look for an import in the working directory, above the importing file, in ModelOpt, and in `_KNOWN`."""
        roots = [Path(), *importer.resolve().parents]
        package = importlib.util.find_spec("modelopt_recipes")
        if package:
            roots += map(Path, package.submodule_search_locations or ())
        for root in roots:
            for ending in ("", ".yml", ".yaml"):
                file = root / f"{name}{ending}"
                if file.is_file():
                    head, *rest = read_yaml_documents(file)
                    return self.resolve(head, rest[-1] if rest else None, file, depth)
        known = _KNOWN.get(re.sub(r"\.ya?ml$", "", name))
        if known is None:
            fix = "Give the recipe where it lies in ModelOpt's modelopt_recipes folder, or install ModelOpt."
            raise UserError(f"{self.where}: {importer.name} imports {name}, and there is no such file. {fix}")
        return known

    def _expand(self, value: Any, imported: dict[str, Any]) -> Any:
        """Return a copy of `value` in which each `$import` is replaced."""
        self.room -= 1
        if self.room < 0:
            raise UserError(f"{self.where}: its imports expand to more than {MAX_SETTINGS_VALUES:,} values.")
        if isinstance(value, list):
            items: list[Any] = []
            for item in value:
                expanded = self._expand(item, imported)
                imports_a_list = isinstance(item, dict) and isinstance(expanded, list)
                items += expanded if imports_a_list else [expanded]
            return items
        if not isinstance(value, dict):
            return value
        names = value.get("$import", [])
        parts = []
        for name in names if isinstance(names, list) else [names]:
            if str(name) not in imported:
                raise UserError(f"{self.where}: `$import: {name}` is not among its imports, {list(imported)}. Add it.")
            parts.append(self._expand(imported[str(name)], {}))
        if len(parts) == len(value) == 1:  # one import, and nothing beside it
            return parts[0]
        if not all(isinstance(part, dict) for part in parts):
            raise UserError(f"{self.where}: `$import: {names}` is a list, and must be an item of a list by itself.")
        own = {key: self._expand(item, imported) for key, item in value.items() if key != "$import"}
        return {key: item for part in (*parts, own) for key, item in part.items()}

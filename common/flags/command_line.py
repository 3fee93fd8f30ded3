"""From the command line, --config or keywords to a script's dataclass of flags, or to an answer for a wrong one."""

import argparse
import dataclasses
import json
import math
import os
import sys
import types
import typing
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..system.errors import UserError
from ..system.textfiles import read_settings
from .groups import (
    BOOLEANS,
    ModelFlags,
    StageFlags,
    documented_fields,
    name_of_script,
    output_dir_of,
)
from .other_tools import explain_unknown

_PATHS = {"model_name_or_path", "original_model", "teacher_model", "output_dir", "cache_dir", "resume_from_checkpoint"}
_PATHS |= {"dataset", "eval_dataset", "quant_cfg", "recipe", "models"}
Flags = TypeVar("Flags", bound=ModelFlags)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}. See --help.")


def parse_flags(flags_class: type[Flags], /, **keywords: Any) -> Flags:
    """Return the defaults, overridden by --config and then by the command line, or by the keywords if there are any."""
    script = "" if keywords else Path(sys.argv[0]).stem
    if keywords:
        values = _parse(flags_class, _as_arguments(keywords), origin="keywords")
    else:
        origin, wants_help = Path(sys.argv[0]).name, {"-h", "--help"}.intersection(sys.argv[1:])
        if wants_help and int(os.environ.get("RANK", 0)):
            sys.exit(0)
        values = _parse(flags_class, ["--help"] if wants_help else sys.argv[1:], origin)
    if config := values.pop("config", None):
        if not isinstance(settings := read_settings(expanduser(config)), dict | None):
            raise UserError(f"--config {config} must map flag names to values, such as `learning_rate: 1e-5`.")
        values = _parse(flags_class, _as_arguments(settings or {}), origin=config) | values
        if "config" in values:
            raise UserError(f"{config}: a config file cannot name another (config). Put all the flags in one.")

    own = {name: value for name, value in values.items() if name in documented_fields(flags_class)}
    for name in own.keys() & _PATHS:  # a shell does this, but not in a config file or after --name=
        own[name] = [*map(expanduser, own[name])] if isinstance(own[name], list) else expanduser(own[name])
    flags = flags_class(**own, given=frozenset(own), script_name=script)
    flags.output_dir = output_dir_of(flags)
    if unused := [f"--{name}" for name in values if name not in own]:
        from ..system.ranks import warn  # it imports torch, which --help does without

        # One config file often serves a whole chain, so these are not errors.
        warn(f"{name_of_script(flags)}.py has no use for {', '.join(unused)}.")
    return flags


def _parse(flags_class: type, arguments: list[str], origin: str) -> dict[str, Any]:
    """Return the flags that `arguments` set, and no defaults."""
    about, layout = sys.modules[flags_class.__module__].__doc__, argparse.RawDescriptionHelpFormatter
    parser = _Parser(origin, "%(prog)s [flags]", about, formatter_class=layout, allow_abbrev=False)
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON with defaults for any of these flags")
    own, hints = documented_fields(flags_class), typing.get_type_hints(StageFlags) | typing.get_type_hints(flags_class)
    groups: dict[str, Any] = {}
    for name, field in (own | {n: f for n, f in documented_fields(StageFlags).items() if n not in own}).items():
        title = section_of(flags_class, name)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        _add_flag(groups[title], field, hints[name], shown=name in own)

    if "models" in own and arguments and not arguments[0].startswith("-"):
        arguments = ["--models", *arguments]
    values, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise UserError(explain_unknown(unknown, list(own), origin))
    return vars(values)


def section_of(flags_class: type, name: str) -> str:
    """Return the title under which --help lists a flag."""
    owners = [base for base in reversed(flags_class.__mro__) if name in vars(base).get("__annotations__", ())]
    return str(owners[0].__doc__) if owners and owners[0].__module__ == ModelFlags.__module__ else "This script"


def help_of(field: dataclasses.Field) -> str:
    """Return a flag's help, with its defaults unless it states them itself."""
    if field.default in (None, "", dataclasses.MISSING) or "(default: " in field.metadata["help"]:
        return field.metadata["help"]
    others = [f"{value} with --{flag.replace('=', ' ')}" for flag, value in (field.metadata["when"] or {}).items()]
    usual = str(field.default).lower() if isinstance(field.default, bool) else str(field.default)
    return f"{field.metadata['help']} (default: {'; '.join([usual, *others])})"


def _add_flag(group: Any, field: dataclasses.Field, hint: Any, shown: bool) -> None:
    options: dict[str, Any] = {"choices": field.metadata["choices"]}
    if typing.get_origin(hint) is list:
        options |= {"nargs": "*", "action": "extend"}
    kind = typing.get_args(hint)[0] if typing.get_origin(hint) in (list, types.UnionType) else hint
    if kind is bool:
        options |= {"nargs": "?", "const": True}
    if not options["choices"]:
        options["metavar"] = {bool: "true|false", int: "N", float: "X"}.get(kind, "TEXT")
    options["help"] = help_of(field).replace("%", "%%") if shown else argparse.SUPPRESS
    group.add_argument(f"--{field.name}", type=partial(_convert, kind, field.metadata["at_least"]), **options)


def _convert(kind: type, at_least: float | None, text: str) -> Any:
    if kind is bool:
        if text.lower() not in BOOLEANS:
            raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
        return BOOLEANS[text.lower()]
    if kind not in (int, float):
        return kind(text)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number")
    if kind is int and abs(number) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} is too large: give less than 2^63")
    if at_least is not None and number < at_least:
        raise argparse.ArgumentTypeError(f"{text} is too small: give at least {at_least}")
    return int(text) if kind is int and text.strip().isdecimal() else kind(number)  # a float has only 53 bits


def _as_arguments(settings: dict[str, Any]) -> list[str]:
    """Turn keywords or a config file into a command line, so that all three are checked by the same code."""
    arguments = []
    for key, value in settings.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if value is None:
            continue
        if isinstance(value, list | tuple) and name != "quant_cfg":
            arguments += [f"--{name}={item}" for item in value]
        else:
            arguments.append(f"--{name}={json.dumps(value) if isinstance(value, dict | list) else value}")
    return arguments

"""One file per format that engines serve. Each has the same three functions:

check(model)             raises UserError if the format cannot hold the model; returns what to warn about
write(model, folder)     writes one tensor at a time, then reads all back and compares with the stage's codes
commands(model, folder)  how to serve the result, as lines of shell
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from ..system.errors import UserError, require

FORMATS = {"compressed-tensors": "compressed", "gguf": "gguf_model", "modelopt": "modelopt"}
FORMATS |= {"mlx": "mlx_model", "mxfp4": "mxfp4", "bf16": "plain"}
_LIBRARIES = {"compressed-tensors": "compressed_tensors", "gguf": "gguf"}


def format_module(name: str) -> ModuleType:
    """Import a format's file. Only the chosen format's library has to be installed."""
    if name in _LIBRARIES:
        require(_LIBRARIES[name], f"--format {name}")
    return import_module(f".{FORMATS[name]}", __name__)


def refusals(model: Any) -> dict[str, str]:
    """Ask every format whether it can hold the model, and return the reasons of those that cannot."""
    reasons = {}
    for name in FORMATS:
        try:
            format_module(name).check(model)
        except UserError as refusal:
            reasons[name] = str(refusal)
    return reasons


def check(model: Any, name: str) -> list[str]:
    """Make a format's check. A refusal goes on to name the formats that do hold the model."""
    try:
        return format_module(name).check(model)
    except UserError as refusal:
        able = " or ".join(f"--format {other}" for other in sorted(FORMATS.keys() - refusals(model)))
        raise UserError(f"{refusal} As it is, it can be written with {able}.") from None


def usual_format(plan: Any) -> str:
    return "gguf" if plan.has_gguf_types else "compressed-tensors"


def __getattr__(name: str) -> Any:
    """Import what needs torch at its first use, so that --help does not wait for it."""
    if name not in ("check_destination", "whole_or_absent", "weight_bytes", "model_card"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".destination", __name__), name)

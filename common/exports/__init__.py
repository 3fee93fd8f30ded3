"""One file per format that engines serve. Each has the same three functions:

check(model)             raises UserError if the format cannot hold the model; returns what to warn about
write(model, folder)     writes one tensor at a time, then reads all back and compares with the stage's codes
commands(model, folder)  how to serve the result, as lines of shell
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from ..system.errors import require

FORMATS = {"compressed-tensors": "compressed", "gguf": "gguf_model", "modelopt": "modelopt"}
FORMATS |= {"mlx": "mlx_model", "mxfp4": "mxfp4", "bf16": "plain"}
_LIBRARIES = {"compressed-tensors": "compressed_tensors", "gguf": "gguf"}


def format_module(name: str) -> ModuleType:
    """Only the chosen format's library has to be installed."""
    if name in _LIBRARIES:
        require(_LIBRARIES[name], f"--format {name}")
    return import_module(f".{FORMATS[name]}", __name__)


def usual_format(plan: Any) -> str:
    return "gguf" if plan.has_gguf_types else "compressed-tensors"


def expected_bytes(model: Any) -> int:
    """Of the weights' files in the usual format, before they are written."""
    if usual_format(model.plan) == "gguf":
        (writer := format_module("gguf")).check(model)
        return writer.file_bytes(model)
    return import_module(".checked_writing", __name__).folder_bytes(model.in_matrices)


def __getattr__(name: str) -> Any:
    """These need torch, and --help does not."""
    if name not in ("check_destination", "whole_or_absent", "weight_bytes", "model_card"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".destination", __name__), name)

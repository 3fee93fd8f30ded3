"""One file per format that engines serve. Each has the same three functions:

check(served)             raises UserError if the format cannot hold the model; returns what to warn about
write(served, folder)     writes one tensor at a time, then reads all back and compares with the stage's codes
commands(served, folder)  how to serve the result, as lines of shell
"""

from importlib import import_module
from types import ModuleType

from ..errors import UserError
from .folder import check_destination, weight_bytes, whole_or_absent
from .model_card import model_card

__all__ = ["FORMATS", "check_destination", "format_module", "model_card", "weight_bytes", "whole_or_absent"]

FORMATS = {"compressed-tensors": "compressed", "gguf": "gguf_model", "modelopt": "modelopt", "bf16": "plain"}


def format_module(name: str) -> ModuleType:
    """Only the chosen format's library has to be installed."""
    try:
        return import_module(f".{FORMATS[name]}", __name__)
    except ModuleNotFoundError as error:
        raise UserError(
            f"--format {name} needs the package {error.name}. Install it with: pip install -r requirements.txt"
        ) from None

"""One file per format that engines serve. Each has the same three functions:

check(model)             raises UserError if the format cannot hold the model; returns what to warn about
write(model, folder)     writes one tensor at a time, then reads all back and compares with the stage's codes
commands(model, folder)  how to serve the result, as lines of shell

A warning that begins with an engine's name and "cannot" says that this engine would refuse or misread the result.
"""

from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

from ..system.errors import UserError, require

FORMATS = {"compressed-tensors": "compressed", "gguf": "gguf_model", "modelopt": "modelopt"}
FORMATS |= {"mlx": "mlx_model", "mxfp4": "mxfp4", "bf16": "plain"}
# What each engine reads, best first.
ENGINES = {"vLLM": ["compressed-tensors", "mxfp4", "modelopt", "bf16"], "llama.cpp": ["gguf"], "mlx-lm": ["mlx"]}
ENGINES["transformers"] = ["compressed-tensors", "mxfp4", "bf16"]
_NEEDING_TORCH = {"check_destination": "destination", "whole_or_absent": "destination", "weight_bytes": "destination"}
_NEEDING_TORCH |= {"model_card": "cards", "repository_for": "publishing", "push": "publishing"}
_LIBRARIES = {"compressed-tensors": "compressed_tensors", "gguf": "gguf"}


def format_module(name: str) -> ModuleType:
    """Import a format's file. Only the chosen format's library has to be installed."""
    if name in _LIBRARIES:
        require(_LIBRARIES[name], f"--format {name}")
    return import_module(f".{FORMATS[name]}", __name__)


@lru_cache(maxsize=len(FORMATS))
def _verdict(model: Any, name: str) -> list[str] | str:
    """Return what a format warns about, or as one text why it cannot hold the model."""
    try:
        return format_module(name).check(model)
    except UserError as refusal:
        return str(refusal)


def refusals(model: Any) -> dict[str, str]:
    """Ask every format whether it can hold the model, and return the reasons of those that cannot."""
    return {name: verdict for name in FORMATS if isinstance(verdict := _verdict(model, name), str)}


def check(model: Any, name: str) -> list[str]:
    """Make a format's check. A refusal goes on to name the formats that do hold the model."""
    verdict = _verdict(model, name)
    if isinstance(verdict, str):
        able = " or ".join(f"--format {other}" for other in sorted(FORMATS.keys() - refusals(model)))
        raise UserError(f"{verdict} As it is, it can be written with {able}.")
    return verdict


def usual_format(model: Any) -> str:
    """Return the format to write if none is asked for. It is never one that transformers would misread."""
    if model.plan.has_gguf_types:
        return "gguf"
    misread = [text for text in check(model, "compressed-tensors") if text.startswith("transformers cannot")]
    if not misread:
        return "compressed-tensors"
    best = best_formats(model)
    if best.get("vLLM") == best.get("transformers") == "mxfp4":
        return "mxfp4"
    choices = ", ".join(f"--format {name} for {engine}" for engine, name in best.items())
    reason = misread[0].partition(". ")[0]
    raise UserError(f"No packed format of this model suits both vLLM and transformers: {reason}. Give {choices}.")


def best_formats(model: Any) -> dict[str, str]:
    """Return the format that each engine reads best, for the engines that read any."""

    def reads(engine: str, format_name: str) -> bool:
        verdict = _verdict(model, format_name)
        return isinstance(verdict, list) and not any(text.startswith(f"{engine} cannot") for text in verdict)

    found = {engine: next((name for name in names if reads(engine, name)), None) for engine, names in ENGINES.items()}
    return {engine: name for engine, name in found.items() if name}


def __getattr__(name: str) -> Any:
    """Import what needs torch at its first use, so that --help does not wait for it."""
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_NEEDING_TORCH[name]}", __name__), name)

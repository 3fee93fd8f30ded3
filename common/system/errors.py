"""The two ways in which a run ends early without a traceback, and help with their messages."""

import difflib
import importlib.util
from collections.abc import Iterable

# From the name that is imported to pyproject.toml's extra, and what that installs.
EXTRAS = {
    "compressed_tensors": ("export", "compressed-tensors>=0.21,<1"),
    "gguf": ("export", "gguf>=0.19,<1"),
    "matplotlib": ("plot", "matplotlib>=3.8"),
    "tensorboard": ("tensorboard", "tensorboard>=2.16"),
    "wandb": ("wandb", "wandb>=0.18"),
}


class UserError(Exception):
    """Bad input. The message names the file, row or flag, the offending value and the fix."""


class NotFound(UserError):
    """A model or a data set is not where it was said to be, or the hub cannot be reached."""


class Interrupted(Exception):
    """A signal asked the run to stop. The same command goes on from what was saved."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choices, with a leading space, or nothing if none is near."""
    by_folded_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_folded_case, n=3, cutoff=0.8)
    return f" Did you mean {' or '.join(by_folded_case[name] for name in nearest)}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def why_missing(module: str, feature: str) -> str | None:
    if importlib.util.find_spec(module):
        return None
    extra, requirement = EXTRAS[module]
    return f"{feature} needs {module}, which is in the `{extra}` extra. Install it with: pip install '{requirement}'"


def require(module: str, feature: str) -> None:
    if message := why_missing(module, feature):
        raise UserError(message)

"""The two ways in which a run ends early without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the file, row or flag, the offending value and the fix."""


class Interrupted(Exception):
    """A signal asked the run to stop. The same command goes on from what was saved."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choices, with a leading space; empty when none is near."""
    by_folded_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_folded_case, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(by_folded_case[name] for name in nearest)}?" if nearest else ""

"""Commands for a user to paste into a shell."""

import os
import shlex
from pathlib import Path
from typing import Any


def command_for(script: str, arguments: list[str], ranks: int | None = None) -> str:
    """Return the line that runs this script in the way that the present one was started."""
    ranks = ranks or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    launcher = ["torchrun", "--nproc_per_node", str(ranks)] if ranks > 1 else ["python"]
    if os.environ.get("NANOQAT_LAUNCHER"):
        installed = [*launcher, "-m", "nanoqat"] if ranks > 1 else ["nanoqat"]
        return shlex.join([*installed, script, *arguments])
    path = Path(__file__).resolve().parents[2] / f"{script}.py"
    return shlex.join([*launcher, path.name if path.parent == Path.cwd() else str(path), *arguments])


def as_words(flags: dict[str, Any]) -> str:
    words = []
    for name, value in flags.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)

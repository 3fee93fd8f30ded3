"""Writing safely: files that appear and vanish whole, in an output directory that no other job uses."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from .errors import UserError
from .ranks import joined, on_main, warn

FORMAT_VERSION = 2
LOCK = ".lock"
_held: dict[Path, filelock.BaseFileLock] = {}


def sync(path: Path) -> Path:
    """Flush a file to the disk.

    Do so before it is renamed into place, or a crash could leave the name without the contents.
    """
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path


def write_text(path: Path, text: str) -> None:
    """Write a text file, which appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    sync(partial).replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(strict_json(value), indent=2, default=str) + "\n"


def strict_json(value: Any) -> Any:
    """Replace NaN and infinity, which JSON does not have, by null."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> Any:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy the folder again, whole.") from None
    if isinstance(value, dict) and value.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {value['format_version']}, from a newer nanoqat. Upgrade it.")
    return value


def cache_folder(cache_dir: str | None) -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(cache_dir or home).expanduser() / "nanoqat"


def existing_parent(path: Path) -> Path:
    return next(parent for parent in (path.resolve(), *path.resolve().parents) if os.path.exists(parent))


def lock(folder: Path) -> None:
    """Lock a folder until `unlock`, or until this process ends.

    It is the kernel's lock and never a marker, so a dead job never blocks.
    """
    if folder.resolve() in _held:
        return
    folder.mkdir(parents=True, exist_ok=True)
    held = filelock.FileLock(folder.resolve() / LOCK, thread_local=False, fallback_to_soft=False)
    try:
        held.acquire(timeout=3)  # a job that was just killed takes a moment to let go
    except filelock.Timeout:
        fix = "Wait for it, stop it, or choose another --output_dir."
        raise UserError(f"Another job is running in {folder}. {fix}") from None
    except OSError as error:
        warn(f"{folder} cannot be locked ({error.strerror}). Make sure that only one job writes there.")
    _held[folder.resolve()] = held


def unlock(folder: Path) -> None:
    if held := _held.pop(folder.resolve(), None):
        (folder / LOCK).unlink(missing_ok=True)
        held.release()


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Lock a folder, on every rank's behalf.

    The lock stays for the next piece of work, unless this one fails: a notebook outlives a run.
    """
    with joined(), ExitStack() as on_failure:
        on_main(lambda: lock(folder))
        on_failure.callback(unlock, folder)
        yield
        on_failure.pop_all()

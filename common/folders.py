"""The output directory: whether it may be used, who is using it, and writing to it safely."""

import fcntl
import json
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

from .errors import UserError
from .flags import ModelFlags
from .process import warn

FORMAT_VERSION = 1
LOCK = ".lock"
_held_locks: dict[Path, int] = {}


def check_output_dir(flags: ModelFlags, inputs: tuple[str | None, ...] = ()) -> None:
    """Refuse a folder that is an input, cannot be written, or holds something that no run of ours wrote."""
    folder = Path(flags.output_dir).resolve()
    for name in (flags.model_name_or_path, flags.original_model, *inputs):
        if name and Path(name).exists() and Path(name).resolve().is_relative_to(folder):
            raise UserError(
                f"--output_dir {flags.output_dir} is or holds the input {name}, and no stage changes its input. "
                "Choose another --output_dir."
            )
    nearest = existing_parent(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK) or not os.statvfs(nearest).f_blocks:
        why = "is not writable" if nearest.is_dir() else "is a file"
        raise UserError(f"--output_dir {flags.output_dir} cannot be written: {nearest} {why}. Choose another.")
    others = sorted(path.name for path in folder.glob("*") if path.name != LOCK and path.suffix != ".partial")
    if others and "run.json" not in others and not flags.overwrite_output_dir:
        raise UserError(
            f"--output_dir {flags.output_dir} already holds something else ({', '.join(others[:3])}). "
            "Choose another, or pass --overwrite_output_dir."
        )


def existing_parent(path: Path) -> Path:
    return next(parent for parent in (path.resolve(), *path.resolve().parents) if os.path.exists(parent))


def lock(folder: Path | str) -> None:
    """Keep other jobs out until this process ends. The kernel releases the lock, so a dead job never blocks."""
    folder = Path(folder)
    if folder.resolve() in _held_locks:
        return
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    for _ in range(30):  # a job that was just killed takes a moment to let go
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)
            continue
        except OSError as error:
            warn(f"{folder} cannot be locked ({error.strerror}). Make sure that only one job writes there.")
        _held_locks[folder.resolve()] = descriptor
        return
    raise UserError(f"Another job is running in {folder}. Wait for it, stop it, or choose another --output_dir.")


def unlock(folder: Path) -> None:
    (folder / LOCK).unlink(missing_ok=True)
    os.close(_held_locks.pop(folder.resolve()))


def remove(folder: Path, *patterns: str) -> None:
    """A folder is renamed before it is emptied, so that a kill cannot leave half of one under its real name."""
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        if path.is_dir() and not path.is_symlink():
            doomed = folder / ".removed.partial"
            if path != doomed:
                shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(path.replace(doomed))
        else:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(strict_json(value), indent=2, default=str) + "\n")


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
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

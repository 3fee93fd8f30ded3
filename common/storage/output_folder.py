"""An output directory, and the record of the files that nanoqat wrote there. No others are ever removed or replaced.

Every file is written into a draft folder, entered in the record, and only then moved into place. The record has each
file's SHA-256, so one that the user has edited or replaced since is theirs.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from ..system.errors import UserError
from ..system.files import LOCK, existing_parent, read_json, sync, write_json
from ..system.ranks import warn
from . import migration
from .descriptions import READ_BY_LOADERS
from .identity import file_digests

RECORD, DRAFT = "nanoqat-files.json", ".nanoqat-draft"
# Files that a stage or an export writes, or that loaders would read with it, as globs.
OF_A_MODEL = [
    *READ_BY_LOADERS,
    "README.md",
    "export.json",
    "adapter_config.json",
    "adapter_model",
    "adapter_model/adapter_*",
]
OF_A_MODEL += ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", "hf_quant_config.json"]
# These grow, or have checksums of their own, so the record has no hash of them.
_NOT_HASHED = ("run.json", "log.jsonl", "tensorboard/*", "checkpoint-*/state/*", "checkpoint-*/checkpoint.json")
# These make a folder pass for a whole one. They arrive last, in this order, and are the first to go.
_MARKS = ["config.json", "model.gguf", "plan.json", "checkpoint.json", "nanoqat.json"]


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    cache_dir: str | None = None

    def check_usable(self, inputs: Iterable[str | None], overwrite: bool) -> None:
        """Refuse a folder that holds one of these models, cannot be written, or has nothing to do with nanoqat."""
        for name in inputs:
            if name and Path(name).exists() and Path(name).resolve().is_relative_to(self.path.resolve()):
                problem = f"--output_dir {self.path} is or holds the input {name}, and no stage changes its input."
                raise UserError(f"{problem} Choose another --output_dir.")
        nearest = existing_parent(self.path)
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK) or not os.statvfs(nearest).f_blocks:
            why = "is not writable" if nearest.is_dir() else "is a file"
            raise UserError(f"--output_dir {self.path} cannot be written: {nearest} {why}. Choose another.")
        others = sorted(each.name for each in self.path.glob("*") if not each.name.startswith((LOCK, DRAFT, RECORD)))
        if others and not overwrite and not self._record():
            problem = f"--output_dir {self.path} already holds something else ({', '.join(others[:3])})."
            raise UserError(f"{problem} Choose another, or pass --overwrite_output_dir.")

    def refuse_foreign(self, patterns: Iterable[str]) -> None:
        """Refuse to begin while something of the user's matches one of these globs."""
        found = {path for pattern in patterns for path in self.path.glob(pattern)}
        files = sorted(path for path in found if path.is_symlink() or not path.is_dir())
        if foreign := sorted(set(files) - set(self.own(files))):
            what = "is a symbolic link" if foreign[0].is_symlink() else "is not as nanoqat wrote it"
            problem = f"{foreign[0]} {what}, and would be replaced or loaded with the result."
            raise UserError(f"{problem} Move it away, or choose another --output_dir.")

    def own(self, paths: Iterable[Path]) -> list[Path]:
        """Return those of these files that nanoqat wrote, and that nobody has changed since."""
        record = {self.path / name: digest for name, digest in self._record().items()}
        recorded = [path for path in paths if path in record and self._is_plainly_inside(path) and path.is_file()]
        hashed = [path for path in recorded if record[path]]
        digests = dict(zip(hashed, file_digests(hashed, self.cache_dir), strict=True))
        return [path for path in recorded if digests.get(path) == record[path]]

    def would_remove(self, name: str) -> bool:
        """Say whether clearing the folder would remove this file, or a file in this folder."""
        if not os.path.exists(name):
            return False
        real = Path(name).resolve()
        return any((self.path.resolve() / each).is_relative_to(real) for each in self._record())

    def remove(self, *patterns: str) -> None:
        """Remove our own files whose names in the record match, and the folders that this leaves empty."""
        record = self._record()
        names = [name for name in record if _matches(name, patterns)]
        if not names:
            return
        self._save(record)  # one that was migrated rests on files that may go now
        for path in sorted(self.own(self.path / name for name in names), key=_turn, reverse=True):
            path.unlink()
            for parent in path.relative_to(self.path).parents[:-1]:
                with suppress(OSError):
                    (self.path / parent).rmdir()
        self._save({name: record[name] for name in record.keys() - set(names)})

    def add(self, paths: Iterable[Path]) -> None:
        """Record files that grow in place, such as a log."""
        self._save(self._record() | dict.fromkeys(path.relative_to(self.path).as_posix() for path in paths))

    def write_text(self, name: str, text: str) -> None:
        with self.drafting() as draft:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text, encoding="utf-8")

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Give an empty folder to write into. Only if that succeeds do its files move into place."""
        draft = self.path / DRAFT
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            self._publish(draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)  # which also gives a full disk its space back

    def _publish(self, draft: Path) -> None:
        names = [sync(path).relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()]
        replaceable = set(self.own(self.path / name for name in names))
        # The names come first, so that a kill cannot leave a file of ours that the record lacks.
        self._save(record := self._record() | dict.fromkeys(names))
        _move_into(draft, self.path, replaceable)
        hashed = [name for name in names if not _matches(name, _NOT_HASHED)]
        digests = file_digests([self.path / name for name in hashed], self.cache_dir)
        self._save(record | dict(zip(hashed, digests, strict=True)))

    def _is_plainly_inside(self, path: Path) -> bool:
        """Return whether a path stays inside the folder, by its names and its links.

        A record may come with a download, so it must not reach outside.
        """
        real = path.resolve()
        return path.is_relative_to(self.path) and real == self.path.resolve() / path.relative_to(self.path)

    def _record(self) -> dict[str, str | None]:
        if (self.path / RECORD).exists():
            return read_json(self.path / RECORD)["sha256"]
        return dict.fromkeys(migration.files_written(self.path))

    def _save(self, record: dict[str, str | None]) -> None:
        if record:
            write_json(self.path / RECORD, {"sha256": dict(sorted(record.items()))})
        else:
            (self.path / RECORD).unlink(missing_ok=True)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _turn(path: Path) -> int:
    return _MARKS.index(path.name) if path.name in _MARKS else -1


def _move_into(source: Path, folder: Path, replaceable: set[Path]) -> None:
    """Move each entry by one rename, unless it is a folder that is already there."""
    for entry in sorted(source.iterdir(), key=_turn):
        target = folder / entry.name
        if entry.is_dir() and target.is_dir() and not target.is_symlink():
            _move_into(entry, target, replaceable)
            continue
        if os.path.lexists(target) and target not in replaceable:  # it came during the run, whose result must not fail
            names = (target.with_name(f"{target.name}.~{number}~") for number in count(1))
            backup = target.rename(next(name for name in names if not os.path.lexists(name)))
            warn(f"{target} was not written by nanoqat, and is now {backup.name}.")
        entry.replace(target)

"""A checkpoint's files: writing them so that they appear whole, checking them, and reading from them."""

import errno
import os
import re
import shutil
import warnings
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from .errors import UserError
from .files import FORMAT_VERSION, read_json, remove, sync, write_json
from .ranks import gather, on_main, patient_group, rank, together, world_size

MANIFEST = "checkpoint.json"
STATE = "state"  # a torch distributed checkpoint with `model.<name>` and `optimizer.<name>.<key>`


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*")}
    return dict(sorted((int(match[1]), path) for path, match in found.items() if match))


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            total = zlib.crc32(chunk, total)
    return total


def check_whole(folder: Path, part: int = 0, parts: int = 1) -> None:
    """Compare the files, or one rank's share of them, with the checksums taken when they were written."""
    checksums = read_json(folder / MANIFEST)["checksums"]
    for name in sorted(checksums)[part::parts]:
        if not (folder / name).is_file() or checksum(folder / name) != checksums[name]:
            raise UserError(f"{folder / name} is missing or damaged. Use another checkpoint.")


def check_whole_together(folder: Path) -> None:
    together(lambda: check_whole(folder, rank(), world_size()))


@contextmanager
def new_checkpoint(final: Path, shards: dict[str, Tensor], unsharded: Any) -> Iterator[tuple[Path, dict[str, Any]]]:
    """For every rank. Gives a folder and a manifest to add to, and renames the folder when it is whole.

    `unsharded` is whatever else this rank has to keep, if anything.
    """
    draft, manifest = final.with_name("saving.partial"), {"format_version": FORMAT_VERSION}

    def write_unsharded(path: Path) -> None:
        with path.open("wb") as file:
            torch.save(unsharded, file)
        sync(path)

    def complete(checksums: list[dict[str, int]]) -> None:
        write_json(draft / MANIFEST, manifest | {"checksums": dict(ChainMap(*checksums))})
        if final.is_symlink() or not final.is_dir():
            remove(final)
            draft.replace(final)
            return
        # A user's files in an earlier one stay where they are. Until the manifest follows, it counts as damaged.
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == MANIFEST):
            if entry.is_dir():
                remove(final / entry.name)
            entry.replace(final / entry.name)
        draft.rmdir()

    try:
        _write(draft / STATE, lambda path: dcp.save(shards, checkpoint_id=path, process_group=patient_group()))
        together(lambda: _write(draft / STATE / f"rank-{rank()}.pt", write_unsharded) if unsharded else None)
        yield draft, manifest
        mine = on_main(lambda: sorted(os.listdir(draft / STATE)))[rank() :: world_size()]
        checksums = together(lambda: {f"{STATE}/{name}": checksum(draft / STATE / name) for name in mine})
        on_main(partial(complete, gather(checksums)))
    except OSError:
        on_main(lambda: shutil.rmtree(draft, ignore_errors=True))  # give a full disk its space back
        raise


def _write(path: Path, write: Callable[[Path], Any]) -> None:
    """torch has errors of its own for a full disk. A distributed one holds the failures of all ranks."""
    try:
        write(path)
    except (dcp.CheckpointException, RuntimeError) as raised:
        error = next(iter(raised.failures.values()))[0] if isinstance(raised, dcp.CheckpointException) else raised
        if "unexpected pos" in str(error):  # a write that was cut short
            error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise OSError(error.errno, error.strerror, str(path)) if isinstance(error, OSError) else error from None


def read_unsharded(folder: Path) -> list[Any]:
    """What every rank kept beside its shards. The tensors are mapped, so only those that are used are read."""
    return [torch.load(path, "cpu", weights_only=True, mmap=True) for path in sorted(folder.glob(f"{STATE}/rank-*.pt"))]


class StateFiles(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / STATE)
        self.index = cache(super().read_metadata)  # torch would parse it again for every tensor

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.index()

    def names(self, prefix: str = "model.") -> set[str]:
        return {key.removeprefix(prefix) for key in self.index().state_dict_metadata if key.startswith(prefix)}

    def fill(self, shards: dict[str, Tensor]) -> None:
        """For every rank. Their number may differ from the one that wrote."""
        dcp.load(shards, storage_reader=self, process_group=patient_group())

    def read(self, name: str) -> Tensor:
        """One of the model's tensors, whole, without any other rank."""
        entry: Any = self.index().state_dict_metadata[f"model.{name}"]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # that this process reads alone, as it should
            dcp.load({f"model.{name}": tensor}, storage_reader=self, no_dist=True)
        return tensor

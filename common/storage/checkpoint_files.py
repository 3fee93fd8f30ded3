"""A checkpoint's files. Each rank writes its own shards as safetensors, so nothing in them can run code."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..system.errors import UserError
from ..system.files import FORMAT_VERSION, write_json
from ..system.ranks import entered_on_main, gather, on_main, rank, together, world_size
from ..system.shards import Piece, SavedState
from . import migration
from .output_folder import OutputFolder
from .tensor_files import TensorFiles, TensorWriter

MANIFEST = "checkpoint.json"
STATE = "state"  # rank-<n>/ has that rank's rows of `model.<name>` and `optimizer.<name>.<key>`
_UNSHARDED = "unsharded.json"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Return the checkpoints by step, oldest first."""
    found = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*")}
    return dict(sorted((int(match[1]), path) for path, match in found.items() if match))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    return migration.read_manifest(checkpoint / MANIFEST)


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            total = zlib.crc32(chunk, total)
    return total


def check_whole(checkpoint: Path, part: int = 0, parts: int = 1) -> None:
    """Compare the files, or one rank's share of them, with the checksums taken when they were written."""
    checksums = read_manifest(checkpoint)["checksums"]
    for name in sorted(checksums)[part::parts]:
        if not (checkpoint / name).is_file() or checksum(checkpoint / name) != checksums[name]:
            raise UserError(f"{checkpoint / name} is missing or damaged. Use another checkpoint.")


def check_whole_together(checkpoint: Path) -> None:
    together(lambda: check_whole(checkpoint, rank(), world_size()))


@contextmanager
def new_checkpoint(
    output: OutputFolder, step: int, manifest: dict[str, Any], shards: dict[str, Tensor], unsharded: dict[str, Any]
) -> Iterator[Path]:
    """Write every rank's state into a draft, and give its folder to add to. It moves into place once it is whole."""
    with entered_on_main(output.drafting()) as draft:
        folder = draft / f"checkpoint-{step}"
        together(lambda: _write_state(folder, shards, unsharded))
        yield folder
        files = on_main(lambda: sorted(path for path in (folder / STATE).rglob("*") if path.is_file()))
        mine = together(lambda: {path: checksum(path) for path in files[rank() :: world_size()]})
        checksums = {path.relative_to(folder).as_posix(): part[path] for part in gather(mine) for path in part}
        added = {"format_version": FORMAT_VERSION, "ranks": world_size(), "checksums": checksums}
        on_main(lambda: write_json(folder / MANIFEST, manifest | added))
        on_main(lambda: output.remove(f"{folder.name}/*"))


def write_unchanged(checkpoint: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the tensors that the run does not load, such as a vision tower."""
    writer = TensorWriter(checkpoint / STATE, 0)
    writer.add_all(tensors)
    writer.close()


def remove_old(output: OutputFolder, newest: int, best: int | None, limit: int) -> None:
    """Keep `limit` of the run's own checkpoints, or all if that is 0. The newest and the best always stay."""
    manifests = {path / MANIFEST: step for step, path in list_checkpoints(output.path).items() if step <= newest}
    steps = [manifests[path] for path in output.own(manifests)]
    spare = [step for step in steps if step not in (newest, best)]
    for step in spare[: max(len(steps) - limit, 0)] if limit else []:
        output.remove(f"checkpoint-{step}/*")


def _write_state(checkpoint: Path, shards: dict[str, Tensor], unsharded: dict[str, Any]) -> None:
    """Write this rank's shards, and whatever else its optimizers keep."""
    folder, tensors = checkpoint / STATE / f"rank-{rank()}", dict(shards)
    folder.mkdir(parents=True)
    (folder / _UNSHARDED).write_text(json.dumps(_as_json(unsharded, tensors)))
    # Every rank opens every file to resume, so they are made four times as large as a model's.
    writer = TensorWriter(folder, 4 * sum(tensor.nbytes for tensor in tensors.values()))
    writer.add_all(tensors.items())
    writer.close()


def read_state(checkpoint: Path) -> SavedState:
    manifest = read_manifest(checkpoint)
    if migrated := migration.read_state(checkpoint / STATE, manifest):
        return migrated
    pieces, unsharded = defaultdict(list), dict[str, Any]()
    for folder in (checkpoint / STATE / f"rank-{number}" for number in range(manifest["ranks"])):
        files = TensorFiles(folder)
        for name, shape in files.shapes.items():
            pieces[name].append(Piece(shape, partial(files.read, name)))
        unsharded |= json.loads((folder / _UNSHARDED).read_text(), object_hook=partial(_from_json, files))
    return SavedState(dict(pieces), unsharded)


def _as_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Turn an optimizer's state into JSON that keeps its types. Its tensors are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := f"unsharded.{len(tensors)}"] = value.detach()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[_as_json(part, tensors) for part in item] for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_as_json(item, tensors) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, int | float | str | None):
        return value
    fix = "Keep tensors, numbers and text there, in lists, tuples and dicts."
    raise UserError(f"An optimizer's state holds a {type(value).__name__}, which a checkpoint cannot hold. {fix}")


def _from_json(files: TensorFiles, tagged: dict[str, Any]) -> Any:
    [(kind, content)] = tagged.items()
    readers: dict[str, Any] = {"tensor": files.read, "dict": dict, "tuple": tuple, "dtype": partial(getattr, torch)}
    return readers[kind](content)

"""What a checkpoint folder holds, whether it is whole, and reading one tensor from it without any other rank."""

import re
import warnings
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from .errors import UserError
from .folders import read_json

MANIFEST = "checkpoint.json"
STATE = "state"  # a torch distributed checkpoint with `model.<name>` and `optimizer.<name>.<moment>`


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


class StateFiles(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / STATE)
        self.index = cache(super().read_metadata)  # torch would parse it again for every tensor

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.index()

    def names(self) -> set[str]:
        return {key.removeprefix("model.") for key in self.index().state_dict_metadata if key.startswith("model.")}

    def read(self, name: str) -> Tensor:
        entry: Any = self.index().state_dict_metadata[f"model.{name}"]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # that this process reads alone, as it should
            dcp.load({f"model.{name}": tensor}, storage_reader=self, no_dist=True)
        return tensor

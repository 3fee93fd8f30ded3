"""Folders of safetensors files, read and written one tensor at a time."""

import errno
import json
import math
import os
import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..quant.formats import Shape
from ..system.errors import UserError, first_line
from ..system.files import sync

INDEX, _WEIGHTS_PER_OPENING = "model.safetensors.index.json", 16 << 20


class TensorFiles:
    """Opening checks every file's header and size. A tensor is mapped, so only the rows that are used are read."""

    def __init__(self, folder: Path | str) -> None:
        self.folder, self.metadata = Path(folder), list[dict[str, str]]()
        self._files: dict[str, Path] = {}
        self._open: dict[Path, Any] = {}
        self._weights_read = 0  # from the files that are open
        self.shapes: dict[str, Shape] = {}
        self.in_fp8: list[str] = []
        for path in weight_files(self.folder):
            file = _map(path)
            if isinstance(file, dict):
                shapes = {name: tuple(tensor.shape) for name, tensor in file.items()}
            else:
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
                self.in_fp8 += [name for name in shapes if file.get_slice(name).get_dtype().startswith("F8")]
                self.metadata.append(file.metadata())
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)
        self.names = self.shapes.keys()

    def read(self, name: str) -> Tensor:
        if not (path := self._files.get(name)):
            raise UserError(f"{self.folder} has no tensor {name}. Copy the folder again, whole.")
        file = self._open[path] = self._open.get(path) or _map(path)
        self._weights_read += math.prod(self.shapes[name])
        # Opening a file parses its whole header, but an open one keeps every page that was read.
        if self._weights_read > _WEIGHTS_PER_OPENING:
            self._open, self._weights_read = {}, 0
        return file[name] if isinstance(file, dict) else file.get_tensor(name)


def _map(path: Path) -> Any:
    try:
        if path.suffix == ".bin":
            return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return safe_open(path, "pt")
    except (SafetensorError, OSError, RuntimeError, EOFError, MemoryError, pickle.UnpicklingError) as error:
        problem, fix = "is missing, torn or damaged", "Copy or download it again."
        if isinstance(error, pickle.UnpicklingError):
            problem, fix = "is damaged, or holds code", "Use a copy of the model in safetensors."
        elif isinstance(error, MemoryError) or re.search(r"unable to mmap|os error (12|19)\)", str(error)):
            problem = "cannot be mapped into memory"
            fix = "Raise the limit on virtual memory (ulimit -v), or copy it to a file system that can map files."
        elif os.path.exists(path) and not os.access(path, os.R_OK):
            problem, fix = "may not be read", "Check its permissions."
        raise UserError(f"{path} {problem} ({first_line(error):.200}). {fix}") from None


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / INDEX).exists():
        try:
            names = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
            return [folder / name for name in sorted(names)]
        except (ValueError, KeyError):
            raise UserError(f"{folder / INDEX} is damaged. Copy or download it again.") from None
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file, which appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.partial")  # jobs may share a cache
    draft.touch()
    mode = draft.stat().st_mode  # safetensors would leave the file readable by its owner alone
    try:
        save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, draft, metadata or {"format": "pt"})
    except SafetensorError as error:
        draft.unlink(missing_ok=True)
        number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(number, os.strerror(number), str(path)) from None
    draft.chmod(mode)
    sync(draft).replace(path)


class TensorWriter:
    """Writes model.safetensors, or numbered files and their index, holding one small file's tensors at most."""

    def __init__(self, folder: Path, total_bytes: int) -> None:
        self.folder, self.file_bytes = folder, min(max(total_bytes // 32, 128 << 20), 1 << 30)
        self.waiting: dict[str, Tensor] = {}
        self.waiting_bytes = self.total_bytes = 0
        self.files: list[list[str]] = []

    def add(self, name: str, tensor: Tensor) -> None:
        if self.waiting_bytes + tensor.nbytes > self.file_bytes:
            self._flush()
        self.waiting_bytes += tensor.nbytes
        self.total_bytes += tensor.nbytes
        if tensor.nbytes > self.file_bytes:
            self.waiting[name] = tensor
            self._flush()
        else:  # copied, because safetensors refuses views of one storage, as the experts of a layer are
            self.waiting[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def add_all(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            self.add(name, tensor)

    def _flush(self) -> None:
        if self.waiting:
            self.files.append(list(self.waiting))
            write_file(self.folder / f"model-{len(self.files):05}.safetensors", self.waiting)
            self.waiting, self.waiting_bytes = {}, 0

    def close(self) -> None:
        self._flush()
        count = len(self.files)
        index: dict[str, str] = {}
        for number, names in enumerate(self.files, start=1):
            file = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self.folder / f"model-{number:05}.safetensors").replace(self.folder / file)
            index |= dict.fromkeys(names, file)
        if count > 1:
            contents = {"metadata": {"total_size": self.total_bytes}, "weight_map": index}
            (self.folder / INDEX).write_text(json.dumps(contents, indent=2))

"""Folders of safetensors files, read and written one tensor at a time."""

import errno
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .errors import UserError

_INDEX = "model.safetensors.index.json"


class TensorFiles:
    """Opening checks every file's header and size. A tensor is mapped, so only the rows that are used are read."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in _weight_files(self.folder):
            try:
                shapes = _shapes_in(file)
            except (SafetensorError, OSError, RuntimeError, EOFError) as error:
                raise UserError(f"{file} is missing, torn or damaged ({error}). Copy or download it again.") from None
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)
        self.names = self.shapes.keys()

    def read(self, name: str) -> Tensor:
        if name not in self._files:
            raise UserError(f"{self.folder} has no tensor {name}. Copy the folder again, whole.")
        if self._files[name].suffix == ".bin":
            return _load_pickled(self._files[name])[name]
        # Opened anew each time, since an open file keeps every page that was read in this process's memory.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / _INDEX).exists():
        try:
            return [
                folder / name for name in sorted(set(json.loads((folder / _INDEX).read_text())["weight_map"].values()))
            ]
        except (ValueError, KeyError):
            raise UserError(f"{folder / _INDEX} is damaged. Copy or download it again.") from None
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix == ".bin":
        return {name: tuple(tensor.shape) for name, tensor in _load_pickled(path).items()}
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def _load_pickled(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata()


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.touch()
    mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone
    try:
        save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, partial, metadata or {"format": "pt"})
    except SafetensorError as error:
        partial.unlink(missing_ok=True)
        number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(number, os.strerror(number), str(path)) from None
    partial.chmod(mode)
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


class TensorWriter:
    """Writes model.safetensors, or numbered files and their index, holding one small file's tensors at most."""

    def __init__(self, folder: Path, total_bytes: int) -> None:
        self.folder, self.file_bytes = folder, max(total_bytes // 32, 128 << 20)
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
            (self.folder / _INDEX).write_text(json.dumps(contents, indent=2))


def write_tensors(folder: Path | str, items: Iterable[tuple[str, Tensor]], total_bytes: int) -> None:
    writer = TensorWriter(Path(folder), total_bytes)
    for name, tensor in items:
        writer.add(name, tensor)
        del tensor  # before the next one is made
    writer.close()

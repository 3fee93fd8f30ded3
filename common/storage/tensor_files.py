"""Folders of safetensors files, read and written one tensor at a time, under their names on disk or in memory.

The two differ: experts are one 3-D parameter in memory and many tensors on disk, and older files have older names.
transformers' own conversion tables translate.
"""

import copy
import errno
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ..quant.formats import Shape
from ..system.errors import UserError
from ..system.files import sync

_INDEX, _WEIGHTS_PER_OPENING = "model.safetensors.index.json", 16 << 20
_load_pickled = partial(torch.load, map_location="cpu", mmap=True, weights_only=True)


class TensorFiles:
    """Opening checks every file's header and size. A tensor is mapped, so only the rows that are used are read."""

    def __init__(self, folder: Path | str) -> None:
        self.folder, self.metadata = Path(folder), list[dict[str, str]]()
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        for path in _weight_files(self.folder):
            try:
                if path.suffix == ".bin":
                    shapes = {name: tuple(tensor.shape) for name, tensor in _load_pickled(path).items()}
                else:
                    with safe_open(path, "pt") as file:
                        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
                        self.metadata.append(file.metadata())
            except (SafetensorError, OSError, RuntimeError, EOFError) as error:
                raise UserError(f"{path} is missing, torn or damaged ({error}). Copy or download it again.") from None
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)
        self.names = self.shapes.keys()

    def read(self, name: str) -> Tensor:
        return next(self.read_each([name]))

    def read_each(self, names: Iterable[str]) -> Iterator[Tensor]:
        """Opening a file parses its whole header, but an open one keeps every page that was read. Hence a limit."""
        opened, size = None, 0
        for name in names:
            if not (path := self._files.get(name)):
                raise UserError(f"{self.folder} has no tensor {name}. Copy the folder again, whole.")
            if path != opened or size > _WEIGHTS_PER_OPENING:
                read = _load_pickled(path).__getitem__ if path.suffix == ".bin" else safe_open(path, "pt").get_tensor
                opened, size = path, 0
            size += math.prod(self.shapes[name])
            yield read(name)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / _INDEX).exists():
        try:
            names = set(json.loads((folder / _INDEX).read_text())["weight_map"].values())
            return [folder / name for name in sorted(names)]
        except (ValueError, KeyError):
            raise UserError(f"{folder / _INDEX} is damaged. Copy or download it again.") from None
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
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


def memory_reader(model: Any, files: TensorFiles, packed: set[str]) -> Callable[[str], Tensor]:
    """A function that reads any of the model's tensors by its name in memory. It checks first that all are there."""
    expected = model.state_dict(keep_vars=True)
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    pieces: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for key in sorted(files.names, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        pieces[name].append((key, pattern))

    # Where each tensor comes from. A converter may split one tensor into several, and a tied one is saved once.
    origin = {name: name for name in pieces}
    for name, [(_, pattern), *_] in pieces.items():
        targets = by_pattern[pattern].target_patterns if pattern else []
        origin |= {name.replace(targets[0], target): name for target in targets[1:]}
    twins = {id(expected[name]): name for name in origin if name in expected}

    def resolve(name: str) -> str:
        return name if name in origin else twins.get(id(expected[name]), name)

    for name, tensor in expected.items():
        if resolve(name) not in origin:
            raise UserError(f"{files.folder} has no weights for {name}. Copy or download the model again, whole.")
        key, pattern = pieces[origin[resolve(name)]][0]
        if pattern is None and name not in packed and files.shapes[key] != tensor.shape:
            problem = f"has shape {list(files.shapes[key])}, but config.json asks for {list(tensor.shape)}."
            raise UserError(f"{key} in {files.folder} {problem} Use the config.json that belongs to these weights.")

    def read(name: str) -> Tensor:
        name = resolve(name)
        key, pattern = (parts := pieces[origin[name]])[0]
        if pattern is None:
            return files.read(key)
        converter = copy.deepcopy(by_pattern[pattern])
        for (key, pattern), piece in zip(parts, files.read_each(key for key, _ in parts), strict=True):
            converter.add_tensor(origin[name], key, pattern, piece)
        tensor = converter.convert(origin[name], model=model, config=model.config)[name]
        return tensor[0] if isinstance(tensor, list) else tensor

    return read


def to_disk(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors under the names, and in the pieces, that `save_pretrained` would give them."""
    return loading.revert_weight_conversion(model, tensors)

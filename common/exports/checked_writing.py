"""Write an export one tensor at a time, with codes as bytes, and read it all back."""

import math
import zlib
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quant.formats import Spec
from ..quant.packing import pack, stored_bytes, to_fields
from ..storage.tensor_files import TensorFiles, TensorWriter
from ..system.errors import UserError
from ..system.files import read_json, write_json
from ..system.ranks import progress_bar, stop_alone_if_requested
from .coded_model import CodedMatrix, CodedModel, Items

Parts = dict[str, Tensor]  # the tensors that store one layer, by the last word of their names
Encode = Callable[[str, CodedMatrix], Parts]
Decode = Callable[[str, Parts], Tensor]


def each_tensor(model: CodedModel) -> Items:
    with progress_bar("Exporting", len(model.shapes)) as bar:
        for item in model.items():
            stop_alone_if_requested()
            yield item
            del item  # or two tensors would be alive while the next is read
            bar.update()


def bytes_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def value_checksum(values: Tensor) -> int:
    return bytes_checksum(values.float() + 0.0)  # -0.0 + 0.0 is 0.0, and formats differ in which zero they keep


def require_match(name: str, matches: bool) -> None:
    if not matches:
        raise UserError(f"{name} reads back differently from the stage's, so nothing was exported. Check the disk.")


def write_checked(
    model: CodedModel,
    folder: Path,
    items: Items,
    encode: Encode | None = None,
    decode: Decode | None = None,
    joint: str = ".",
) -> None:
    """Write a transformers folder. `decode` must turn what `encode` stored back into code x scale, exactly."""
    checksums: dict[str, int] = {}
    layers: dict[str, tuple[list[str], int]] = {}
    bits = {f"{name}.weight": spec.grid.bits for name, (spec, _) in model.schemes.items() if spec and encode}
    sizes = (math.prod(shape) * bits.get(name, 8 * model.dtype.itemsize) for name, shape in model.shapes.items())
    writer = TensorWriter(folder, sum(sizes) // 8)

    def write(name: str, item: Tensor | CodedMatrix) -> None:
        if isinstance(item, Tensor):
            checksums[name] = bytes_checksum(item)
            return writer.add(name, item)
        assert encode
        parts = encode(layer := name.removesuffix(".weight"), item)
        if item.spec:
            layers[layer] = list(parts), value_checksum(item.values())
        for word, part in parts.items():
            write(f"{layer}{joint}{word}", part)

    model.save_config_and_tokenizer(folder)
    for name, item in chain(items, model.source.weights.each_unchanged()):
        write(name, item)
        del item  # before the next one is read
    writer.close()
    files = TensorFiles(folder)
    for name, expected in checksums.items():
        require_match(name, bytes_checksum(files.read(name)) == expected)
    for layer, (words, expected) in layers.items():
        assert decode
        stop_alone_if_requested()
        stored = {word: files.read(f"{layer}{joint}{word}") for word in words}
        require_match(layer, value_checksum(decode(layer, stored)) == expected)


def add_quantization_config(folder: Path, value: dict[str, Any], key: str = "quantization_config") -> None:
    path = folder / "config.json"
    write_json(path, read_json(path) | {key: value})


def float_codes(coded: CodedMatrix, spec: Spec) -> Tensor:
    """Return FP8 codes as torch's type, or FP4 codes two to a byte, with the even column in the low half."""
    fields = to_fields(coded.codes, spec)
    return fields.view(torch.float8_e4m3fn) if spec.grid.bits == 8 else pack(fields, 4).view(torch.uint8)


def exponent_bytes(scale: Tensor) -> Tensor:
    """Return the exponent field of each MX scale's float32. The scale is a power of two, so that is all of it."""
    return (scale.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def folder_bytes(model: CodedModel) -> int:
    """Return the bytes of safetensors that `write_checked` will write, with room for each tensor's line in a header."""
    total = sum(math.prod(shape) * model.dtype.itemsize for shape in model.unchanged.values())
    for name, shape in model.shapes.items():
        layer = model.layers.get(name.removesuffix(".weight"))
        total += stored_bytes(layer.shape if layer else shape, layer and layer.weight, model.dtype)
    if model.has_adapter:
        total += model.plan.adapter_size(model.source.layer_infos) * model.dtype.itemsize
        total += sum(2 * (len(name) + 150) for name in model.source.layer_infos if model.plan.has_adapter(name))
    lines = {*model.unchanged, *model.shapes}
    return total + sum((len(n) + 100) * (5 if n.removesuffix(".weight") in model.layers else 1) for n in lines)

"""--format bf16: an ordinary transformers model of the quantized values, code x scale, in the chain's dtype."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from .advice import lost_rounding, vllm_commands
from .checked_writing import each_tensor, write_checked
from .coded_model import CodedMatrix, CodedModel


def check(model: CodedModel) -> list[str]:
    return lost_rounding(model, "bf16")


def write(model: CodedModel, folder: Path) -> None:
    write_checked(model, folder, weights(model))


def weights(model: CodedModel) -> Iterator[tuple[str, Tensor]]:
    for name, item in each_tensor(model):
        layer = name.removesuffix(".weight")
        if isinstance(item, CodedMatrix):
            item = model.on_disk(layer, item.values().to(model.dtype))
        if model.has_adapter and (delta := model.adapter_delta(name)) is not None:
            item = (item + model.on_disk(layer, delta)).to(model.dtype)
        yield name, item
        del item


def commands(model: CodedModel, folder: str) -> list[str]:
    return vllm_commands(model, folder, packed=False)

"""--format bf16: an ordinary transformers model of the quantized values, code x scale, in the chain's dtype."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from ..served import Coded, Served
from . import shared


def check(served: Served) -> list[str]:
    return shared.lost_rounding(served, "bf16")


def write(served: Served, folder: Path) -> None:
    shared.write_checked(served, folder, weights(served))


def weights(served: Served) -> Iterator[tuple[str, Tensor]]:
    for name, item in shared.each_tensor(served):
        layer = name.removesuffix(".weight")
        if isinstance(item, Coded):
            item = shared.on_disk(served, layer, item.values().to(served.dtype))
        if served.has_adapter and (delta := served.adapter_delta(name)) is not None:
            item = (item + shared.on_disk(served, layer, delta)).to(served.dtype)
        yield name, item
        del item


def commands(served: Served, folder: str) -> list[str]:
    return shared.vllm_commands(served, folder, packed=False)

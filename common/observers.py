"""What calibration learns about a layer's inputs, summed over batches and ranks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .process import device, together
from .projection import Projection
from .sweep import Sweep


class InputStatistics:
    """Per expert, where a layer has experts.

    Sums are float64, so that their order, and with it the number of ranks, does not show in the float32 result.
    """

    def __init__(self, weight_shape: tuple[int, ...], with_hessian: bool) -> None:
        *experts, _, width = weight_shape

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(*experts, *shape, dtype=torch.float64, device=device())

        self.count, self.largest, self.magnitudes, self.squares = zeros(1), zeros(width), zeros(width), zeros(width)
        self.hessian = zeros(width, width) if with_hessian else None

    def add(self, x: Tensor, counts: list[int] | None = None) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        for expert, part in enumerate(rows.split(counts)) if counts else [(..., rows)]:
            if len(part):
                magnitude = part.abs()
                self.count[expert] += len(part)
                self.largest[expert] = torch.maximum(self.largest[expert], magnitude.amax(0))
                self.magnitudes[expert] += magnitude.sum(0)
                self.squares[expert] += part.square().sum(0)
                if self.hessian is not None:
                    self.hessian[expert] += _gram(part, x.dtype)

    def combine_ranks(self) -> None:
        dist.all_reduce(self.largest, dist.ReduceOp.MAX)
        for name in ("count", "largest", "magnitudes", "squares", "hessian"):
            if (total := getattr(self, name)) is not None:
                if name != "largest":
                    dist.all_reduce(total)
                setattr(self, name, total.float())

    def importance(self) -> Tensor:
        """The Hessian's diagonal, relative to its mean. A dead input keeps a little, as damping would give it."""
        mean = self.squares.mean(-1, keepdim=True)
        return self.squares / mean.where(mean > 0, 1) + 0.01


def _gram(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """rows.T @ rows. Numbers that came from bfloat16 lose nothing in the faster kinds of float32 product."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium" if dtype == torch.bfloat16 else before)
    try:
        return rows.T @ rows
    finally:
        torch.set_float32_matmul_precision(before)


def group_by_input(sweep: Sweep, layers: dict[str, Projection]) -> list[list[str]]:
    """Layers that are handed the very same tensor, as q, k and v are. They share one Hessian.

    The groups are in the order of their calls.
    """
    inputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given[0]})))
        sweep.run(0)
    groups: dict[int, list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault(id(inputs.get(layer, layer)), []).append(name)
    turn = {layer: index for index, layer in enumerate(inputs)}
    return sorted(groups.values(), key=lambda names: turn.get(layers[names[0]], len(turn)))


def observe(
    sweep: Sweep,
    groups: list[dict[str, Projection]],
    with_hessian: bool,
    attention: list[str],
    make_passes: Callable[[], None] | None = None,
) -> tuple[list[InputStatistics], Tensor]:
    """Each group's input, and the largest key and value [modules, 2] of these attention modules.

    The passes are those of `make_passes`, or else one through the block for each batch.
    """
    leaders = [next(iter(group.values())) for group in groups]
    statistics = [InputStatistics(layer.shape, with_hessian) for layer in leaders]
    largest = torch.zeros(len(attention), 2, device=device())

    def watch_input(seen: InputStatistics, _layer: nn.Module, given: tuple) -> None:
        if given[0].is_floating_point():  # an embedding is given ids
            seen.add(*given)

    def watch_kv(index: int, _module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        largest[index] = torch.maximum(largest[index], torch.stack([key.abs().max(), value.abs().max()]))
        return key, value

    with ExitStack() as hooks:
        for layer, seen in zip(leaders, statistics, strict=True):
            hooks.enter_context(layer.register_forward_pre_hook(partial(watch_input, seen)))
        for index, name in enumerate(attention):
            module: Any = sweep.model.get_submodule(name)
            hooks.callback(setattr, module, "quantize_kv", module.quantize_kv)
            module.quantize_kv = partial(watch_kv, index)
        if groups or attention or make_passes:
            together(make_passes or sweep.run_all)
    for seen in statistics:
        seen.combine_ranks()
    if attention:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    return statistics, largest

"""Measure an optimizer's steps in cells, the distance between two codes' values.

Calibration chooses a layer's codes together, so that their errors cancel, and leaves each weight as far from its cell's
edge as crossing it would cost. Steps of a small share of a cell then change the codes that cost least, and only for a
lasting gradient. Weights keep their places in the cells when a scale moves. Adam's steps do not depend on the size of
the loss, and so neither does any of this.
"""

import math
import statistics
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..model.language_model import LanguageModel
from ..quant.plan import Plan, Reader
from ..quant.quantizers import dequantize, learned_scale, weight_codes
from ..system.compiling import run_fused
from ..system.device import device
from ..system.shards import local, whole

_PULL_TO_CENTRE = 0.9  # all the way, a zero code's weight would look pruned
_CELLS_A_STEP = 0.0032  # for a weight, and for a scale's outermost code
_STEPS_OF_A_LONG_RUN = 1024


def weight_rate_in_cells(steps: int) -> float:
    """A short run has no time to take back the changes that its first noisy steps make."""
    return _CELLS_A_STEP * min(math.sqrt(steps / _STEPS_OF_A_LONG_RUN), 1)


def typical_cell(model: LanguageModel) -> float:
    """The median over the quantized layers, in the weights' units. Every rank must ask."""
    cells = [
        float(model.read(f"{name}.scale").float().abs().mean()) * (grid.highest - grid.lowest) / (2**grid.bits - 1)
        for name, grid in ((name, spec.grid) for name, spec in model.plan.weights.items())
    ]
    return statistics.median(cells)


def scale_rate_in_cells(plan: Plan) -> float | None:
    """The rate for the scales' logarithms that suits the commonest grid. None unless all are integers that ride."""
    specs = [spec for spec in plan.weights.values() if spec.grid.learns_scales]
    if not specs or plan.adapter or not all(s.grid.mantissa_bits is None and s.scales_within_rows for s in specs):
        return None
    return _CELLS_A_STEP / 2 ** (statistics.mode(spec.grid.bits for spec in specs) - 1)


def away_from_edges(read: Reader, plan: Plan) -> Reader:
    """The same codes, from weights near their cells' centres. For those whose places say nothing of a change's cost."""

    def read_pulled(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        weight = read(name)
        if key != "weight" or not (spec := plan.weights.get(layer)):
            return weight
        weight, scale = weight.to(device()), read(f"{layer}.scale").to(device())
        zero_point = None if spec.symmetric else read(f"{layer}.zero_point").to(device())
        centres = dequantize(weight_codes(weight, spec, scale, zero_point), spec, scale, zero_point)
        return weight.float().lerp(centres, _PULL_TO_CENTRE).to(weight.dtype)

    return read_pulled


def with_scattered_scales(read: Reader, plan: Plan) -> Reader:
    """The same served scales, from learned factors that lie anywhere in the range that rounds to them.

    A bfloat16 scale is ten small steps from the next. From the same place, none would move for a while, and then all at
    once, too far. Scattered, each step moves a share of them.
    """

    def read_scattered(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        if key != "log_scale":
            return read(name)
        scale, generator = read(f"{layer}.scale"), torch.Generator().manual_seed(zlib.crc32(name.encode()))
        reach = torch.finfo(scale.dtype).eps / 4 / scale.float().frexp().mantissa  # half the way to the next value
        logs = (reach * (2 * torch.rand(scale.shape, generator=generator) - 1)).to(scale.dtype)
        return logs.where(learned_scale(scale, logs, plan.weights[layer]) == scale, 0)

    return read_scattered


class RidingScales:
    """Moves weights along with their scale, so that learning the scale resizes the values and keeps the codes.

    It covers scales that are sharded as their weight's rows are. Others, and those of frozen weights, move alone.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.layers: list[tuple] = []
        for name, layer in model.layers.items():
            if layer.spec and layer.spec.scales_within_rows and f"{name}.log_scale" in model.tensors:
                weight, scale, log_scale = (model.tensors[f"{name}.{key}"] for key in ("weight", "scale", "log_scale"))
                outer = model.tensors.get(f"{name}.global_scale")
                if outer is not None:  # one for each expert, or one for all rows
                    outer = local(outer) if outer.ndim == 3 else whole(outer).to(local(scale).device)
                if weight.requires_grad and local(weight).numel():
                    self.layers.append((layer.spec, weight, local(scale), log_scale, outer))

    @torch.no_grad()
    def complete_gradients(self) -> None:
        """Add what a scale does to the loss through the weights that it carries."""
        for _, weight, scale, log_scale, _ in self.layers:
            if weight.grad is not None and log_scale.grad is not None:
                runs = (local(tensor).view(scale.numel(), -1) for tensor in (weight, weight.grad))
                local(log_scale.grad).add_(run_fused(_dot, *runs).view(scale.shape))

    @contextmanager
    def carrying_weights(self) -> Iterator[None]:
        """Around a step, even one that the loop is left from."""
        before = self._served_scales()
        try:
            yield
        finally:
            for (_, weight, *_), old, new in zip(self.layers, before, self._served_scales(), strict=True):
                local(weight).view(old.numel(), -1).mul_((new / old).view(-1, 1))

    def _served_scales(self) -> list[Tensor]:
        return [learned_scale(s, local(log).to(s.dtype), spec, outer) for spec, _, s, log, outer in self.layers]


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(-1)

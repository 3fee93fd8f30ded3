"""What it takes to learn scales (LSQ) without changing codes by accident.

Calibration chooses a layer's codes together, so that their errors cancel. A code that changes by chance adds a whole
quantization step of error. In plain LSQ every update of a scale moves weights across rounding boundaries. Here the
weights are rescaled with their scale, so that only the weights' own updates change codes.

That adds the sum of w * dL/dw to a log-scale's gradient, which cancels LSQ's `- x / scale` term, whatever the gradient
estimator. What is left is the true gradient at fixed codes: the group's sum of code * scale * dL/d(code * scale). Plain
LSQ remains where the weights are frozen, as under LoRA, and for scales per tensor or block.
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.language_model import LanguageModel
from ..quant.formats import Spec
from ..quant.plan import Plan, Reader
from ..quant.quantizers import learned_scale
from ..system.compiling import run_fused
from ..system.shards import local, whole


class _Layer(NamedTuple):
    weight: Tensor  # sharded, [..., N, K]
    log_scale: Tensor  # sharded, [..., N, groups]
    scale: Tensor  # this rank's shard
    global_scale: Tensor | None  # expanded to that shard's shape


class WeightRescaler:
    """Multiplies each group of weights by whatever its scale was multiplied by, which keeps `weight / scale`.

    It covers scales that are sharded as their weight's rows are. Others, and those of frozen weights, move alone.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.by_spec: dict[Spec, list[_Layer]] = {}
        for name, layer in model.layers.items():
            if not (layer.spec and layer.spec.scales_within_rows and f"{name}.log_scale" in model.tensors):
                continue
            weight = model.tensors[f"{name}.weight"]
            scale = local(model.tensors[f"{name}.scale"])
            global_scale = model.tensors.get(f"{name}.global_scale")
            if global_scale is not None:  # there is one for each expert, or else one for all rows
                global_scale = local(global_scale) if global_scale.ndim == 3 else whole(global_scale).to(scale.device)
                global_scale = global_scale.expand_as(scale).contiguous()
            if weight.requires_grad and local(weight).numel():
                found = _Layer(weight, model.tensors[f"{name}.log_scale"], scale, global_scale)
                self.by_spec.setdefault(layer.spec, []).append(found)

    @torch.no_grad()
    def complete_gradients(self) -> None:
        """Add to each scale's gradient what it does to the loss through the weights that move with it.

        Raising log_scale by t multiplies a weight w by exp(t), so that adds the group's sum of w * dL/dw.
        """
        for layer in chain(*self.by_spec.values()):
            if layer.weight.grad is None or layer.log_scale.grad is None:
                continue
            weights = local(layer.weight).view(layer.scale.numel(), -1)  # [groups, group_size]
            gradients = local(layer.weight.grad).view(weights.shape)
            local(layer.log_scale.grad).add_(run_fused(_dot, weights, gradients).view(layer.scale.shape))

    @contextmanager
    def following_scales(self) -> Iterator[None]:
        """Rescale the weights at the end of this block, even if the script leaves its loop from within it."""
        before = {spec: _rounded_scales(spec, layers) for spec, layers in self.by_spec.items()}
        try:
            yield
        finally:
            for spec, layers in self.by_spec.items():
                ratios = _rounded_scales(spec, layers).float() / before[spec]
                for layer, ratio in zip(layers, ratios.split([each.scale.numel() for each in layers]), strict=True):
                    local(layer.weight).view(len(ratio), -1).mul_(ratio[:, None])


def _rounded_scales(spec: Spec, layers: list[_Layer]) -> Tensor:
    """Return the scales that the forward pass uses, as one vector. Layer by layer, a GPU would wait for launches."""

    def joined(tensors: Iterable[Any]) -> Tensor:
        return torch.cat([local(tensor).flatten() for tensor in tensors])

    scales = joined(layer.scale for layer in layers)
    log_scales = joined(layer.log_scale for layer in layers).to(scales.dtype)
    global_scales = None if layers[0].global_scale is None else joined(layer.global_scale for layer in layers)
    return run_fused(learned_scale, scales, log_scales, spec, global_scales).to(scales.dtype)


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(-1)


def with_dithered_scales(read: Reader, plan: Plan) -> Reader:
    """Start each `log_scale` at a random place in the range that still rounds to the calibrated scale.

    It takes about ten updates to move a scale to the next bfloat16 value. If all began at 0, none would move for a
    while, and then all would move at once, too far. Dithered, each update moves a share of them.
    """

    def read_dithered(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        if key != "log_scale":
            return read(name)
        scale = read(f"{layer}.scale")
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        reach = torch.finfo(scale.dtype).eps / 4 / scale.float().frexp().mantissa  # half the way to the next value
        log_scale = (reach * (2 * torch.rand(scale.shape, generator=generator) - 1)).to(scale.dtype)
        return log_scale.where(learned_scale(scale, log_scale, plan.weights[layer]) == scale, 0)

    return read_dithered

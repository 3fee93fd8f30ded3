"""SmoothQuant (Xiao et al.) and AWQ (Lin et al.): divide a layer's input by factors, and multiply its columns by them.

The division is folded into whatever produces that input, so the export needs nothing extra. That producer is found
by trying, not from a table of architectures: a fold is right if it leaves every output of the block as it was.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..model.projection import Projection
from ..quant.quantizers import quantize_weight
from ..quant.solvers import find_scales
from ..system.device import device
from ..system.ranks import on_main
from .sweep import Group, InputStatistics, Sweep, observe


class Producer(NamedTuple):
    name: str  # a norm, or a projection whose last rows give the input
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight


def smooth(sweep: Sweep, groups: list[Group], strength: float | None) -> list[str]:
    """By SmoothQuant, or without a `strength` by AWQ. Returns the layers whose input has no producer to fold into."""
    groups = [group for group in groups if any(layer.spec or layer.input_spec for layer in group.values())]
    statistics, _ = observe(sweep, groups, strength is None, attention=[])

    def choose(layers: list[Projection], seen: InputStatistics) -> tuple[Producer, Tensor] | None:
        if not (producer := find_producer(sweep, layers)):
            return None
        if strength is None:
            return producer, awq_factors(layers, seen).cpu()
        columns = torch.stack([layer.weight.abs().amax(-2) for layer in layers]).amax(0).float()
        return producer, _centred(seen.largest**strength / columns ** (1 - strength)).cpu()

    left: list[str] = []
    for group, seen in zip(groups, statistics, strict=True):
        if chosen := on_main(partial(choose, list(group.values()), seen)):
            fold(sweep.blocks[sweep.index], chosen[0], list(group.values()), chosen[1].to(device()))
        else:
            left += group
    return left


def awq_factors(layers: list[Projection], seen: InputStatistics) -> Tensor:
    """The power of the inputs' mean magnitudes that leaves the least error in the outputs after rounding."""
    assert seen.hessian is not None
    best, least = torch.ones_like(seen.magnitudes), torch.full_like(seen.count, torch.inf)
    for power in torch.arange(0, 1, 0.1).tolist():
        factors, error = _centred(seen.magnitudes**power), torch.zeros_like(least)
        for layer in layers:
            if layer.spec:
                scaled = (layer.weight * factors[..., None, :]).to(layer.dtype)
                rounded = quantize_weight(scaled, layer.spec, *find_scales(scaled, layer.spec, None)[:2])
                change = rounded / factors[..., None, :] - layer.weight
                error += (change @ seen.hessian * change).sum((-2, -1))[..., None]
        best, least = torch.where(error < least, factors, best), torch.minimum(error, least)
    return best


def _centred(factors: Tensor) -> Tensor:
    """Around 1, and bounded. Dead inputs and columns, which give 0 or infinity, are left as they are."""
    logs = factors.log()
    alive = logs.isfinite()
    centre = logs.where(alive, 0).sum(-1, keepdim=True) / alive.sum(-1, keepdim=True).clamp(min=1)
    return (logs - centre).where(alive, 0).clamp(-7, 7).exp()


def fold(block: nn.Module, producer: Producer, layers: list[Projection], factors: Tensor) -> None:
    source, width = block.get_submodule(producer.name), factors.shape[-1]
    weight, bias = source.get_parameter("weight"), getattr(source, "bias", None)
    if isinstance(source, Projection):
        weight[..., -width:, :] /= factors[..., None]
    else:
        before = weight.float() + producer.offset
        weight.copy_(before / factors - producer.offset)
        factors = (before / (weight.float() + producer.offset)).nan_to_num(1, 1, 1)  # what the rounded norm really does
    if bias is not None:
        bias[-width:] /= factors
    for layer in layers:
        layer.weight *= factors[..., None, :]


def find_producer(sweep: Sweep, layers: list[Projection]) -> Producer | None:
    block = sweep.blocks[sweep.index]
    *experts, _, width = layers[0].shape
    trial = 2.0 ** (torch.arange(width, device=layers[0].weight.device) % 3 - 1).expand(*experts, width)
    before = _all_outputs(sweep)
    for producer in _candidates(block, layers):
        source = block.get_submodule(producer.name)
        touched = [p for module in (source, *layers) for p in module.parameters(recurse=False)]
        saved = [parameter.clone() for parameter in touched]
        fold(block, producer, layers, trial)
        after = _all_outputs(sweep)
        for parameter, value in zip(touched, saved, strict=True):
            parameter.copy_(value)
        pairs = [(after.get(module, was[:0]), was) for module, was in before.items() if module is not source]
        if all(now.shape == was.shape and (now - was).norm() <= 0.03 * was.norm() for now, was in pairs):
            return producer
    return None


def _candidates(block: nn.Module, layers: list[Projection]) -> Iterator[Producer]:
    *experts, _, width = layers[0].shape
    for name, module in block.named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(module, Projection):
            if module not in layers and list(module.shape[:-2]) == experts and module.shape[-2] >= width:
                yield Producer(name)
        elif isinstance(weight, Tensor) and weight.shape == (width,) and not experts:
            yield from (Producer(name, 0.0), Producer(name, 1.0))


def _all_outputs(sweep: Sweep) -> dict[nn.Module, Tensor]:
    """Of the block, and of every matrix product in it, since the residual stream can hide a wrong one."""
    block = sweep.blocks[sweep.index]
    products = [module for module in block.modules() if getattr(getattr(module, "weight", None), "ndim", 0) > 1]
    return {key: calls[-1][1].float() for key, calls in sweep.calls({m: m for m in (block, *products)}).items()}

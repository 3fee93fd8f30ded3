"""Smoothing: divide a layer's input by factors, and multiply its columns by them.

The division is folded into whatever produces that input, so the export needs nothing extra. That producer is found
by trying, not from a table of architectures: a fold is right if it leaves every output of the block as it was.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..model.projection import Projection
from ..quant.quantizers import quantize_weight
from ..quant.solvers import find_scales
from ..system.device import device
from ..system.ranks import on_main
from .sweep import Group, InputStatistics, Sweep

Factors = Callable[[list[Projection], InputStatistics], Tensor]
# How many times the median an input's largest value may be, by its bits. Coarser inputs hand more over to the weights.
_TOLERATED = {None: 6.0, 8: 2.0, 4: 0.5}
_MOST_BALANCING = 2  # an input that is quiet on this text may not be on another


class Producer(NamedTuple):
    name: str  # a norm, or a projection whose last rows give the input
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight


def smooth(sweep: Sweep, groups: list[Group], statistics: list[InputStatistics], choose: Factors) -> list[str]:
    """Returns the layers that wanted factors, and whose input has no producer to fold them into."""
    block, left = sweep.blocks[sweep.index], list[str]()

    def plan(layers: list[Projection], seen: InputStatistics) -> tuple[Producer | None, Tensor] | None:
        factors = choose(layers, seen)
        return None if (factors == 1).all() else (find_producer(sweep, layers), factors.cpu())

    for group, seen in zip(groups, statistics, strict=True):
        layers = list(group.values())
        if any(layer.spec or layer.input_spec for layer in layers) and (found := on_main(partial(plan, layers, seen))):
            if found[0]:
                fold(block, found[0], layers, found[1].to(device()))
            else:
                left += group
    return left


def balanced_factors(layers: list[Projection], seen: InputStatistics) -> Tensor:
    """Outliers first. Then a column whose weights are small or whose input is strong gets more of its scale's range."""
    factors, weights = _outlier_factors(layers, seen), [layer.weight for layer in layers if layer.spec]
    if not weights or layers[0].kind == "expert":  # each of those sees few tokens
        return factors
    columns = sum(F.normalize(weight.float(), dim=-1).square().sum(-2) for weight in weights) ** 0.5 * factors
    inputs = seen.squares.sqrt() / factors
    return factors * _centred(inputs**0.25 / columns**0.5).clamp(1 / _MOST_BALANCING, _MOST_BALANCING)


def _outlier_factors(layers: list[Projection], seen: InputStatistics) -> Tensor:
    """The weights take half of an outlier's excess, in logarithms.

    Even unquantized inputs gain: an attention sink's huge ones magnify their columns' rounding errors.
    """
    bits = min((layer.input_spec.grid.bits for layer in layers if layer.input_spec), default=None)
    median = seen.largest.sort(-1).values[..., seen.largest.shape[-1] // 2, None]
    excess = seen.largest / (median * _TOLERATED[bits and (8 if bits > 4 else 4)])
    return excess.nan_to_num(1, 1).clamp(1, 2**14).sqrt()


def smoothquant_factors(strength: float, layers: list[Projection], seen: InputStatistics) -> Tensor:
    """Xiao et al."""
    columns = torch.stack([layer.weight.abs().amax(-2) for layer in layers]).amax(0).float()
    return _centred(seen.largest**strength / columns ** (1 - strength))


def awq_factors(layers: list[Projection], seen: InputStatistics) -> Tensor:
    """Lin et al.: the power of the inputs' mean magnitudes that leaves the least error in the rounded outputs."""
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
    source: Any = block.get_submodule(producer.name)
    width = factors.shape[-1]
    weight, bias = source.weight, getattr(source, "bias", None)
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
    before, left_before = _all_outputs(sweep), _left_for_later(sweep)
    if layers[0] not in before:  # an expert that these tokens miss would not show that a fold is wrong
        return None
    for producer in _candidates(block, layers, list(before)):
        source = block.get_submodule(producer.name)
        touched = [p for module in (source, *layers) for p in module.state_dict(keep_vars=True).values()]
        saved = [parameter.clone() for parameter in touched]
        fold(block, producer, layers, trial)
        after = _all_outputs(sweep)
        for parameter, value in zip(touched, saved, strict=True):
            parameter.copy_(value)
        # Every matrix product too, since the residual stream can hide a wrong one.
        compared = [each for each in before if each is block or (each is not source and each.weight.ndim != 1)]
        pairs = [(after.get(module, before[module][:0]), before[module]) for module in compared]
        pairs += zip(_left_for_later(sweep), left_before, strict=True)
        if all(now.shape == was.shape and (now - was).norm() <= 0.03 * was.norm() for now, was in pairs):
            return producer
    return None


def _candidates(block: nn.Module, layers: list[Projection], called: list[Any]) -> Iterator[Producer]:
    """The latest first, since each costs a pass."""
    *experts, _, width = layers[0].shape
    names = {module: name for name, module in block.named_modules()}
    for module in reversed(list(takewhile(lambda each: each not in layers, called))):
        if isinstance(module, Projection):
            if list(module.shape[:-2]) == experts and module.shape[-2] >= width:
                yield Producer(names[module])
        elif module is not block and module.weight.shape == (width,) and not experts:
            yield from (Producer(names[module], 0.0), Producer(names[module], 1.0))


def _left_for_later(sweep: Sweep) -> list[Tensor]:
    return [each.float() for each in tree_leaves(sweep.left) if isinstance(each, Tensor)]


def _all_outputs(sweep: Sweep) -> dict[Any, Tensor]:
    """Of every module that has a weight, in the order of their calls, and of the block."""
    block = sweep.blocks[sweep.index]
    weighted = [module for module in block.modules() if isinstance(getattr(module, "weight", None), Tensor)]
    return {key: calls[-1][1].float() for key, calls in sweep.calls({m: m for m in (block, *weighted)}).items()}

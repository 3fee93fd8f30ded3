"""Smoothing, as in SmoothQuant and AWQ: divide a layer's input by factors [K], and multiply its columns by them.

The layer's output stays the same, but outliers move from the activations into the weights. The division is folded into
whatever produces that input, so an export needs nothing extra. We find that producer by trying, and not from a table of
architectures: a fold is right if it leaves every output of the block as it was.

Smoothing misleads pruning that is unstructured or goes by magnitude, so reconstruction leaves it out there.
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
from ..quant.quantizers import fake_quantize_weight
from ..quant.scale_search import find_scales
from ..system.device import device
from ..system.ranks import on_main
from .block_runner import BlockRunner
from .observers import ActivationStatistics, LayerGroup

ChooseFactors = Callable[[list[Projection], ActivationStatistics], Tensor]
_MAX_BALANCING = 2  # an input that is quiet on this text may not be on another


class Producer(NamedTuple):
    name: str  # a norm, or a projection whose last rows give the input
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight


def smooth(
    runner: BlockRunner, groups: list[LayerGroup], statistics: list[ActivationStatistics], choose: ChooseFactors
) -> list[str]:
    """Smooth each group that is quantized. Returns the layers whose input has no producer to fold the factors into."""
    block = runner.blocks[runner.index]
    not_smoothed: list[str] = []

    def decide(layers: list[Projection], observed: ActivationStatistics) -> tuple[Producer | None, Tensor] | None:
        factors = choose(layers, observed)
        if (factors == 1).all():
            return None
        return find_producer(runner, layers), factors.cpu()

    for group, observed in zip(groups, statistics, strict=True):
        layers = list(group.values())
        if not any(layer.spec or layer.input_spec for layer in layers):
            continue
        decision = on_main(partial(decide, layers, observed))
        if decision is None:
            continue
        producer, factors = decision
        if producer:
            fold(block, producer, layers, factors.to(device()))
        else:
            not_smoothed.extend(group)
    return not_smoothed


# Choosing the factors


def smoothquant_factors(strength: float, layers: list[Projection], statistics: ActivationStatistics) -> Tensor:
    """Return the factors of SmoothQuant (Xiao et al., 2022): max|x| ** alpha / max|w| ** (1 - alpha)."""
    column_absmax = torch.stack([layer.weight.abs().amax(-2) for layer in layers]).amax(0).float()
    return _centred(statistics.absmax**strength / column_absmax ** (1 - strength))


def awq_factors(layers: list[Projection], statistics: ActivationStatistics) -> Tensor:
    """Return the factors of AWQ (Lin et al., 2023): the power of mean|x| that leaves the least output error."""
    best = torch.ones_like(statistics.sum_of_magnitudes)
    least_error = torch.full_like(statistics.count, torch.inf)
    for power in torch.arange(0, 1, 0.1).tolist():
        factors = _centred(statistics.sum_of_magnitudes**power)
        error = torch.zeros_like(least_error)
        for layer in layers:
            if layer.spec:
                scaled = (layer.weight * factors[..., None, :]).to(layer.dtype)
                scales = find_scales(scaled, layer.spec, None)
                quantized = fake_quantize_weight(scaled, layer.spec, scales.scale, scales.zero_point)
                change = quantized / factors[..., None, :] - layer.weight
                if statistics.hessian is None:  # of very many experts, only the Hessians' diagonals are known
                    weighted = change * statistics.sum_of_squares[..., None, :]
                else:
                    weighted = change @ statistics.hessian
                error += (weighted * change).sum((-2, -1))[..., None]
        best = torch.where(error < least_error, factors, best)
        least_error = torch.minimum(error, least_error)
    return best


def balanced_factors(layers: list[Projection], statistics: ActivationStatistics) -> Tensor:
    """Return the factors that reconstruction uses. They first shrink outliers in the activations.

    They then enlarge each column whose weights are small or whose input is large, so that it is rounded more finely.
    """
    factors = _outlier_factors(layers, statistics)
    weights = [layer.weight for layer in layers if layer.spec]
    if not weights or layers[0].kind == "expert":  # an expert sees too few tokens for more
        return factors
    column_sizes = sum(F.normalize(weight.float(), dim=-1).square().sum(-2) for weight in weights) ** 0.5 * factors
    input_sizes = statistics.sum_of_squares.sqrt() / factors
    return factors * _centred(input_sizes**0.25 / column_sizes**0.5).clamp(1 / _MAX_BALANCING, _MAX_BALANCING)


def _outlier_factors(layers: list[Projection], statistics: ActivationStatistics) -> Tensor:
    """Return the square root of how far each input's largest value exceeds what is tolerated, and at least 1.

    Even unquantized activations gain: an attention sink's huge ones magnify their columns' rounding errors.
    """
    bits = min((layer.input_spec.grid.bits for layer in layers if layer.input_spec), default=None)
    if bits is None:
        tolerated = 6.0  # times the median. The coarser the activations are, the more the weights take over.
    elif bits > 4:
        tolerated = 2.0
    else:
        tolerated = 0.5
    absmax = statistics.absmax
    median = absmax.sort(-1).values[..., absmax.shape[-1] // 2, None]
    excess = absmax / (median * tolerated)
    return excess.nan_to_num(1, 1).clamp(1, 2**14).sqrt()


def _centred(factors: Tensor) -> Tensor:
    """Scale factors to a geometric mean of 1, and bound them. Dead inputs and columns (0 or infinity) get 1."""
    logs = factors.log()
    alive = logs.isfinite()
    centre = logs.where(alive, 0).sum(-1, keepdim=True) / alive.sum(-1, keepdim=True).clamp(min=1)
    return (logs - centre).where(alive, 0).clamp(-7, 7).exp()


# Folding them into the model


def fold(block: nn.Module, producer: Producer, layers: list[Projection], factors: Tensor) -> None:
    """Divide the producer's output by `factors`, and multiply the layers' columns by them."""
    source: Any = block.get_submodule(producer.name)
    width = factors.shape[-1]
    weight = source.weight
    bias = getattr(source, "bias", None)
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


def find_producer(runner: BlockRunner, layers: list[Projection]) -> Producer | None:
    """Return the module that factors for these layers' input can be folded into, or None if there is none."""
    block = runner.blocks[runner.index]
    *experts, _, width = layers[0].shape
    trial_factors = 2.0 ** (torch.arange(width, device=layers[0].weight.device) % 3 - 1).expand(*experts, width)
    before = _all_outputs(runner)
    side_outputs_before = _side_outputs(runner)
    if layers[0] not in before:  # an expert that these tokens miss would not show that a fold is wrong
        return None

    for producer in _candidates(block, layers, list(before)):
        source = block.get_submodule(producer.name)
        touched: list[Tensor] = []
        for module in (source, *layers):
            touched += module.state_dict(keep_vars=True).values()
        saved = [tensor.clone() for tensor in touched]
        fold(block, producer, layers, trial_factors)
        after = _all_outputs(runner)
        for tensor, value in zip(touched, saved, strict=True):
            tensor.copy_(value)

        # Every matrix product is compared too, since the residual stream can hide a wrong one.
        compared = [each for each in before if each is block or (each is not source and each.weight.ndim != 1)]
        pairs = [(after.get(module, before[module][:0]), before[module]) for module in compared]
        pairs += zip(_side_outputs(runner), side_outputs_before, strict=True)
        if all(now.shape == was.shape and (now - was).norm() <= 0.03 * was.norm() for now, was in pairs):
            return producer
    return None


def _candidates(block: nn.Module, layers: list[Projection], called: list[Any]) -> Iterator[Producer]:
    """Yield the modules of a fitting shape that are called before these layers. The latest comes first."""
    *experts, _, width = layers[0].shape
    names = {module: name for name, module in block.named_modules()}
    earlier = list(takewhile(lambda module: module not in layers, called))
    for module in reversed(earlier):
        if isinstance(module, Projection):
            if list(module.shape[:-2]) == experts and module.shape[-2] >= width:
                yield Producer(names[module])
        elif module is not block and module.weight.shape == (width,) and not experts:
            yield Producer(names[module], offset=0.0)
            yield Producer(names[module], offset=1.0)


def _side_outputs(runner: BlockRunner) -> list[Tensor]:
    return [leaf.float() for leaf in tree_leaves(runner.side_outputs) if isinstance(leaf, Tensor)]


def _all_outputs(runner: BlockRunner) -> dict[Any, Tensor]:
    """Return the output of every module that has a weight, in the order of their calls, and that of the block."""
    block = runner.blocks[runner.index]
    with_weight = [module for module in block.modules() if isinstance(getattr(module, "weight", None), Tensor)]
    calls = runner.record_calls({module: module for module in (block, *with_weight)})
    return {module: its_calls[-1][1].float() for module, its_calls in calls.items()}

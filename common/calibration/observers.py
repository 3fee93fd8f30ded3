"""Observers: hooks that collect statistics of the activations while the calibration text passes through a block."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..model.projection import Projection
from ..quant.formats import Shape
from ..system.device import device
from ..system.ranks import on_main, together
from .block_runner import BlockRunner

LayerGroup = dict[str, Projection]  # layers that share an input, and so its statistics, by name


_BYTES_OF_EXPERTS_HESSIANS = 4 << 30


def experts_at_once(shape: Shape) -> int:
    """Return how many of a layer's experts are observed and solved together. All their Hessians may not fit."""
    experts, _, columns = shape
    return min(max(_BYTES_OF_EXPERTS_HESSIANS // (8 * columns**2), 1), experts)


class ActivationStatistics:
    """Accumulates statistics of a layer's input X [tokens, K]. For experts, each has a leading dimension of experts.

    The sums are float64, so that their order, and with it the number of ranks, does not show in the float32 result.
    """

    def __init__(self, weight_shape: Shape, with_hessian: bool) -> None:
        *experts, _, columns = weight_shape

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(*experts, *shape, dtype=torch.float64, device=device())

        self.count = zeros(1)  # of tokens
        self.absmax = zeros(columns)
        self.sum_of_magnitudes = zeros(columns)
        self.sum_of_squares = zeros(columns)
        # X.T @ X. If the experts are too many for that, `of_some_experts` measures a few at a time.
        self.lacks_hessian = with_hessian and bool(experts) and experts_at_once(weight_shape) < experts[0]
        self.hessian = zeros(columns, columns) if with_hessian and not self.lacks_hessian else None

    def add(self, x: Tensor, expert_ends: Tensor | None = None) -> None:
        """Add the input of one call of the layer."""
        if expert_ends is None:
            self._add(..., x.reshape(-1, x.shape[-1]))
        else:
            self.add_by_expert(_split_by_expert(x, expert_ends))

    def add_by_expert(self, inputs: Sequence[Tensor]) -> None:
        for expert, x in enumerate(inputs):
            self._add(expert, x)

    def _add(self, expert: Any, x: Tensor) -> None:
        if not len(x):
            return
        tokens = x.float()
        magnitudes = tokens.abs()
        self.count[expert] += len(tokens)
        self.absmax[expert] = torch.maximum(self.absmax[expert], magnitudes.amax(0))
        self.sum_of_magnitudes[expert] += magnitudes.sum(0)
        self.sum_of_squares[expert] += tokens.square().sum(0)
        if self.hessian is not None:
            self.hessian[expert] += _gram(tokens, x.dtype)

    def combine_ranks(self) -> None:
        """Add up what all ranks have observed, and round the totals to float32."""
        for name, total in vars(self).items():
            if isinstance(total, Tensor):
                dist.all_reduce(total, dist.ReduceOp.MAX if name == "absmax" else dist.ReduceOp.SUM)
                setattr(self, name, total.float())

    def norms(self) -> Tensor:
        """Return the L2 norm of each input over all tokens: [..., K]. For an expert that got no token, all are 1."""
        return self.sum_of_squares.where(self.count > 0, 1).sqrt()

    def importance(self) -> Tensor:
        """Return the Hessian's diagonal relative to its mean: [..., K]. Dampening leaves a dead input a little."""
        mean = self.sum_of_squares.mean(-1, keepdim=True)
        return self.sum_of_squares / mean.where(mean > 0, 1) + 0.01


def _gram(tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Return tokens.T @ tokens. Numbers that came from bfloat16 lose nothing in a faster kind of float32 product."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium" if dtype == torch.bfloat16 else precision)
    try:
        return tokens.T @ tokens
    finally:
        torch.set_float32_matmul_precision(precision)


def of_some_experts(runner: BlockRunner, layer: Projection, experts: slice) -> ActivationStatistics:
    """Pass the text up to a layer once more, and return the statistics of these experts alone, with their Hessians."""
    observed = ActivationStatistics((experts.stop - experts.start, *layer.shape[1:]), with_hessian=True)

    def observe_input(_layer: nn.Module, args: tuple) -> None:
        x, expert_ends = args
        observed.add_by_expert(_split_by_expert(x, expert_ends)[experts])

    with layer.register_forward_pre_hook(observe_input):
        together(partial(runner.forward_all, [layer.register_forward_pre_hook]))
    observed.combine_ranks()
    return observed


def _split_by_expert(x: Tensor, expert_ends: Tensor) -> Sequence[Tensor]:
    return x.tensor_split(expert_ends[:-1].tolist())


def group_by_input(runner: BlockRunner, layers: dict[str, Projection]) -> list[LayerGroup]:
    """Group the layers that are handed the very same tensor, as q, k and v are, in the order of their calls."""
    groups = []
    for names in on_main(partial(_names_by_input, runner, layers)):  # the first rank decides for all
        groups.append({name: layers[name] for name in names})
    return groups


def _names_by_input(runner: BlockRunner, layers: dict[str, Projection]) -> list[list[str]]:
    inputs = {}
    for name, calls in runner.record_calls(layers).items():
        arguments, _ = calls[-1]
        inputs[name] = arguments[0]
    groups: dict[int, list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault(id(inputs.get(name, layer)), []).append(name)  # a layer that is never called stays alone
    call_order = {name: index for index, name in enumerate(inputs)}
    return sorted(groups.values(), key=lambda names: call_order.get(names[0], len(call_order)))


def observe(
    runner: BlockRunner,
    groups: list[LayerGroup],
    with_hessian: bool,
    attention: Sequence[str] = (),
    forward_passes: Callable | None = None,
) -> tuple[list[ActivationStatistics], Tensor]:
    """Pass the text through the current block, and return the statistics of each group's input, over all ranks.

    It also returns the largest magnitude of the keys and of the values in each of the `attention` modules, as
    [modules, 2]. A caller that needs more from the same passes can make them itself, in `forward_passes`.
    """
    first_layers = [next(iter(group.values())) for group in groups]
    statistics = [ActivationStatistics(layer.shape, with_hessian) for layer in first_layers]
    kv_absmax = torch.zeros(len(attention), 2, device=device())

    def observe_input(observed: ActivationStatistics, _layer: nn.Module, args: tuple) -> None:
        if args[0].is_floating_point():  # an embedding is given ids
            observed.add(*args)

    def observe_kv(index: int, _module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        kv_absmax[index] = torch.maximum(kv_absmax[index], torch.stack([key.abs().max(), value.abs().max()]))
        return key, value

    with ExitStack() as hooks:
        for layer, observed in zip(first_layers, statistics, strict=True):
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe_input, observed)))
        for index, name in enumerate(attention):
            module: Any = runner.model.get_submodule(name)
            hooks.callback(setattr, module, "quantize_kv", module.quantize_kv)
            module.quantize_kv = partial(observe_kv, index)
        if groups or attention or forward_passes:
            together(forward_passes or runner.forward_all)

    for observed in statistics:
        observed.combine_ranks()
    if attention:
        dist.all_reduce(kv_absmax, dist.ReduceOp.MAX)
    return statistics, kv_absmax

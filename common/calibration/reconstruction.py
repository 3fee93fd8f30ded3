"""Block-wise reconstruction: let each block make up for what compression has lost so far.

The unquantized model and the compressed one are computed side by side, and we call the difference between their
residual streams the drift. The layers that end a block's attention and its MLP add their output to the stream, so they
can also subtract the drift, as far as their input predicts it. That is linear least squares. It is solved just before
the layer is quantized, so the correction costs no further rounding.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..model.architecture import first_tensor
from ..model.experts import is_routed_expert
from ..model.projection import Projection
from ..quant.gptq import robust_dampening
from ..quant.quantizers import fake_quantize_activations
from ..system.device import device
from ..system.ranks import on_main
from .block_runner import BlockRunner
from .observers import ActivationStatistics, LayerGroup, observe

_RIDGE_AT_ONE_TOKEN_PER_INPUT = 4  # as a share of the Hessian's mean diagonal
_MIN_RIDGE = 0.05
_MAX_DRIFT = 16  # in medians: a few tokens with huge activations would otherwise be all that counts


class Reconstruction:
    """Reconstructs the runner's current block. Call `record_targets` first, and then go through `phases`."""

    def __init__(self, runner: BlockRunner, groups: list[LayerGroup], opening_tokens: int) -> None:
        self.runner = runner
        self.opening_tokens = opening_tokens  # the first tokens of a document, in which its attention sink forms
        # A layer that writes to the stream has its input to itself. It cannot be a routed expert, because the two
        # models send a token to different experts, which leaves nothing to compare with.
        self.layers: dict[str, Projection] = {}
        for group in groups:
            if len(group) == 1 and not any(map(is_routed_expert, group)):
                self.layers |= group
        self.gains = on_main(partial(residual_gains, runner, self.layers))
        # For each layer that is fitted, and each batch: the unquantized model's stream after that layer.
        self.targets: dict[str, dict[int, Tensor]] = {name: {} for name in self.gains if self.layers[name].spec}

    def record_targets(
        self, groups: list[LayerGroup], attention: list[str]
    ) -> tuple[list[ActivationStatistics], Tensor]:
        """Move the unquantized model through the block, before any layer changes. Returns what `observe` saw of it."""

        def record(name: str, _x: Tensor, stream: Tensor) -> None:
            if name in self.targets:
                self.targets[name][self.runner.batch_index] = stream.to("cpu", self.layers[name].dtype)

        with self._following_the_stream(record):
            return observe(self.runner, groups, False, attention, self.runner.advance_original)

    def phases(self, groups: list[LayerGroup]) -> Iterator[tuple[list[LayerGroup], list[ActivationStatistics]]]:
        """Yield a few groups at a time, with their statistics. The caller must quantize them before it asks for more.

        A new phase begins at each layer that is fitted, and that layer is already corrected when it is yielded.
        """
        starts = [index for index, group in enumerate(groups) if index == 0 or group.keys() & self.targets]
        for start, end in pairwise([*starts, len(groups)]):
            phase = groups[start:end]
            name, first = next(iter(phase[0].items()))
            # A pass can stop once it has reached every group's input, and a fitted layer's output.
            needed: list[Callable] = [next(iter(group.values())).register_forward_pre_hook for group in phase]
            if name in self.targets:
                passes = partial(self.runner.forward_all, [*needed, first.register_forward_hook])
                with self._measuring_drift(name) as drift:
                    statistics, _ = observe(self.runner, phase, True, [], passes)
                _correct(first, statistics[0], drift)
            else:
                statistics, _ = observe(self.runner, phase, True, [], partial(self.runner.forward_all, needed))
            yield phase, statistics

    @contextmanager
    def _measuring_drift(self, name: str) -> Iterator[Tensor]:
        """Sum drift.T @ input [N, K] for this layer, over the passes that are made inside the context."""
        layer = self.layers[name]
        total = torch.zeros(layer.shape, dtype=torch.float64, device=device())

        def add(called: str, x: Tensor, stream: Tensor) -> None:
            if called != name:
                return
            drift = self.targets[name].pop(self.runner.batch_index).to(device()) - stream  # [documents, length, N]
            x = x.reshape(*stream.shape[:2], -1)
            # An attention sink's drift is as huge as the sink, so it is left out. The layer only must add none.
            drift = drift[:, self.opening_tokens :].flatten(0, 1)
            x = x[:, self.opening_tokens :].flatten(0, 1)
            if len(drift):
                size = drift.norm(dim=-1, keepdim=True)
                drift = drift * (_MAX_DRIFT * size.median() / size.clamp(min=1e-30)).clamp(max=1)
                total.add_(drift.T @ x.float())

        with self._following_the_stream(add), layer.register_forward_pre_hook(_fake_quantize_input):
            yield total
        dist.all_reduce(total)

    @contextmanager
    def _following_the_stream(self, report: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
        """Call `report` with each layer's name, its input, and the stream after it, in units of the layer's output."""
        stream = torch.empty(0)

        def begin(_block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            nonlocal stream
            stream = [*args, *kwargs.values()][0].float()

        def add(name: str, _layer: nn.Module, args: tuple, output: Tensor) -> None:
            nonlocal stream
            documents = len(self.runner.batches[self.runner.batch_index])  # a model may add tokens of its own to each
            output = output.reshape(documents, -1, output.shape[-1]).float()
            gain = self.gains[name]
            if gain:
                stream = stream.view_as(output) + gain * output
            report(name, args[0], stream / gain if gain else output)

        block = self.runner.blocks[self.runner.index]
        with ExitStack() as hooks:
            hooks.enter_context(block.register_forward_pre_hook(begin, with_kwargs=True))
            for name in self.gains:
                hooks.enter_context(self.layers[name].register_forward_hook(partial(add, name)))
            yield


def _correct(layer: Projection, statistics: ActivationStatistics, drift: Tensor) -> None:
    """Add the ridge regression of the drift on the input to the weight. With few tokens, the weight moves little."""
    hessian = statistics.hessian
    assert hessian is not None
    ridge = max(_RIDGE_AT_ONE_TOKEN_PER_INPUT * layer.in_features / float(statistics.count), _MIN_RIDGE)
    mean = hessian.diagonal().mean().clamp(min=1e-30)
    damped = hessian / mean
    damped.diagonal().add_(robust_dampening(hessian, ridge).view(()))
    # solve_ex raises nothing. Inputs that are not finite are reported when the layer is quantized.
    correction = torch.linalg.solve_ex(damped, drift.float() / mean, left=False).result
    layer.weight.copy_(layer.weight + correction)


def _fake_quantize_input(layer: Any, args: tuple) -> tuple | None:
    """Fake-quantize dynamic activations, so that the fit filters their noise too. Static ones have no scale yet."""
    if layer.input_spec and layer.input_scale is None:
        return (fake_quantize_activations(args[0], layer.input_spec),)
    return None


def residual_gains(runner: BlockRunner, layers: dict[str, Projection]) -> dict[str, float]:
    """Return the factor with which a layer's output is added to the stream, for each layer of the stream's shape.

    We find it by trying: a huge push to such an output comes out of the block as it went in, since norms shield the
    rest. Where a norm follows the layer, as in Gemma, it does not. The factor is then 0, and the layer is fitted to its
    own original output.
    """
    sizes = {}
    for name, calls in runner.record_calls(layers).items():
        sizes[name] = sum(output.numel() for _, output in calls)  # so a layer that is called twice does not qualify
    before = first_tensor(runner.forward(0)).float()
    signs = 1 - 2 * (torch.arange(before.numel(), device=before.device) % 2)
    push = signs * 1024 * before.abs().max().clamp(min=1)
    gains = {}
    for name, layer in layers.items():
        if sizes.get(name) == before.numel() and layer.out_features == before.shape[-1]:
            with layer.register_forward_hook(lambda _, __, y: (y + push.view_as(y)).to(y.dtype)):
                ratios = (first_tensor(runner.forward(0)) - before).flatten() / push
            gain = float(ratios.mean())
            is_added_as_it_is = gain > 0.01 and float(ratios.std()) < 0.1 * gain
            gains[name] = gain if is_added_as_it_is else 0.0
    return gains

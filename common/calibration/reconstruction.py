"""Block-wise reconstruction: let each block make up for what compression has lost so far.

The original model and the compressed one run side by side. The layers that end a block's attention and its MLP add
their output to the residual stream, so they can also subtract the stream's drift, as far as their input predicts it.
That is linear least squares. It is solved just before the layer is rounded, so the correction costs no more rounding.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..model.architecture import first_tensor
from ..model.experts import is_routed_expert
from ..model.projection import Projection
from ..quant.quantizers import quantize_input
from ..quant.solvers import without_outliers
from ..system.device import device
from ..system.ranks import on_main
from .sweep import Group, InputStatistics, Sweep, observe

_RIDGE_AT_ONE_TOKEN_PER_INPUT, _LEAST_RIDGE = 4, 0.05  # as shares of the Hessian's mean diagonal
_LARGEST_DRIFT = 16  # in medians: a few tokens with huge activations would otherwise be all that counts


class Reconstruction:
    """Of the sweep's present block. The first `opening` tokens of a row are where its attention sink forms."""

    def __init__(self, sweep: Sweep, groups: list[Group], opening: int) -> None:
        self.sweep, self.opening = sweep, opening
        # The two models send a token to different experts, so an expert has nothing to compare with.
        lone = [name_and_layer for group in groups if len(group) == 1 for name_and_layer in group.items()]
        self.layers = {name: layer for name, layer in lone if not is_routed_expert(name)}
        self.gains = on_main(partial(gains_to_the_stream, sweep, self.layers))
        self.targets: dict[str, dict[int, Tensor]] = {name: {} for name in self.gains if self.layers[name].spec}

    def run_original(self, groups: list[Group], attention: list[str]) -> tuple[list[InputStatistics], Tensor]:
        """Records the targets, before any layer changes, and observes meanwhile."""

        def record(name: str, _x: Tensor, reached: Tensor) -> None:
            if name in self.targets:
                self.targets[name][self.sweep.running] = reached.to("cpu", self.layers[name].dtype)

        with self._following_the_stream(record):
            return observe(self.sweep, groups, False, attention, self.sweep.advance_originals)

    def stages(self, groups: list[Group]) -> Iterator[tuple[list[Group], list[InputStatistics]]]:
        """A few groups at a time, corrected and ready to be rounded. The next stage must find that done."""
        starts = [index for index, group in enumerate(groups) if not index or group.keys() & self.targets]
        for start, end in pairwise([*starts, len(groups)]):
            stage = groups[start:end]
            name, first = next(iter(stage[0].items()))
            needed: list[Callable] = [next(iter(group.values())).register_forward_pre_hook for group in stage]
            needed += [first.register_forward_hook] * (name in self.targets)
            with self._measuring_drift(name) if name in self.targets else nullcontext() as drift:
                statistics, _ = observe(self.sweep, stage, True, [], partial(self.sweep.run_all, needed))
            if drift is not None:
                correct(first, statistics[0], drift)
            yield stage, statistics

    @contextmanager
    def _measuring_drift(self, name: str) -> Iterator[Tensor]:
        """Around a pass of the partly compressed block. Sums drift.T @ input for this layer."""
        layer = self.layers[name]
        total = torch.zeros(layer.shape, dtype=torch.float64, device=device())

        def add(called: str, x: Tensor, reached: Tensor) -> None:
            if called == name:
                drift = self.targets[name].pop(self.sweep.running).to(device()) - reached
                # An attention sink's drift is as huge as the sink. It is enough that the layer adds none.
                drift, x = (t.reshape(*reached.shape[:2], -1)[:, self.opening :].flatten(0, 1) for t in (drift, x))
                if len(drift):
                    size = drift.norm(dim=-1, keepdim=True)
                    drift = drift * (_LARGEST_DRIFT * size.median() / size.clamp(min=1e-30)).clamp(max=1)
                    total.add_(drift.T @ x.float())

        with self._following_the_stream(add), layer.register_forward_pre_hook(_round_input):
            yield total
        dist.all_reduce(total)

    @contextmanager
    def _following_the_stream(self, report: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
        """Reports each layer's name, its input, and the stream after it, in units of the layer's output."""
        stream = torch.empty(0)

        def begin(_block: nn.Module, given: tuple, named: dict[str, Any]) -> None:
            nonlocal stream
            stream = [*given, *named.values()][0].float()

        def add(name: str, _layer: nn.Module, given: tuple, output: Tensor) -> None:
            nonlocal stream
            rows = len(self.sweep.batches[self.sweep.running])  # a model may put tokens of its own before each
            output = output.reshape(rows, -1, output.shape[-1]).float()
            if gain := self.gains[name]:
                stream = stream.view_as(output) + gain * output
            report(name, given[0], stream / gain if gain else output)

        with ExitStack() as hooks:
            hooks.enter_context(self.sweep.blocks[self.sweep.index].register_forward_pre_hook(begin, with_kwargs=True))
            for name in self.gains:
                hooks.enter_context(self.layers[name].register_forward_hook(partial(add, name)))
            yield


def correct(layer: Projection, seen: InputStatistics, drift: Tensor) -> None:
    """Ridge regression. The fewer tokens there are for each input, the less the weight moves."""
    assert seen.hessian is not None
    ridge = max(_RIDGE_AT_ONE_TOKEN_PER_INPUT * layer.in_features / float(seen.count), _LEAST_RIDGE)
    mean = seen.hessian.diagonal().mean().clamp(min=1e-30)
    damped = seen.hessian / mean
    damped.diagonal().add_(without_outliers(seen.hessian, ridge).view(()))
    # Inputs that are not finite are reported when the layer is rounded.
    layer.weight.copy_(layer.weight + torch.linalg.solve_ex(damped, drift.float() / mean, left=False).result)


def _round_input(layer: Any, given: tuple) -> tuple | None:
    """So that the fit also filters the noise of rounded inputs. A calibrated input has no scale yet."""
    return (quantize_input(given[0], layer.input_spec),) if layer.input_spec and layer.input_scale is None else None


def gains_to_the_stream(sweep: Sweep, layers: dict[str, Projection]) -> dict[str, float]:
    """For each layer whose output is shaped like the block's, the factor with which it is added to that.

    Found by trying: a huge push to such an output comes out of the block as it went in, since norms shield the rest.
    Where a norm follows the layer, as in Gemma, it does not. The factor is then 0, and the layer is fitted to its own
    original output.
    """
    # Summed, so that a layer which is called twice does not qualify.
    sizes = {name: sum(output.numel() for _, output in calls) for name, calls in sweep.calls(layers).items()}
    before = first_tensor(sweep.run(0)).float()
    signs = 1 - 2 * (torch.arange(before.numel(), device=before.device) % 2)
    push, gains = signs * 1024 * before.abs().max().clamp(min=1), {}
    for name, layer in layers.items():
        if sizes.get(name) == before.numel() and layer.out_features == before.shape[-1]:
            with layer.register_forward_hook(lambda _, __, y: (y + push.view_as(y)).to(y.dtype)):
                ratios = (first_tensor(sweep.run(0)) - before).flatten() / push
            gain = float(ratios.mean())
            gains[name] = gain if gain > 0.01 and float(ratios.std()) < 0.1 * gain else 0.0
    return gains

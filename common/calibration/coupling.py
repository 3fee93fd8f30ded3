"""Let a layer's rows make up for each other's rounding errors, as GPTQ lets its columns (after YAQA, Tseng et al.).

An error in a layer's outputs counts as far as it gets out of the block, and that couples them: queries matter only in
the directions that keys take. A random gradient, sent back through the block, measures this as G = g.T @ g. The rows
are then rounded in a few turns, and after each the rest move so that error.T @ G @ error is least.

The last block's outputs are coupled most, by the head, so there the gradient comes from the head's rows.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..model.architecture import first_tensor
from ..model.projection import Projection
from ..system.device import device
from ..system.ranks import gather, rank, together, warn, world_size
from .sweep import Group, Sweep

_PROBE_TOKENS = 4096
_ROWS_IN_A_BAND = 1024  # only these are coupled, so that the cost grows no faster than a layer's rows
_TURNS = 4
_TRUST = 0.7  # in the correlations that are not noise. Rows that move far are clipped.
_WEAKEST = 0.3  # the share of correlations that must be more than noise, for turns to repay their time
_warn_once = cache(warn)


class Band(NamedTuple):
    rows: Tensor  # in the layer, the costliest first
    sizes: Tensor  # [rows, 1]: their norms, which are the units of `metric`
    metric: Tensor  # G, in that order


def measure_couplings(sweep: Sweep, layers: Group) -> dict[str, list[Band]]:
    """Of those among the present block's layers whose rows are coupled enough. The same on any number of ranks."""
    bands = {
        name: torch.arange(layer.out_features, device=device()).split(_ROWS_IN_A_BAND) for name, layer in layers.items()
    }
    # Each half of the tokens has a sum of its own: where the two disagree, they show noise.
    sums = {
        name: [torch.zeros(2, len(rows), len(rows), dtype=torch.float64, device=device()) for rows in its_bands]
        for name, its_bands in bands.items()
    }

    def probe(batches: dict[int, int]) -> None:
        for batch, seed in batches.items():
            for name, gradient in _gradients(sweep, layers, batch, seed):
                gradient = gradient / gradient.norm(dim=-1, keepdim=True).sqrt().clamp(min=1e-15)  # or a few would rule
                for total, part in zip(sums[name], gradient.split(_ROWS_IN_A_BAND, -1), strict=True):
                    total += torch.stack([half.T @ half for half in part.tensor_split(2)])

    if layers:
        together(partial(probe, _first_batches(sweep)))
    couplings = {}
    for name, layer in layers.items():
        for total in sums[name]:
            dist.all_reduce(total)
        halves = [total.float() for total in sums.pop(name)]
        if (signal := sum(map(_share_of_signal, halves)) / len(halves)) > _WEAKEST:
            couplings[name] = [_band(layer, *each, signal) for each in zip(bands[name], halves, strict=True)]
    return couplings


def bytes_to_measure(rows: int) -> int:
    """For a layer's two sums in float64."""
    return 16 * rows * min(rows, _ROWS_IN_A_BAND)


def _first_batches(sweep: Sweep) -> dict[int, int]:
    """This rank's among those with the first tokens, and their numbers among all ranks'."""
    sizes = gather([batch.numel() for batch in sweep.batches])
    chosen, tokens = {}, 0
    for number in range(sum(map(len, sizes))):
        batch, owner = divmod(number, world_size())
        if owner == rank() and tokens < _PROBE_TOKENS:
            chosen[batch] = number
        tokens += sizes[owner][batch]
    return chosen


def _gradients(sweep: Sweep, layers: Group, batch: int, seed: int) -> list[tuple[str, Tensor]]:
    """[tokens, rows] at each call of these layers."""
    outputs: list[tuple[str, Tensor]] = []

    def keep(name: str, _layer: nn.Module, _given: tuple, output: Any) -> None:
        if first_tensor(output).requires_grad:
            outputs.append((name, first_tensor(output)))

    is_last, generator = sweep.index == len(sweep.blocks) - 1, torch.Generator().manual_seed(seed)
    with torch.enable_grad(), ExitStack() as undo:
        for name, layer in layers.items():
            undo.callback(layer.weight.requires_grad_().requires_grad_, False)
            undo.enter_context(layer.register_forward_hook(partial(keep, name)))
        end = first_tensor(sweep.run(batch, to_the_head=is_last))
        if not (outputs and end.requires_grad):
            return []
        if is_last:  # what a loss sends back is a difference between two tokens' rows
            ids = sweep.batches[batch].flatten()
            drawn = ids[torch.randint(len(ids), (2, *end.shape[:-1]), generator=generator)].to(device())
            push = torch.sub(*sweep.head.weight.detach()[drawn].float())
        else:
            push = torch.randn(end.shape, generator=generator).to(device())
        push /= end.detach().float().norm(dim=-1, keepdim=True).clamp(min=1e-12)  # as the next norm will
        try:
            found = torch.autograd.grad(end, [output for _, output in outputs], push.to(end.dtype), allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # a model's own code may be written for inference alone
            _warn_once(f"{type(sweep.model).__name__} has no backward pass, so its rows are not coupled.")
            return []
    return [
        (name, gradient.reshape(-1, layers[name].out_features).float())
        for (name, _), gradient in zip(outputs, found, strict=True)
        if gradient is not None
    ]


def _share_of_signal(halves: Tensor) -> float:
    """Of the squared correlations between rows, the share that both halves agree on."""
    spread = halves.sum(0).diagonal().sqrt().clamp(min=1e-18)
    one, other = (halves / spread / spread[:, None]).triu(1)
    return float(4 * (one * other).sum() / (one + other).square().sum().clamp(min=1e-30))


def _band(layer: Projection, rows: Tensor, halves: Tensor, signal: float) -> Band:
    sizes = layer.weight[rows].float().norm(dim=-1, keepdim=True).clamp(min=1e-12)  # rounding errors grow with these
    metric = halves.sum(0) * sizes * sizes.T
    costs = metric.diagonal().clone()
    metric *= _TRUST * signal
    metric.diagonal().copy_(costs + 0.01 * costs.mean() + 1e-30)
    order = costs.argsort(descending=True, stable=True)
    return Band(rows[order], sizes[order], metric[order][:, order])


def in_turns(group: Group, couplings: dict[str, list[Band]]) -> Iterator[Group]:
    """Copies of some of each layer's rows, for the caller to compress. They are written back, and the rest move."""
    for turn in range(_TURNS):
        rows = {name: _rows_of_turn(layer, couplings.get(name), turn) for name, layer in group.items()}
        parts = {name: _copy_of_rows(group[name], its_rows) for name, its_rows in rows.items() if len(its_rows)}
        yield parts
        for name, part in parts.items():
            layer, part.quantizing = group[name], True
            errors = layer.weight[rows[name]].float() - part.served_weight()
            for key in _keys_by_row(layer):
                getattr(layer, key)[rows[name]] = getattr(part, key)
            for band in couplings.get(name, []) if turn < _TURNS - 1 else []:
                now, later = _stretches(band, turn)
                error, errors = errors.tensor_split([now.stop - now.start])
                answer = torch.linalg.solve(band.metric[later, later], band.metric[later, now])
                move = band.sizes[later] * (answer @ (error / band.sizes[now]))
                layer.weight[band.rows[later]] = (layer.weight[band.rows[later]] + move).to(layer.dtype)


def _stretches(band: Band, turn: int) -> tuple[slice, slice]:
    start, end = (len(band.rows) * each // _TURNS for each in (turn, turn + 1))
    return slice(start, end), slice(end, None)


def _rows_of_turn(layer: Projection, bands: list[Band] | None, turn: int) -> Tensor:
    if not bands:
        return torch.arange(layer.out_features, device=device()).tensor_split(_TURNS)[turn]
    return torch.cat([band.rows[_stretches(band, turn)[0]] for band in bands])


def _keys_by_row(layer: Projection) -> list[str]:
    return [key for key in ("weight", "mask", "scale", "zero_point") if getattr(layer, key) is not None]


def _copy_of_rows(layer: Projection, rows: Tensor) -> Projection:
    part: Any = copy.copy(layer)
    part.shape = (len(rows), layer.in_features)
    part._parameters = layer._parameters | {key: getattr(layer, key)[rows] for key in _keys_by_row(layer)}
    return part

"""Let a layer's rows make up for each other's rounding errors, as GPTQ lets its columns (after YAQA; Tseng et al.).

GPTQ counts an error in every output of a layer alike. But an error matters only as far as it gets out of the block:
queries, for one, matter only in the directions that keys take. The output Hessian G = g.T @ g [N, N] measures that,
where g [tokens, N] is a random gradient that is sent back through the block to the layer's output. The rows are then
quantized in a few rounds. After each round, the remaining rows move so that error.T @ G @ error is least.

The last block's outputs go straight to the head, so there the random gradient is made from the head's rows.
"""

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
from .block_runner import BlockRunner
from .observers import LayerGroup

_TOKENS = 4096  # to measure on
_TILE_ROWS = 1024  # G is taken to be block-diagonal, so that the cost grows no faster than a layer's rows
_ROUNDS = 4
_TRUST = 0.7  # in the correlations that are not noise. It is below 1 because rows that move far get clipped.
_MIN_SIGNAL = 0.3  # the share of the correlations that must be more than noise, for the rounds to repay their time
_warn_once = cache(warn)


class DiagonalTile(NamedTuple):
    """Holds one tile on the diagonal of a layer's output Hessian."""

    rows: Tensor  # [rows]: their indices in the layer, with the costliest first
    norms: Tensor  # [rows, 1]: the norms of those rows of the weight, which are the units of `hessian`
    hessian: Tensor  # [rows, rows], in that order


OutputHessians = dict[str, list[DiagonalTile]]  # by layer


def measure_output_hessians(runner: BlockRunner, layers: dict[str, Projection]) -> OutputHessians:
    """Return the output Hessians of these layers of the current block, leaving out those that are mostly noise.

    The result is the same on any number of ranks.
    """
    # Each half of the tokens has a sum of its own, [2, rows, rows]. Where the two disagree, they show noise.
    tile_rows = {}
    sums = {}
    for name, layer in layers.items():
        tile_rows[name] = torch.arange(layer.out_features, device=device()).split(_TILE_ROWS)
        sizes = map(len, tile_rows[name])
        sums[name] = [torch.zeros(2, size, size, dtype=torch.float64, device=device()) for size in sizes]

    def accumulate(seeds: dict[int, int]) -> None:
        for batch_index, seed in seeds.items():
            for name, gradient in _output_gradients(runner, layers, batch_index, seed):
                # Large gradients are shrunk, or a few tokens would be all that counts.
                gradient = gradient / gradient.norm(dim=-1, keepdim=True).sqrt().clamp(min=1e-15)
                for total, part in zip(sums[name], gradient.split(_TILE_ROWS, -1), strict=True):
                    total += torch.stack([half.T @ half for half in part.tensor_split(2)])

    if layers:
        together(partial(accumulate, _first_batches(runner)))
    hessians = {}
    for name, layer in layers.items():
        for total in sums[name]:
            dist.all_reduce(total)
        totals = [total.float() for total in sums.pop(name)]
        signal = sum(map(_share_of_signal, totals)) / len(totals)
        if signal > _MIN_SIGNAL:
            tiles = zip(tile_rows[name], totals, strict=True)
            hessians[name] = [_make_tile(layer, rows, halves, signal) for rows, halves in tiles]
    return hessians


def output_hessian_bytes(rows: int) -> int:
    """Return the memory that it takes to measure a layer with this many rows: two sums in float64."""
    return 16 * rows * min(rows, _TILE_ROWS)


def _first_batches(runner: BlockRunner) -> dict[int, int]:
    """Return this rank's batches among those that hold the first tokens, each with its number among all ranks'."""
    sizes = gather([batch.numel() for batch in runner.batches])
    chosen = {}
    tokens = 0
    for number in range(sum(map(len, sizes))):
        batch_index, owner = divmod(number, world_size())
        if owner == rank() and tokens < _TOKENS:
            chosen[batch_index] = number
        tokens += sizes[owner][batch_index]
    return chosen


def _output_gradients(
    runner: BlockRunner, layers: dict[str, Projection], batch_index: int, seed: int
) -> list[tuple[str, Tensor]]:
    """Send a random gradient back through the block. Returns the gradient [tokens, N] at each call of these layers."""
    outputs: list[tuple[str, Tensor]] = []

    def keep(name: str, _layer: nn.Module, _args: tuple, output: Any) -> None:
        if first_tensor(output).requires_grad:
            outputs.append((name, first_tensor(output)))

    is_last = runner.index == len(runner.blocks) - 1
    generator = torch.Generator().manual_seed(seed)
    with torch.enable_grad(), ExitStack() as undo:
        for name, layer in layers.items():
            layer.weight.requires_grad_(True)
            undo.callback(layer.weight.requires_grad_, False)
            undo.enter_context(layer.register_forward_hook(partial(keep, name)))
        hidden = first_tensor(runner.forward(batch_index, to_the_head=is_last))
        if not (outputs and hidden.requires_grad):
            return []

        if is_last:  # what a loss sends back through the head is a difference between two tokens' rows
            ids = runner.batches[batch_index].flatten()
            drawn = ids[torch.randint(len(ids), (2, *hidden.shape[:-1]), generator=generator)].to(device())
            one, other = runner.head.weight.detach()[drawn].float()
            grad_hidden = one - other
        else:
            grad_hidden = torch.randn(hidden.shape, generator=generator).to(device())
        grad_hidden /= hidden.detach().float().norm(dim=-1, keepdim=True).clamp(min=1e-12)  # as the next norm will

        try:
            tensors = [output for _, output in outputs]
            gradients = torch.autograd.grad(hidden, tensors, grad_hidden.to(hidden.dtype), allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # a model's own code may be written for inference alone
            _warn_once(f"{type(runner.model).__name__} has no backward pass, so output Hessians are not used.")
            return []
    return [
        (name, gradient.reshape(-1, layers[name].out_features).float())
        for (name, _), gradient in zip(outputs, gradients, strict=True)
        if gradient is not None
    ]


def _share_of_signal(halves: Tensor) -> float:
    """Return the share of the squared correlations between rows that both halves of the tokens agree on."""
    deviations = halves.sum(0).diagonal().sqrt().clamp(min=1e-18)
    one, other = (halves / deviations / deviations[:, None]).triu(1)
    return float(4 * (one * other).sum() / (one + other).square().sum().clamp(min=1e-30))


def _make_tile(layer: Projection, rows: Tensor, halves: Tensor, signal: float) -> DiagonalTile:
    """Shrink the correlations by how little they are trusted, dampen the diagonal, and sort the rows by cost."""
    norms = layer.weight[rows].float().norm(dim=-1, keepdim=True).clamp(min=1e-12)  # rounding errors grow with these
    hessian = halves.sum(0) * norms * norms.T
    costs = hessian.diagonal().clone()
    hessian *= _TRUST * signal
    hessian.diagonal().copy_(costs + 0.01 * costs.mean() + 1e-30)
    order = costs.argsort(descending=True, stable=True)
    return DiagonalTile(rows[order], norms[order], hessian[order][:, order])


def rows_in_rounds(group: LayerGroup, output_hessians: OutputHessians) -> Iterator[LayerGroup]:
    """Yield copies of the layers that have only one round's rows, for the caller to compress.

    Before the next round, those rows are written back, and the remaining rows move to make up for their errors.
    """
    for index in range(_ROUNDS):
        rows = {name: _rows_of_round(layer, output_hessians.get(name), index) for name, layer in group.items()}
        parts = {name: layer.part(rows[name]) for name, layer in group.items() if len(rows[name])}
        yield parts
        for name, part in parts.items():
            layer = group[name]
            part.fake_quant_enabled = True
            errors = layer.weight[rows[name]].float() - part.fake_quantized_weight()  # [this round's rows, K]
            for key in layer.keys_by_rows:
                getattr(layer, key)[rows[name]] = getattr(part, key)
            if index < _ROUNDS - 1:
                _make_up_for(errors, layer, output_hessians.get(name, []), index)


def _make_up_for(errors: Tensor, layer: Projection, tiles: list[DiagonalTile], index: int) -> None:
    """Move the rows of later rounds by the least-squares answer to the errors of round `index`."""
    for tile in tiles:
        now, later = _round_and_rest(tile, index)
        tile_errors, errors = errors.tensor_split([now.stop - now.start])
        response = torch.linalg.solve(tile.hessian[later, later], tile.hessian[later, now])
        move = tile.norms[later] * (response @ (tile_errors / tile.norms[now]))
        layer.weight[tile.rows[later]] = (layer.weight[tile.rows[later]] + move).to(layer.dtype)


def _round_and_rest(tile: DiagonalTile, index: int) -> tuple[slice, slice]:
    start = len(tile.rows) * index // _ROUNDS
    end = len(tile.rows) * (index + 1) // _ROUNDS
    return slice(start, end), slice(end, None)


def _rows_of_round(layer: Projection, tiles: list[DiagonalTile] | None, index: int) -> Tensor:
    if not tiles:
        return torch.arange(layer.out_features, device=device()).tensor_split(_ROUNDS)[index]
    return torch.cat([tile.rows[_round_and_rest(tile, index)[0]] for tile in tiles])

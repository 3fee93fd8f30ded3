"""Share the work of compressing a block among the ranks, so that the result does not depend on their number.

Every rank has the whole block and the same statistics. Rows are solved independently, so each rank takes a share of
every layer's rows, or of its experts, and then broadcasts what it found.
"""

import copy
from functools import partial

import torch
import torch.distributed as dist

from ..model.projection import Projection
from ..system.ranks import rank, together, world_size
from .block_runner import BlockRunner
from .layers import LayerProblem, compress_layers
from .observers import ActivationStatistics, LayerGroup, experts_at_once, of_some_experts
from .options import Calibration
from .output_hessian import OutputHessians, rows_in_rounds


def compress_across_ranks(
    groups: list[LayerGroup],
    statistics: list[ActivationStatistics],
    calibration: Calibration,
    runner: BlockRunner,
    output_hessians: OutputHessians,
) -> None:
    """Prune and quantize these groups of layers. Afterwards every rank has the whole result."""
    all_ranks = list(range(world_size()))
    assignments = []  # groups whose rows are all solved at once, and the ranks that solve each
    for index, (group, observed) in enumerate(zip(groups, statistics, strict=True)):
        if any(name in output_hessians for name in group):
            problem = _my_problem(group, observed, calibration, all_ranks)
            for rows in rows_in_rounds(group, output_hessians):
                together(partial(compress_layers, problem.with_layers(_my_layers(rows, all_ranks))))
                _broadcast(rows, all_ranks)
        elif observed.lacks_hessian:
            _compress_experts_in_turn(group, observed, calibration, runner)
        elif is_divisible(group, calibration):
            assignments.append((group, observed, all_ranks))
        else:  # the ranks take turns with these
            assignments.append((group, observed, [(runner.index + index) % world_size()]))

    def compress_mine() -> None:
        for group, observed, ranks in assignments:
            if rank() in ranks:
                compress_layers(_my_problem(group, observed, calibration, ranks))

    together(compress_mine)
    for group, _, ranks in assignments:
        _broadcast(group, ranks)


def _compress_experts_in_turn(
    group: LayerGroup, statistics: ActivationStatistics, calibration: Calibration, runner: BlockRunner
) -> None:
    """Observe and compress a few experts at a time, so that no rank ever holds the Hessians of all."""
    all_ranks = list(range(world_size()))
    first = next(iter(group.values()))
    count, size = first.shape[0], experts_at_once(first.shape)
    for start in range(0, count, size):
        experts = slice(start, min(start + size, count))
        views = {name: layer.part(experts) for name, layer in group.items()}
        problem = _my_problem(views, of_some_experts(runner, first, experts), calibration, all_ranks)
        problem.input_absmax = statistics.absmax.max()  # one static scale serves all experts
        together(partial(compress_layers, problem))
        _broadcast(views, all_ranks)
        del problem
    for layer in group.values():
        layer.fake_quant_enabled = True  # the next group's passes go through this one


def is_divisible(group: LayerGroup, calibration: Calibration) -> bool:
    """Return whether the rows (or experts) of these layers can be compressed apart from each other."""
    is_unstructured = calibration.sparsity and not calibration.sparsity.group_size
    pruning_compares_rows = is_unstructured and calibration.prune_algorithm != "wanda"
    for name, layer in group.items():
        if layer.kind == "expert":
            continue
        if layer.spec and not layer.spec.scales_within_rows:
            return False
        if pruning_compares_rows and name in calibration.prune_layers:
            return False
    return True


def _my_problem(
    group: LayerGroup, statistics: ActivationStatistics, calibration: Calibration, ranks: list[int]
) -> LayerProblem:
    """Return this rank's share of a group that `ranks` solve together."""
    input_absmax = statistics.absmax.max()
    weight_absmax = {}
    for spec in {layer.spec for layer in group.values() if layer.spec}:
        maxima = [layer.weight.abs().amax((-2, -1), keepdim=True) for layer in group.values() if layer.spec == spec]
        weight_absmax[spec] = torch.stack(maxima).amax(0)

    if statistics.count.ndim > 1:  # each expert has statistics and a global scale of its own
        statistics = copy.copy(statistics)
        vars(statistics).update(_my_share(vars(statistics), ranks))
        weight_absmax = _my_share(weight_absmax, ranks)
    return LayerProblem(_my_layers(group, ranks), statistics, calibration, input_absmax, weight_absmax)


def _my_layers(group: LayerGroup, ranks: list[int]) -> dict[str, Projection]:
    """Return views of the layers that have only this rank's rows or experts. A layer with none is left out."""
    views = {name: layer.part(_my_slice(layer.shape[0], ranks)) for name, layer in group.items()}
    return {name: view for name, view in views.items() if view.shape[0]}


def _my_share(tensors: dict, ranks: list[int]) -> dict:
    """Return this rank's part of the first dimension of each tensor."""
    shares = {key: each[_my_slice(len(each), ranks)] for key, each in tensors.items() if isinstance(each, torch.Tensor)}
    return tensors | shares


def _my_slice(length: int, ranks: list[int]) -> slice:
    """Return this rank's piece, as `tensor_split` cuts them."""
    size, longer_pieces = divmod(length, len(ranks))
    piece = ranks.index(rank())
    start = piece * size + min(piece, longer_pieces)
    return slice(start, start + size + (piece < longer_pieces))


def _broadcast(group: LayerGroup, ranks: list[int]) -> None:
    """Send each part of the layers' tensors from the rank that solved it to all the others."""
    if world_size() == 1:
        return
    for layer in group.values():
        for parameter in layer.parameters():
            for part, source in zip(parameter.data.tensor_split(len(ranks)), ranks, strict=True):
                if part.numel():
                    dist.broadcast(part, source)

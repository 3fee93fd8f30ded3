"""What each algorithm does to layers that share an input, and how the ranks share that work."""

import copy
from collections.abc import Container
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.projection import Projection
from ..quant.formats import Sparsity, Spec, divide, global_scale_for, round_scale
from ..quant.plan import Plan
from ..quant.quantizers import per_weight
from ..quant.settling import settle
from ..quant.solvers import (
    choose_mask,
    error_weights,
    factorize,
    find_scales,
    find_signed_scales,
    solve,
    without_outliers,
)
from ..system.ranks import rank, together, world_size
from .coupling import Band, in_turns
from .sweep import Group, InputStatistics

SOLVERS = ("gptq", "reconstruct")  # these choose a layer's codes together
_DAMPENING_AT_ONE_TOKEN_PER_INPUT = 2


@dataclass(frozen=True)
class Calibration:
    algorithm: str | None = None  # None when nothing new is quantized
    smoothing_strength: float | None = None
    sparsity: Sparsity | None = None
    prune_algorithm: str | None = None
    prune_layers: Container[str] = ()
    dampening: float = 0.01
    casts_kv: bool = False  # keys and values keep a scale of 1
    opening_tokens: int = 1  # those of a row in which its attention sink forms

    @property
    def solves_codes(self) -> bool:
        return self.algorithm in SOLVERS

    @property
    def smooths_outliers(self) -> bool:
        """Smoothing resizes rows and columns. That misleads pruning which compares rows, or ignores the inputs."""
        ranks_alike = not self.sparsity or bool(self.sparsity.run and self.prune_algorithm != "magnitude")
        return self.algorithm == "reconstruct" and self.smoothing_strength is None and ranks_alike

    @property
    def moves_only_codes(self) -> bool:
        """Whether a layer may keep its codes while others are calibrated: nothing is rescaled, fitted or pruned."""
        return self.algorithm in ("max", "mse", "gptq") and self.smoothing_strength is None and not self.sparsity

    @property
    def is_sequential(self) -> bool:
        """Whether a block sees what earlier ones lost. If not, ranges are those of the unquantized model."""
        return self.solves_codes or self.sparsity is not None

    def reads_data(self, plan: Plan) -> bool:
        has_ranges = bool(plan.kv) or any(spec.is_calibrated_input for spec in plan.inputs.values())
        is_plain = self.algorithm == "max" and self.smoothing_strength is None and not has_ranges
        return not (self.algorithm is None or is_plain) or self.prune_algorithm in ("sparsegpt", "wanda")


class Known:
    """What all rows of a group have in common, for the rank that takes this `part` of them."""

    def __init__(self, group: Group, seen: InputStatistics, how: Calibration, part: int, parts: int) -> None:
        self.part, self.parts, self.largest_input = part, parts, seen.largest.max()
        self.seen, self.largest = seen, dict[Spec, Tensor]()
        for spec in {layer.spec for layer in group.values() if layer.spec}:
            tops = [layer.weight.abs().amax((-2, -1), keepdim=True) for layer in group.values() if layer.spec == spec]
            self.largest[spec] = torch.stack(tops).amax(0)
        if seen.count.ndim > 1:  # experts have statistics and global scales of their own
            self.seen = seen = _share(seen, "__dict__", part, parts)
            self.largest = {spec: top.tensor_split(parts)[part] for spec, top in self.largest.items()}

        self.dampening: Tensor | float = how.dampening
        if how.solves_codes and seen.hessian is not None:
            if how.algorithm == "reconstruct":  # the fewer tokens show a correlation, the less it is trusted
                inputs_per_token = seen.hessian.shape[-1] / seen.count.view(-1, 1, 1).clamp(min=1)
                self.dampening += _DAMPENING_AT_ONE_TOKEN_PER_INPUT * inputs_per_token
            self.dampening = without_outliers(seen.hessian, self.dampening)
        self.factor = cache(partial(factorize, cast(Tensor, seen.hessian), self.dampening))


def compress_groups(
    groups: list[Group],
    statistics: list[InputStatistics],
    how: Calibration,
    block: int,
    couplings: dict[str, list[Band]],
) -> None:
    """Every rank takes a share of each group's rows or experts. What cannot be parted goes to one rank."""
    everyone, at_once = list(range(world_size())), []
    for index, (group, seen) in enumerate(zip(groups, statistics, strict=True)):
        if group.keys() & couplings:
            known = Known(group, seen, how, rank(), world_size())
            for rows in in_turns(group, couplings):
                together(partial(compress_layers, rows, known, how))
                _exchange(rows, everyone)
        else:
            at_once.append((group, seen, everyone if is_divisible(group, how) else [(block + index) % len(everyone)]))

    def compress_mine() -> None:
        for group, seen, ranks in at_once:
            if rank() in ranks:
                compress_layers(group, Known(group, seen, how, ranks.index(rank()), len(ranks)), how)

    together(compress_mine)
    for group, _, ranks in at_once:
        _exchange(group, ranks)


def _exchange(group: Group, solvers: list[int]) -> None:
    for parameter in (parameter for layer in group.values() for parameter in layer.parameters()):
        for piece, solver in zip(parameter.data.tensor_split(len(solvers)), solvers, strict=True):
            if piece.numel() and world_size() > 1:
                dist.broadcast(piece, solver)


def is_divisible(group: Group, how: Calibration) -> bool:
    def has_independent_rows(name: str, layer: Projection) -> bool:
        ranks_whole_matrix = name in how.prune_layers and how.sparsity and not how.sparsity.run
        return (not layer.spec or layer.spec.scales_within_rows) and not (
            ranks_whole_matrix and how.prune_algorithm != "wanda"
        )

    return all(layer.kind == "expert" or has_independent_rows(name, layer) for name, layer in group.items())


def _share(whole: Any, tensors: str, part: int, parts: int) -> Any:
    """A view of a layer or of statistics, with one part of the first dimension of each tensor in its dict `tensors`."""
    view, found = copy.copy(whole), getattr(whole, tensors)
    setattr(view, tensors, {key: t if t is None else t.tensor_split(parts)[part] for key, t in found.items()})
    return view


def compress_layers(group: Group, known: Known, how: Calibration) -> None:
    seen, factor, part, parts = known.seen, known.factor, known.part, known.parts
    layers = {name: _share(layer, "_parameters", part, parts) for name, layer in group.items() if part < layer.shape[0]}

    pruned = {name: how.sparsity for name in layers if name in how.prune_layers}
    solved_sparsity = pruned if how.prune_algorithm == "sparsegpt" else {}
    for name, layer in layers.items():
        if (sparsity := pruned.get(name)) and not solved_sparsity:
            scores = layer.weight.float().abs()
            if how.prune_algorithm == "wanda":
                scores *= seen.squares.where(seen.count > 0, 1).sqrt()[..., None, :]
            per_row = how.prune_algorithm == "wanda"
            layer.mask.bitwise_and_(choose_mask(scores.where(layer.mask.bool(), -1), sparsity, per_row))
        layer.weight.copy_(layer.unrounded_weight())

    if how.algorithm and layers:
        importance = None
        if how.solves_codes:
            importance = error_weights(factor(solved_sparsity.get(next(iter(layers))))).view_as(seen.squares)
        elif how.algorithm not in ("max", "smoothquant"):
            importance = seen.importance()
        for spec in dict.fromkeys(layer.spec for layer in layers.values() if layer.spec):
            alike = [layer for layer in layers.values() if layer.spec == spec]
            _set_scales(alike, spec, importance, known.largest[spec], how)
        for layer in layers.values():
            if layer.input_spec and layer.input_scale is not None:
                layer.input_scale.copy_(input_scale(known.largest_input, layer.input_spec, layer.dtype))

    stacks: dict[tuple, list[Projection]] = {}
    for name, layer in layers.items():
        sparsity = solved_sparsity.get(name)
        spec = layer.spec if how.solves_codes or not how.algorithm else None  # None: the scales of an earlier stage
        if sparsity or (spec and how.solves_codes):
            alone = name if sparsity and not sparsity.run else None  # each matrix must lose its own share
            stacks.setdefault((spec, sparsity, layer.mask is None, alone), []).append(layer)
    for (spec, sparsity, *_), stack in stacks.items():
        _solve_as_one(stack, known, how, sparsity, spec)


def input_scale(largest: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    largest = largest.float().where(largest > 0, 1)  # no token came, or only zeros
    if spec.grid.scale_type == "e4m3":
        return global_scale_for(largest, spec)
    return round_scale(divide(largest, spec.grid.highest), spec, dtype)


def _set_scales(layers: list[Projection], spec: Spec, importance: Any, largest: Tensor, how: Calibration) -> None:
    """Engines fuse these layers into one matrix, so what is one scale per tensor is found for them together."""
    shared = spec.per == "tensor" and find_scales(torch.cat([layer.weight for layer in layers], -2), spec, importance)
    has_sign = how.algorithm == "reconstruct" and spec.is_integer and spec.symmetric and spec.scales_within_rows
    has_sign |= spec.grid.in_gguf and spec.symmetric
    for layer in layers:
        if has_sign and not layer.input_spec:  # some kernels for quantized inputs misread a negative scale
            found = find_signed_scales(layer.weight, spec, importance)
        else:
            found = shared or find_scales(layer.weight, spec, importance, largest)
        for key, value in found._asdict().items():
            if value is not None:
                getattr(layer, key).copy_(value)


def _solve_as_one(
    layers: list[Any], known: Known, how: Calibration, sparsity: Sparsity | None, spec: Spec | None
) -> None:
    """The solver takes a turn for every column, however many rows there are."""

    def stacked(key: str) -> Any:
        is_scale = key in ("scale", "zero_point")
        if getattr(layers[0], key) is None or (is_scale and not spec):
            return None
        found = [(getattr(layer, key), layer.spec, layer.weight.shape) for layer in layers]
        return torch.cat([per_weight(*each) if is_scale else each[0] for each in found], -2)

    aim, scales = stacked("weight"), (stacked("scale"), stacked("zero_point"))
    weight, mask = solve(aim, known.factor(sparsity), stacked("mask"), sparsity, spec, *scales)
    if spec and known.seen.hessian is not None:
        improves = how.algorithm == "reconstruct"
        weight = settle(aim, weight, mask, known.seen.hessian, known.dampening, spec.grid, *scales, improves)
    rows = [layer.weight.shape[-2] for layer in layers]
    for layer, its_weight, its_mask in zip(layers, weight.split(rows, -2), mask.split(rows, -2), strict=True):
        layer.weight.copy_(its_weight)
        if layer.mask is not None:
            layer.mask.copy_(its_mask)

"""What each algorithm does to layers that share an input, and how the ranks share that work."""

import copy
from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.projection import Projection
from ..quant.formats import Sparsity, Spec, divide, global_scale_for, round_scale
from ..quant.plan import Plan
from ..quant.quantizers import per_weight
from ..quant.solvers import (
    Factor,
    choose_mask,
    error_weights,
    factorize,
    find_scales,
    find_signed_scales,
    solve,
    without_outliers,
)
from ..system.ranks import rank, together, world_size
from .sweep import Group, InputStatistics

SOLVERS = ("gptq", "reconstruct")  # these choose a layer's codes together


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


def compress_groups(groups: list[Group], statistics: list[InputStatistics], how: Calibration, turn: int) -> None:
    """Every rank takes a share of each group's rows or experts. Where rows depend on each other, ranks take turns."""
    everyone = list(range(world_size()))
    solvers = [
        everyone if _is_divisible(group, how) else [(turn + i) % len(everyone)] for i, group in enumerate(groups)
    ]

    def compress_mine() -> None:
        for group, seen, ranks in zip(groups, statistics, solvers, strict=True):
            if rank() in ranks:
                compress_layers(group, seen, how, ranks.index(rank()), len(ranks))

    together(compress_mine)
    for group, ranks in zip(groups, solvers, strict=True) if world_size() > 1 else []:
        for parameter in (parameter for layer in group.values() for parameter in layer.parameters()):
            for piece, solver in zip(parameter.data.tensor_split(len(ranks)), ranks, strict=True):
                if piece.numel():
                    dist.broadcast(piece, solver)


def _is_divisible(group: Group, how: Calibration) -> bool:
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


def compress_layers(group: Group, seen: InputStatistics, how: Calibration, part: int = 0, parts: int = 1) -> None:
    largest_input, tops = seen.largest.max(), {name: _largest(layer.weight) for name, layer in group.items()}
    if seen.count.ndim > 1:  # experts have statistics and global scales of their own
        seen, tops = _share(seen, "__dict__", part, parts), {n: t.tensor_split(parts)[part] for n, t in tops.items()}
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

    @cache
    def factor(sparsity: Sparsity | None) -> Factor:
        assert seen.hessian is not None
        damping = without_outliers(seen.hessian, how.dampening) if how.solves_codes else how.dampening
        return factorize(seen.hessian, damping, sparsity)

    if how.algorithm and layers:
        importance = None
        if how.solves_codes:
            importance = error_weights(factor(solved_sparsity.get(next(iter(layers))))).view_as(seen.squares)
        elif how.algorithm not in ("max", "smoothquant"):
            importance = seen.importance()
        for spec in dict.fromkeys(layer.spec for layer in layers.values() if layer.spec):
            top = torch.stack([tops[name] for name, layer in group.items() if layer.spec == spec]).amax(0)
            _set_scales([layer for layer in layers.values() if layer.spec == spec], spec, importance, top, how)
        for layer in layers.values():
            if layer.input_spec and layer.input_scale is not None:
                layer.input_scale.copy_(input_scale(largest_input, layer.input_spec, layer.dtype))

    stacks: dict[tuple, list[Projection]] = {}
    for name, layer in layers.items():
        sparsity = solved_sparsity.get(name)
        spec = layer.spec if how.solves_codes or not how.algorithm else None  # None: the scales of an earlier stage
        if sparsity or (spec and how.solves_codes):
            alone = name if sparsity and not sparsity.run else None  # each matrix must lose its own share
            stacks.setdefault((spec, sparsity, layer.mask is None, alone), []).append(layer)
    for (spec, sparsity, *_), stack in stacks.items():
        _solve_as_one(stack, factor(sparsity), sparsity, spec)


def _largest(weight: Tensor) -> Tensor:
    return weight.abs().amax((-2, -1), keepdim=True)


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


def _solve_as_one(layers: list[Any], factor: Factor, sparsity: Sparsity | None, spec: Spec | None) -> None:
    """The solver takes a turn for every column, however many rows there are."""

    def stacked(key: str) -> Any:
        is_scale = key in ("scale", "zero_point")
        if getattr(layers[0], key) is None or (is_scale and not spec):
            return None
        found = [(getattr(layer, key), layer.spec, layer.weight.shape) for layer in layers]
        return torch.cat([per_weight(*each) if is_scale else each[0] for each in found], -2)

    weight, mask = solve(
        stacked("weight"), factor, stacked("mask"), sparsity, spec, *map(stacked, ("scale", "zero_point"))
    )
    rows = [layer.weight.shape[-2] for layer in layers]
    for layer, its_weight, its_mask in zip(layers, weight.split(rows, -2), mask.split(rows, -2), strict=True):
        layer.weight.copy_(its_weight)
        if layer.mask is not None:
            layer.mask.copy_(its_mask)

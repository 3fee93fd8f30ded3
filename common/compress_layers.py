"""Give the layers that share an input their scales, masks and compensated weights."""

from functools import cache

import torch
from torch import Tensor

from .errors import UserError
from .formats import Spec, divide, global_scale_for, round_scale
from .masks import Sparsity, choose_mask
from .observers import InputStatistics
from .projection import Projection
from .run import Compression
from .scale_search import find_scales
from .solver import Factor, error_weights, factorize, solve, without_outliers


def check_finite(groups: list[dict[str, Projection]], statistics: list[InputStatistics]) -> None:
    """In the order of the calls, so that the layer that is named is where the trouble begins."""
    for layers, seen in zip(groups, statistics, strict=True):
        for name, layer in layers.items():
            if not (seen.squares.isfinite().all() and layer.weight.isfinite().all()):
                raise UserError(
                    f"The weights or inputs of {name} are not finite. Check that the model runs in transformers, or "
                    "copy it again."
                )


def compress_layers(layers: dict[str, Projection], seen: InputStatistics, how: Compression, dampening: float) -> None:
    pruned = {name: how.sparsity for name in layers if how.prunes_at_once and name in how.prune_layers}
    solved_sparsity = pruned if how.prune_algorithm == "sparsegpt" else {}
    for name, layer in layers.items():
        if (sparsity := pruned.get(name)) and not solved_sparsity:
            assert layer.mask is not None
            scores = layer.weight.float().abs()
            if how.prune_algorithm == "wanda":
                scores *= seen.squares.where(seen.count > 0, 1).sqrt()[..., None, :]
            per_row = how.prune_algorithm == "wanda"
            layer.mask &= choose_mask(scores.where(layer.mask.bool(), -1), sparsity, per_row)
        layer.weight.copy_(layer.unrounded_weight())

    @cache
    def factor(sparsity: Sparsity | None) -> Factor:
        assert seen.hessian is not None
        damping = without_outliers(seen.hessian, dampening) if how.solves_codes else dampening
        return factorize(seen.hessian, damping, sparsity)

    if how.algorithm:
        importance = None
        if how.solves_codes:
            importance = error_weights(factor(solved_sparsity.get(next(iter(layers))))).view_as(seen.squares)
        elif how.algorithm not in ("max", "smoothquant"):
            importance = seen.importance()
        _set_weight_scales(list(layers.values()), importance)
        for layer in layers.values():
            if layer.input_spec and layer.input_scale is not None:
                layer.input_scale.copy_(input_scale(seen.largest.max(), layer.input_spec, layer.dtype))

    for name, layer in layers.items():
        sparsity = solved_sparsity.get(name)
        spec = layer.spec if how.solves_codes or not how.algorithm else None  # None: the scales of an earlier stage
        if sparsity or (spec and how.solves_codes):
            weight, mask = solve(
                layer.weight, factor(sparsity), layer.mask, sparsity, spec, layer.scale, layer.zero_point
            )
            layer.weight.copy_(weight)
            if layer.mask is not None:
                layer.mask.copy_(mask)


def input_scale(largest: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    largest = largest.float().where(largest > 0, 1)  # no token came, or only zeros
    if spec.grid.scale_type == "e4m3":
        return global_scale_for(largest, spec)
    return round_scale(divide(largest, spec.grid.highest), spec, dtype)


def _set_weight_scales(layers: list[Projection], importance: Tensor | None) -> None:
    """Engines fuse these layers into one matrix, so what is one scale per tensor is found for them together."""
    for spec in dict.fromkeys(layer.spec for layer in layers if layer.spec):
        alike = [layer for layer in layers if layer.spec == spec]
        fused = torch.cat([layer.weight for layer in alike], dim=-2)
        shared = find_scales(fused, spec, importance) if spec.per == "tensor" else None
        largest = fused.abs().amax((-2, -1), keepdim=True)
        for layer in alike:
            scales = shared or find_scales(layer.weight, spec, importance, largest)
            for key, value in scales._asdict().items():
                if value is not None:
                    getattr(layer, key).copy_(value)

"""Prune and quantize a group of layers that share an input. These are the steps that algorithms.py puts together."""

import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..model.projection import Projection
from ..quant.coordinate_descent import coordinate_descent
from ..quant.formats import Spec, static_scale
from ..quant.gptq import column_importance, factorize, robust_dampening, solve
from ..quant.masks import Sparsity, choose_mask, magnitude_scores, wanda_scores
from ..quant.quantizers import expand_scales
from ..quant.scale_search import Scales, find_scales, find_signed_scales
from .observers import ActivationStatistics, LayerGroup
from .options import Calibration

_DAMPENING_AT_ONE_TOKEN_PER_INPUT = 2


class LayerProblem:
    """Holds the layers that an algorithm must quantize, and the statistics of the input that they share.

    Ranks share the work, so a layer here may have only some of the real layer's rows or experts. Take its size from
    `layer.weight`, and write results into its tensors in place, as with `layer.weight.copy_(new)`.
    """

    def __init__(
        self,
        layers: LayerGroup,
        statistics: ActivationStatistics,
        calibration: Calibration,
        input_absmax: Tensor,
        weight_absmax: dict[Spec, Tensor],
    ) -> None:
        self.layers = layers
        self.statistics = statistics
        self.calibration = calibration
        # These two are taken over the whole layers, for the scales that all their rows share.
        self.input_absmax = input_absmax
        self.weight_absmax = weight_absmax
        self.left_to_prune: dict[str, Sparsity] = {}  # the layers that wait for SparseGPT

        hessian: Any = statistics.hessian
        self.dampening: Tensor | float = calibration.dampening
        if calibration.solves_codes and hessian is not None:
            if calibration.method.reconstructs:  # the fewer tokens show a correlation, the less it is trusted
                inputs_per_token = hessian.shape[-1] / statistics.count.view(-1, 1, 1).clamp(min=1)
                self.dampening += _DAMPENING_AT_ONE_TOKEN_PER_INPUT * inputs_per_token
            self.dampening = robust_dampening(hessian, self.dampening)
        self.inverse_hessian = cache(partial(factorize, hessian, self.dampening))  # takes the sparsity, or None

    def with_layers(self, layers: LayerGroup) -> "LayerProblem":
        """Return the problem for other rows of the same layers. The Hessian is not factorized again."""
        problem = copy.copy(self)
        problem.layers = layers
        return problem

    def gptq_importance(self) -> Tensor:
        """Return what each column's squared rounding error will cost after GPTQ has made up for it: [..., K]."""
        sparsity = self.left_to_prune.get(next(iter(self.layers)))  # it decides the order of the columns
        return column_importance(self.inverse_hessian(sparsity)).view_as(self.statistics.sum_of_squares)

    def choose_scales(self, importance: Tensor | None, signed: bool = False) -> None:
        """Set the weights' scales and zero points: by a search if there is an `importance` [..., K], else by min-max.

        `signed` allows negative scales where they help.
        """
        for spec in dict.fromkeys(layer.spec for layer in self.layers.values() if layer.spec):
            layers = [layer for layer in self.layers.values() if layer.spec == spec]
            if spec.per == "tensor":  # engines fuse these layers into one matrix, which has one scale
                scales = find_scales(torch.cat([layer.weight for layer in layers], -2), spec, importance)
            for layer in layers:
                if _takes_signed_scales(layer, spec, signed):
                    scales = find_signed_scales(layer.weight, spec, importance)
                elif spec.per != "tensor":
                    scales = find_scales(layer.weight, spec, importance, self.weight_absmax[spec])
                _store_scales(layer, scales)

    def solve_codes(self, descend: bool = False) -> None:
        """Update the weights by GPTQ, and with `descend` by coordinate descent after it. The scales must be set.

        Layers that wait for SparseGPT are pruned in the same pass over the columns.
        """
        self.apply_solver({name: layer.spec for name, layer in self.layers.items()}, descend)

    def apply_solver(self, specs: dict[str, Spec | None], descend: bool = False) -> None:
        """Give the solver the layers that `specs` names. Where the spec is None, it only prunes."""
        # The solver's time goes into its loop over the columns, so layers that are treated alike are stacked.
        stacks: dict[tuple, list[Projection]] = {}
        for name, spec in specs.items():
            layer = self.layers[name]
            sparsity = self.left_to_prune.pop(name, None)
            if spec or sparsity:
                is_unstructured = sparsity and not sparsity.group_size  # then each matrix must lose its own share
                key = (spec, sparsity, layer.mask is None, name if is_unstructured else None)
                stacks.setdefault(key, []).append(layer)
        for (spec, sparsity, _, _), layers in stacks.items():
            self._solve_stacked(layers, spec, sparsity, descend)

    def _solve_stacked(self, layers: list[Any], spec: Spec | None, sparsity: Sparsity | None, descend: bool) -> None:
        target = torch.cat([layer.weight for layer in layers], -2)  # [..., the rows of all layers, K]
        mask = None if layers[0].mask is None else torch.cat([layer.mask for layer in layers], -2)
        scale: Any = None
        zero_point = None
        if spec:
            scale = torch.cat([expand_scales(layer.scale, spec, layer.weight.shape) for layer in layers], -2)
        if spec and not spec.symmetric:
            zero_point = torch.cat([expand_scales(layer.zero_point, spec, layer.weight.shape) for layer in layers], -2)

        weight, mask = solve(target, self.inverse_hessian(sparsity), mask, sparsity, spec, scale, zero_point)
        hessian = self.statistics.hessian
        if spec and hessian is not None:  # without `descend`, this changes no code, but gives training a better start
            weight = coordinate_descent(
                target, weight, mask, hessian, self.dampening, spec.grid, scale, zero_point, changes_codes=descend
            )

        rows = [layer.weight.shape[-2] for layer in layers]
        for layer, its_weight, its_mask in zip(layers, weight.split(rows, -2), mask.split(rows, -2), strict=True):
            layer.weight.copy_(its_weight)
            if layer.mask is not None:
                layer.mask.copy_(its_mask)


def compress_layers(problem: LayerProblem) -> None:
    """Prune and quantize the problem's layers in place."""
    calibration = problem.calibration
    if not problem.layers:
        return

    # Magnitude and Wanda prune first. SparseGPT waits, since it can prune and quantize in one pass.
    for name, layer in problem.layers.items():
        if calibration.sparsity and name in calibration.prune_layers:
            if calibration.prune_algorithm == "sparsegpt":
                problem.left_to_prune[name] = calibration.sparsity
            else:
                _prune_by_score(layer, problem.statistics, calibration.sparsity, calibration.prune_algorithm)
        layer.weight.copy_(layer.unquantized_weight())  # applies the mask

    if calibration.algorithm:
        calibration.method.quantize(problem)
        for layer in problem.layers.values():
            if layer.input_spec and layer.input_scale is not None:
                layer.input_scale.copy_(static_scale(problem.input_absmax, layer.input_spec, layer.dtype))

    # Prune what the algorithm has not. A model that was quantized by an earlier run is solved on the grid that it has.
    specs = {name: None if calibration.algorithm else problem.layers[name].spec for name in problem.left_to_prune}
    problem.apply_solver(specs)


def _prune_by_score(layer: Any, statistics: ActivationStatistics, sparsity: Sparsity, algorithm: str | None) -> None:
    is_wanda = algorithm == "wanda"
    scores = wanda_scores(layer.weight, statistics.norms()) if is_wanda else magnitude_scores(layer.weight)
    scores = scores.where(layer.mask.bool(), -1)  # zeros that exist are counted first
    layer.mask.bitwise_and_(choose_mask(scores, sparsity, per_row=is_wanda))


def _takes_signed_scales(layer: Projection, spec: Spec, signed: bool) -> bool:
    if layer.input_spec or not spec.symmetric:  # some kernels for quantized activations misread a negative scale
        return False
    return spec.grid.in_gguf or (signed and spec.is_integer and spec.scales_within_rows)  # llama.cpp always has them


def _store_scales(layer: Projection, scales: Scales) -> None:
    for key, value in scales._asdict().items():
        if value is not None:
            getattr(layer, key).copy_(value)

"""Calibration and one-shot pruning: one pass over a model's blocks, and what each algorithm does to their layers.

Each rank observes its share of the rows. The layers of a block are then shared out among the ranks to be solved.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.architecture import first_tensor, install, unique_tensors
from ..model.projection import Projection
from ..quant.formats import Sparsity, Spec, divide, global_scale_for, round_scale
from ..quant.plan import Plan, Reader
from ..quant.solvers import Factor, Scales, choose_mask, error_weights, factorize, find_scales, solve, without_outliers
from ..system.device import device
from ..system.errors import UserError
from ..system.ranks import is_main, on_main, progress_bar, rank, say, together, world_size
from .reconstruction import Reconstruction
from .smoothing import smooth
from .sweep import Group, InputStatistics, Sweep, group_by_input, materialize, observe

SOLVERS = ("gptq", "reconstruct")  # these choose a layer's codes together


@dataclass(frozen=True)
class Calibration:
    algorithm: str | None = None  # None when nothing new is quantized
    smoothing_strength: float | None = None
    sparsity: Sparsity | None = None
    prune_algorithm: str | None = None
    prune_layers: Container[str] = ()
    dampening: float = 0.01
    opening_tokens: int = 1  # those of a row in which its attention sink forms

    @property
    def solves_codes(self) -> bool:
        return self.algorithm in SOLVERS

    @property
    def is_sequential(self) -> bool:
        """Whether a block sees what earlier ones lost. If not, ranges are those of the unquantized model."""
        return self.solves_codes or self.sparsity is not None

    def reads_data(self, plan: Plan) -> bool:
        has_ranges = bool(plan.kv) or any(spec.is_calibrated_input for spec in plan.inputs.values())
        is_plain = self.algorithm == "max" and self.smoothing_strength is None and not has_ranges
        return not (self.algorithm is None or is_plain) or self.prune_algorithm in ("sparsegpt", "wanda")


class Findings(NamedTuple):
    same_input: list[list[str]]
    never_called: list[str]  # a model may use a layer's weight directly, and training would not see its quantizer
    output_errors: dict[str, float]


@torch.no_grad()
def calibrate_blocks(
    model: Any, plan: Plan, read: Reader, batches: list[Tensor], how: Calibration, finished: Sequence[Reader] = ()
) -> Iterator[tuple[int | None, dict[str, Tensor], Findings]]:
    """Yields each block's number, tensors and findings, and last, as None, those of all that is outside the blocks.

    `model` has its parameters on the meta device, and `batches` are this rank's. The tensors are gone once the next
    block is asked for. `finished` has the first blocks of an earlier pass, which are replayed and not yielded.
    """
    layers = install(model, plan)
    _set_quantizing(layers, False)
    for buffer in model.buffers():
        buffer.data = buffer.to(device())
    sweep = Sweep(model, batches)
    outside = {name: t for name, t in unique_tensors(model)[0].items() if not name.startswith(f"{sweep.stack}.")}
    materialize(outside, read)

    def attention_in(part: dict[str, Tensor]) -> dict[str, Spec]:
        return {name: spec for name, spec in plan.kv.items() if how.algorithm and f"{name}.kv_scales" in part}

    not_smoothed: set[str] = set()
    with progress_bar("calibrating", len(sweep.blocks)) as progress:
        for index, block in enumerate(sweep.blocks):
            prefix = f"{sweep.stack}.{index}."
            part = block.state_dict(prefix=prefix, keep_vars=True)
            own = {name: layer for name, layer in layers.items() if name.startswith(prefix)}
            materialize(part, read)
            groups = [{name: own[name] for name in names} for names in on_main(partial(group_by_input, sweep, own))]
            if how.smoothing_strength is not None or how.algorithm == "awq":
                not_smoothed.update(name.removeprefix(prefix) for name in smooth(sweep, groups, how.smoothing_strength))
            if index < len(finished):
                if how.algorithm == "reconstruct":  # later blocks still need the original's outputs
                    observe(sweep, [], False, list(attention_in(part)), sweep.advance_originals)
                materialize(part, finished[index])
            else:
                yield index, part, _compress(sweep, plan, how, groups, attention_in(part))
            _set_quantizing(own, how.is_sequential)
            together(sweep.advance)
            progress.update()

    groups = [{name: layer} for name, layer in layers.items() if f"{name}.weight" in outside]
    yield None, outside, _compress(sweep, plan, how, groups, {})
    if not_smoothed:
        say(f"Not smoothed, since no earlier layer can take the factors: {', '.join(sorted(not_smoothed))}.")


def with_findings(plan: Plan, findings: Findings) -> Plan:
    unused = [name for name in findings.never_called if name in plan.weights or name in plan.inputs]
    weights, inputs = ({n: s for n, s in specs.items() if n not in unused} for specs in (plan.weights, plan.inputs))
    same_input = plan.same_input + [group for group in findings.same_input if group not in plan.same_input]
    left_alone = plan.left_alone | dict.fromkeys(unused, "the model never calls it")
    return replace(plan, weights=weights, inputs=inputs, same_input=same_input, left_alone=left_alone)


def _set_quantizing(layers: Group, quantizing: bool) -> None:
    for layer in layers.values():
        layer.quantizing = quantizing


def _compress(sweep: Sweep, plan: Plan, how: Calibration, groups: list[Group], kv: dict[str, Spec]) -> Findings:
    """Leaves the layers quantizing."""
    changed = [group for group in groups if any(map(plan.changes, group))]
    stages: Iterable[tuple[list[Group], list[InputStatistics]]]
    if how.algorithm == "reconstruct" and sweep.index < len(sweep.blocks):
        fit = Reconstruction(sweep, groups, how.opening_tokens)
        largest_kv, stages = fit.run_original(list(kv)), fit.stages(changed)
    else:
        with_hessian = how.solves_codes or how.prune_algorithm == "sparsegpt"
        statistics, largest_kv = observe(sweep, changed, with_hessian, list(kv))
        stages = [(changed, statistics)]
    for (name, spec), largest in zip(kv.items(), largest_kv, strict=True):
        scales = sweep.model.get_submodule(name).kv_scales
        scales.copy_(input_scale(largest, spec, scales.dtype))

    findings = Findings([list(group) for group in groups if len(group) > 1], [], {})
    for stage, statistics in stages:
        findings.output_errors.update(_solve(sweep, plan, how, stage, statistics))
        unseen = [group for group, seen in zip(stage, statistics, strict=True) if not seen.count.any()]
        layers = {name: layer for group in unseen for name, layer in group.items() if layer.kind != "embedding"}
        findings.never_called.extend(name for name in layers if "expert" not in name)
    return findings


def _solve(sweep: Sweep, plan: Plan, how: Calibration, groups: list[Group], seen: list[InputStatistics]) -> dict:
    """Shares the groups out among the ranks. Returns each layer's output error."""
    on_main(partial(check_finite, groups, seen))
    changed = {name: layer for group in groups for name, layer in group.items() if plan.changes(name)}
    samples = together(lambda: sweep.calls(changed) if is_main() and changed else {})
    solvers = [(sweep.index + index) % world_size() for index in range(len(groups))]

    def solve_mine() -> None:
        for index in (index for index, solver in enumerate(solvers) if solver == rank()):
            compress_layers(groups[index], seen[index], how)

    together(solve_mine)
    for group, solver in zip(groups, solvers, strict=True):
        for parameter in (parameter for layer in group.values() for parameter in layer.parameters()):
            dist.broadcast(parameter.data, solver)
    _set_quantizing(changed, True)
    return {name: _output_error(changed[name], *calls[-1]) for name, calls in samples.items()}


def _output_error(layer: Projection, given: tuple, before: Tensor) -> float:
    """The root mean square, over tokens, of the change in a token's output relative to that output."""
    change = (first_tensor(layer(*given)).float() - before).norm(dim=-1)
    return float((change / before.float().norm(dim=-1).clamp(min=1e-12)).square().mean().sqrt())


def check_finite(groups: list[Group], statistics: list[InputStatistics]) -> None:
    """In the order of the calls, so that the layer that is named is where the trouble begins."""
    for layers, seen in zip(groups, statistics, strict=True):
        for name, layer in layers.items():
            if not (seen.squares.isfinite().all() and layer.weight.isfinite().all()):
                fix = "Check that the model runs in transformers, or copy it again."
                raise UserError(f"The weights or inputs of {name} are not finite. {fix}")


def compress_layers(layers: Group, seen: InputStatistics, how: Calibration) -> None:
    pruned = {name: how.sparsity for name in layers if name in how.prune_layers}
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
        damping = without_outliers(seen.hessian, how.dampening) if how.solves_codes else how.dampening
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
            fixed = Scales(layer.scale, layer.zero_point)
            weight, mask = solve(layer.weight, factor(sparsity), layer.mask, sparsity, spec, fixed)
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

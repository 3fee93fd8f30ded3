"""Calibration and one-shot pruning: one pass over a model's blocks. Each rank observes its share of the rows."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.architecture import first_tensor
from ..model.experts import is_routed_expert
from ..model.installing import install
from ..model.projection import Projection
from ..quant.formats import Spec
from ..quant.plan import Plan, Reader
from ..system.errors import UserError
from ..system.ranks import is_main, on_main, progress_bar, together
from .coupling import Band, measure_couplings
from .layers import Calibration, compress_groups, input_scale, is_divisible
from .reconstruction import Reconstruction
from .smoothing import awq_factors, balanced_factors, smooth, smoothquant_factors
from .sweep import Group, InputStatistics, Sweep, group_by_input, load_outside, materialize, observe


class Findings(NamedTuple):
    same_input: list[list[str]]
    never_called: list[str]  # a model may use a layer's weight directly, and training would not see its quantizer
    output_errors: dict[str, float]
    not_smoothed: Sequence[str] = ()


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
    sweep = Sweep(model, batches)
    outside = together(lambda: load_outside(sweep, read))

    def attention_in(part: dict[str, Tensor]) -> dict[str, Spec]:
        is_calibrated = how.algorithm and not how.casts_kv
        return {name: spec for name, spec in plan.kv.items() if is_calibrated and f"{name}.kv_scales" in part}

    with progress_bar("calibrating", len(sweep.blocks)) as progress:
        for index, block in enumerate(sweep.blocks):
            prefix = f"{sweep.stack}.{index}."
            part = block.state_dict(prefix=prefix, keep_vars=True)
            own = {name: layer for name, layer in layers.items() if name.startswith(prefix)}
            together(partial(materialize, part, read))
            groups = [{name: own[name] for name in names} for names in on_main(partial(group_by_input, sweep, own))]
            left = _smooth_as_asked(sweep, how, groups)
            if index < len(finished):
                if how.algorithm == "reconstruct":  # later blocks still need the original's outputs
                    observe(sweep, [], False, list(attention_in(part)), sweep.advance_originals)
                together(partial(materialize, part, finished[index]))
            else:
                yield index, part, _compress(sweep, plan, how, groups, attention_in(part), left)
            _set_quantizing(own, how.is_sequential)
            together(sweep.advance)
            progress.update()

    groups = [{name: layer} for name, layer in layers.items() if f"{name}.weight" in outside]
    yield None, outside, _compress(sweep, plan, how, groups, {}, [])


def with_findings(plan: Plan, findings: Findings) -> Plan:
    unused = [name for name in findings.never_called if name in plan.weights or name in plan.inputs]
    weights, inputs = ({n: s for n, s in specs.items() if n not in unused} for specs in (plan.weights, plan.inputs))
    same_input = plan.same_input + [group for group in findings.same_input if group not in plan.same_input]
    left_alone = plan.left_alone | dict.fromkeys(unused, "the model never calls it")
    return replace(plan, weights=weights, inputs=inputs, same_input=same_input, left_alone=left_alone)


def _set_quantizing(layers: Group, quantizing: bool) -> None:
    for layer in layers.values():
        layer.quantizing = quantizing


def _smooth_as_asked(sweep: Sweep, how: Calibration, groups: list[Group]) -> list[str]:
    if (strength := how.smoothing_strength) is None and how.algorithm != "awq":
        return []
    choose = awq_factors if strength is None else partial(smoothquant_factors, strength)
    return smooth(sweep, groups, observe(sweep, groups, strength is None, attention=[])[0], choose)


def _compress(
    sweep: Sweep, plan: Plan, how: Calibration, groups: list[Group], kv: dict[str, Spec], not_smoothed: list[str]
) -> Findings:
    """Leaves the layers quantizing."""
    changed = [group for group in groups if any(map(plan.changes, group))]
    stages: Iterable[tuple[list[Group], list[InputStatistics]]]
    if reconstructs := how.algorithm == "reconstruct" and sweep.index < len(sweep.blocks):
        fit = Reconstruction(sweep, groups, how.opening_tokens)
        statistics, largest_kv = fit.run_original(changed, list(kv))
        if how.smooths_outliers:  # which leaves the targets as they are, and makes no key or value larger
            not_smoothed = smooth(sweep, changed, statistics, balanced_factors)
        stages = fit.stages(changed)
    else:
        with_hessian = how.solves_codes or how.prune_algorithm == "sparsegpt"
        statistics, largest_kv = observe(sweep, changed, with_hessian, list(kv))
        stages = [(changed, statistics)]
    for (name, spec), largest in zip(kv.items(), largest_kv, strict=True):
        scales = sweep.model.get_submodule(name).kv_scales
        scales.copy_(input_scale(largest, spec, scales.dtype))

    # A single expert sees too few tokens to show how its rows are coupled.
    in_parts = [group for group in changed if is_divisible(group, how) and not any(map(is_routed_expert, group))]
    couplings = measure_couplings(sweep, dict(ChainMap(*in_parts))) if reconstructs else {}
    findings = Findings([list(group) for group in groups if len(group) > 1], [], {}, not_smoothed)
    for stage, statistics in stages:
        findings.output_errors.update(_solve(sweep, plan, how, stage, statistics, couplings))
        unseen = [group for group, seen in zip(stage, statistics, strict=True) if not seen.count.any()]
        layers = {name: layer for group in unseen for name, layer in group.items() if layer.kind != "embedding"}
        findings.never_called.extend(name for name in layers if not is_routed_expert(name))
    return findings


def _solve(
    sweep: Sweep,
    plan: Plan,
    how: Calibration,
    groups: list[Group],
    seen: list[InputStatistics],
    couplings: dict[str, list[Band]],
) -> dict:
    """Returns each layer's output error."""
    on_main(partial(check_finite, groups, seen))
    changed = {name: layer for group in groups for name, layer in group.items() if plan.changes(name)}
    samples = together(lambda: sweep.calls(changed) if is_main() and changed else {})
    compress_groups(groups, seen, how, sweep.index, couplings)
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

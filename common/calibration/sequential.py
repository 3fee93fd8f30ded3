"""Sequential calibration: one pass over the model, with one block in memory at a time, as in GPTQ and SparseGPT.

For each block:

1. Load its weights, and find out which of its layers share an input.
2. If asked, move outliers from the activations into the weights (smoothing.py).
3. Pass the calibration text through it, and collect statistics of each layer's input (observers.py).
4. Prune and quantize its layers (layers.py), with the algorithm that was chosen (algorithms.py).
5. Pass the text through it again to get the next block's inputs, and free its weights.

Every rank holds the whole block. The ranks share the text in steps 3 and 5, and each layer's rows in step 4.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.architecture import first_tensor
from ..model.experts import is_routed_expert
from ..model.prepare import prepare_model
from ..model.projection import Projection
from ..quant.formats import Spec, static_scale
from ..quant.plan import Plan, Reader
from ..system.errors import UserError
from ..system.ranks import is_main, on_main, progress_bar, together
from .block_runner import BlockRunner, load_outside_blocks, materialize
from .distributing import compress_across_ranks, is_divisible
from .observers import ActivationStatistics, LayerGroup, group_by_input, observe
from .options import Calibration
from .output_hessian import OutputHessians, measure_output_hessians
from .reconstruction import Reconstruction
from .smoothing import awq_factors, balanced_factors, smooth, smoothquant_factors


class BlockReport(NamedTuple):
    """Holds what calibration found out about one block. It is stored with the block, under these keys."""

    same_input: list[list[str]]  # the groups of layers that share an input
    never_called: list[str]  # a model may use a layer's weight directly, and training would not see its quantizer
    output_errors: dict[str, float]  # how much compression changed each layer's output
    not_smoothed: Sequence[str] = ()


@torch.no_grad()
def calibrate_blocks(
    model: Any,
    plan: Plan,
    read: Reader,
    batches: list[Tensor],
    calibration: Calibration,
    finished: Sequence[Reader] = (),
) -> Iterator[tuple[int | None, dict[str, Tensor], BlockReport]]:
    """Calibrate a model, and yield each block's index, tensors and report. What is outside the blocks comes last.

    `model` has its parameters on the meta device, and `batches` are this rank's token ids [documents, length]. The
    tensors are freed when the next block is asked for. After an interruption, `finished` reads each block that was
    already done. Those blocks are not yielded again.
    """
    layers = prepare_model(model, plan)
    _enable_fake_quant(layers, False)
    runner = BlockRunner(model, batches)
    outside = together(partial(load_outside_blocks, runner, read))
    calibrated_kv = plan.kv if calibration.algorithm and not calibration.casts_kv else {}

    with progress_bar("calibrating", len(runner.blocks)) as progress:
        for index, block in enumerate(runner.blocks):
            prefix = f"{runner.stack}.{index}."
            tensors = block.state_dict(prefix=prefix, keep_vars=True)
            block_layers = {name: layer for name, layer in layers.items() if name.startswith(prefix)}
            kv_specs = {name: spec for name, spec in calibrated_kv.items() if f"{name}.kv_scales" in tensors}

            # Steps 1 and 2
            together(partial(materialize, tensors, read))
            groups = group_by_input(runner, block_layers)
            not_smoothed = _smooth_if_asked(runner, calibration, groups)

            # Steps 3 and 4
            if index >= len(finished):
                yield index, tensors, _compress_block(runner, plan, calibration, groups, kv_specs, not_smoothed)
            else:
                if calibration.method.reconstructs:  # later blocks still need the unquantized model's hidden states
                    observe(runner, [], False, list(kv_specs), runner.advance_original)
                together(partial(materialize, tensors, finished[index]))

            # Step 5
            _enable_fake_quant(block_layers, calibration.is_sequential)
            together(runner.advance)
            gc.collect()  # torch's pytrees make reference cycles, which would keep this block's tensors
            progress.update()

    groups = [{name: layer} for name, layer in layers.items() if f"{name}.weight" in outside]  # embedding and head
    yield None, outside, _compress_block(runner, plan, calibration, groups, {}, [])


def _smooth_if_asked(runner: BlockRunner, calibration: Calibration, groups: list[LayerGroup]) -> list[str]:
    """Apply SmoothQuant or AWQ to the current block, and return the layers that could not be smoothed."""
    if calibration.smoothing_strength is not None:
        statistics, _ = observe(runner, groups, with_hessian=False)
        return smooth(runner, groups, statistics, partial(smoothquant_factors, calibration.smoothing_strength))
    if calibration.method.applies_awq:
        statistics, _ = observe(runner, groups, with_hessian=True)
        return smooth(runner, groups, statistics, awq_factors)
    return []


def _compress_block(
    runner: BlockRunner,
    plan: Plan,
    calibration: Calibration,
    all_groups: list[LayerGroup],
    kv_specs: dict[str, Spec],
    not_smoothed: list[str],
) -> BlockReport:
    """Observe the current block, and prune and quantize its layers in place."""
    groups = [group for group in all_groups if any(map(plan.changes, group))]

    # A phase is some of the groups, with the statistics of their inputs. Most algorithms take all groups at once.
    # Reconstruction takes a few at a time, and observes each phase only when those before it are quantized.
    phases: Iterable[tuple[list[LayerGroup], list[ActivationStatistics]]]
    output_hessians: OutputHessians = {}
    if calibration.method.reconstructs and runner.index < len(runner.blocks):
        reconstruction = Reconstruction(runner, all_groups, calibration.opening_tokens)
        statistics, kv_absmax = reconstruction.record_targets(groups, list(kv_specs))
        if calibration.smooths_outliers:  # this leaves the targets as they are, and makes no key or value larger
            not_smoothed = smooth(runner, groups, statistics, balanced_factors)
        _set_kv_scales(runner.model, kv_specs, kv_absmax)
        output_hessians = measure_output_hessians(runner, _layers_solved_by_rows(groups, calibration))
        phases = reconstruction.phases(groups)
    else:
        statistics, kv_absmax = observe(runner, groups, calibration.needs_hessian, list(kv_specs))
        _set_kv_scales(runner.model, kv_specs, kv_absmax)
        phases = [(groups, statistics)]

    output_errors = {}
    never_called = []
    for phase, statistics in phases:
        on_main(partial(_check_finite, phase, statistics))
        layers = {name: layer for name, layer in _merged(phase).items() if plan.changes(name)}
        samples = together(partial(_sample_calls, runner, layers))

        compress_across_ranks(phase, statistics, calibration, runner, output_hessians)
        _enable_fake_quant(layers, True)

        for name, (inputs, original_output) in samples.items():
            output_errors[name] = _output_error(layers[name], inputs, original_output)
        never_called += _never_called(phase, statistics)

    same_input = [list(group) for group in all_groups if len(group) > 1]
    return BlockReport(same_input, never_called, output_errors, not_smoothed)


def _enable_fake_quant(layers: dict[str, Projection], enabled: bool) -> None:
    for layer in layers.values():
        layer.fake_quant_enabled = enabled


def _merged(groups: list[LayerGroup]) -> dict[str, Projection]:
    layers: dict[str, Projection] = {}
    for group in groups:
        layers |= group
    return layers


def _set_kv_scales(model: Any, kv_specs: dict[str, Spec], kv_absmax: Tensor) -> None:
    for (name, spec), absmax in zip(kv_specs.items(), kv_absmax, strict=True):
        scales = model.get_submodule(name).kv_scales  # [2]: for the keys and for the values
        scales.copy_(static_scale(absmax, spec, scales.dtype))


def _layers_solved_by_rows(groups: list[LayerGroup], calibration: Calibration) -> dict[str, Projection]:
    """Return the layers that can use an output Hessian. A routed expert sees too few tokens to measure one."""
    divisible = [group for group in groups if is_divisible(group, calibration)]
    return _merged([group for group in divisible if not any(map(is_routed_expert, group))])


def _check_finite(groups: list[LayerGroup], statistics: list[ActivationStatistics]) -> None:
    """Refuse infinities and NaNs. The groups are in the order of their calls, so it names where the trouble begins."""
    for group, observed in zip(groups, statistics, strict=True):
        for name, layer in group.items():
            if not (observed.sum_of_squares.isfinite().all() and layer.weight.isfinite().all()):
                fix = "Check that the model runs in transformers, or copy it again."
                raise UserError(f"The weights or activations of {name} are not finite. {fix}")


# The report


def _sample_calls(runner: BlockRunner, layers: dict[str, Projection]) -> dict[str, tuple[tuple, Tensor]]:
    """Return each layer's inputs and output on the first batch. Only the first rank, which reports, needs them."""
    if not (is_main() and layers):
        return {}
    return {name: calls[-1] for name, calls in runner.record_calls(layers).items()}


def _output_error(layer: Projection, inputs: tuple, original_output: Tensor) -> float:
    """Return the root mean square, over tokens, of the change in a token's output relative to that output."""
    change = (first_tensor(layer(*inputs)).float() - original_output).norm(dim=-1)
    size = original_output.float().norm(dim=-1).clamp(min=1e-12)
    return float((change / size).square().mean().sqrt())


def _never_called(groups: list[LayerGroup], statistics: list[ActivationStatistics]) -> list[str]:
    """Return the layers that saw no activations, except an embedding, which takes ids, and an idle expert."""
    unused = [group for group, observed in zip(groups, statistics, strict=True) if not observed.count.any()]
    return [name for name, layer in _merged(unused).items() if layer.kind != "embedding" and not is_routed_expert(name)]


def updated_plan(plan: Plan, report: BlockReport) -> Plan:
    """Return the plan with a block's report worked in. Layers that are never called are no longer quantized."""
    unused = [name for name in report.never_called if name in plan.weights or name in plan.inputs]
    return replace(
        plan,
        weights={name: spec for name, spec in plan.weights.items() if name not in unused},
        inputs={name: spec for name, spec in plan.inputs.items() if name not in unused},
        same_input=plan.same_input + [names for names in report.same_input if names not in plan.same_input],
        left_alone=plan.left_alone | dict.fromkeys(unused, "the model never calls it"),
    )

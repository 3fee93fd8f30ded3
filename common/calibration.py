"""Calibration and one-shot pruning: a pass from the input's files to `start/`, one block at a time.

Each rank observes its share of the rows. The layers of a block are then shared out among the ranks to be solved.
Every finished block is a file, so an interrupted pass goes on where it stopped.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .architecture import empty_model, unique_tensors
from .calibration_rows import chosen_rows, in_batches, openings
from .compress_layers import check_finite, compress_layers, input_scale
from .folders import read_json, write_json
from .layer_errors import output_errors, sample_layers
from .observers import InputStatistics, group_by_input, observe
from .plan import Plan
from .process import device, is_main, on_main, progress_bar, rank, say, together, world_size
from .projection import Projection
from .reconstruction import Reconstruction
from .report import describe_plan
from .rows import added_prefix
from .run import Run
from .smoothing import smooth_block
from .surgery import install
from .sweep import Sweep, materialize
from .tensor_files import TensorFiles, read_metadata, write_file
from .weights import Reader, as_planned, with_fresh_tensors


def calibrate(run: Run) -> None:
    """Quantize and prune as the flags ask, unless there is nothing to do or it is done."""
    if run.compression.calibrates:
        finished = run.start_folder / "plan.json"
        if on_main(finished.exists):
            say(f"Calibration is already done, in {run.start_folder}.")
        else:
            _sweep(run)
            on_main(lambda: write_json(finished, run.plan.to_json()))
        run.plan = on_main(lambda: Plan.from_json(read_json(finished)))
    if run.plan.is_quantized or run.plan.masks:
        say(describe_plan(run))


def starting_weights(run: Run) -> Reader:
    """The model before training: calibrated, with any new adapter, and packed if the plan says so."""
    sites = run.input.sites
    read: Reader
    if run.compression.calibrates:
        read, has = TensorFiles(run.start_folder).read, replace(run.plan, adapter=None)
    else:
        read, has = run.input.read, run.input.plan
    return with_fresh_tensors(as_planned(read, run.plan, sites), has, run.plan, sites, run.flags.seed)


def calibrated_errors(run: Run) -> dict[str, float]:
    """Each layer's output error, from this stage's calibration or an earlier one's."""
    if run.compression.calibrates:
        findings = (json.loads(read_metadata(file)["findings"]) for file in run.start_folder.glob("*.safetensors"))
        return {name: error for found in findings for name, error in found.get("output_errors", {}).items()}
    earlier = run.input.folder / "quantization" / "layers.json"
    layers = read_json(earlier) if earlier.exists() else {}
    return {name: layer["output_error"] for name, layer in layers.items() if layer.get("output_error") is not None}


@torch.no_grad()
def _sweep(run: Run) -> None:
    how, sites, plan = run.compression, run.input.sites, replace(run.plan, packed=False, adapter=None)
    model = empty_model(run.config, run.config.dtype, run.flags)
    layers = install(model, sites, plan)
    for layer in layers.values():
        layer.quantizing = layer.recomputes = False
    for buffer in model.buffers():
        buffer.data = buffer.to(device())
    sweep = Sweep(model, _batches(run)[rank() :: world_size()])
    read = with_fresh_tensors(run.input.read, run.input.plan, plan, sites, run.flags.seed)
    # These correct for what earlier blocks lost. The others take their ranges from the unquantized model.
    sequential = how.solves_codes or how.prunes_at_once

    outside = {name: t for name, t in unique_tensors(model)[0].items() if not name.startswith(f"{sweep.stack}.")}
    together(partial(materialize, outside, read))
    not_smoothed: set[str] = set()
    with progress_bar("calibrating", len(sweep.blocks)) as progress:
        for index, block in enumerate(sweep.blocks):
            prefix, file = f"{sweep.stack}.{index}.", run.start_folder / f"block-{index:04}.safetensors"
            part = block.state_dict(prefix=prefix, keep_vars=True)
            own = {name: layer for name, layer in layers.items() if name.startswith(prefix)}
            together(partial(materialize, part, read))
            groups = on_main(partial(group_by_input, sweep, own))
            if how.smoothing_strength is not None or how.algorithm == "awq":
                left = smooth_block(sweep, [{name: own[name] for name in names} for names in groups], how)
                not_smoothed.update(name.removeprefix(prefix) for name in left)
            if sequential and on_main(file.exists):
                if how.algorithm == "reconstruct":  # later blocks still need the original's outputs
                    observe(sweep, [], False, _attention_in(run, part), sweep.advance_originals)
                together(partial(materialize, part, as_planned(TensorFiles(run.start_folder).read, plan, sites)))
                _note(run.plan, json.loads(read_metadata(file)["findings"]), own)
            else:
                _write(run, file, part, _compress(run, sweep, part, own, groups, how.algorithm == "reconstruct"))
            _set_quantizing(own, sequential)
            together(sweep.advance)
            progress.update()

    own = {name: layer for name, layer in layers.items() if f"{name}.weight" in outside}
    findings = _compress(run, sweep, outside, own, [[name] for name in own])
    _write(run, run.start_folder / "outside.safetensors", outside, findings)
    if not_smoothed:
        say(f"Not smoothed, since no earlier layer can take the factors: {', '.join(sorted(not_smoothed))}.")


def _set_quantizing(layers: dict[str, Projection], quantizing: bool) -> None:
    for layer in layers.values():
        layer.quantizing = quantizing


def _attention_in(run: Run, part: dict[str, Tensor]) -> list[str]:
    return [name for name in run.plan.kv if run.compression.algorithm and f"{name}.kv_scales" in part]


def _batches(run: Run) -> list[Tensor]:
    how, flags = run.compression, run.flags
    if not how.reads_data(run.plan):
        return [torch.arange(16)[None]]  # only to see which layers are called, and which share an input
    documents = run.data.for_calibration
    if len(documents) < flags.calib_size:
        say(f"--calib_size {flags.calib_size} is lowered to {len(documents)}, the rows that there are.")
    rows = chosen_rows(documents, flags.calib_size, flags.seed)
    extra = openings(rows, added_prefix(run.input.tokenizer), flags.seed) if how.solves_codes else []
    return in_batches(rows + extra)


def _compress(
    run: Run,
    sweep: Sweep,
    part: dict[str, Tensor],
    layers: dict[str, Projection],
    names: list[list[str]],
    reconstructs: bool = False,
) -> dict[str, Any]:
    """Leaves the layers quantizing, and returns what was found out about them."""
    plan, attention = run.plan, _attention_in(run, part)
    groups = [{name: layers[name] for name in group} for group in names if any(map(plan.changes, group))]
    stages: Iterable[tuple[list[dict[str, Projection]], list[InputStatistics]]]
    if reconstructs:
        fit = Reconstruction(sweep, layers, names, opening=len(added_prefix(run.input.tokenizer)) + 1)
        largest_kv, stages = fit.run_original(attention), fit.stages(groups)
    else:
        statistics, largest_kv = observe(sweep, groups, run.compression.needs_hessian, attention)
        stages = [(groups, statistics)]
    for name, largest in zip(attention, largest_kv, strict=True):
        part[f"{name}.kv_scales"].copy_(input_scale(largest, plan.kv[name], run.config.dtype))

    errors: dict[str, float] = {}
    unseen = []
    for stage, statistics in stages:
        errors |= _solve(run, sweep, stage, statistics)
        unseen += [
            name for group, seen in zip(stage, statistics, strict=True) if not seen.count.any() for name in group
        ]
    findings = {
        "same_input": [group for group in names if len(group) > 1],
        # A model may use a layer's weight without calling the layer, and training would then not see its quantizer.
        "never_called": [name for name in unseen if "expert" not in name and run.input.sites[name].kind != "embedding"],
        "output_errors": errors,
    }
    _note(plan, findings, layers)
    return findings


def _solve(
    run: Run, sweep: Sweep, groups: list[dict[str, Projection]], statistics: list[InputStatistics]
) -> dict[str, float]:
    """Shares the groups out among the ranks. Returns each layer's output error."""
    on_main(partial(check_finite, groups, statistics))
    changed = {name: layer for group in groups for name, layer in group.items() if run.plan.changes(name)}
    samples = together(lambda: sample_layers(sweep, changed) if is_main() else {})
    solvers = [(sweep.index + index) % world_size() for index in range(len(groups))]

    def solve_my_groups() -> None:
        for group, seen, solver in zip(groups, statistics, solvers, strict=True):
            if solver == rank():
                compress_layers(group, seen, run.compression, run.flags.dampening)

    together(solve_my_groups)
    for group, solver in zip(groups, solvers, strict=True):
        for parameter in (parameter for layer in group.values() for parameter in layer.parameters()):
            dist.broadcast(parameter.data, solver)
    _set_quantizing(changed, True)
    return output_errors(changed, samples)


def _write(run: Run, file: Path, part: dict[str, Tensor], findings: dict[str, Any]) -> None:
    read = as_planned(part.__getitem__, run.plan, run.input.sites)
    on_main(lambda: write_file(file, {name: read(name) for name in part}, {"findings": json.dumps(findings)}))


def _note(plan: Plan, findings: dict[str, Any], layers: dict[str, Projection]) -> None:
    plan.same_input += [group for group in findings["same_input"] if group not in plan.same_input]
    for name in findings["never_called"]:
        if layers[name].spec or layers[name].input_spec:
            plan.left_alone[name] = "the model never calls it"
            plan.weights.pop(name, None)
            plan.inputs.pop(name, None)
            layers[name].spec = layers[name].input_spec = None

"""Calibrate a run's model into `start/`, and read it from there."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial, reduce
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..calibration.forward_check import check_block_by_block_forward
from ..calibration.options import Calibration
from ..calibration.sequential import BlockReport, calibrate_blocks, updated_plan
from ..data.batches import attention_sink_samples, batch_by_length, calibration_samples
from ..data.rows import added_prefix
from ..model.experts import is_routed_expert
from ..quant.plan import Plan, Reader
from ..storage.hub import empty_model
from ..storage.stage_files import LAYERS, as_planned, with_fresh_tensors
from ..storage.tensor_files import TensorFiles, write_file
from ..storage.weights import codes_as_published
from ..system.compiling import agree_on_compiling
from ..system.files import json_text, read_json
from ..system.ranks import (
    on_main,
    rank,
    say,
    together,
    waiting_at_most,
    world_size,
)
from .report import describe_plan, kinds_of_layers
from .run import Run

_TOKENS_TO_PROBE = 256


def calibrate(run: Run) -> None:
    """Quantize and prune as the flags ask, if not yet done. Each block is a file, so an interrupted pass goes on."""
    if not run.calibration:
        return
    with run.working(), waiting_at_most(run.flags.ddp_timeout):
        if on_main((run.start_folder / "plan.json").exists):
            return say(f"Calibration is already done, in {run.start_folder}.")
        write_blocks(run, run.calibration)
        agree_on_compiling()
        plan = on_main(lambda: reduce(updated_plan, _findings(run), run.plan))
        on_main(lambda: run.output.write_text("start/plan.json", json_text(asdict(plan))))
        left = on_main(lambda: [name for findings in _findings(run) for name in findings.not_smoothed])
    if left:
        say(f"Not smoothed, since no earlier layer can take the factors: {kinds_of_layers(left)}.")
    if plan.left_alone != run.plan.left_alone:
        say(describe_plan(run, plan))


def write_blocks(run: Run, how: Calibration) -> None:
    sites, plan = run.input.sites, replace(run.plan, packed=False, adapter=None)
    read = with_fresh_tensors(run.input.read, run.input.plan, plan, sites, run.flags.seed)
    on_main(lambda: check_block_by_block_forward(empty_model(run.config, run.input.access), plan, read))
    blocks_done = on_main(lambda: len(list(run.start_folder.glob("block-*.safetensors")))) * how.is_sequential
    finished = together(lambda: [as_planned(_calibrated(run), plan, sites)] if blocks_done else [])

    def is_as_it_came(name: str, tensor: Tensor) -> bool:
        is_plain = name.endswith(".weight") and not (run.plan.packed or run.input.plan.packed)
        return is_plain and torch.equal(run.input.read(name), tensor.cpu())

    def write(block: int | None, tensors: dict[str, Tensor], findings: BlockReport) -> None:
        planned = as_planned(tensors.__getitem__, updated_plan(run.plan, findings), sites)
        file = Path("start", "outside.safetensors" if block is None else f"block-{block:04}.safetensors")
        # An adapter's checkpoints take all their frozen weights from here.
        new = [name for name in tensors if run.plan.adapter or not is_as_it_came(name, tensors[name])]
        with run.output.drafting() as draft:
            write_file(
                draft / file, {name: planned(name) for name in new}, {"findings": json.dumps(findings._asdict())}
            )

    model, batches = empty_model(run.config, run.input.access), _batches(run, how)[rank() :: world_size()]
    restore_codes = _restoring_codes(run)
    for block, tensors, findings in calibrate_blocks(model, plan, read, batches, how, finished * blocks_done):
        together(partial(restore_codes, tensors, findings))
        on_main(partial(write, block, tensors, findings))


def _restoring_codes(run: Run) -> Callable[[dict[str, Tensor], BlockReport], None]:
    """Puts published codes and scales back into a calibrated block, before later blocks see its outputs."""
    layers, packing = run.layers_with_codes, run.input.packing
    published = codes_as_published(run.input.folder, packing, run.input.layout) if packing and layers else None

    def restore(tensors: dict[str, Tensor], findings: BlockReport) -> None:
        for layer in (layer for layer in layers if f"{layer}.scale" in tensors):
            assert published
            for name, tensor in published(layer, run.plan.weights[layer]).items():
                tensors[name].detach().copy_(tensor)
                findings.output_errors.pop(layer, None)

    return restore


def calibration_rows(run: Run, unseen: bool = False) -> list[np.ndarray]:
    """`unseen` takes as many others, if there are: on its own rows a solved layer looks too good."""
    size, documents = run.flags.calib_size, run.data.for_calibration
    if unseen and len(run.data.calibration):
        documents = run.data.train
    rows = calibration_samples(documents, size * (1 + unseen), run.flags.seed)[-size:]
    return rows + calibration_samples(run.data.own, run.flags.own_rows_beside(sum(map(len, rows))), run.flags.seed)


def _batches(run: Run, how: Calibration) -> list[Tensor]:
    if not how.reads_data(run.plan):
        return [torch.arange(16)[None]]  # only to see which layers are called, and which share an input
    flags, rows = run.flags, calibration_rows(run)
    if (count := len(run.data.for_calibration)) < flags.calib_size:
        say(f"--calib_size {flags.calib_size} is lowered to {count}, the rows that there are.")
    more = attention_sink_samples(rows, added_prefix(run.input.tokenizer), flags.seed) if how.solves_codes else []
    # The first batch is run many times, to find out how a block is built. It must reach every expert.
    has_experts = any(map(is_routed_expert, run.input.sites))
    return batch_by_length(rows + more, None if has_experts else _TOKENS_TO_PROBE)


def _findings(run: Run) -> list[BlockReport]:
    return [BlockReport(**json.loads(each["findings"])) for each in TensorFiles(run.start_folder).metadata]


def _calibrated(run: Run) -> Reader:
    """start/ does not repeat the weights that calibration left as they were."""
    files = TensorFiles(run.start_folder)
    return lambda name: files.read(name) if name in files.names else run.input.read(name)


def starting_weights(run: Run, plan: Plan) -> Reader:
    """The model before training: calibrated, with any new adapter, and packed if the plan says so."""
    read: Reader = _calibrated(run) if run.calibration else run.input.read
    has, sites = replace(plan, adapter=None) if run.calibration else run.input.plan, run.input.sites
    return with_fresh_tensors(as_planned(read, plan, sites), has, plan, sites, run.flags.seed)


def calibrated_errors(run: Run) -> dict[str, float]:
    """Each layer's output error, from this stage's calibration or an earlier one's."""
    if run.calibration:
        return {name: error for findings in _findings(run) for name, error in findings.output_errors.items()}
    layers = read_json(run.input.folder / LAYERS) if "codes_sha256" in run.input.record else {}
    return {name: layer["output_error"] for name, layer in layers.items() if layer.get("output_error") is not None}

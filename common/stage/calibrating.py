"""Calibrate a run's model into `start/`, and read it from there."""

import gc
import json
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial, reduce

import numpy as np
import torch
import yaml
from torch import Tensor

from ..calibration.forward_check import check_block_by_block_forward
from ..calibration.options import Calibration
from ..calibration.sensitivity import SAMPLES_FOR_SENSITIVITY, TOKENS_FOR_SENSITIVITY, layer_sensitivities
from ..calibration.sequential import BlockReport, calibrate_blocks, updated_plan
from ..data.batches import attention_sink_samples, batch_by_length, calibration_samples, one_step_of
from ..data.own_text import OwnText
from ..data.rows import added_prefix
from ..model.experts import is_routed_expert
from ..model.sharding import LoadOptions
from ..model.streaming import load_streamed
from ..planning.layers import Lora, Quantization, make_plan
from ..planning.pruning import Pruning, layers_to_prune
from ..planning.target_size import budget_for
from ..quant.plan import Plan, Reader
from ..schemes.engines import kinds_of_layers
from ..storage.hub import empty_model
from ..storage.stage_files import LAYERS, as_planned, with_fresh_tensors
from ..storage.tensor_files import TensorFiles, write_file
from ..storage.weights import codes_as_published
from ..system.compiling import agree_on_compiling
from ..system.device import device, kind_of
from ..system.files import json_text, read_json
from ..system.ranks import on_main, rank, say, together, waiting_at_most, world_size
from .run import Run

_TOKENS_TO_PROBE = 256


def calibrate(run: Run) -> None:
    """Quantize and prune as the flags ask, if not yet done. Each block is a file, so an interrupted pass goes on."""
    if not run.calibration:
        return
    with run.working(), waiting_at_most(run.flags.ddp_timeout):
        if on_main((run.start_folder / "plan.json").exists):
            return say(f"Calibration is already done, in {run.start_folder}.")
        _write_blocks(run, run.calibration)
        agree_on_compiling()
        reports = on_main(lambda: _block_reports(run))
        plan = reduce(updated_plan, reports, run.plan)
        on_main(lambda: run.output.write_text("start/plan.json", json_text(asdict(plan))))
    if not_smoothed := [name for report in reports for name in report.not_smoothed]:
        say(f"Not smoothed, since no earlier layer can take the factors: {', '.join(kinds_of_layers(not_smoothed))}.")
    if plan.left_alone != run.plan.left_alone:
        say(run.describe(plan))


def _write_blocks(run: Run, calibration: Calibration) -> None:
    source, layers = run.fine_tuned or run.input, run.input.layer_infos
    plan = replace(run.plan, packed=False, adapter=None)
    read = with_fresh_tensors(source.read, source.plan, plan, layers, run.flags.seed)
    on_main(lambda: check_block_by_block_forward(empty_model(run.config, source.access), plan, read, run.plan.packed))

    finished: list[Reader] = []  # the blocks of an interrupted pass, which later blocks' inputs go through
    if calibration.is_sequential and (
        count := on_main(lambda: len(list(run.start_folder.glob("block-*.safetensors"))))
    ):
        finished = [together(lambda: as_planned(_calibrated(run), plan, layers))] * count
    keeping_codes = run.layers_keeping_codes
    published = (
        codes_as_published(source.folder, source.packing, source.layout) if source.packing and keeping_codes else None
    )

    def restore_published_codes(tensors: dict[str, Tensor], report: BlockReport) -> None:
        for layer in keeping_codes:
            if published and f"{layer}.scale" in tensors:
                for name, tensor in published(layer, plan.weights[layer]).items():
                    tensors[name].detach().copy_(tensor)
                    report.output_errors.pop(layer, None)

    def is_as_it_came(name: str, tensor: Tensor) -> bool:
        is_plain = name.endswith(".weight") and not (run.plan.packed or source.plan.packed)
        return is_plain and torch.equal(run.input.read(name), tensor.cpu())

    def write(block: int | None, tensors: dict[str, Tensor], report: BlockReport) -> None:
        planned = as_planned(tensors.__getitem__, updated_plan(run.plan, report), layers)
        # An adapter's checkpoints take all their frozen weights from here. Otherwise only what changed is stored.
        names = [name for name in tensors if run.plan.adapter or not is_as_it_came(name, tensors[name])]
        with run.output.drafting() as draft:
            file = draft / "start" / ("outside.safetensors" if block is None else f"block-{block:04}.safetensors")
            write_file(file, {name: planned(name) for name in names}, {"findings": json.dumps(report._asdict())})

    model = empty_model(run.config, source.access)
    batches = _batches(run, calibration)[rank() :: world_size()]
    for block, tensors, report in calibrate_blocks(model, plan, read, batches, calibration, finished):
        together(partial(restore_published_codes, tensors, report))  # before later blocks see this one's outputs
        on_main(partial(write, block, tensors, report))


def samples_to_calibrate(run: Run, unseen: bool = False) -> list[np.ndarray]:
    """Return calibration's token ids. `unseen` takes as many others, if there are any."""
    size, seed = run.flags.calib_size, run.flags.seed
    documents = run.data.train if unseen and len(run.data.calibration) else run.data.for_calibration
    samples = calibration_samples(documents, 2 * size if unseen else size, seed)[-size:]
    own_count = run.flags.picked(OwnText).beside(sum(map(len, samples)))
    return samples + calibration_samples(run.data.own, own_count, seed)


def _batches(run: Run, calibration: Calibration) -> list[Tensor]:
    if not calibration.reads_data(run.plan):
        return [torch.arange(16)[None]]  # only to see which layers are called, and which share an input
    if (count := len(run.data.for_calibration)) < run.flags.calib_size:
        say(f"--calib_size {run.flags.calib_size} is lowered to {count}, the rows that there are.")
    samples = samples_to_calibrate(run)
    if calibration.solves_codes:
        samples += attention_sink_samples(samples, added_prefix(run.input.tokenizer), run.flags.seed)
    # The first batch is run many times, to find out how a block is built. So it is small, unless it must reach experts.
    has_experts = any(map(is_routed_expert, run.input.layer_infos))
    return batch_by_length(samples, None if has_experts else _TOKENS_TO_PROBE)


def _block_reports(run: Run) -> list[BlockReport]:
    return [BlockReport(**json.loads(each["findings"])) for each in TensorFiles(run.start_folder).metadata]


def _calibrated(run: Run) -> Reader:
    """Read from start/, and from the input whatever calibration left as it was."""
    files = TensorFiles(run.start_folder)
    return lambda name: files.read(name) if name in files.names else run.input.read(name)


def starting_weights(run: Run, plan: Plan) -> Reader:
    """Read the model before training: calibrated, with any new adapter, and packed if the plan says so."""
    read = _calibrated(run) if run.calibration else run.input.read
    stored_under = replace(plan, adapter=None) if run.calibration else run.input.plan
    layers = run.input.layer_infos
    return with_fresh_tensors(as_planned(read, plan, layers), stored_under, plan, layers, run.flags.seed)


def calibrated_errors(run: Run) -> dict[str, float]:
    """Return each layer's output error, from this run's calibration or an earlier one's."""
    if run.calibration:
        return {name: error for report in _block_reports(run) for name, error in report.output_errors.items()}
    layers = read_json(run.input.folder / LAYERS) if "codes_sha256" in run.input.record else {}
    return {name: layer["output_error"] for name, layer in layers.items() if layer.get("output_error") is not None}


def with_sensitive_formats(run: Run) -> Run:
    """Measure each layer's sensitivity, and choose the formats for --target_size again by that."""
    lora, with_zeros = run.flags.picked(Lora), run.plan.masks_from_zeros
    to_prune = layers_to_prune(run.input, run.flags.picked(Pruning))
    budget = budget_for(run.input, run.flags.picked(Quantization), lora, to_prune + with_zeros)
    say("To measure the layers' sensitivity for --target_size, the model is first calibrated quickly in low formats.")
    with waiting_at_most(run.flags.ddp_timeout):
        rules = budget.rules(_sensitivities(run, budget.low_plan()))
    gc.collect()  # reference cycles would keep the two models

    flags = run.flags.having(sized_rules=rules)
    plan, _ = make_plan(run.input, flags.picked(Quantization), lora, to_prune, with_zeros)
    run = replace(run, flags=flags, plan=plan, settings=run.settings | {"sized_rules": rules})
    on_main(run.write_settings)
    on_main(lambda: run.output.write_text("formats.yaml", yaml.safe_dump(rules, sort_keys=False)))
    say(f"{run.describe(plan)}\nThat choice is in {run.folder / 'formats.yaml'}, which --quant_cfg takes.")
    return run


def _sensitivities(run: Run, plan: Plan) -> dict[str, float]:
    """Calibrate the model by GPTQ under `plan`, in a folder of its own, and return each layer's share of the KL."""
    flags = run.flags.having(calib_size=min(run.flags.calib_size, SAMPLES_FOR_SENSITIVITY))
    calibration = Calibration("gptq", dampening=flags.dampening)
    probe = replace(
        run, flags=flags.having(output_dir=str(run.folder / "sensitivity")), plan=plan, calibration=calibration
    )
    on_main(lambda: probe.output.remove("*"))
    _write_blocks(probe, calibration)
    gc.collect()  # reference cycles would keep that model's embedding and head

    options = replace(flags.picked(LoadOptions), streams_blocks=True)
    empty, read = empty_model(probe.config, run.input.access), starting_weights(probe, plan)
    model = load_streamed(empty, plan, read, options.model_max_length, options.packing, options.attn_implementation)
    samples = samples_to_calibrate(probe, unseen=True)  # on its own text a solver looks too good
    batches = one_step_of(samples, max(TOKENS_FOR_SENSITIVITY[kind_of(device())], max(map(len, samples))))
    shares = layer_sensitivities(model, run.input.load_frozen(options), run.input.read, batches)
    on_main(lambda: probe.output.remove("*"))
    with suppress(OSError):
        probe.folder.rmdir()
    return on_main(lambda: shares)

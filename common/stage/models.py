"""A run's models: calibrated into `start/`, loaded to train or to teach, made to write text, or read for export."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from ..calibration.blocks import Findings, calibrate_blocks, with_findings
from ..calibration.layers import SOLVERS, Calibration
from ..calibration.rehearsal import rehearse
from ..calibration.sensitivity import shares_of_kl
from ..data.batches import chosen_rows, in_batches, openings
from ..data.rows import added_prefix
from ..exports import usual_format
from ..exports.coded_model import CodedModel
from ..model.batch import Document, batches_of_a_step
from ..model.language_model import LanguageModel
from ..model.loading import Placement, Trained, load_sharded
from ..model.sampling import Sampling, sample_tokens
from ..quant.plan import Plan, Reader
from ..storage.hub import Access, empty_model
from ..storage.model_folder import ModelFolder, open_model
from ..storage.stage_files import LAYERS, as_planned, plan_from_json, with_fresh_tensors
from ..storage.tensor_files import TensorFiles, write_file
from ..storage.weights import codes_as_published
from ..system.compiling import agree_on_compiling
from ..system.errors import UserError
from ..system.files import holding, read_json, write_json
from ..system.ownership import remove_own
from ..system.ranks import (
    gather,
    joined,
    on_main,
    rank,
    say,
    together,
    waiting_at_most,
    world_size,
)
from ..training.steady_codes import away_from_edges, scale_rate_in_cells, with_scattered_scales
from .flags import ModelFlags, Settings
from .report import describe_plan, kinds_of_layers
from .run import Run

_ROWS_TO_WEIGH = 64


def load_model(run: Run) -> LanguageModel:
    """The calibrated model, sharded, with float32 masters for whatever will be trained."""
    flags = run.flags
    with holding(run.folder):
        file = run.start_folder / "plan.json"
        if run.calibration and not on_main(file.exists):
            raise UserError(f"{run.start_folder} holds no calibrated model. Call calibrate(run) first.")
        plan = on_main(lambda: plan_from_json(read_json(file))) if run.calibration else run.plan
        read = together(lambda: starting_weights(run, plan))
        was_solved = any(stage["flags"].get("calib_algorithm") in SOLVERS for stage in run.record()["stages"])
        if was_solved and run.teacher is run.original and flags.label_loss_weight == 0 and not plan.adapter:
            read = away_from_edges(read, plan)  # calibration had the same aim, so most of its codes are right
        if scale_rate_in_cells(plan):
            read = with_scattered_scales(read, plan)
        plain, how = empty_model(run.config, run.input.access), flags.picked(Placement)
        trained = Trained(flags.scale_learning_rate > 0, bool(flags.gradient_checkpointing), flags.router_loss_weight)
        return _with_notices(load_sharded(plain, plan, read, how, trained if flags.do_train else None), flags)


def load_teacher(run: Run) -> LanguageModel | None:
    if not run.teacher:
        return None
    with holding(run.folder):
        teacher = load_frozen(run.teacher, run.flags)
    return teacher if run.teacher is run.original else _with_notices(teacher, run.flags)


def load_frozen(source: ModelFolder, flags: Settings) -> LanguageModel:
    source.check_files_together()
    return load_sharded(empty_model(source.config, source.access), source.plan, source.read, flags.picked(Placement))


def _with_notices(model: LanguageModel, flags: Settings) -> LanguageModel:
    name = type(model.model).__name__
    if not model.chunks_logits:
        say(f"{name} computes its logits in a way of its own, so they are taken whole. That needs more memory.")
    if flags.packing and not model.packs:
        say(f"Packed documents would see each other in {name}, so each gets a padded row. That is slower.")
    elif not (model.by_boundaries or flags.attn_implementation):
        say(f"{name} attends through a mask of its own, whose memory grows with the square of a row's length.")
    return model


@joined()
def sample(
    run: Run, model: LanguageModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, temperature: float = 1.0
) -> list[list[int]]:
    """The model's answer to each prompt, through its end-of-sequence token and within --model_max_length.

    Every rank must call this, with prompts of its own or none. In a step, the answers depend on the seed and the step.
    """
    tokenizer, longest = run.input.tokenizer, run.flags.model_max_length
    lengths = [length for part in gather(list(map(len, prompts))) for length in part]
    if wrong := [length for length in lengths if not 0 < length < longest]:
        fix = f"Give from 1 to {longest - 1}, or raise --model_max_length."
        raise UserError(f"sample() got a prompt of {wrong[0]} tokens. {fix}")
    if max_new_tokens < 1 or temperature < 0:
        fix = "Give at least 1 and 0."
        raise UserError(f"sample() got max_new_tokens={max_new_tokens} and temperature={temperature}. {fix}")
    how = Sampling(max_new_tokens, longest, temperature, run.input.stop_tokens, len(tokenizer))
    *_, answers = [], *sample_tokens(model, prompts, how, partial(torch.rand, dtype=torch.float64))
    return answers


def usual_export_format(flags: ModelFlags) -> str:
    return usual_format(open_model(flags.model_name_or_path, Settings(**vars(flags)).picked(Access)).plan)


def open_served(flags: ModelFlags) -> CodedModel:
    source = open_model(flags.model_name_or_path, Settings(**vars(flags)).picked(Access))
    source.check_files()
    return CodedModel(source)


def calibrate(run: Run) -> None:
    """Quantize and prune as the flags ask, if not yet done. Each block is a file, so an interrupted pass goes on."""
    if not run.calibration:
        return
    with holding(run.folder), waiting_at_most(run.flags.ddp_timeout):
        if on_main((run.start_folder / "plan.json").exists):
            return say(f"Calibration is already done, in {run.start_folder}.")
        _rehearse(run)
        _write_blocks(run, run.calibration)
        agree_on_compiling()
        plan = on_main(lambda: reduce(with_findings, _findings(run), run.plan))
        on_main(lambda: write_json(run.start_folder / "plan.json", asdict(plan)))
        left = on_main(lambda: [name for findings in _findings(run) for name in findings.not_smoothed])
    if left:
        say(f"Not smoothed, since no earlier layer can take the factors: {kinds_of_layers(left)}.")
    if plan.left_alone != run.plan.left_alone:
        say(describe_plan(run, plan))


def weigh_layers(run: Run, low: Plan) -> dict[str, float]:
    """Each layer's share of the KL, once a quick calibration has put the whole model into the formats of `low`."""
    flags = run.flags.having(
        output_dir=str(run.folder / "weighing"), calib_size=min(run.flags.calib_size, _ROWS_TO_WEIGH)
    )
    how = Calibration("gptq", dampening=flags.dampening)
    probe = replace(run, flags=flags, plan=replace(low, masks=[], inputs={}, kv={}), calibration=how)
    say("To weigh the layers for --target_size, the model is first calibrated quickly in low formats.")
    with waiting_at_most(flags.ddp_timeout):
        _rehearse(probe)
        _write_blocks(probe, how)
        read, trained = (
            away_from_edges(starting_weights(probe, probe.plan), probe.plan),
            Trained(False, bool(flags.gradient_checkpointing), 0),
        )
        model = load_sharded(
            empty_model(probe.config, run.input.access), probe.plan, read, flags.picked(Placement), trained
        )
        rows = [[Document(ids, ids)] for ids in _rows(probe, unseen=True)]
        rows += rows[:1] * (-len(rows) % world_size())  # every rank takes part in every pass
        batches = batches_of_a_step([[row] for row in rows[rank() :: world_size()]], 0)
        shares = shares_of_kl(model, load_frozen(run.input, flags), run.input.read, batches)
        on_main(lambda: remove_own(run.folder, "weighing"))
        return on_main(lambda: shares)


def _rehearse(run: Run) -> None:
    plan = replace(run.plan, packed=False, adapter=None)
    read = with_fresh_tensors(run.input.read, run.input.plan, plan, run.input.sites, run.flags.seed)
    on_main(lambda: rehearse(empty_model(run.config, run.input.access), plan, read))


def _write_blocks(run: Run, how: Calibration) -> None:
    sites, plan = run.input.sites, replace(run.plan, packed=False, adapter=None)
    read = with_fresh_tensors(run.input.read, run.input.plan, plan, sites, run.flags.seed)
    blocks_done = on_main(lambda: len(list(run.start_folder.glob("block-*.safetensors")))) * how.is_sequential
    finished = together(lambda: [as_planned(_calibrated(run), plan, sites)] if blocks_done else [])

    def is_as_it_came(name: str, tensor: Tensor) -> bool:
        is_plain = name.endswith(".weight") and not (run.plan.packed or run.input.plan.packed)
        return is_plain and torch.equal(run.input.read(name), tensor.cpu())

    def write(block: int | None, tensors: dict[str, Tensor], findings: Findings) -> None:
        planned = as_planned(tensors.__getitem__, with_findings(run.plan, findings), sites)
        file = run.start_folder / ("outside.safetensors" if block is None else f"block-{block:04}.safetensors")
        # An adapter's checkpoints take all their frozen weights from here.
        new = [name for name in tensors if run.plan.adapter or not is_as_it_came(name, tensors[name])]
        write_file(file, {name: planned(name) for name in new}, {"findings": json.dumps(findings._asdict())})

    model, batches = empty_model(run.config, run.input.access), _batches(run, how)[rank() :: world_size()]
    restore_codes = _restoring_codes(run)
    for block, tensors, findings in calibrate_blocks(model, plan, read, batches, how, finished * blocks_done):
        together(partial(restore_codes, tensors, findings))
        on_main(partial(write, block, tensors, findings))


def _restoring_codes(run: Run) -> Callable[[dict[str, Tensor], Findings], None]:
    """Puts published codes and scales back into a calibrated block, before later blocks see its outputs."""
    layers, packing = run.layers_with_codes, run.input.packing
    published = codes_as_published(run.input.folder, packing, run.input.layout) if packing and layers else None

    def restore(tensors: dict[str, Tensor], findings: Findings) -> None:
        for layer in (layer for layer in layers if f"{layer}.scale" in tensors):
            assert published
            for name, tensor in published(layer, run.plan.weights[layer]).items():
                tensors[name].detach().copy_(tensor)
                findings.output_errors.pop(layer, None)

    return restore


def _rows(run: Run, unseen: bool = False) -> list[np.ndarray]:
    """`unseen` takes the next as many of the user's, if there are: on its own rows a solved layer looks too good."""
    size = run.flags.calib_size
    rows = chosen_rows(run.data.for_calibration, size * (1 + unseen), run.flags.seed)[-size:]
    return rows + chosen_rows(run.data.own, run.flags.own_rows_beside(sum(map(len, rows))), run.flags.seed)


def _batches(run: Run, how: Calibration) -> list[Tensor]:
    if not how.reads_data(run.plan):
        return [torch.arange(16)[None]]  # only to see which layers are called, and which share an input
    flags, rows = run.flags, _rows(run)
    if (count := len(run.data.for_calibration)) < flags.calib_size:
        say(f"--calib_size {flags.calib_size} is lowered to {count}, the rows that there are.")
    more = openings(rows, added_prefix(run.input.tokenizer), flags.seed) if how.solves_codes else []
    return in_batches(rows + more)


def _findings(run: Run) -> list[Findings]:
    return [Findings(**json.loads(each["findings"])) for each in TensorFiles(run.start_folder).metadata]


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
    layers = read_json(run.input.folder / LAYERS) if (run.input.folder / LAYERS).exists() else {}
    return {name: layer["output_error"] for name, layer in layers.items() if layer.get("output_error") is not None}

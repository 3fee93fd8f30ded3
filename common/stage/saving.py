"""What a run writes of its model: the finished stage, and what makes a checkpoint a model that others can open."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..model.architecture import unreached_weights
from ..model.language_model import LanguageModel
from ..quant.plan import Plan
from ..storage.adapters import adapter_tensors, write_adapter
from ..storage.identity import identity_of_weights
from ..storage.stage_files import LAYERS, PLAN, write_stage_tensors
from ..storage.tensor_files import TensorWriter
from ..system.checkpoint_files import STATE
from ..system.device import peak_bytes
from ..system.errors import why_missing
from ..system.files import holding, unlock, write_json, write_text
from ..system.ownership import WEIGHTS, remove_own
from ..system.ranks import gather, on_main, say, waiting_at_most
from ..training.checkpoints import Checkpoints
from ..training.pruning import MaskSchedule
from .calibrating import calibrated_errors
from .log import draw_report, read_log
from .report import closing_words, layer_table, stage_readme
from .run import Run


def save(run: Run, model: LanguageModel) -> None:
    """The weights, then the figures, and last nanoqat.json, which marks the stage as finished."""
    with holding(run.folder), waiting_at_most(run.flags.ddp_timeout):
        on_main(lambda: remove_own(run.folder, f"{WEIGHTS}|quantization|masks"))
        codes_hash, layers = write_stage_tensors(
            run.folder, model, run.input.layout, run.input.weights.each_unchanged()
        )
        _save_adapter(run, model, run.folder)
        eligible = [layer for name, layer in layers.items() if name in run.input.projections]
        total = sum(math.prod(site.shape) for site in run.input.projections.values())
        total += sum(unreached_weights(run.input.skeleton, run.input.sites).values())
        run.metrics["peak_memory_gb"] = max(gather(peak_bytes())) / 1e9
        run.metrics["sparsity"] = sum(layer["pruned"] for layer in eligible) / total
        run.metrics["quantized"] = sum(layer["parameters"] for layer in eligible if layer["format"]) / total
        on_main(lambda: _finish(run, model.plan, layers, codes_hash))
        run.metrics.update(on_main(lambda: run.metrics))


def _finish(run: Run, plan: Plan, layers: dict[str, dict[str, Any]], codes_hash: str) -> None:
    stored = replace(plan, adapter=plan.adapter if plan.packed else None, masks_from_zeros=[])
    write_json(run.folder / PLAN, asdict(stored))
    errors = {name: error for name, error in calibrated_errors(run).items() if name in layers}
    for name, error in errors.items():
        layers[name]["output_error"] = error
    write_json(run.folder / LAYERS, layers)
    run.input.save_config_and_tokenizer(run.folder, run.config)
    if run.recipe.text:
        write_text(run.folder / "recipe" / "recipe.yaml", run.recipe.text)
    write_json(run.folder / "metrics.json", run.metrics)
    if no_picture := why_missing("matplotlib", "report.png"):
        say(no_picture)
    else:
        draw_report(run.folder / "report.png", read_log(run.folder), run.metrics, errors)
    write_text(run.folder / "README.md", stage_readme(run, plan, no_picture))
    write_json(run.folder / "nanoqat.json", run.record() | {"codes_sha256": codes_hash})
    remove_own(run.folder, "own-text" if plan.adapter else "own-text|start")  # an adapter's checkpoints need start/
    unlock(run.folder)
    if plan.masks:
        say(layer_table(run, layers))
    say(closing_words(run.folder, run.metrics))


def checkpoints_of(run: Run, model: LanguageModel) -> Checkpoints:
    """With an adapter, what is frozen and stored elsewhere is not repeated."""
    frozen, leave_out = None, set()
    if model.plan.adapter:
        its_input = {"model": run.input.name, "revision": run.input.revision}
        frozen = {"folder": run.start_folder.name} if run.calibration else its_input
        frozen |= {
            "identity": on_main(
                lambda: identity_of_weights(run.start_folder) if run.calibration else run.input.identity
            )
        }
        stored = model.plan.masks if run.calibration else run.input.plan.masks
        is_fixed = run.training.masks == MaskSchedule()
        new_masks = {f"{name}.mask" for name in model.plan.masks if not (is_fixed and name in stored)}
        leave_out = {name for name, tensor in model.tensors.items() if not tensor.requires_grad} - new_masks

    def describe(folder: Path) -> dict[str, Any]:
        _save_adapter(run, model, folder)
        on_main(lambda: run.input.save_config_and_tokenizer(folder, run.config))
        if not (frozen and "model" in frozen):
            on_main(lambda: _write_unchanged(run, folder / STATE))
        return {"record": run.record(), "plan": asdict(model.plan), "frozen": frozen}

    return Checkpoints(run.folder, run.flags.save_total_limit, run.checkpoint, leave_out, describe)


def _write_unchanged(run: Run, folder: Path) -> None:
    writer = TensorWriter(folder, 0)
    writer.add_all(run.input.weights.each_unchanged())
    writer.close()


def _save_adapter(run: Run, model: LanguageModel, folder: Path) -> None:
    if not (adapter := run.plan.adapter):
        return
    tensors = adapter_tensors(adapter, run.input.sites, model.read)
    start = "the calibrated weights in the run's `start/`" if run.calibration else "the run's input model"
    note = f"It applies to {start}, inside the mask and the quantizer, and on no other base."
    note = "It is added to the product of the packed weights of the folder above." if run.plan.packed else note
    note += " For the trained model, use export.py."
    on_main(lambda: write_adapter(folder / "adapter_model", adapter, run.input.sites, tensors, run.input.name, note))

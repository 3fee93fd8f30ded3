"""Write a run's model as a finished stage."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..model.architecture import unreached_weights
from ..model.language_model import LanguageModel
from ..quant.plan import Plan
from ..reports.log import read_log
from ..reports.model import layer_table
from ..reports.picture import draw_report
from ..reports.results import closing_words, stage_readme
from ..storage.adapters import adapter_tensors, write_adapter
from ..storage.stage_files import LAYERS, PLAN, weights_folder, write_stage_tensors
from ..system.device import peak_bytes
from ..system.errors import why_missing
from ..system.files import unlock, write_json, write_text
from ..system.ranks import entered_on_main, gather, on_main, say, waiting_at_most
from .calibrating import calibrated_errors
from .run import Run


def save(run: Run, model: LanguageModel) -> None:
    """Write the finished stage. Its files appear together, and last nanoqat.json, which marks it as finished."""
    if run.training.pause_at:  # another phase follows, and `steps` has left it a checkpoint
        return
    with run.working(), waiting_at_most(run.flags.ddp_timeout):
        on_main(
            lambda: run.output.remove("model*", "weights/*", "quantization/*", "masks/*")
        )  # of a save that was cut off
        with entered_on_main(run.output.drafting()) as draft:
            codes_hash, layers = write_stage_tensors(draft, model, run.input.layout, run.input.weights.each_unchanged())
            save_adapter(run, model, draft)
            eligible = [layer for name, layer in layers.items() if name in run.input.projections]
            total = sum(math.prod(info.shape) for info in run.input.projections.values())
            total += sum(unreached_weights(run.input.skeleton, run.input.layer_infos).values())
            run.metrics["peak_memory_gb"] = max(gather(peak_bytes())) / 1e9
            run.metrics["sparsity"] = sum(layer["pruned"] for layer in eligible) / total
            run.metrics["quantized"] = sum(layer["parameters"] for layer in eligible if layer["format"]) / total
            on_main(lambda: _describe(run, model.plan, layers, codes_hash, draft))
        # An adapter's checkpoints need start/.
        on_main(lambda: run.output.remove("own-text/*", "kept/*", *([] if model.plan.adapter else ["start/*"])))
        on_main(lambda: unlock(run.folder))
        if model.plan.masks:
            on_main(lambda: say(layer_table(run.input, layers)))
        run.metrics.update(on_main(lambda: run.metrics))
        say(closing_words(run.folder, run.metrics, run.settings))


def _describe(run: Run, plan: Plan, layers: dict[str, dict[str, Any]], codes_hash: str, folder: Path) -> None:
    stored = replace(plan, adapter=plan.adapter if plan.packed else None, masks_from_zeros=[])
    write_json(folder / PLAN, asdict(stored))
    errors = {name: error for name, error in calibrated_errors(run).items() if name in layers}
    for name, error in errors.items():
        layers[name]["output_error"] = error
    write_json(folder / LAYERS, layers)
    run.save_config_and_tokenizer(folder)
    for name, text in run.flags.files_to_save.items():
        write_text(folder / name, text)
    write_json(folder / "metrics.json", run.metrics)
    if no_picture := why_missing("matplotlib", "report.png"):
        say(no_picture)
    else:
        draw_report(folder / "report.png", read_log(run.folder), run.metrics, errors)
    readme = stage_readme(run.folder, run.record(), run.metrics, run.describe(plan), plan.is_plain_model, no_picture)
    write_text(folder / "README.md", readme)
    write_json(folder / "nanoqat.json", run.record() | {"weights": weights_folder(plan), "codes_sha256": codes_hash})


def save_adapter(run: Run, model: LanguageModel, folder: Path) -> None:
    if not (adapter := run.plan.adapter):
        return
    tensors, base = adapter_tensors(adapter, run.input.layer_infos, model.read), None
    if run.plan.packed:
        note = "It is added to the product of the stage's packed weights. For the trained model, use export.py."
    elif run.plan.is_quantized or run.plan.masks:
        start = "the calibrated weights in the run's `start/`" if run.calibration else "the run's input model"
        note = f"It applies to {start}, inside the mask and the quantizer. For the trained model, use export.py."
    else:
        note, base = "It applies to the run's input model.", run.input.name
    on_main(lambda: write_adapter(folder / "adapter_model", adapter, run.input.layer_infos, tensors, base, note))

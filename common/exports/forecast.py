"""What export will make of a stage that does not exist yet. A run asks at its start, before the slow work."""

from dataclasses import replace

from ..quant.plan import Plan
from ..schemes.engines import warnings_for
from ..storage.layout import Layout
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.ranks import say, warn
from ..system.sizes import as_size
from . import FORMATS, best_formats, format_module, refusals, usual_format
from .checked_writing import folder_bytes
from .coded_model import CodedModel


def report_exports(model: ModelFolder, plan: Plan, dry_run: bool) -> None:
    """Say which engines can serve the result, and how large it will be. Warn only if none can."""
    if not plan.is_quantized:
        return
    stage = _stage_to_come(model, plan, dry_run)
    refused = refusals(stage)
    able = [name for name in FORMATS if name not in refused]
    say(f"export.py can write the result as --format {', '.join(able)}.")
    best = best_formats(stage)
    serving = [f"{engine} ({name})" for engine, name in best.items() if name != "bf16" and engine != "transformers"]
    of_vllm = warnings_for(stage.in_matrices.layers, model.config.model_type)
    reasons = "".join(f"\n  {reason}" for reason in [*of_vllm, *refused.values()])
    if serving:
        say(f"These engines can serve it at its small size: {', '.join(serving)}.")
        if dry_run and reasons:
            say(f"You can ignore the next lines, unless you wanted another engine or format:{reasons}")
    else:
        warn(f"no engine can serve the result at its small size.{reasons}")
    if (packed := "gguf" if plan.has_gguf_types else "compressed-tensors") in able:
        say(f"As {packed} its weights will take {as_size(_bytes_of(stage))}.")
        try:
            usual_format(stage)
        except UserError as refusal:
            say(f"export.py will need a --format. {refusal}")


def expected_bytes(model: ModelFolder, plan: Plan, dry_run: bool) -> int:
    """Return the size of the weights' files as GGUF for llama.cpp's types, and else as compressed-tensors."""
    return _bytes_of(_stage_to_come(model, plan, dry_run))


def _bytes_of(stage: CodedModel) -> int:
    if not stage.plan.has_gguf_types:
        return folder_bytes(stage.in_matrices)
    gguf = format_module("gguf")
    gguf.check(stage)
    return gguf.file_bytes(stage)


def _stage_to_come(model: ModelFolder, plan: Plan, dry_run: bool) -> CodedModel:
    unchanged = {} if dry_run and model.revision else model.weights.unchanged  # a dry run fetches no weights
    if model.untied_by(plan):
        model = replace(model, layout=Layout(model.config_under(plan), model.access))
    return CodedModel(model, (plan, unchanged))

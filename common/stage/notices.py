"""What a run says at its start about the parts of its input that it does not train, and about the export to come."""

import math
import re

from ..exports import FORMATS, expected_bytes, refusals, usual_format
from ..schemes.engines import name_some
from .run import Run
from .target_size import as_size, stage_to_come


def describe_input(run: Run) -> list[str]:
    model, lines = run.input, []
    if not (run.flags.dry_run and model.revision) and (shapes := model.weights.unchanged):
        parts = dict.fromkeys(re.sub(r"\.\d+\..*|\.\w+$", "", name) for name in shapes)
        size = f"{len(shapes)} tensors, {sum(map(math.prod, shapes.values())) / 1e6:,.1f}M numbers"
        lines.append(f"Passed through unchanged, since they predict no text ({size}): {_some(list(parts))}.")
    if files := model.files_left_out():
        lines.append(f"Not copied, since they do not describe the model: {', '.join(files)}.")
    if model.packing:
        kept, on_grid = run.layers_with_codes, model.already_on_their_grid(run.plan)
        lines.append(f"The input is packed ({model.packing.method}). Its weights are unpacked as they are read.")
        lines.append("Any rounding of activations in its config is not applied: only --quant_cfg decides that.")
        if model.is_qlora_export:
            lines.append("Its adapter is merged into them.")
        elif kept:
            lines.append(f"Published codes and scales are the start for {name_some(kept)}, wherever they have them.")
        elif on_grid:
            lines.append("Its codes are chosen anew. Without pruning or smoothing, --calib_algorithm gptq keeps them.")
    return lines


def _some(parts: list[str]) -> str:
    return ", ".join(parts[:6]) + (f" and {len(parts) - 6} more" if len(parts) > 6 else "")


def describe_formats(run: Run) -> list[str]:
    """Each format is asked with the check that export.py will make."""
    if not run.plan.is_quantized:
        return []
    refused = refusals(to_come := stage_to_come(run.flags, run.input, run.plan))
    able = ", ".join(name for name in FORMATS if name not in refused)
    is_surprising = run.flags.dry_run or able == "bf16"
    lines = [
        f"export.py can write the result as --format {able}.",
        *(f"  {why}" for why in refused.values() if is_surprising),
    ]
    if (usual := usual_format(run.plan)) not in refused:
        lines.append(f"As {usual} its weights will take {as_size(expected_bytes(to_come))}.")
    return lines

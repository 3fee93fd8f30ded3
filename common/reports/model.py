"""Describe a run's model: what its plan does to each kind of layer, and what it takes over from its input."""

import math
import re
from collections import defaultdict
from typing import Any

from ..model.architecture import text_size
from ..quant.packing import bits_per_weight
from ..quant.plan import Plan
from ..schemes.engines import kinds_of_layers, name_some
from ..storage.model_folder import ModelFolder


def describe_plan(model: ModelFolder, plan: Plan, algorithm: str | None, pruning: dict[str, str]) -> str:
    """List the layers by their treatment. `pruning` says how each layer is pruned, if this run prunes it."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in model.layer_infos:
        specs = {"weights": plan.weights.get(name), "activations": plan.inputs.get(name)}
        if parts := [f"{kind} {spec}" for kind, spec in specs.items() if spec]:
            alike[", ".join(parts)].append(name)
    for name, spec in plan.kv.items():
        alike[f"keys and values {spec}"].append(name)
    for name in plan.masks:
        alike[pruning.get(name, "zeros kept")].append(name)
    for name, why in plan.left_alone.items():
        alike[f"left alone ({why})"].append(name)

    lines = [f"Quantization: {plan.quant_cfg or 'none'}" + (f", calibrated by {algorithm}" if algorithm else "")]
    for what, names in alike.items():
        count = "layer: " if len(names) == 1 else "layers:"
        lines.append(f"  {len(names):4} {count} {what} ({', '.join(kinds_of_layers(names))})")
    if plan.weights:
        lines.append(_describe_bits(model, plan))
    return "\n".join(lines)


def _describe_bits(model: ModelFolder, plan: Plan) -> str:
    shapes = {name: info.shape for name, info in model.layer_infos.items()}
    total = text_size(model.skeleton)
    if untied := model.untied_by(plan):
        total += math.prod(shapes[untied])
    quantized = sum(math.prod(shapes[name]) for name in plan.weights)
    bits = sum(math.prod(shapes[name]) * bits_per_weight(spec, shapes[name]) for name, spec in plan.weights.items())
    all_bits = bits + max(total - quantized, 0) * model.config.dtype.itemsize * 8
    return (
        f"  {bits / quantized:.2f} bits per weight in the quantized layers, {all_bits / total:.2f} in the whole model"
    )


def describe_input(model: ModelFolder, plan: Plan, keeping_codes: list[str], has_weights: bool) -> list[str]:
    """Say what passes through unchanged, what stays behind, and what becomes of a packed input."""
    lines = []
    if has_weights and model.weights.unchanged:
        shapes = model.weights.unchanged
        parts = list(dict.fromkeys(re.sub(r"\.\d+\..*|\.\w+$", "", name) for name in shapes))
        some = ", ".join(parts[:6]) + (f" and {len(parts) - 6} more" if len(parts) > 6 else "")
        size = f"{len(shapes)} tensors, {sum(map(math.prod, shapes.values())) / 1e6:,.1f}M numbers"
        lines.append(f"Passed through unchanged, since they predict no text ({size}): {some}.")
    if files := model.files_left_out():
        lines.append(f"Not copied, since they do not describe the model: {', '.join(files)}.")
    if not model.packing:
        return lines
    lines.append(f"The input is packed ({model.packing.method}). Its weights are unpacked as they are read.")
    lines.append("Any rounding of activations in its config is not applied: only --quant_cfg decides that.")
    if model.is_qlora_export:
        lines.append("Its adapter is merged into its weights.")
    elif keeping_codes:
        lines.append(
            f"Published codes and scales are the start for {name_some(keeping_codes)}, wherever they have them."
        )
    elif model.already_on_their_grid(plan):
        lines.append("Its codes are chosen anew. Without pruning or smoothing, --calib_algorithm gptq keeps them.")
    return lines


def layer_table(model: ModelFolder, layers: dict[str, dict[str, Any]]) -> str:
    """Tabulate layers.json, with the totals."""
    width = max(map(len, layers))

    def line(name: str, parts: list[dict[str, Any]]) -> str:
        total = sum(part["parameters"] for part in parts)
        pruned = sum(part["pruned"] for part in parts)
        quantized = sum(part["parameters"] for part in parts if part["format"])
        return f"{name:{width}} {total:14,} {pruned / total:9.1%} {quantized / total:10.1%}"

    rest = text_size(model.skeleton) - sum(layer["parameters"] for layer in layers.values())
    lines = [f"\n{'layer':{width}} {'parameters':>14} {'sparsity':>9} {'quantized':>10}"]
    lines += [line(name, [layer]) for name, layer in layers.items()]
    lines.append(line("all projections", [layer for name, layer in layers.items() if name in model.projections]))
    lines.append(line("whole model", [*layers.values(), {"parameters": max(rest, 0), "pruned": 0, "format": None}]))
    return "\n".join(lines)

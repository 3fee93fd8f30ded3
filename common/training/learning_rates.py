"""The optimizer's parameter groups, and learning rates that are measured in quantization steps.

A quantization step is the distance between two codes' values. A solver leaves each weight as far from a rounding
boundary as crossing it would cost (quant/coordinate_descent.py). Updates of a small share of a step then change the
codes that cost least, and only for a gradient that lasts. Adam's updates do not depend on the size of the loss, so
neither does any of this.
"""

import math
import statistics
from typing import Any

from torch import Tensor

from ..model.architecture import find_blocks
from ..model.language_model import LanguageModel
from ..quant.plan import Plan

MATRIX, VECTOR, SCALE = range(3)
_RELATIVE_RATE = 0.0032  # in quantization steps: for a weight, and for the outermost code of a scale
_UPDATES_OF_A_LONG_RUN = 1024


def relative_weight_rate(updates: int) -> float:
    """Return the quantized weights' rate in quantization steps. A short run has no time to undo its noisy start."""
    return _RELATIVE_RATE * min(math.sqrt(updates / _UPDATES_OF_A_LONG_RUN), 1)


def typical_quantization_step(model: LanguageModel) -> float:
    """Return the median over the quantized layers, in the weights' units. Every rank must ask."""
    step_sizes = []
    for name, spec in model.plan.weights.items():
        mean_scale = float(model.read(f"{name}.scale").float().abs().mean())
        step_sizes.append(mean_scale * (spec.grid.highest - spec.grid.lowest) / (2**spec.grid.bits - 1))
    return statistics.median(step_sizes)


def scale_rate_for(plan: Plan) -> float | None:
    """Return the rate of `log_scale` that suits the commonest grid. None unless all weights move with their scales."""
    specs = [spec for spec in plan.weights.values() if spec.grid.learns_scales]
    are_integer_rows = all(spec.grid.mantissa_bits is None and spec.scales_within_rows for spec in specs)
    if not specs or plan.adapter or not are_integer_rows:
        return None
    outermost_code = 2 ** (statistics.mode(spec.grid.bits for spec in specs) - 1)
    return _RELATIVE_RATE / outermost_code


def kind_of_parameter(name: str, tensor: Tensor) -> int:
    if name.endswith((".log_scale", ".log_input_scale")):
        return SCALE
    return MATRIX if tensor.ndim > 1 and not name.endswith("bias") else VECTOR


def grouped_parameters(
    model: LanguageModel, rate: float, scale_rate: float, decay: float, quantized_rate: float | None = None
) -> list[dict[str, Any]]:
    """Return four groups: the blocks' 2-D matrices; embeddings, head and stacks of experts; vectors; and the scales.

    With a `quantized_rate`, the first group has only quantized weights, and a fifth has those of the second.
    """

    def group(rate: float | None, decay: float) -> dict[str, Any]:
        return {"params": [], "lr": rate, "weight_decay": decay}

    block_matrices = group(quantized_rate or rate, decay)
    by_kind = {MATRIX: group(rate, decay), VECTOR: group(rate, 0.0), SCALE: group(scale_rate, 0.0)}
    other_quantized = group(quantized_rate, decay)

    in_blocks = find_blocks(model.model)[0] + "."
    for name, tensor in model.tensors.items():
        if not tensor.requires_grad:
            continue
        kind = kind_of_parameter(name, tensor)
        is_quantized = name.removesuffix(".weight") in model.plan.weights
        is_block_matrix = kind == MATRIX and tensor.ndim == 2 and name.startswith(in_blocks)
        if is_block_matrix and (is_quantized or not quantized_rate):
            block_matrices["params"].append(tensor)
        elif is_quantized and quantized_rate:
            other_quantized["params"].append(tensor)
        else:
            by_kind[kind]["params"].append(tensor)
    groups = [block_matrices, *by_kind.values()]
    return [*groups, other_quantized] if other_quantized["params"] else groups

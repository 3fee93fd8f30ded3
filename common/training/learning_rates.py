"""The optimizer's parameter groups, and the rates at which a calibrated model learns from its original.

Such a model is as far from where it should be as calibration left it. So every rate is in proportion to one number,

    pace = calibration's error * (the run's tokens / 1 million)^(1/4) / (hidden size)^(3/4)

where the error is the median layer's relative output error: about 0.04 at 4 bits, and 0.17 at 2. Adam moves every
weight by about its rate, whether its gradient is signal or noise. More tokens tell the two apart, and in a wider layer
the moves add up to more.

A quantized weight's rate is in quantization steps, which is the distance between two codes' values. A solver leaves
each weight as far from a rounding boundary as crossing it would cost (quant/coordinate_descent.py). Updates of a small
share of a step then change the codes that cost least, and only for a gradient that lasts. A few times the rate below
undoes calibration. Adam's updates do not depend on the size of the loss, so neither does any of this.
"""

import math
import statistics
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from ..model.architecture import find_blocks
from ..model.language_model import LanguageModel
from ..quant.plan import Plan
from ..system.shards import whole

MATRIX, VECTOR, SCALE = range(3)
_MOST_TOKENS = 1e8  # a longer run takes the same rates
_SCALE_RATE_AT_THE_OUTERMOST_CODE = 0.0032  # in quantization steps
_ERROR_TIMES_CODES = 0.7  # what a solver usually leaves


class Rates(NamedTuple):
    """Holds each kind of parameter's peak rate."""

    matrices: float  # those that are not quantized, such as the embedding
    vectors: float
    scales: float
    quantized: float | None = None  # None is the rate of the other matrices


class RelativeRates(NamedTuple):
    """Holds rates for each unit of calibration's error. A kind of parameter that has None keeps its flag's rate."""

    quantized: float  # in quantization steps
    matrices: float | None = None  # these two are shares of the parameters' own size
    vectors: float | None = None
    scales: float | None = None  # of their logarithms
    error: float | None = None  # in place of the measured one


def relative_rates(tokens: float, width: int) -> RelativeRates:
    pace = (min(tokens, _MOST_TOKENS) / 1e6) ** 0.25 / width**0.75
    return RelativeRates(quantized=4.2 * pace, matrices=4.2 * pace, vectors=1.2 * pace, scales=1.8 * pace)


def absolute_rates(model: LanguageModel, relative: RelativeRates, errors: Collection[float], flags: Rates) -> Rates:
    """Return the rates in the parameters' own units, given each layer's output error. Every rank must ask."""
    error = relative.error or statistics.median(errors or _usual_errors(model.plan))

    def by_size(share: float | None, kind: int, otherwise: float) -> float:
        size = share and _typical_size(model, kind)
        return share * error * size if share and size else otherwise

    return Rates(
        matrices=by_size(relative.matrices, MATRIX, flags.matrices),
        vectors=by_size(relative.vectors, VECTOR, flags.vectors),
        scales=relative.scales * error if relative.scales else flags.scales,
        quantized=relative.quantized * error * _typical_quantization_step(model),
    )


def _usual_errors(plan: Plan) -> list[float]:
    """Stand in for the errors of a model that has no record of them, as a checkpoint has not."""
    return [_ERROR_TIMES_CODES / 2**spec.grid.bits for spec in plan.weights.values()]


def _typical_size(model: LanguageModel, kind: int) -> float:
    """Return the median root mean square of the trained tensors of this kind that are not quantized."""
    sizes = []
    for name, tensor in model.tensors.items():
        if tensor.requires_grad and kind_of_parameter(name, tensor) == kind and not _is_quantized(name, model.plan):
            sizes.append(float(whole(tensor).norm()) / math.sqrt(tensor.numel()))
    return statistics.median(sizes or [0.0])


def _typical_quantization_step(model: LanguageModel) -> float:
    """Return the median over the quantized layers, in the weights' units."""
    step_sizes = []
    for name, spec in model.plan.weights.items():
        mean_scale = float(model.read(f"{name}.scale").float().abs().mean())
        step_sizes.append(mean_scale * (spec.grid.highest - spec.grid.lowest) / (2**spec.grid.bits - 1))
    return statistics.median(step_sizes)


def _is_quantized(name: str, plan: Plan) -> bool:
    return name.removesuffix(".weight") in plan.weights


def scale_rate_for(plan: Plan) -> float | None:
    """Return the rate of `log_scale` for other losses, by the commonest grid. None unless weights move with scales."""
    specs = [spec for spec in plan.weights.values() if spec.grid.learns_scales]
    are_integer_rows = all(spec.grid.mantissa_bits is None and spec.scales_within_rows for spec in specs)
    if not specs or plan.adapter or not are_integer_rows:
        return None
    outermost_code = 2 ** (statistics.mode(spec.grid.bits for spec in specs) - 1)
    return _SCALE_RATE_AT_THE_OUTERMOST_CODE / outermost_code


def kind_of_parameter(name: str, tensor: Tensor) -> int:
    if name.endswith((".log_scale", ".log_input_scale")):
        return SCALE
    return MATRIX if tensor.ndim > 1 and not name.endswith("bias") else VECTOR


def grouped_parameters(model: LanguageModel, rates: Rates, decay: float) -> list[dict[str, Any]]:
    """Return four groups: the blocks' 2-D matrices; embeddings, head and stacks of experts; vectors; and the scales.

    If quantized weights have a rate of their own, the first group has only those, and a fifth has those of the
    second.
    """

    def group(rate: float | None, decay: float) -> dict[str, Any]:
        return {"params": [], "lr": rate, "weight_decay": decay}

    block_matrices = group(rates.matrices if rates.quantized is None else rates.quantized, decay)
    by_kind = {MATRIX: group(rates.matrices, decay), VECTOR: group(rates.vectors, 0.0), SCALE: group(rates.scales, 0.0)}
    other_quantized = group(rates.quantized, decay)

    in_blocks = find_blocks(model.model)[0] + "."
    for name, tensor in model.tensors.items():
        if not tensor.requires_grad:
            continue
        kind = kind_of_parameter(name, tensor)
        is_quantized = _is_quantized(name, model.plan)
        is_block_matrix = kind == MATRIX and tensor.ndim == 2 and name.startswith(in_blocks)
        if is_block_matrix and (is_quantized or rates.quantized is None):
            block_matrices["params"].append(tensor)
        elif is_quantized and rates.quantized is not None:
            other_quantized["params"].append(tensor)
        else:
            by_kind[kind]["params"].append(tensor)
    groups = [block_matrices, *by_kind.values()]
    return [*groups, other_quantized] if other_quantized["params"] else groups

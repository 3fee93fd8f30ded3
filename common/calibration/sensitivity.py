"""Measure each layer's sensitivity: its share of a quantized model's KL divergence from the unquantized one.

Near the unquantized model, KL is a quadratic form in the weights' errors. So half of the product of a layer's error
with the gradient at the quantized model is that layer's share, and the shares add up to the whole. One backward pass
gives them all, each with every other layer already quantized.
"""

import statistics

from torch import Tensor

from ..model.batch import Batch
from ..model.language_model import LanguageModel
from ..model.losses import distillation_loss
from ..quant.plan import Plan, Reader
from ..quant.quantizers import dequantize, fake_quantize_weight, weight_codes
from ..system.device import device
from ..system.ranks import progress_bar
from ..system.shards import whole

_PULL = 0.9  # not 1, which would make a weight whose code is 0 exactly zero, as if it were pruned
_FLOOR = 0.1  # of the median share per weight: chance makes some small shares negative


def layer_sensitivities(
    model: LanguageModel, original: LanguageModel, read_original: Reader, batches: list[Batch]
) -> dict[str, float]:
    """Return each quantized layer's share of the KL on these batches.

    `model` must have trainable weights, which are not changed. Every rank must give the same number of batches.
    """
    with progress_bar("measuring sensitivity", len(batches)) as progress:
        for batch in batches:
            target = original(batch)
            distillation_loss(model(batch), target, batch)["loss"].backward()
            progress.update()

    shares = {}
    sizes = {}
    for name, spec in model.plan.weights.items():
        weight = model.read(f"{name}.weight").detach()
        zero_point = None if spec.symmetric else model.read(f"{name}.zero_point")
        quantized = fake_quantize_weight(weight, spec, model.read(f"{name}.scale"), zero_point)
        error = quantized - read_original(f"{name}.weight").to(quantized.device)
        gradient = model.tensors[f"{name}.weight"].grad
        shares[name] = 0.0 if gradient is None else float((whole(gradient) * error).sum()) / 2
        sizes[name] = error.numel()
    typical = statistics.median(abs(shares[name]) / sizes[name] for name in shares)
    return {name: max(share, _FLOOR * typical * sizes[name]) for name, share in shares.items()}


def pulled_towards_codes(read: Reader, plan: Plan) -> Reader:
    """Move each weight most of the way to its code's value. The codes stay, and no weight is left clipped far out."""

    def read_pulled(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        weight = read(name)
        if key != "weight" or layer not in plan.weights:
            return weight
        spec = plan.weights[layer]
        weight = weight.to(device())
        scale = read(f"{layer}.scale").to(device())
        zero_point = None if spec.symmetric else read(f"{layer}.zero_point").to(device())
        values = dequantize(weight_codes(weight, spec, scale, zero_point), spec, scale, zero_point)
        return weight.float().lerp(values, _PULL).to(weight.dtype)

    return read_pulled

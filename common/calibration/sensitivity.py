"""Measure each layer's sensitivity: its share of a quantized model's KL divergence from the unquantized one.

Near the unquantized model, KL is a quadratic form in the weights' errors. So half of the product of a layer's error
with the gradient at the quantized model is that layer's share, and the shares add up to the whole. One backward pass
gives them all, each with every other layer already quantized.

That product is the derivative of the KL by t, where the layer's weight is `quantized + t * error` and t is 0. So no
weight needs a gradient of its own, and both models are streamed, one block at a time.
"""

import math
import statistics

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.batch import Batch
from ..model.language_model import LanguageModel
from ..model.losses import distillation_loss
from ..model.streaming import StreamedModel
from ..quant.plan import Reader
from ..quant.quantizers import fake_quantize_weight
from ..system.device import device, upload
from ..system.ranks import progress_bar, stop_if_requested

SAMPLES_FOR_SENSITIVITY = 64
TOKENS_FOR_SENSITIVITY = {"cpu": 2048, "accelerator": 16384}  # in a batch, for which both models are read
_FLOOR = 0.1  # of the median share per weight: chance makes some small shares negative


def layer_sensitivities(
    model: StreamedModel, original: LanguageModel, read_original: Reader, batches: list[Batch]
) -> dict[str, float]:
    """Return each quantized layer's share of the KL on these batches, of which every rank must give as many.

    `model` is used up.
    """
    specs, read = model.plan.weights, model.source
    factors = {name: torch.zeros((), device=device(), requires_grad=True) for name in specs}

    def read_with_factor(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        if key != "weight" or layer not in specs:
            return read(name)
        zero_point = None if specs[layer].symmetric else upload(read(f"{layer}.zero_point"))
        quantized = fake_quantize_weight(upload(read(name)), specs[layer], upload(read(f"{layer}.scale")), zero_point)
        error = quantized - upload(read_original(name)).to(quantized.dtype)
        return quantized + factors[layer] * error

    model.source = read_with_factor
    model.is_frozen = False
    for layer in model.layers.values():
        layer.fake_quant_enabled = False
    with progress_bar("measuring sensitivity", len(batches)) as progress:
        for batch in batches:
            stop_if_requested()
            target = original(batch)
            distillation_loss(model(batch), target, batch)["loss"].backward()
            progress.update()

    derivatives = torch.stack([torch.zeros_like(t) if t.grad is None else t.grad for t in factors.values()])
    dist.all_reduce(derivatives)
    shares = dict(zip(specs, (derivatives / 2).tolist(), strict=True))
    sizes = {name: math.prod(model.layers[name].shape) for name in specs}
    typical = statistics.median(abs(shares[name]) / sizes[name] for name in shares)
    return {name: max(share, _FLOOR * typical * sizes[name]) for name, share in shares.items()}

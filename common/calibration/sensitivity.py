"""How much of a quantized model's KL from its original is owed to each layer.

Near the original, KL is a quadratic form in the weights' errors. So half of the product of a layer's error with the
gradient at the quantized model is that layer's share, and the shares add up to the whole. One backward pass gives them
all, each with every other layer already quantized.
"""

import statistics
from types import SimpleNamespace
from typing import Any

from ..model.batch import Batch
from ..model.language_model import LanguageModel
from ..model.losses import distillation_loss
from ..quant.plan import Reader
from ..quant.quantizers import quantize_weight
from ..system.ranks import progress_bar
from ..system.shards import whole

_KL_ALONE: Any = SimpleNamespace(temperature=1.0, label_loss_weight=0.0, block_loss_weight=0.0)
_LEAST = 0.1  # of the median share for each weight: chance makes some small shares negative


def shares_of_kl(
    model: LanguageModel, original: LanguageModel, read_original: Reader, batches: list[Batch]
) -> dict[str, float]:
    """`model` has trainable weights, which are not changed. Every rank must give the same number of batches."""
    with progress_bar("weighing layers", len(batches)) as progress:
        for batch in batches:
            target = original(batch)
            distillation_loss(model(batch), target, batch, _KL_ALONE)["loss"].backward()
            progress.update()
    shares, sizes = {}, {}
    for name, spec in model.plan.weights.items():
        gradient, weight = model.tensors[f"{name}.weight"].grad, model.read(f"{name}.weight")
        zero_point = None if spec.symmetric else model.read(f"{name}.zero_point")
        served = quantize_weight(weight.detach(), spec, model.read(f"{name}.scale"), zero_point)
        error = served - read_original(f"{name}.weight").to(served.device)
        shares[name], sizes[name] = (
            0.0 if gradient is None else float((whole(gradient) * error).sum()) / 2,
            error.numel(),
        )
    typical = statistics.median(abs(shares[name]) / sizes[name] for name in shares)
    return {name: max(share, _LEAST * typical * sizes[name]) for name, share in shares.items()}

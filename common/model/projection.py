"""The one layer that every stage works on:

    y = Qa(x) @ Qw(mask * (W + B @ A)).T + bias

Any of Qa, Qw, mask and B @ A may be absent. W is [N, K], or [experts, N, K]. A packed W has fixed codes, so there the
adapter is added after the product instead (QLoRA).
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..quant.plan import Plan, Site
from ..quant.quantizers import dequantize, learned_scale, packed_width, quantize_input, quantize_weight, stored_codes
from ..system.device import is_widened, linear, widened
from ..system.shards import gathered

TRAINING_ONLY = ("log_scale", "log_input_scale", "lora_A", "lora_B")  # a finished stage folds these in
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Projection(nn.Module):
    # All of these are parameters, trained or not, because FSDP2 shards parameters and leaves buffers whole.
    weight: Tensor
    bias: Tensor | None
    mask: Tensor | None
    lora_A: Tensor | None
    lora_B: Tensor | None
    scale: Tensor
    log_scale: Tensor | None
    zero_point: Tensor | None
    global_scale: Tensor | None
    input_scale: Tensor | None
    log_input_scale: Tensor | None

    def __init__(self, name: str, site: Site, plan: Plan, dtype: torch.dtype, learn_scales: bool) -> None:
        super().__init__()
        self.shape, self.kind, self.dtype = site.shape, site.kind, dtype
        self.out_features, self.in_features = site.shape[-2:]  # some models ask
        self.spec, self.input_spec = plan.weights.get(name), plan.inputs.get(name)
        self.adapter_apart = plan.packed
        self.lora_scaling = plan.adapter.scaling if plan.adapter else 0.0
        self.quantizing = True  # calibration turns this off while it observes
        self.keeps_weight = False  # the served one, from forward to backward
        self.held_weight: Tensor | None = None  # sampling sets this, so as not to derive it again for every token
        self.wrapped: nn.Module | None = None  # a layer, without its weights, that does something else than x @ W.T

        *experts, rows, columns = site.shape
        shapes: dict[str, tuple[int, ...]] = {"weight": site.shape}
        if self.spec:
            shapes["scale"] = self.spec.scale_shape(site.shape)
            if learn_scales and self.spec.grid.learns_scales:
                shapes["log_scale"] = shapes["scale"]
            if not self.spec.symmetric:
                shapes["zero_point"] = shapes["scale"]
            if self.spec.grid.scale_type == "e4m3":
                shapes["global_scale"] = (*experts, 1, 1)
            if plan.packed:
                shapes["weight"] = (*experts, rows, packed_width(columns, self.spec.grid.bits))
        if self.input_spec and self.input_spec.is_calibrated_input:
            shapes["input_scale"] = (1,)
            if learn_scales and self.input_spec.per == "tensor":
                shapes["log_input_scale"] = (1,)
        if name in plan.masks:
            shapes["mask"] = site.shape
        if plan.adapter and plan.has_adapter(name):
            shapes |= {"lora_A": (*experts, plan.adapter.rank, columns), "lora_B": (*experts, rows, plan.adapter.rank)}

        dtypes = {"mask": torch.uint8, "weight": torch.int32 if plan.packed and self.spec else dtype}
        for key in Projection.__annotations__:
            empty = torch.empty(shapes.get(key, ()), dtype=dtypes.get(key, dtype), device="meta")
            is_trainable = key == "weight" and empty.is_floating_point()
            self.register_parameter(key, nn.Parameter(empty, is_trainable) if key in shapes else None)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> Any:
        """Stand in for bare experts, in `torch.bmm(x, experts)`."""
        if function is not torch.bmm:
            return NotImplemented
        x, layer = args
        ends = torch.arange(1, len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
        return layer(x.flatten(0, 1), ends).unflatten(0, x.shape[:2])

    @property
    def derives_weight(self) -> bool:
        return bool(self.spec) or self.mask is not None or self.lora_A is not None

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """For experts, `x` is sorted by expert and `ends` says where each one's rows end."""
        served_x, weight = self.served_input(x), self.served_weight() if self.keeps_weight else None
        if not (torch.is_grad_enabled() and ((self.derives_weight and weight is None) or is_widened(x))):
            return self._forward(x, ends, served_x, weight)
        # Backward makes these factors again: kept, they would be the whole model on every rank, or twice their size.
        if torch.compiler.is_compiling() and self.wrapped is None:  # the compiler would also repeat the product
            return self._multiply(x, ends, *_recomputed(self._factors, served_x, weight))
        return _recomputed(self._forward, x, ends, served_x, weight)  # this stops once it has the factors again

    def _forward(self, x: Tensor, ends: Tensor | None, served_x: Tensor, weight: Tensor | None) -> Tensor:
        if self.wrapped is None or (self.kind == "embedding" and x.is_floating_point()):  # as a TiedHead calls it
            return self._multiply(x, ends, *self._factors(served_x, weight))
        lent: Any = {"weight": self.served_weight() if weight is None else weight, "bias": self.bias}
        return torch.func.functional_call(self.wrapped, lent, (served_x,))

    def _factors(self, served_x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        return widened(served_x), widened(self.served_weight() if weight is None else weight)

    def _multiply(self, x: Tensor, ends: Tensor | None, served_x: Tensor, weight: Tensor) -> Tensor:
        y = linear(served_x, weight, self.bias, ends).to(x.dtype)
        if self.adapter_apart and self.lora_A is not None and self.lora_B is not None:
            y = y + linear(linear(x, self.lora_A, ends=ends), self.lora_B, ends=ends) * self.lora_scaling
        return y

    def served_input(self, x: Tensor) -> Tensor:
        if not (self.input_spec and self.quantizing):
            return x
        stored, spec = self.input_scale, self.input_spec
        return quantize_input(x, spec, None if stored is None else learned_scale(stored, self.log_input_scale, spec))

    def served_weight(self) -> Tensor:
        if self.held_weight is not None:
            return self.held_weight
        if not (self.spec and self.quantizing):
            return self.unrounded_weight()
        scale = learned_scale(self.scale, self.log_scale, self.spec, self.global_scale)
        if not self.weight.is_floating_point():
            codes = stored_codes(gathered(self.weight), self.spec, self.shape, self.scale, self.zero_point)
            return dequantize(codes, self.spec, scale, self.zero_point).to(self.dtype)
        return quantize_weight(self.unrounded_weight(), self.spec, scale, self.zero_point)

    def unrounded_weight(self) -> Tensor:
        lora_A = None if self.adapter_apart else self.lora_A
        weight, mask = gathered(self.weight).to(self.dtype), gathered(self.mask)
        return merged_weight(weight, mask, lora_A, self.lora_B, self.lora_scaling)


class TiedHead(nn.Module):
    """The head of a model whose quantized embedding stays tied. The one matrix belongs to the embedding."""

    def __init__(self, embedding: Projection, bias: Tensor | None) -> None:
        super().__init__()
        self.tables, self.bias = (embedding,), bias  # in a tuple, so that it does not become a child

    @property
    def weight(self) -> Tensor:
        return self.tables[0].weight

    def forward(self, x: Tensor) -> Tensor:
        return self.tables[0](x) if self.bias is None else self.tables[0](x) + self.bias


def merged_weight(
    weight: Tensor, mask: Tensor | None, lora_A: Tensor | None, lora_B: Tensor | None, scaling: float
) -> Tensor:
    """mask * (W + B @ A), in W's dtype."""
    if lora_A is not None and lora_B is not None:
        weight = (weight + (lora_B.float() * scaling) @ lora_A.float()).to(weight.dtype)
    return weight if mask is None else torch.where(mask != 0, weight, 0)

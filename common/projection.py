"""The one layer that every stage works on:

    y = Qa(x) @ Qw(mask * (W + B @ A)).T + bias

Any of Qa, Qw, mask and B @ A may be absent. W is [N, K], or [experts, N, K]. A packed W has fixed codes, so there the
adapter is added after the product instead (QLoRA).
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .architecture import Site
from .compiling import run_fused
from .formats import Spec
from .packing import from_fields, packed_width, unpack
from .plan import Plan
from .products import CPU_LACKS_BF16, linear, widened
from .quantizers import dequantize, learned_scale, per_weight, quantize_input, quantize_weight, weight_codes

TRAINING_ONLY = ("log_scale", "log_input_scale", "lora_A", "lora_B")  # a finished stage folds these in
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Projection(nn.Module):
    # All of these are parameters, trained or not, because FSDP2 shards parameters and leaves buffers whole.
    TENSORS = (
        *("weight", "bias", "mask", "lora_A", "lora_B"),
        *("scale", "log_scale", "zero_point", "global_scale", "input_scale", "log_input_scale"),
    )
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
        self.shape, self.dtype = site.shape, dtype
        self.out_features, self.in_features = site.shape[-2:]  # some models ask
        self.spec, self.input_spec = plan.weights.get(name), plan.inputs.get(name)
        self.adapter_apart = plan.packed
        self.lora_scaling = plan.adapter.scaling if plan.adapter else 0.0
        self.quantizing = True  # calibration turns this off while it observes
        self.recomputes = True  # and this, since with one block in memory there is room to keep its weights
        self.wrapped: nn.Module | None = None  # a layer, without its weights, that does something else than x @ W.T

        *experts, rows, columns = site.shape
        shapes: dict[str, tuple[int, ...]] = {"weight": site.shape}
        if self.spec:
            shapes["scale"] = self.spec.scale_shape(site.shape)
            if learn_scales:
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

        dtypes = {"mask": torch.uint8, "weight": torch.int32 if plan.is_packed(name) else dtype}
        for key in self.TENSORS:
            empty = torch.empty(shapes.get(key, ()), dtype=dtypes.get(key, dtype), device="meta")
            is_trainable = key == "weight" and empty.is_floating_point()
            self.register_parameter(key, nn.Parameter(empty, is_trainable) if key in shapes else None)

    def forward(self, x: Tensor, counts: list[int] | None = None) -> Tensor:
        """For experts, `x` is sorted by expert and `counts` says how many of its rows each one gets."""
        is_derived = self.spec or self.mask is not None or self.lora_A is not None or (CPU_LACKS_BF16 and x.is_cpu)
        if not (torch.is_grad_enabled() and self.recomputes and (is_derived or self.input_spec)):
            return self._forward(x, counts)
        # Autograd would keep a derived weight for backward, and with it the whole model on every rank.
        if torch.compiler.is_compiling() and self.wrapped is None:  # the compiler would also repeat the product
            return self._multiply(x, counts, *_recomputed(self._factors, x))
        return _recomputed(self._forward, x, counts)  # this stops once it has the factors again

    def _forward(self, x: Tensor, counts: list[int] | None) -> Tensor:
        if self.wrapped is None:
            return self._multiply(x, counts, self.served_input(x), self.served_weight())
        lent = {"weight": self.served_weight()} | ({} if self.bias is None else {"bias": self.bias})
        return torch.func.functional_call(self.wrapped, lent, (self.served_input(x),))

    def _factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return widened(self.served_input(x)), widened(self.served_weight())

    def _multiply(self, x: Tensor, counts: list[int] | None, served_x: Tensor, weight: Tensor) -> Tensor:
        y = _linear(served_x, weight, self.bias, counts).to(x.dtype)
        if self.adapter_apart and self.lora_A is not None and self.lora_B is not None:
            y = y + _linear(_linear(x, self.lora_A, None, counts), self.lora_B, None, counts) * self.lora_scaling
        return y

    def served_input(self, x: Tensor) -> Tensor:
        if not (self.input_spec and self.quantizing):
            return x
        if self.input_scale is None:
            return quantize_input(x, self.input_spec)
        return quantize_input(
            x, self.input_spec, learned_scale(self.input_scale, self.log_input_scale, self.input_spec)
        )

    def served_weight(self) -> Tensor:
        if not (self.spec and self.quantizing):
            return self.unrounded_weight()
        scale = learned_scale(self.scale, self.log_scale, self.spec, self.global_scale)
        if not self.weight.is_floating_point():
            codes = stored_codes(self.weight, self.spec, self.shape, self.scale, self.zero_point)
            return dequantize(codes, self.spec, scale).to(self.dtype)
        return quantize_weight(self.unrounded_weight(), self.spec, scale, self.zero_point)

    def unrounded_weight(self) -> Tensor:
        lora_A = None if self.adapter_apart else self.lora_A
        return merged_weight(self.weight, self.mask, lora_A, self.lora_B, self.lora_scaling)


def merged_weight(
    weight: Tensor, mask: Tensor | None, lora_A: Tensor | None, lora_B: Tensor | None, scaling: float
) -> Tensor:
    """mask * (W + B @ A), in W's dtype."""
    if lora_A is not None and lora_B is not None:
        weight = (weight + (lora_B.float() * scaling) @ lora_A.float()).to(weight.dtype)
    return weight if mask is None else torch.where(mask != 0, weight, 0)


def stored_codes(
    weight: Tensor, spec: Spec, shape: tuple[int, ...], scale: Tensor, zero_point: Tensor | None
) -> Tensor:
    """The codes of a weight, whether it is unrounded or packed."""
    if weight.is_floating_point():
        return weight_codes(weight, spec, scale, zero_point)
    zero_point = None if zero_point is None else per_weight(zero_point, spec, shape).flatten(0, -2)
    return run_fused(_unpack_codes, weight.detach().flatten(0, -2), spec, shape[-1], zero_point).view(shape)


def _unpack_codes(words: Tensor, spec: Spec, columns: int, zero_point: Tensor | None) -> Tensor:
    return from_fields(unpack(words, spec.grid.bits, columns), spec, zero_point)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, counts: list[int] | None) -> Tensor:
    if counts is None:
        return linear(x, weight, bias)
    return torch.cat([linear(rows, expert) for rows, expert in zip(x.split(counts), weight.unbind(), strict=True)])

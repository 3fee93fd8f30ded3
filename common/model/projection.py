"""The one layer that all the scripts work on. It takes the place of every linear layer in the model's blocks:

    y = Qa(x) @ Qw(mask * (W + B @ A)).T + bias

Qa and Qw fake-quantize the activations and the weight, `mask` prunes, and B @ A is a LoRA adapter (Hu et al., 2021).
Any of them may be absent, which is why quantization, sparsity and LoRA combine freely. W is [N, K], or [experts, N, K]
in a mixture of experts.

The one exception is QLoRA (Dettmers et al., 2023). There W is stored as packed codes, which a small B @ A could not
change, so the adapter is added after the product:

    y = Qa(x) @ dequantize(W).T + x @ A.T @ B.T + bias
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..quant.custom_rounding import Rounding, fake_quantize_with
from ..quant.formats import Shape
from ..quant.packing import packed_width, stored_codes
from ..quant.plan import LayerInfo, Plan
from ..quant.quantizers import dequantize, fake_quantize_activations, fake_quantize_weight, learned_scale
from ..system.errors import UserError
from ..system.shards import gathered
from .matmul import linear, needs_upcast, upcast

TRAINING_ONLY = ("log_scale", "log_input_scale", "lora_A", "lora_B")  # saving folds these into the scales and weights


class Projection(nn.Module):
    # All of these are parameters, trained or not, because FSDP2 shards parameters and leaves buffers whole.
    # Those that the plan does not need are None.
    weight: Tensor  # [..., N, K]: the unquantized weight that training updates, or packed codes
    bias: Tensor | None  # [N]
    mask: Tensor | None  # [..., N, K]: 1 where the weight is kept
    lora_A: Tensor | None  # [..., rank, K]
    lora_B: Tensor | None  # [..., N, rank]
    scale: Tensor  # [..., N, K / group_size] for groups: from calibration, and frozen
    log_scale: Tensor | None  # as `scale`: the logarithm of a learned factor on it (LSQ)
    zero_point: Tensor | None  # as `scale`
    global_scale: Tensor | None  # [..., 1, 1]: NVFP4's second level of scale
    input_scale: Tensor | None  # [1]: the static scale of the activations, from calibration
    log_input_scale: Tensor | None  # [1]: the logarithm of a learned factor on it

    def __init__(self, name: str, info: LayerInfo, plan: Plan, dtype: torch.dtype, learn_scales: bool) -> None:
        """Make the parameters that `plan` gives the layer `name`, on the meta device. Loading fills them in."""
        super().__init__()
        *experts, rows, columns = info.shape
        self.short_name = name.rpartition(".")[2]
        self.shape = info.shape
        self.out_features = rows
        self.in_features = columns
        self.kind = info.kind
        self.dtype = dtype
        self.spec = plan.weights.get(name)  # Qw
        self.input_spec = plan.inputs.get(name)  # Qa
        self.is_qlora = plan.packed and plan.has_adapter(name)
        self.lora_scaling = plan.adapter.scaling if plan.adapter else 0.0
        self.rounding: Rounding | None = None  # a script's own, in place of rounding to nearest with the STE
        self.fake_quant_enabled = True  # calibration turns this off while it observes
        self.keeps_weight_for_backward = False  # or else the backward pass fake-quantizes it again
        self.cached_weight: Tensor | None = None  # sampling sets this, so as not to fake-quantize for every token

        def frozen(shape: Shape, dtype: torch.dtype = dtype) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)

        for key in Projection.__annotations__:
            self.register_parameter(key, None)
        if self.spec and plan.packed:
            self.weight = frozen((*experts, rows, packed_width(columns, self.spec.grid.bits)), torch.int32)
        else:
            self.weight = frozen(info.shape).requires_grad_()  # sharding.py has the last word on what is trained
        if name in plan.masks:
            self.mask = frozen(info.shape, torch.uint8)
        if plan.adapter and plan.has_adapter(name):
            self.lora_A = frozen((*experts, plan.adapter.rank, columns))
            self.lora_B = frozen((*experts, rows, plan.adapter.rank))
        if self.spec:
            scale_shape = self.spec.scale_shape(info.shape)
            self.scale = frozen(scale_shape)
            if learn_scales and self.spec.grid.learns_scales:
                self.log_scale = frozen(scale_shape)
            if not self.spec.symmetric:
                self.zero_point = frozen(scale_shape)
            if self.spec.grid.scale_type == "e4m3":
                self.global_scale = frozen((*experts, 1, 1))
        if self.input_spec and self.input_spec.has_static_scale:
            self.input_scale = frozen((1,))
            if learn_scales and self.input_spec.per == "tensor":
                self.log_input_scale = frozen((1,))

    def fake_quantized_activations(self, x: Tensor) -> Tensor:
        """Return Qa(x)."""
        if not (self.input_spec and self.fake_quant_enabled):
            return x
        if self.input_scale is None:  # dynamic: the scales come from x itself
            return fake_quantize_activations(x, self.input_spec)
        scale = learned_scale(self.input_scale, self.log_input_scale, self.input_spec)
        return fake_quantize_activations(x, self.input_spec, scale)

    def fake_quantized_weight(self) -> Tensor:
        """Return Qw(mask * (W + B @ A)), which is exactly the weight that an export serves."""
        if self.cached_weight is not None:
            return self.cached_weight
        if not (self.spec and self.fake_quant_enabled):
            return self.unquantized_weight()
        scale = learned_scale(self.scale, self.log_scale, self.spec, self.global_scale)
        if not self.weight.is_floating_point():  # packed: the codes are fixed, and only their scales can be learned
            codes = stored_codes(gathered(self.weight), self.spec, self.shape, self.scale, self.zero_point)
            return dequantize(codes, self.spec, scale, self.zero_point).to(self.dtype)
        if self.rounding:
            return fake_quantize_with(self.rounding, self.unquantized_weight(), self.spec, scale, self.zero_point)
        return fake_quantize_weight(self.unquantized_weight(), self.spec, scale, self.zero_point)

    def unquantized_weight(self) -> Tensor:
        """Return mask * (W + B @ A), in the model's dtype."""
        # FSDP2 has usually gathered and cast these already, and then `gathered` does nothing. See sharding.py.
        weight = gathered(self.weight).to(self.dtype)
        mask = gathered(self.mask)
        if self.is_qlora:
            return merged_weight(weight, mask, None, None, 0.0)
        return merged_weight(weight, mask, self.lora_A, self.lora_B, self.lora_scaling)

    @property
    def keys_by_rows(self) -> list[str]:
        """The parameters that calibration sets for each row, or in a mixture of experts for each expert."""
        keys = ["weight", "mask", "scale", "zero_point", *(["global_scale"] if self.kind == "expert" else [])]
        return [key for key in keys if getattr(self, key) is not None]

    def part(self, index: slice | Tensor) -> "Projection":
        """Return a layer with only these rows or experts. A slice shares this layer's memory."""
        part: Any = copy.copy(self)
        part._parameters = self._parameters | {key: getattr(self, key)[index] for key in self.keys_by_rows}
        part.shape = tuple(part.weight.shape)
        return part

    @property
    def derives_weight(self) -> bool:
        """Whether the weight that is multiplied is computed from the parameters, and so takes memory of its own."""
        return bool(self.spec) or self.mask is not None or self.lora_A is not None

    def forward(self, x: Tensor, expert_ends: Tensor | None = None) -> Tensor:
        """Map x [..., K] to y [..., N].

        For experts, the tokens of `x` are sorted by expert, and `expert_ends` says where each expert's tokens end.

        The backward pass needs both operands of the product. Qa(x) is always kept. FSDP2 cannot free a fake-quantized
        weight, so keeping those would put the whole model on every rank. sharding.py therefore chooses:

            one rank, without an adapter or offloading    the weight is kept
            gradient checkpointing                        it is kept only while its block is recomputed
            otherwise                                     the backward pass fake-quantizes it again
        """
        x = self._as_served(x)
        quantized_x = self.fake_quantized_activations(x)
        weight = self.fake_quantized_weight() if self.keeps_weight_for_backward else None  # None: `_operands` makes it

        # A CPU without bfloat16 kernels multiplies float32 copies (`upcast`), which are not worth keeping either.
        operands_are_copies = (self.derives_weight and weight is None) or needs_upcast(x)
        if torch.is_grad_enabled() and operands_are_copies:
            return self._forward_recomputing(x, expert_ends, quantized_x, weight)
        return self._forward(x, expert_ends, quantized_x, weight)

    def _as_served(self, x: Tensor) -> Tensor:
        """Undo a model's `x.to(layer.weight.dtype)`, since our `weight` may be a float32 master, or packed codes."""
        if x.dtype not in (self.dtype, torch.float32):
            raise UserError(
                f"This model casts the input of {self.short_name} to a weight's dtype, and --compress packs weights "
                "into integers. Give that weight's layer to --ignore, or leave out --compress."
            )
        return x.to(self.dtype)

    def _forward(self, x: Tensor, expert_ends: Tensor | None, quantized_x: Tensor, weight: Tensor | None) -> Tensor:
        return self._multiply(x, expert_ends, *self._operands(quantized_x, weight))

    def _forward_recomputing(self, x: Tensor, expert_ends: Any, quantized_x: Tensor, weight: Tensor | None) -> Tensor:
        """Do what `_forward` does, but keep no operand for the backward pass."""
        if torch.compiler.is_compiling():  # the compiler would repeat the product too, so that stays outside
            return self._multiply(x, expert_ends, *self._recomputed(self._operands, quantized_x, weight))
        # A recomputation ends as soon as it has all that the backward pass needs, so the product is not repeated.
        return self._recomputed(self._forward, x, expert_ends, quantized_x, weight)

    def _recomputed(self, function: Callable, *arguments: Any) -> Any:
        """Call a function without keeping its intermediate tensors. The backward pass calls it again to get them."""
        may_be_random = self.rounding is not None  # it must then draw the same numbers again
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=may_be_random)

    def _operands(self, quantized_x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        if weight is None:
            weight = self.fake_quantized_weight()
        return upcast(quantized_x), upcast(weight)  # `upcast` does nothing on a GPU

    def _multiply(self, x: Tensor, expert_ends: Tensor | None, quantized_x: Tensor, weight: Tensor) -> Tensor:
        y = linear(quantized_x, weight, self.bias, expert_ends).to(x.dtype)
        if self.is_qlora and self.lora_A is not None and self.lora_B is not None:
            low_rank = linear(x, self.lora_A, expert_ends=expert_ends)  # [..., rank]
            y = y + linear(low_rank, self.lora_B, expert_ends=expert_ends) * self.lora_scaling
        return y


def merged_weight(
    weight: Tensor, mask: Tensor | None, lora_A: Tensor | None, lora_B: Tensor | None, scaling: float
) -> Tensor:
    """Return mask * (W + B @ A), in W's dtype. Training and saving both call this, so they agree to the last bit."""
    if lora_A is not None and lora_B is not None:
        update = (lora_B.float() * scaling) @ lora_A.float()
        weight = (weight + update).to(weight.dtype)
    if mask is not None:
        weight = torch.where(mask != 0, weight, 0)
    return weight

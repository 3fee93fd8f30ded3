"""Matrix products: the plain one, and the grouped one that serves all experts of a layer at once.

A CPU without bfloat16 instructions multiplies bfloat16 matrices 10 to 50 times more slowly than float32 ones. There we
upcast the operands to float32 and round the result, which is the arithmetic of the instructions that it lacks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..system.device import CPU_LACKS_BF16, device


def needs_upcast(tensor: Tensor) -> bool:
    """Return whether this tensor's device multiplies in float32."""
    return CPU_LACKS_BF16 and tensor.is_cpu


def upcast(tensor: Tensor) -> Tensor:
    """Return the same numbers, in the dtype to multiply them in."""
    return tensor.float() if needs_upcast(tensor) else tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, expert_ends: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias, in x's dtype.

    For a weight [experts, N, K], the tokens of `x` are sorted by expert, and `expert_ends` says where each one's end.
    """
    if expert_ends is None:
        return F.linear(upcast(x), upcast(weight), None if bias is None else upcast(bias)).to(x.dtype)
    rows, columns = weight.shape[1:]
    if rows % 8 or columns % 8:  # the kernel wants every row aligned to 16 bytes
        x = F.pad(x, (0, -columns % 8))
        weight = F.pad(weight, (0, -columns % 8, 0, -rows % 8))
    y = _grouped_product(upcast(x).contiguous(), upcast(weight).contiguous().mT, expert_ends)
    return y[:, :rows].to(x.dtype)


@torch.library.custom_op("nanoqat::grouped_product", mutates_args=())
def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Call torch's grouped_mm. It is an operator of ours because torch's own compiles only for bfloat16."""
    return F.grouped_mm(left, right, offs=ends)


@_grouped_product.register_fake
def _grouped_product_shape(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if right.ndim == 2:  # the gradient of the weights, which has a matrix for each expert
        return left.new_empty(ends.shape[0], left.shape[0], right.shape[-1])
    return left.new_empty(left.shape[0], right.shape[-1])


def _save_operands(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _grouped_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, ends = ctx.saved_tensors
    x_needs_grad, weight_needs_grad, _ = ctx.needs_input_grad
    grad = grad.contiguous()
    grad_x = _grouped_product(grad, weight.mT, ends) if x_needs_grad else None
    grad_weight = _grouped_product(grad.T, x, ends).mT if weight_needs_grad else None
    return grad_x, grad_weight, None


_grouped_product.register_autograd(_grouped_product_backward, setup_context=_save_operands)


def upcast_head(model: Any) -> None:
    """Make a transformers model's head use `linear`, where that is faster than its own product."""
    head = model.get_output_embeddings()
    is_slow = CPU_LACKS_BF16 and device().type == "cpu" and model.config.dtype == torch.bfloat16
    if type(head) is nn.Linear and is_slow:
        replacement = _UpcastingHead(head.in_features, head.out_features, device="meta")
        replacement.weight = head.weight
        replacement.bias = head.bias
        model.set_output_embeddings(replacement)


class _UpcastingHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        has_few_tokens = x.shape[:-1].numel() < 16  # upcasting the weight would take longer than the product
        return super().forward(x) if has_few_tokens else linear(x, self.weight, self.bias)

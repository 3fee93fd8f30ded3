"""Mixtures of experts, whose weights transformers keeps as one parameter [experts, N, K] for each projection.

Most models call them through transformers' experts interface, where we register `_experts_forward`. A few hand the
parameter to `torch.bmm` themselves, and we call those experts bare.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ExpertsInterface

INTERFACE = "nanoqat"


def is_routed_expert(name: str) -> bool:
    """Return whether this layer sees only the tokens that a router sends it. A shared expert sees them all."""
    return "expert" in name and "shared" not in name


def has_interface(module: nn.Module) -> bool:
    """Return whether a module computes its experts through transformers' experts interface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def bare_experts(module: nn.Module, width: int) -> list[str]:
    """Return the names of the parameters [experts, K, N] that a module hands to `torch.bmm`, by calling it once."""
    stacks = {parameter: name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3}
    found = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.bmm and args[1] in stacks:
                found.append(stacks[args[1]])
            return function(*args, **(kwargs or {}))

    if stacks:
        stack = next(iter(stacks))
        with suppress(Exception), Watching():  # it may want other inputs, and is then left alone
            module(stack.new_empty(len(stack), width))  # one token for each expert
    return found


def _experts_forward(experts: Any, hidden: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """Apply each token's `chosen` experts [tokens, top_k] to `hidden` [tokens, width], and sum their outputs.

    The tokens are sorted by expert, so that each projection is one grouped product, whichever experts were chosen.
    """
    sorted_experts, order = chosen.flatten().sort(stable=True)
    inverse_order = order.argsort()
    each_expert = torch.arange(experts.down_proj.shape[0], device=chosen.device)
    expert_ends = torch.searchsorted(sorted_experts, each_expert, right=True, out_int32=True)

    def project(name: str, x: Tensor) -> Tensor:
        y = getattr(experts, name)(x, expert_ends)
        return y + getattr(experts, f"{name}_bias")[sorted_experts] if experts.has_bias else y

    x = _Permuted.apply(hidden.repeat_interleave(chosen.shape[-1], dim=0), order, inverse_order)
    x = experts._apply_gate(project("gate_up_proj", x)) if experts.has_gate else experts.act_fn(project("up_proj", x))
    x = project("down_proj", x)
    if getattr(experts, "has_post_expert_norm", False):
        x = experts._apply_post_expert_norm(x, sorted_experts)
    x = _Permuted.apply(x, inverse_order, order).view(*chosen.shape, -1)  # [tokens, top_k, width]
    return (x * routing_weights[..., None]).sum(dim=1).to(hidden.dtype)


class _Permuted(torch.autograd.Function):
    """Permutes rows. The gradient of plain indexing allows for rows that repeat, which takes a sort or atomic adds."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse_order: Tensor) -> Tensor:
        ctx.save_for_backward(inverse_order)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[ctx.saved_tensors[0]], None, None


ExpertsInterface.register(INTERFACE, _experts_forward)

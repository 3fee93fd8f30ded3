"""Experts that are one 3-D parameter: run through transformers' interface, or found by watching their module."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ExpertsInterface

INTERFACE = "nanoqat"


def is_routed_expert(name: str) -> bool:
    """Whether the layer of this name sees only the tokens that a router sends it. A shared expert sees them all."""
    return "expert" in name and "shared" not in name


def has_interface(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def bare_experts(module: nn.Module, width: int) -> list[str]:
    """Its parameters [experts, K, N] that its own forward hands to `torch.bmm`, on a row for each expert."""
    stacks = {parameter: name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3}
    found = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.bmm and args[1] in stacks:
                found.append(stacks[args[1]])
            return function(*args, **kwargs or {})

    if first := list(stacks)[:1]:
        with suppress(Exception), Watching():  # it may want other inputs, and is then left alone
            module(first[0].new_empty(len(first[0]), width))
    return found


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """Sort the tokens by expert, so that each projection is one grouped product, whichever experts were chosen."""
    sorted_experts, order = chosen.flatten().sort(stable=True)
    back, each_expert = order.argsort(), torch.arange(experts.down_proj.shape[0], device=chosen.device)
    ends = torch.searchsorted(sorted_experts, each_expert, right=True, out_int32=True)

    def project(name: str, x: Tensor) -> Tensor:
        y = getattr(experts, name)(x, ends)
        return y + getattr(experts, f"{name}_bias")[sorted_experts] if experts.has_bias else y

    x = _Permuted.apply(hidden.repeat_interleave(chosen.shape[-1], dim=0), order, back)
    x = experts._apply_gate(project("gate_up_proj", x)) if experts.has_gate else experts.act_fn(project("up_proj", x))
    x = project("down_proj", x)
    if getattr(experts, "has_post_expert_norm", False):
        x = experts._apply_post_expert_norm(x, sorted_experts)
    x = _Permuted.apply(x, back, order).view(*chosen.shape, -1)
    return (x * routing_weights[..., None]).sum(dim=1).to(hidden.dtype)


class _Permuted(torch.autograd.Function):
    """Indexing's own gradient allows for rows that repeat, which takes a sort or atomic additions."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[ctx.saved_tensors[0]], None, None


ExpertsInterface.register(INTERFACE, _run_experts)

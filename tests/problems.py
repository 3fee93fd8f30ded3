"""Weights and Hessians for the solvers to work on."""

import torch

from common.quant.formats import Spec

SPECS = [
    *(Spec(f"INT{bits}", "group", 32) for bits in (2, 3, 4, 5, 6, 8)),
    *(Spec("INT4", "channel"), Spec("INT8", "tensor"), Spec("INT3", "group", 32, symmetric=False)),
    *(Spec("FP8", per) for per in ("tensor", "channel", "block")),
    *(Spec("NVFP4", "group", 16), Spec("MXFP4", "group", 32), Spec("MXFP8", "group", 32)),
]


def problem(seed, *experts):
    """A weight, and the Hessian of correlated inputs of uneven size."""
    torch.manual_seed(seed)
    inputs = torch.randn(*experts, 400, 160) @ (torch.eye(160) + 0.2 * torch.randn(160, 160)) * torch.randn(160).exp()
    return torch.randn(*experts, 24, 160).bfloat16(), inputs.mT @ inputs


def output_error(weight, changed, hessian):
    change = changed.float() - weight.float()
    return (change @ hessian * change).sum().item()

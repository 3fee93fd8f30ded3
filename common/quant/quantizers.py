"""Fake quantization: quantize a tensor and dequantize it at once, so that training sees what will be served.

The forward pass is `y = round_to_grid(x / scale) * scale`. Rounding has no useful gradient, so the backward pass treats
it as the identity. That is the straight-through estimator (STE; Bengio et al., 2013). Applied to the scale as well, it
gives the learned step size of LSQ (Esser et al., "Learned Step Size Quantization", 2020):

                        dy/dx    dy/dscale
    x inside the grid     1      code - x / scale
    x clipped             0      code

The grid reaches half a step beyond its outermost codes. This is the gradient that autograd gives. Where the weights are
trained too, training/learned_scales.py then moves them with their scale, which changes the scale's gradient.

`weight_codes` is the one map from a weight to its codes. Training multiplies those codes back, and export packs them.

Whatever the granularity, a tensor is first viewed as [groups, group_size], with scales [groups, 1]. So one small
kernel serves every scheme, and `run_fused` compiles it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..system.compiling import run_fused
from .formats import BLOCK, Format, Shape, Spec, dynamic_scale, round_scale, to_codes, to_values


def fake_quantize_weight(weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """Return a weight [..., N, K] rounded to its grid, in its own dtype. The weight and the scale get gradients."""
    groups, scale, zero_point = as_groups(weight, spec, scale, zero_point)
    return _FakeQuantize.apply(groups, scale, zero_point, spec.grid).view(weight.shape)


def fake_quantize_activations(x: Tensor, spec: Spec, scale: Tensor | None = None) -> Tensor:
    """Return activations [..., K] rounded to their grid. `scale` is the static scale, or NVFP4's global scale."""
    groups = x.reshape(-1, spec.group_size or x.shape[-1])  # [groups, group_size]
    if spec.per == "tensor" and scale is not None:
        scale = scale.float().expand(len(groups), 1).contiguous()  # [groups, 1]
        return _FakeQuantize.apply(groups, scale, None, spec.grid).view(x.shape)
    return _DynamicFakeQuantize.apply(groups, spec, scale).view(x.shape)


def learned_scale(scale: Tensor, log_factor: Tensor | None, spec: Spec, global_scale: Tensor | None = None) -> Tensor:
    """Return `scale * exp(log_factor)`, rounded to a scale that can be served.

    Training learns `log_factor`, which starts at 0, and leaves the calibrated `scale` as it is. So one learning rate
    suits scales of every size, and FSDP2's cast of the parameter to bfloat16 loses next to nothing.
    """
    if log_factor is None:
        return scale.float()
    if global_scale is not None:
        global_scale = global_scale.float()
    # Devices disagree on the last bit of exp. In float64 that bit is far below the rounding that follows.
    exact = (scale.double() * log_factor.double().exp()).float()
    magnitude = round_scale(exact.detach().abs(), spec, scale.dtype, global_scale)
    rounded = magnitude.copysign(exact.detach())  # calibration may have chosen a negative scale
    return rounded + (exact - exact.detach())  # STE: the value of `rounded`, with the gradient of `exact`


def weight_codes(weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """Quantize a weight, and return its codes as float32 numbers [..., N, K]."""
    groups, scale, zero_point = as_groups(weight, spec, scale, zero_point)
    return to_codes(groups.float(), scale, zero_point, spec.grid).view(weight.shape)


def dequantize(codes: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """Return the float32 weight that codes stand for. The codes are constants, so a scale gets its true gradient."""
    groups, scale, zero_point = as_groups(codes, spec, scale, zero_point)
    return to_values(groups, scale, zero_point, spec.grid).view(codes.shape)


# The forward and backward passes, on [groups, group_size]


def _forward(x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
    codes = to_codes(x.float(), scale, zero_point, grid)
    return to_values(codes, scale, zero_point, grid).to(x.dtype)


def _backward(grad: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and of `scale`, by the table at the top of this file."""
    x = x.float()
    codes = to_codes(x, scale, zero_point, grid)
    if grid.has_offset and zero_point is not None:
        x = x + zero_point
    unrounded = x / scale
    is_inside = is_inside_grid(unrounded, codes, grid)

    grad_x = torch.where(is_inside, grad, 0)  # STE
    dy_dscale = torch.where(is_inside, codes - unrounded, codes)  # LSQ
    grad_scale = (grad.float() * dy_dscale).sum(-1, keepdim=True)  # [groups, 1]
    return grad_x, grad_scale


def is_inside_grid(unrounded: Tensor, codes: Tensor, grid: Format) -> Tensor:
    """Return where a value was rounded to its code, and not clipped. Rounding moves it by half a step at most."""
    return (unrounded - codes).abs() <= _widest_step(grid) / 2


def _widest_step(grid: Format) -> float:
    """Return the distance between the two highest codes."""
    if grid.levels:
        return grid.levels[-1] - grid.levels[-2]
    if grid.mantissa_bits is None:
        return 1.0
    return 2.0 ** (int(math.log2(grid.highest)) - grid.mantissa_bits)


def _dynamic_forward(x: Tensor, spec: Spec, global_scale: Tensor | None) -> Tensor:
    if global_scale is not None:
        global_scale = global_scale.float()
    absmax = x.float().abs().amax(-1, keepdim=True)  # [groups, 1]
    scale = dynamic_scale(absmax, spec, global_scale)
    nonzero_scale = torch.where(scale > 0, scale, 1)  # a group of zeros has a scale of 0
    codes = to_codes(x.float(), nonzero_scale, None, spec.grid)
    return (codes * scale).to(x.dtype)


class _FakeQuantize(torch.autograd.Function):
    """Fake-quantizes with a given scale. Left to itself, autograd would keep several float32 copies of every weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format) -> Tensor:
        ctx.save_for_backward(x, scale, zero_point)
        ctx.grid = grid
        return run_fused(_forward, *_detached(x, scale, zero_point), grid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, zero_point = ctx.saved_tensors
        grad_x, grad_scale = run_fused(_backward, *_detached(grad.contiguous(), x, scale, zero_point), ctx.grid)
        return grad_x, grad_scale, None, None


class _DynamicFakeQuantize(torch.autograd.Function):
    """Fake-quantizes with a scale that follows each group's largest magnitude, so the STE passes the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spec: Spec, global_scale: Tensor | None) -> Tensor:
        return run_fused(_dynamic_forward, x.detach(), spec, *_detached(global_scale))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None


def _detached(*tensors: Tensor | None) -> list[Tensor | None]:
    """Detach tensors, so that one compiled kernel serves trained and frozen ones alike."""
    return [None if tensor is None else tensor.detach() for tensor in tensors]


# From a weight's shape to [groups, group_size]


def as_groups(
    weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the weight as [groups, group_size], and its scales and zero points as [groups, 1]."""
    scale = _one_per_group(scale, spec, weight.shape)
    if zero_point is not None:
        zero_point = _one_per_group(zero_point, spec, weight.shape)
    return weight.reshape(len(scale), -1), scale, zero_point


def _one_per_group(scale: Tensor, spec: Spec, shape: Shape) -> Tensor:
    """Return a weight's scales as float32 [groups, 1]. A scale that covers several rows is repeated for each."""
    *experts, rows, columns = shape
    if spec.per == "block":
        group_size = math.gcd(columns, BLOCK)
        scale = scale.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK // group_size, -1)
        scale = scale[..., :rows, : columns // group_size]  # the last blocks may be incomplete
    return scale.expand(*experts, rows, -1).float().reshape(-1, 1).contiguous()


def expand_scales(scale: Tensor, spec: Spec, shape: Shape) -> Tensor:
    """Repeat a weight's scales (or zero points) so that there is one for each element: [..., N, K]."""
    scale = _one_per_group(scale, spec, shape)
    group_size = math.prod(shape) // len(scale)
    return scale.expand(-1, group_size).reshape(shape)

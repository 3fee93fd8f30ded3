"""Fake quantization with a script's own rounding function: another weight quantizer, or another gradient estimator.

The function gets `x = weight / scale`, as float32 [groups, group_size], and `nearest`, which is the stock quantizer: it
rounds such a tensor to the format's codes, with the straight-through gradient where it does not clip. The function
returns a code for each x, and autograd takes the gradient that it defines. This one halves the stock gradient:

    def rounding(x, nearest):
        codes = nearest(x)
        return codes.detach() + 0.5 * (codes - codes.detach())

A finished stage stores weights whose nearest codes are the function's, so that export needs no function.

A scale may be negative. One that moves its weights with it has the gradient at fixed codes, whatever the function
(training/learned_scales.py). The backward pass may call the function again, with the same random numbers. It may draw
numbers only while `torch.is_grad_enabled()`, since evaluation and saving must see one model. A checkpoint whose codes
are not the nearest can be resumed, but not exported. Calibration, activations and the KV cache still round to nearest.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..system.device import device
from ..system.errors import UserError
from .formats import Format, Spec, round_to_grid, to_values
from .plan import Plan
from .quantizers import as_groups, dequantize, is_inside_grid, weight_codes

Rounding = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
_TOLERANCE = 1e-3  # `x + (code - x).detach()` misses the code by a rounding error


def fake_quantize_with(
    rounding: Rounding, weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None
) -> Tensor:
    """Return the fake-quantized weight, in its own dtype. The scale gets its gradient through `x` and the product."""
    groups, scale, zero_point = as_groups(weight, spec, scale, zero_point)
    codes, exact_codes = _round(rounding, groups, scale, zero_point, spec.grid)
    codes = exact_codes + (codes - codes.detach())  # the value that is served, with the function's gradient
    return to_values(codes, scale, zero_point, spec.grid).to(weight.dtype).view(weight.shape)


def _round(
    rounding: Rounding, groups: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Format
) -> tuple[Tensor, Tensor]:
    """Return what the function gives, and the codes that are nearest to that."""
    x = groups.float()
    if grid.has_offset and zero_point is not None:
        x, zero_point = x + zero_point, None

    def nearest(x: Tensor) -> Tensor:
        codes = round_to_grid(x.detach(), grid, zero_point)
        return codes + torch.where(is_inside_grid(x.detach(), codes, grid), x - x.detach(), 0)

    codes = rounding(x / scale, nearest)
    return codes, round_to_grid(codes.detach(), grid, zero_point)


@torch.no_grad()
def with_custom_codes(
    rounding: Rounding, weight: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor | None
) -> Tensor:
    """Return the weight, moved onto the function's code wherever that is not its nearest."""
    groups, group_scale, group_zero_point = as_groups(weight, spec, scale, zero_point)
    codes = _round(rounding, groups, group_scale, group_zero_point, spec.grid)[1].view(weight.shape)
    values = dequantize(codes, spec, scale, zero_point).to(weight.dtype)
    return weight.where(weight_codes(weight, spec, scale, zero_point) == codes, values)


def check_rounding(rounding: Rounding, plan: Plan) -> None:
    """Try the function on each format of the plan, and refuse it if what it trains could not be served."""
    name = f"The rounding function {getattr(rounding, '__name__', '')}".rstrip()
    if plan.packed or not plan.weights:
        raise UserError(f"{name} has no effect without weights to round. Give a --quant_cfg, and leave out --compress.")
    for spec in set(plan.weights.values()):
        x = torch.linspace(1.2 * spec.grid.lowest - 1, 1.2 * spec.grid.highest + 1, 8 * (spec.group_size or 64))
        x = x.view(8, -1).to(device())  # eight groups, which reach past both ends of the grid
        scale = torch.ones_like(x[:, :1])
        half_pruned = x.where(x > 0, 0)
        for is_training in (True, False):  # a function may tell the two apart
            with torch.set_grad_enabled(is_training):
                given, codes = _round(rounding, x.clone().requires_grad_(is_training), scale, None, spec.grid)
            if given.shape != x.shape or not torch.allclose(given, codes, rtol=_TOLERANCE, atol=_TOLERANCE):
                problem = f"{name} must return a code of {spec} for each number, in training too."
                raise UserError(f"{problem} Pass its result through `nearest`.")
        with torch.no_grad():
            _, again = _round(rounding, x, scale, None, spec.grid)
            _, of_half_pruned = _round(rounding, half_pruned, scale, None, spec.grid)
        if not torch.equal(codes, again):
            problem = f"{name} is random, so no one model would be trained."
            raise UserError(f"{problem} Draw numbers only if torch.is_grad_enabled().")
        if plan.masks and of_half_pruned[half_pruned == 0].any():
            raise UserError(f"{name} would fill in the pruned weights. Let it round 0 to 0.")

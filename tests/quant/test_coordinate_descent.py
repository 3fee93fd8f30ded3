"""Each weight's best place, given the other codes."""

import pytest
import torch
from problems import SPECS, output_error, problem

from common.quant.coordinate_descent import coordinate_descent
from common.quant.formats import Spec
from common.quant.gptq import factorize, solve
from common.quant.quantizers import expand_scales, fake_quantize_weight
from common.quant.scale_search import find_scales

OTHERS = [Spec("Q4_1", "group", 32, symmetric=False), Spec("IQ4_NL", "group", 32)]


def solved_and_refined(weight, hessian, spec, changes_codes, mask=None):
    """Both as unrounded and fake-quantized weights."""
    scales = find_scales(weight, spec, hessian.diagonal(dim1=-2, dim2=-1))[:2]
    spread = [each if each is None else expand_scales(each, spec, weight.shape) for each in scales]
    solved, keep = solve(weight, factorize(hessian, 1e-4, None), mask, None, spec, *spread)
    refined = coordinate_descent(weight, solved, keep, hessian, 1e-4, spec.grid, *spread, changes_codes)
    return [(each, fake_quantize_weight(each.float(), spec, *scales)) for each in (solved, refined)]


@pytest.mark.parametrize("spec", SPECS + OTHERS, ids=str)
def test_codes_change_only_if_asked_and_then_for_the_better(spec):
    weight, hessian = problem(0)
    hessian += 0.5 * hessian.diagonal().diag()  # where inputs are much alike, GPTQ leaves nothing to gain
    (_, before), (_, kept) = solved_and_refined(weight, hessian, spec, False)
    assert torch.equal(before, kept)
    _, (_, after) = solved_and_refined(weight, hessian, spec, True)
    assert output_error(weight, after, hessian) < output_error(weight, before, hessian)


@pytest.mark.parametrize("seed", range(3))
def test_the_distance_to_an_edge_is_the_cost_of_crossing_it(seed):
    weight, hessian = problem(seed)
    weight, spec = weight.float(), Spec("INT4", "channel")
    _, (master, quantized) = solved_and_refined(weight, hessian, spec, True)
    step, damped = find_scales(weight, spec, hessian.diagonal()).scale[0], hessian.double()
    damped = damped + 1e-4 * damped.diagonal().mean() * torch.eye(160)
    error = (quantized - weight)[0].double()
    one_up = error + step * torch.eye(160)
    cost = ((one_up @ damped * one_up).sum(-1) - error @ damped @ error) / (2 * step**2 * damped.diagonal())
    to_the_edge = 0.5 - (master - quantized)[0] / step
    is_inside = (cost - 0.5).abs() < 0.49  # one pass leaves some codes that could still change for the better
    assert is_inside.float().mean() > 0.7 and (cost - to_the_edge)[is_inside].abs().max() < 1e-3


def test_masks_hold_and_an_expert_without_tokens_keeps_its_weights():
    weight, hessian = problem(1, 3)
    hessian[1], mask = 0, torch.rand(weight.shape) < 0.5
    _, (master, quantized) = solved_and_refined(weight * mask, hessian, Spec("INT3", "group", 32), True, mask)
    assert not master[~mask].any() and not quantized[~mask].any()
    assert torch.allclose(master[1].float(), (weight * mask)[1].float(), rtol=1e-2, atol=1e-6)

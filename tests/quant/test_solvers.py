"""Choosing scales, codes and zeros, against plain formulas."""

import pytest
import torch
from problems import SPECS, output_error, problem

from common.quant import gptq
from common.quant.formats import Spec
from common.quant.gptq import factorize, robust_dampening
from common.quant.masks import Sparsity, choose_mask, partial_mask
from common.quant.quantizers import expand_scales, fake_quantize_weight, learned_scale
from common.quant.scale_search import Scales, find_scales, find_signed_scales
from common.schemes.presets import parse_sparsity


def solve(weight, factor, mask, sparsity, spec, scales):
    spread = [each if each is None else expand_scales(each, spec, weight.shape) for each in scales[:2]]
    return gptq.solve(weight, factor, mask, sparsity, spec, *spread)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_search_beats_max_and_gptq_beats_both(spec):
    weight, hessian = problem(0)
    importance = hessian.diagonal()
    plain, searched = find_scales(weight, spec, None), find_scales(weight, spec, importance)
    rounded = [fake_quantize_weight(weight.float(), spec, *scales[:2]) for scales in (plain, searched)]
    assert output_error(weight, rounded[1], importance.diag()) <= output_error(weight, rounded[0], importance.diag())
    assert torch.equal(searched.scale, searched.scale.bfloat16().float())

    master, _ = solve(weight, factorize(hessian, 0.01, None), None, None, spec, searched)
    solved = fake_quantize_weight(master.float(), spec, *searched[:2])
    assert output_error(weight, solved, hessian) < 0.8 * output_error(weight, rounded[1], hessian)
    assert (master != solved).float().mean() > 0.5  # masters lie between the grid's points


@pytest.mark.parametrize("seed", range(3))
def test_the_solver_equals_refitting_the_other_columns_by_least_squares(seed):
    weight, hessian = problem(seed)
    weight, spec = weight.float(), Spec("INT4", "channel")
    scale = find_scales(weight, spec, None).scale
    damped = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(160)).double()
    order, expected = hessian.diagonal().argsort(descending=True), weight.double()
    for done, column in enumerate(order, start=1):
        expected[:, column] = (expected[:, column] / scale[:, 0]).round().clamp(-8, 7) * scale[:, 0]
        fixed, free = order[:done], order[done:]
        shift = torch.linalg.solve(damped[free][:, free], damped[free][:, fixed] @ (weight - expected)[:, fixed].T)
        expected[:, free] = weight[:, free] + shift.T
    master, _ = solve(weight, factorize(hessian, 0.01, None), None, None, spec, Scales(scale, None))
    assert ((fake_quantize_weight(master, spec, scale) - expected).abs() < 1e-5).float().mean() > 0.995


def test_experts_are_solved_as_if_one_by_one_and_an_unreached_one_is_rounded():
    weight, hessian = problem(1, 3)
    hessian[1], spec = 0, Spec("INT4", "group", 32)
    hessian[2, :5], hessian[2, :, :5] = 0, 0  # dead inputs
    scale = find_scales(weight, spec, None).scale
    together, _ = solve(weight, factorize(hessian, 0, None), None, None, spec, Scales(scale, None))
    assert torch.equal(together[1], weight[1]) and together.isfinite().all()
    for expert, dampening in ((0, 0), (2, 1e-3)):  # only an expert whose factorization fails is dampened more
        inverse = factorize(hessian[expert], dampening, None)
        alone, _ = solve(weight[expert], inverse, None, None, spec, Scales(scale[expert], None))
        assert (alone == together[expert]).float().mean() > 0.98


@pytest.mark.parametrize("text", ["2:4", "1:4", "3:5", "4:8", "0.5", "70%"])
@pytest.mark.parametrize("quantized", [False, True])
def test_sparsegpt_has_the_pattern_and_beats_magnitude(text, quantized):
    (weight, hessian), sparsity = problem(2), parse_sparsity(text)
    spec = Spec("INT8", "channel") if quantized else None
    scale = spec and find_scales(weight, spec, None).scale
    pruned, mask = solve(weight, factorize(hessian, 0.01, sparsity), None, sparsity, spec, Scales(scale, None))
    assert not pruned[~mask].any() and (~mask).float().mean().item() == pytest.approx(sparsity.fraction, abs=1e-3)
    if sparsity.group_size:
        assert (mask.reshape(-1, sparsity.group_size).sum(-1) == int(text[0])).all()
    by_magnitude = weight * choose_mask(weight.abs(), sparsity)
    assert output_error(weight, pruned, hessian) < 0.5 * output_error(weight, by_magnitude, hessian)


@pytest.mark.parametrize("sparsity", [Sparsity(0.5, 4), Sparsity(0.75)])
def test_partial_masks_grow_towards_the_final_one(sparsity):
    scores = torch.randint(5, (16, 32), generator=torch.Generator().manual_seed(0)).float()  # many ties
    final = choose_mask(scores, sparsity)
    for fraction in (0.125, 0.25, sparsity.fraction):
        mask = partial_mask(scores, sparsity, fraction)
        assert (~mask).sum() == 512 * fraction and mask[final].all()


def test_one_huge_input_does_not_damp_away_the_others():
    (weight, hessian), spec = problem(0), Spec("INT4", "group", 32)
    hessian[0, 0] *= 1e7
    scale, errors = find_scales(weight, spec, None).scale, []
    for dampening in (0.01, robust_dampening(hessian, 0.01)):
        master, _ = solve(weight, factorize(hessian, dampening, None), None, None, spec, Scales(scale, None))
        errors.append(output_error(weight[:, 1:], fake_quantize_weight(master, spec, scale)[:, 1:], hessian[1:, 1:]))
    assert errors[1] < 0.7 * errors[0]
    assert robust_dampening(torch.zeros(2, 4, 4), 0.01).flatten().tolist() == pytest.approx([0.01, 0.01])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spec", [Spec(f"INT{bits}", "group", 16) for bits in (2, 3, 4)], ids=str)
def test_signed_scales_round_better_and_keep_their_signs_when_learned(spec, seed):
    weight = problem(seed)[0]
    scales = [find(weight, spec, torch.ones(weight.shape[-1])).scale for find in (find_scales, find_signed_scales)]
    positive, signed = ((fake_quantize_weight(weight.float(), spec, scale) - weight).square().sum() for scale in scales)
    assert signed < 0.97 * positive and 0.3 < (scales[1] < 0).float().mean() < 0.7
    stored = scales[1].bfloat16()
    assert torch.equal(learned_scale(stored, torch.zeros_like(stored), spec), scales[1])
    grown = [learned_scale(each, torch.ones_like(stored), spec) for each in (stored, stored.abs())]
    assert torch.equal(grown[0], grown[1] * stored.sign())


def test_an_expert_whose_factorization_fails_does_not_change_the_others():
    inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
    sound = inputs.T @ inputs
    indefinite = sound - 0.8 * sound.diagonal().mean() * torch.eye(16)
    both = factorize(torch.stack([sound, indefinite]), 0.01, None).cholesky
    assert both.isfinite().all()
    torch.testing.assert_close(both[0], factorize(sound, 0.01, None).cholesky[0])

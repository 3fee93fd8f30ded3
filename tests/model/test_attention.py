"""Attention by boundaries and grouped products, against their plain formulas."""

import random

import pytest
import tiny
import torch
from stages import stage

from common.model.attention_kernels import Boundaries, attend_by_kernel, attend_in_pieces
from common.model.matmul import linear


def by_a_mask(query, key, value, sinks, bounds, scale, window, cap):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores, at = torch.einsum("qhd,khd->hqk", query, key) * scale, torch.arange(len(query))
    document, back = torch.bucketize(at, bounds, right=True), at[:, None] - at
    allowed = (document[:, None] == document) & (back >= 0) & (back < (window or len(at)))
    scores = ((scores / cap).tanh() * cap if cap else scores).where(allowed, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(at), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(at)], value)


def assert_same_with_gradients(found, expected, inputs):
    grad = torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each, inputs, grad) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_attention_within_documents(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    bounds = torch.tensor([0, *rng.choices([1, 2, 17, 64, 65, 150], k=rng.randint(1, 4))]).cumsum(0).int()
    heads, width = rng.choice([(4, 4), (4, 2), (3, 1)]), rng.choice([8, 8, 12])
    shapes = (heads[0], 8), (heads[1], 8), (heads[1], width)
    tensors = [torch.randn(bounds[-1], *shape, requires_grad=True) for shape in shapes]
    sinks = torch.randn(heads[0], requires_grad=True) if seed % 3 == 1 else None
    rest = sinks, bounds, 0.4, rng.choice([None, 1, 5, 64, 100]), rng.choice([None, 1.5])
    inputs = tensors + ([] if sinks is None else [sinks])
    assert_same_with_gradients(attend_in_pieces(*tensors, *rest), by_a_mask(*tensors, *rest), inputs)
    if width == 8:
        found = attend_by_kernel(*tensors, Boundaries(bounds, bounds, 150), 0.4, None)
        assert_same_with_gradients(found, by_a_mask(*tensors, None, bounds, 0.4, None, None), tensors)


@pytest.mark.parametrize("seed", range(20))
def test_a_grouped_product_of_any_widths_with_idle_experts(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    counts, (rows, columns) = [*rng.choices([0, 0, 1, 7, 16], k=4), 1], rng.choices([1, 3, 8, 20, 64], k=2)
    x, weight = torch.randn(sum(counts), columns, requires_grad=True), torch.randn(5, rows, columns, requires_grad=True)
    expected = torch.cat([part @ expert.T for part, expert in zip(x.split(counts), weight, strict=True)])
    assert_same_with_gradients(
        linear(x, weight, expert_ends=torch.tensor(counts).cumsum(0).int()), expected, [x, weight]
    )


def test_rounding_noise_in_4_bit_activations_does_not_pass_for_a_leak(text, tmp_path):
    model = tiny.make_model(tmp_path / "model", num_hidden_layers=12)
    flags = ("--quant_cfg", "NVFP4_W_NVFP4_A_FP8_KV", "--calib_algorithm", "max", "--do_eval", "false")
    said = stage("calibrate", model, text, tmp_path / "out", *flags).stdout
    assert "mask of its own" not in said and "would see each other" not in said

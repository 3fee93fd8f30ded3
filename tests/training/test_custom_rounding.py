"""A copied script's own weight quantizer or gradient estimator."""

import pytest
import torch
from running import log, metrics, run
from stages import arguments, assert_refused, copy_of, export, plain_loss, stage
from tiny import write_jsonl
from transformers import AutoModelForCausalLM

from common import UserError
from common.model.projection import Projection
from common.quant.custom_rounding import check_rounding, fake_quantize_with, with_custom_codes
from common.quant.formats import FORMATS, Spec
from common.quant.plan import LayerInfo, Plan
from common.quant.quantizers import fake_quantize_weight
from common.quant.scale_search import find_scales

ROWS = torch.randint(3, 200, (8, 32), generator=torch.Generator().manual_seed(0)).tolist()
SPECS = [
    *(Spec(name, "group", grid.group_size or 64, not grid.has_offset) for name, grid in FORMATS.items()),
    Spec("INT3", "group", 64, symmetric=False),
    Spec("FP8", "block"),
    Spec("INT8", "tensor"),
]


def straight_through(x, nearest):
    return nearest(x)


def downwards(x, nearest):
    return nearest(x - 0.4 - 0.1 * x.abs())


def weight_and_scales(spec):
    weight = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    scales = find_scales(weight, spec, None)
    return weight, scales.scale.float(), scales.zero_point


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_the_weight_that_is_stored_rounds_to_the_functions_codes(spec):
    weight, *scales = weight_and_scales(spec)
    trained = fake_quantize_with(downwards, weight, spec, *scales)
    stored = with_custom_codes(downwards, weight, spec, *scales)
    assert torch.equal(fake_quantize_weight(stored, spec, *scales), trained)
    assert not torch.equal(fake_quantize_weight(weight, spec, *scales), trained)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_nearest_has_the_stock_values_and_gradients(spec):
    weight, scale, zero_point = weight_and_scales(spec)
    upstream = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    results = []
    for quantize in (fake_quantize_weight, lambda *given: fake_quantize_with(straight_through, *given)):
        leaves = weight.float().requires_grad_(), (0.7 * scale).requires_grad_()  # some weights are clipped
        values = quantize(leaves[0], spec, leaves[1], zero_point)
        results.append((values, *torch.autograd.grad(values, leaves, upstream)))
    torch.testing.assert_close(*results, atol=1e-4 * spec.grid.highest, rtol=1e-3)


@pytest.mark.parametrize(
    ("rounding", "more", "words"),
    [
        (lambda x, nearest: x, {}, "must return a code"),
        (lambda x, nearest: (x + nearest(x)) / 2 if torch.is_grad_enabled() else nearest(x), {}, "in training too"),
        (lambda x, nearest: x.round(), {}, "must return a code"),
        (lambda x, nearest: nearest(x + torch.rand_like(x) - 0.5), {}, "is random"),
        (lambda x, nearest: nearest(x + 0.6), {"masks": ["a"]}, "fill in the pruned"),
        (straight_through, {"packed": True}, "leave out --compress"),
    ],
)
def test_a_function_whose_model_could_not_be_served_is_refused(rounding, more, words):
    with pytest.raises(UserError, match=words):
        check_rounding(rounding, Plan(weights={"a": Spec("INT4", "group", 64)}, **more))


def test_the_backward_pass_uses_the_codes_that_stochastic_rounding_drew():
    layer = Projection(
        "a", LayerInfo("linear", (8, 128), "a.weight"), Plan(weights={"a": SPECS[0]}), torch.float32, False
    )
    layer.weight = torch.nn.Parameter(torch.randn(8, 128, generator=torch.Generator().manual_seed(0)))
    layer.scale = torch.nn.Parameter(torch.ones(8, 1), requires_grad=False)
    layer.rounding = lambda x, nearest: nearest(x + torch.rand_like(x) - 0.5)
    x = torch.eye(128, requires_grad=True)
    weight = layer(x).T
    weight[:, 0].sum().backward()
    assert torch.equal(x.grad[0], weight.sum(0))


def test_another_quantizers_codes_are_exported_and_its_checkpoint_is_not(llama, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row} for row in ROWS])
    rounding = "lambda x, nearest: nearest(x - 0.4)"
    script = copy_of("qat.py", tmp_path, ("common.load_model(run)", f"common.load_model(run, {rounding})"))
    flags = ("--quant_cfg", "INT3_W", "--calib_algorithm", "max", "--eval_dataset", rows, "--bf16", "false")
    flags += ("--max_steps", 2, "--save_steps", 1, "--per_device_train_batch_size", 1)
    run(script, *arguments(llama, rows, tmp_path / "mine", *flags), ranks=2)

    figures = metrics(tmp_path / "mine")
    served = AutoModelForCausalLM.from_pretrained(export(tmp_path / "mine", tmp_path / "export"))
    assert plain_loss(served, ROWS) == pytest.approx(figures["final"]["loss"], abs=1e-5)
    stage("qat", llama, rows, tmp_path / "stock", *flags, ranks=2)
    assert figures["start"]["kl"] > 1.5 * metrics(tmp_path / "stock")["start"]["kl"]
    assert log(tmp_path / "mine")[0]["loss"] != log(tmp_path / "stock")[0]["loss"]

    early = ("--model_name_or_path", tmp_path / "mine/checkpoint-1", "--output_dir", tmp_path / "early")
    assert_refused(run("export.py", *early, ok=False), "own rounding", "Let the run finish")

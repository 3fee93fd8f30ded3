import json

import pytest
import tiny
import torch
from running import metrics
from stages import differing, export, plain_loss, stage, tensors
from transformers import AutoModelForCausalLM

from common.formats import Spec
from common.masks import Sparsity, choose_mask, parse_sparsity, partial_mask
from common.quantizers import quantize_weight
from common.scale_search import find_scales
from common.solver import factorize, solve

SPECS = [
    *(Spec(f"INT{bits}", "group", 32) for bits in (2, 3, 4, 8)),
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


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_search_beats_max_and_gptq_beats_both(spec):
    weight, hessian = problem(0)
    importance = hessian.diagonal()
    plain, searched = find_scales(weight, spec, None), find_scales(weight, spec, importance)
    rounded = [quantize_weight(weight.float(), spec, *scales[:2]) for scales in (plain, searched)]
    assert output_error(weight, rounded[1], importance.diag()) <= output_error(weight, rounded[0], importance.diag())
    assert torch.equal(searched.scale, searched.scale.bfloat16().float())

    master, _ = solve(weight, factorize(hessian, 0.01, None), None, None, spec, *searched[:2])
    solved = quantize_weight(master.float(), spec, *searched[:2])
    assert output_error(weight, solved, hessian) < 0.8 * output_error(weight, rounded[1], hessian)
    assert (master != solved).float().mean() > 0.5  # masters lie inside their cells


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
    master, _ = solve(weight, factorize(hessian, 0.01, None), None, None, spec, scale, None)
    assert ((quantize_weight(master, spec, scale) - expected).abs() < 1e-5).float().mean() > 0.995


def test_experts_are_solved_as_if_one_by_one_and_an_unreached_one_is_rounded():
    weight, hessian = problem(1, 3)
    hessian[1], spec = 0, Spec("INT4", "group", 32)
    hessian[2, :5], hessian[2, :, :5] = 0, 0  # dead inputs
    scale = find_scales(weight, spec, None).scale
    together, _ = solve(weight, factorize(hessian, 0, None), None, None, spec, scale, None)
    assert torch.equal(together[1], weight[1]) and together.isfinite().all()
    for expert in (0, 2):
        alone, _ = solve(weight[expert], factorize(hessian[expert], 1e-3, None), None, None, spec, scale[expert], None)
        assert (alone == together[expert]).float().mean() > 0.98


@pytest.mark.parametrize("text", ["2:4", "1:4", "3:5", "4:8", "0.5", "70%"])
@pytest.mark.parametrize("quantized", [False, True])
def test_sparsegpt_has_the_pattern_and_beats_magnitude(text, quantized):
    (weight, hessian), sparsity = problem(2), parse_sparsity(text)
    spec = Spec("INT8", "channel") if quantized else None
    scale = spec and find_scales(weight, spec, None).scale
    pruned, mask = solve(weight, factorize(hessian, 0.01, sparsity), None, sparsity, spec, scale, None)
    assert not pruned[~mask].any() and (~mask).float().mean().item() == pytest.approx(sparsity.fraction, abs=1e-3)
    if sparsity.run:
        assert (mask.reshape(-1, sparsity.run).sum(-1) == int(text[0])).all()
    by_magnitude = weight * choose_mask(weight.abs(), sparsity)
    assert output_error(weight, pruned, hessian) < 0.5 * output_error(weight, by_magnitude, hessian)


@pytest.mark.parametrize("sparsity", [Sparsity(0.5, 4), Sparsity(0.75)])
def test_partial_masks_grow_towards_the_final_one(sparsity):
    scores = torch.randint(5, (16, 32), generator=torch.Generator().manual_seed(0)).float()  # many ties
    final = choose_mask(scores, sparsity)
    for fraction in (0.125, 0.25, sparsity.fraction):
        mask = partial_mask(scores, sparsity, fraction)
        assert (~mask).sum() == 512 * fraction and mask[final].all()


def test_better_algorithms_give_a_lower_kl(llama, text, tmp_path):
    for algorithm in ("max", "mse", "gptq"):
        flags = ("--quant_cfg", "INT3_W", "--calib_algorithm", algorithm, "--calib_size", 64, "--eval_size", 16)
        stage("calibrate", llama, text, tmp_path / algorithm, *flags)
    plain, searched, solved = (metrics(tmp_path / name)["final"]["kl"] for name in ("max", "mse", "gptq"))
    assert solved < searched < plain


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ("--quant_cfg", "INT8_SMOOTHQUANT")),
        ("qwen3_moe", ("--quant_cfg", "INT4_AWQ", "--group_size", 32)),
        ("mixtral", ("--quant_cfg", "NVFP4_W_NVFP4_A_FP8_KV", "--sparsity", "2:4", "--calib_size", 2)),
    ],
)
def test_calibration_does_not_depend_on_the_ranks(family, flags, text, tmp_path):
    model = tiny.make_model(tmp_path / "model", family)
    for ranks in (1, 3):
        stage("calibrate", model, text, tmp_path / str(ranks), *flags, "--do_eval", "false", ranks=ranks)
    assert not differing(tmp_path / "1", tmp_path / "3")


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "cohere", "gpt2", "mixtral"])
def test_smoothing_changes_the_weights_and_not_the_function(family, text, tmp_path):
    model = tiny.make_model(tmp_path / "model", family)
    flags = (
        "--quant_cfg",
        "INT8_W_INT8_A",
        "--calib_algorithm",
        "smoothquant",
        "--bf16",
        "false",
        "--do_eval",
        "false",
    )
    assert "Not smoothed" in stage("calibrate", model, text, tmp_path / "out", *flags).stdout
    before, after = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (model, tmp_path / "out")
    )
    ids = torch.arange(3, 40)[None]
    torch.testing.assert_close(after(ids).logits, before(ids).logits, atol=1e-4, rtol=1e-4)
    moved = [name for name, tensor in after.state_dict().items() if not torch.equal(tensor, before.state_dict()[name])]
    assert any("norm" in name or "ln_" in name for name in moved) and any("mlp" in name for name in moved)


def test_static_ranges_are_those_of_the_real_tokens(llama, scored, scored_rows, tmp_path):
    flags = ("--quant_cfg", "INT4_WEIGHT_INT8_ACTIVATIONS", "--eval_dataset", scored, "--bf16", "false")
    stage("calibrate", llama, None, tmp_path / "out", *flags, ranks=2)
    model, largest = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: largest.append(x[0].abs().max().item()))
    plain_loss(model, scored_rows)
    scale = tensors(tmp_path / "out")["model.layers.1.mlp.down_proj.input_scale"]
    assert scale.item() == pytest.approx(max(largest) / 127, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "named"), [("llama", ["lm_head"]), ("gemma2", ["*embed_tokens"]), ("mixtral", ["*mlp.gate"])]
)
def test_a_rule_that_names_a_spared_layer_quantizes_it(family, named, text, scored, scored_rows, tmp_path):
    model = tiny.make_model(tmp_path / "model", family)
    rules = [{"quantizer_name": f"{name}.weight_quantizer", "cfg": {"num_bits": 3, "axis": 0}} for name in named]
    (tmp_path / "rules.json").write_text(json.dumps({"quant_cfg": rules}))
    flags = ("--quant_cfg", tmp_path / "rules.json", "--eval_dataset", scored, "--max_steps", 2, "--save_steps", 2)
    stage("qat", model, text, tmp_path / "out", *flags, ranks=2)
    served = AutoModelForCausalLM.from_pretrained(export(tmp_path / "out", tmp_path / "export", "--format", "bf16"))
    coarse = [name for name, weight in served.named_parameters() if weight.ndim == 2 and len(weight[1].unique()) <= 8]
    assert coarse and all(name.removesuffix(".weight").endswith(named[0].lstrip("*")) for name in coarse)
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(tmp_path / "out")["final"]["loss"], rel=1e-3)

import json
import re
import shutil

import pytest
import tiny
import torch
from running import metrics, run
from stages import arguments, copy_of, differing, export, plain_loss, stage, tensors
from transformers import AutoModelForCausalLM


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
    unrounded = shutil.copy(tmp_path / "out/config.json", tmp_path / "out/weights").rpartition("/")[0]
    before, after = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (model, unrounded))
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


@pytest.mark.parametrize("scheme", ["INT4_W", "NVFP4_W_NVFP4_A"])
def test_experts_whose_hessians_do_not_fit_together_are_solved_a_few_at_a_time(scheme, much_text, tmp_path):
    model = tiny.make_model(tmp_path / "model", "qwen3_moe", num_experts=8, num_hidden_layers=1)
    flags = ("--quant_cfg", scheme, "--calib_algorithm", "gptq", "--calib_size", 64)
    room_for_three = """import sys, common.calibration.observers as observers
observers._BYTES_OF_EXPERTS_HESSIANS = 3 * 8 * 64**2
def note(frame, what, _):
    if (frame.f_code.co_name, what) == ("factorize", "call"):
        print("hessians", frame.f_locals["hessian"].numel() // 64**2)
sys.setprofile(note)
"""
    mine = copy_of("calibrate.py", tmp_path, ("import common\n", "import common\n" + room_for_three))
    said = run(mine, *arguments(model, much_text, tmp_path / "in-turn", *flags), ranks=2).stdout
    assert max(map(int, re.findall(r"hessians (\d+)", said))) == 2
    stage("calibrate", model, much_text, tmp_path / "at-once", *flags)
    # The last projection then sees its inputs through the quantized first one.
    assert all("down_proj" in name for name in differing(tmp_path / "in-turn", tmp_path / "at-once"))
    assert metrics(tmp_path / "in-turn")["final"]["kl"] < 1.15 * metrics(tmp_path / "at-once")["final"]["kl"]


def test_awq_does_as_well_on_the_diagonals_of_hessians_that_do_not_fit(much_text, tmp_path):
    model = tiny.make_model(tmp_path / "model", "qwen3_moe", num_experts=8, num_hidden_layers=1)
    flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", "awq", "--calib_size", 64)
    little_room = "import common.calibration.observers as observers\nobservers._BYTES_OF_EXPERTS_HESSIANS = 1\n"
    mine = copy_of("calibrate.py", tmp_path, ("import common\n", "import common\n" + little_room))
    run(mine, *arguments(model, much_text, tmp_path / "diagonal", *flags))
    stage("calibrate", model, much_text, tmp_path / "whole", *flags)
    assert differing(tmp_path / "diagonal", tmp_path / "whole")
    assert metrics(tmp_path / "diagonal")["final"]["kl"] < 1.15 * metrics(tmp_path / "whole")["final"]["kl"]

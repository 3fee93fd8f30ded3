"""Learning scales without changing codes by accident, and rates in quantization steps."""

import json
import re
import shutil
import statistics

import pytest
import tiny
import torch
from running import metrics, run
from stages import arguments, copy_of, differing, stage, tensors

from common.quant.formats import Spec
from common.quant.plan import Plan
from common.quant.quantizers import learned_scale, weight_codes
from common.storage.stage_files import plan_from_json
from common.training.learned_scales import with_dithered_scales

QUANTIZED, MATRICES, VECTORS = 4.2, 4.2, 1.2  # the rates, in units of the pace
KEPT = "model.layers.0.self_attn.o_proj"


def codes(folder):
    stored, plan = tensors(folder), plan_from_json(json.loads((folder / "quantization/plan.json").read_text()))
    layers = [
        weight_codes(stored[f"{name}.weight"], spec, stored[f"{name}.scale"]) for name, spec in plan.weights.items()
    ]
    return torch.cat([layer.flatten() for layer in layers])


@pytest.mark.parametrize("step", [-1e-3, 1e-3, 2e-3])
def test_scattered_scales_start_as_calibrated_and_follow_a_small_step_on_average(step):
    spec, drawn = Spec("INT4", "group", 32), torch.randn(2, 400, 100, generator=torch.Generator().manual_seed(0))
    scale = (0.05 * drawn[0].exp() * drawn[1].sign()).bfloat16()
    logs = with_dithered_scales({"a.scale": scale}.get, Plan(weights={"a": spec}))("a.log_scale")
    assert torch.equal(learned_scale(scale, logs, spec), scale.float())
    moved = learned_scale(scale, logs.float() + step, spec) / scale
    assert float(moved.log().mean()) == pytest.approx(step, abs=2.5e-4)  # float16's ties hold some back


@pytest.mark.parametrize("scheme", ["INT4_W", "NVFP4_W"])
def test_learning_the_scales_lowers_the_kl_and_keeps_the_codes(scheme, llama, much_text, tmp_path):
    stage("calibrate", llama, much_text, tmp_path / "start", "--quant_cfg", scheme, "--calib_algorithm", "gptq")
    flags = ("--learning_rate", 0, "--scale_learning_rate", 1e-2, "--max_steps", 20, "--eval_size", 16)
    flags += ("--own_text_share", 0)
    stage("qad", tmp_path / "start", much_text, tmp_path / "out", *flags, ranks=2)
    assert metrics(tmp_path / "out")["final"]["kl"] < 0.95 * metrics(tmp_path / "out")["start"]["kl"]
    # The cast to bfloat16 may take a weight across the edge that it lies on, which costs next to nothing.
    assert (codes(tmp_path / "start") != codes(tmp_path / "out")).float().mean() < 0.005


@pytest.mark.parametrize(
    ("script", "flags", "rate"),
    [
        ("qad", ("INT4_W_INT8_A", "--learning_rate", 1e-4), "0.0004"),
        ("qat", ("INT2_W",), "0.0016"),
        ("qat", ("INT8_W",), "2.5e-05"),
        ("qat", ("INT4_W", "--scale_learning_rate", 5e-4), "0.0005"),
        ("qad", ("INT4_W", "--lora"), "0.0005"),
        ("qat", ("NVFP4_W",), "0.0005"),
    ],
)
def test_integer_scales_move_by_the_same_share_of_a_step(script, flags, rate, llama, text, tmp_path):
    said = stage(script, llama, text, tmp_path / "out", "--quant_cfg", *flags, "--dry_run").stdout
    assert f"The quantization scales have a rate of their own, {rate}." in said


@pytest.mark.parametrize(
    ("script", "flags", "is_relative"),
    [
        ("qad", (), True),
        ("qad", ("--learning_rate", 3e-5), False),
        ("qad", ("--calib_algorithm", "max"), False),
        ("qad", ("--label_loss_weight", 0.5), False),
        ("qad", ("--lora",), False),
        ("qat", (), False),
    ],
)
def test_the_default_rate_is_relative_where_training_has_calibrations_aim(
    script, flags, is_relative, llama, text, tmp_path
):
    said = stage(script, llama, text, tmp_path, "--quant_cfg", "INT4_W", "--max_steps", 256, *flags, "--dry_run").stdout
    assert ("follow from what calibration lost" in said) == is_relative


def root_mean_square(tensor):
    return float(tensor.square().mean().sqrt())


@pytest.mark.parametrize(("family", "bits"), [("llama", 2), ("qwen3_moe", 5)])
def test_a_first_step_moves_each_kind_of_parameter_in_proportion_to_what_calibration_lost(family, bits, text, tmp_path):
    model, flags = tiny.make_model(tmp_path / "model", family), ("--bf16", "false", "--do_eval", "false")
    stage("calibrate", model, text, tmp_path / "start", "--quant_cfg", f"INT{bits}_W", "--ignore", KEPT, *flags)
    flags += ("--max_steps", 1, "--adam_epsilon", 1e-30)
    stage("qad", tmp_path / "start", text, tmp_path / "out", *flags, "--scale_learning_rate", 0, ranks=2)
    layers = json.loads((tmp_path / "start/quantization/layers.json").read_text()).values()
    error = statistics.median(layer["output_error"] for layer in layers if "output_error" in layer)
    pace = error * (8 * 64 / 1e6) ** 0.25 / 64**0.75  # two ranks take four sequences each

    before, after = tensors(tmp_path / "start"), tensors(tmp_path / "out")
    moved = {name: float((after[name] - before[name]).abs().max()) for name in before}
    norm = statistics.median(root_mean_square(tensor) for tensor in before.values() if tensor.ndim == 1)
    assert moved["model.norm.weight"] == pytest.approx(VECTORS * pace * norm, rel=0.02)
    assert moved.pop(f"{KEPT}.weight") == pytest.approx(
        MATRICES * pace * root_mean_square(before[f"{KEPT}.weight"]), rel=0.05
    )
    step = statistics.median(float(scale.abs().mean()) for name, scale in before.items() if name.endswith(".scale"))
    in_steps = [distance / step for name, distance in moved.items() if re.search("proj.weight", name) and distance]
    assert len(in_steps) > 10 and in_steps == pytest.approx([QUANTIZED * pace] * len(in_steps), rel=0.05)


def test_a_checkpoint_gets_about_the_rates_of_its_stage_and_a_given_rate_stays(llama, text, tmp_path):
    stage("qad", llama, text, tmp_path / "first", "--quant_cfg", "INT3_W", "--max_steps", 1, "--save_steps", 1)
    rates = []
    for name in ("first", "first/checkpoint-1"):
        flags = ("--max_steps", 1, "--scale_learning_rate", 0.07, "--overwrite_output_dir")
        said = stage("qad", tmp_path / name, text, tmp_path / "out", *flags).stdout
        rates.append(float(re.search(r"peak rates are (\S+) .* 0.07 for scales", said)[1]))
    assert rates[0] / 2.5 < rates[1] < rates[0] * 2.5


def test_a_long_run_gains_more_where_codes_may_change(llama, much_text, tmp_path):
    stage("calibrate", llama, much_text, tmp_path / "start", "--quant_cfg", "INT3_W", "--calib_algorithm", "gptq")
    flags = ("--max_steps", 150, "--eval_size", 16, "--own_text_share", 0, "--logging_steps", 50)
    stage("qad", tmp_path / "start", much_text, tmp_path / "default", *flags)
    stage("qad", tmp_path / "start", much_text, tmp_path / "scales", *flags, "--learning_rate", 0)
    assert (codes(tmp_path / "start") != codes(tmp_path / "default")).float().mean() > 0.002
    assert metrics(tmp_path / "default")["final"]["kl"] < metrics(tmp_path / "scales")["final"]["kl"]


def test_the_size_of_the_loss_does_not_change_what_is_learned(llama, much_text, tmp_path):
    stage("calibrate", llama, much_text, tmp_path / "start", "--quant_cfg", "INT3_W")
    flags = ("--max_steps", 6, "--do_eval", "false", "--max_grad_norm", 0, "--adam_epsilon", 1e-30)
    smaller = copy_of("qad.py", tmp_path, ("return common.forward_kl(", "return 2**-10 * common.forward_kl("))
    stage("qad", tmp_path / "start", much_text, tmp_path / "stock", *flags)
    run(smaller, *arguments(tmp_path / "start", much_text, tmp_path / "smaller", *flags))
    assert not differing(tmp_path / "stock", tmp_path / "smaller")
    assert any(name.endswith(".scale") for name in differing(tmp_path / "stock", tmp_path / "start"))


def test_a_run_begun_under_other_defaults_goes_on_with_them(llama, text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--max_steps", 4, "--save_steps", 2, "--do_eval", "false")
    stage("qad", llama, text, tmp_path / "whole", *flags, "--calib_algorithm", "mse", "--scale_learning_rate", 0.02)
    shutil.copytree(tmp_path / "whole", tmp_path / "old", ignore=shutil.ignore_patterns("checkpoint-4", "nanoqat.json"))
    settings = json.loads((tmp_path / "old/run.json").read_text())
    settings["given"] = [name for name in settings["given"] if name not in ("calib_algorithm", "scale_learning_rate")]
    settings["unresolved"]["calib_algorithm"] = None
    settings["calib_algorithm"] = "max"  # as if calibrating again gave other scales than the checkpoint's
    (tmp_path / "old/run.json").write_text(json.dumps(settings))
    assert "Resuming" in stage("qad", llama, text, tmp_path / "old", *flags).stdout
    assert not differing(tmp_path / "whole", tmp_path / "old")


def test_the_default_rate_does_not_undo_a_calibration_that_lost_little(llama, much_text, tmp_path):
    stage("calibrate", llama, much_text, tmp_path / "start", "--quant_cfg", "INT8_W")
    flags = ("--max_steps", 12, "--eval_size", 16, "--lr_scheduler_type", "constant")
    stage("qad", tmp_path / "start", much_text, tmp_path / "default", *flags)
    stage("qad", tmp_path / "start", much_text, tmp_path / "given", *flags, "--scale_learning_rate", 2e-3)
    default, given = metrics(tmp_path / "default"), metrics(tmp_path / "given")
    assert default["final"]["kl"] < 1.05 * default["start"]["kl"] < given["final"]["kl"]

"""Block-wise reconstruction, the rows that calibration takes, and keeping codes steady in training."""

import json
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
from running import metrics
from stages import assert_refused, differing, stage, start, tensors
from test_calibration import SPECS, output_error, problem

from common.calibration_rows import in_steps, openings
from common.flags import TrainingFlags
from common.formats import Spec
from common.optimizer import make_optimizer, rate_tables
from common.plan import Plan
from common.quantizers import quantize_weight, weight_codes
from common.scale_search import find_scales
from common.solver import factorize, solve, without_outliers
from common.steady_codes import away_from_edges

ENOUGH = ("--calib_size", 800, "--eval_size", 24)


@pytest.fixture(scope="module")
def much_text(tmp_path_factory):
    rng, tokenizer = random.Random(2), tiny.make_tokenizer()
    rows = [{"input_ids": tokenizer(tiny.sentence(rng, 40)).input_ids[:32]} for _ in range(1100)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "much.jsonl", rows)


def codes(folder):
    stored, plan = tensors(folder), Plan.from_json(json.loads((folder / "quantization/plan.json").read_text()))
    layers = [
        weight_codes(stored[f"{name}.weight"], spec, stored[f"{name}.scale"]) for name, spec in plan.weights.items()
    ]
    return torch.cat([layer.flatten() for layer in layers])


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ("INT3_W",)),
        ("gpt2", ("UINT4_W",)),
        ("gemma2", ("MXFP4_W",)),
        ("qwen3_moe", ("NVFP4_W_NVFP4_A_FP8_KV",)),
        ("llama", ("FP8_W_FP8_A", "--sparsity", "2:4")),
        ("llama", ("INT4_W", "--sparsity", "2:4")),
    ],
)
def test_reconstruction_improves_on_gptq_and_holds_the_masks(family, flags, much_text, tmp_path):
    model = tiny.make_model(tmp_path / "model", family)
    for name in ("gptq", "reconstruct"):
        stage("calibrate", model, much_text, tmp_path / name, "--quant_cfg", *flags, "--calib_algorithm", name, *ENOUGH)
    assert metrics(tmp_path / "reconstruct")["final"]["kl"] < metrics(tmp_path / "gptq")["final"]["kl"]
    if "--sparsity" in flags:
        stored = tensors(tmp_path / "reconstruct")
        masks = {name: mask for name, mask in stored.items() if name.endswith(".mask")}
        assert len(masks) == 14
        for name, mask in masks.items():
            assert (mask.view(-1, 4).sum(-1) == 2).all() and not stored[name.replace(".mask", ".weight")][~mask].any()


def test_reconstruction_is_the_same_on_any_ranks_and_after_a_kill(much_text, tmp_path):
    model = tiny.make_model(tmp_path / "model", num_hidden_layers=4)
    flags = ("--quant_cfg", "INT4_W_INT8_A_FP8_KV", "--calib_size", 200, "--do_eval", "false")
    flags += ("--calib_algorithm", "reconstruct")
    stage("calibrate", model, much_text, tmp_path / "whole", *flags)
    job = start("calibrate", model, much_text, tmp_path / "killed", *flags)
    job.wait_until((tmp_path / "killed/start/block-0001.safetensors").exists)
    job.kill()
    assert not (tmp_path / "killed/start/plan.json").exists()
    stage("calibrate", model, much_text, tmp_path / "killed", *flags, ranks=3)
    assert not differing(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.parametrize(("rows", "algorithm"), [(1023, "gptq"), (1024, "reconstruct")])
def test_reconstruction_is_the_default_where_there_is_text_enough(rows, algorithm, llama, much_text, tmp_path):
    result = stage(
        "qad", llama, much_text, tmp_path / "out", "--quant_cfg", "INT4_W", "--calib_size", rows, "--dry_run"
    )
    assert f"calibrated by {algorithm}" in result.stdout


@pytest.mark.parametrize("seed", range(5))
def test_every_row_is_in_one_step_and_openings_begin_as_texts_do(seed):
    rng = np.random.RandomState(seed)
    rows = [rng.randint(5, 99, size) for size in rng.choice([3, 40, 41, 700], rng.randint(2, 900))]
    prefix = [1] * (seed % 2)
    extra = openings(rows, prefix, seed)
    assert all(row[:-1].tolist() == prefix and row[-1] >= 5 for row in extra)
    assert sum(map(len, extra)) == pytest.approx(sum(map(len, rows)) / 16, abs=2)

    batches, in_hessians, steps = in_steps(rows, extra, seed)
    assert [index for step in steps for index in step] == list(range(len(batches))) and len(steps) <= 256
    assert sorted(row for batch in batches for row in batch.tolist()) == sorted(row.tolist() for row in rows + extra)
    assert all(batches[step[0]].shape[1] > 2 and batches[step[-1]].shape[1] == len(prefix) + 1 for step in steps)
    assert any(in_hessians) and not any(in_hessians[: steps[0].stop])


def test_one_huge_input_does_not_damp_away_the_others():
    (weight, hessian), spec = problem(0), Spec("INT4", "group", 32)
    hessian[0, 0] *= 1e7
    scale, errors = find_scales(weight, spec, None).scale, []
    for dampening in (0.01, without_outliers(hessian, 0.01)):
        master, _ = solve(weight, factorize(hessian, dampening, None), None, None, spec, scale, None)
        errors.append(output_error(weight[:, 1:], quantize_weight(master, spec, scale)[:, 1:], hessian[1:, 1:]))
    assert errors[1] < 0.7 * errors[0]
    assert without_outliers(torch.zeros(2, 4, 4), 0.01).flatten().tolist() == pytest.approx([0.01, 0.01])


@pytest.mark.parametrize("spec", [*SPECS, Spec("INT8", "group", 32, symmetric=False)], ids=str)
def test_moving_away_from_the_edges_changes_no_code(spec):
    weight, hessian = problem(3)
    weight[::3] = 0
    scale, zero_point, _ = find_scales(weight, spec, hessian.diagonal())
    stored = {"a.weight": weight, "a.scale": scale, "a.zero_point": zero_point}
    moved = away_from_edges(stored.get, Plan(weights={"a": spec}))("a.weight").cpu()
    assert torch.equal(weight_codes(moved, spec, scale, zero_point), weight_codes(weight, spec, scale, zero_point))
    rounded = quantize_weight(weight.float(), spec, scale, zero_point)
    assert (moved - rounded).norm() < (weight - rounded).norm() and not moved[::3].any()


@pytest.mark.parametrize("scheme", ["INT4_W", "NVFP4_W"])
def test_learning_the_scales_lowers_the_kl_and_keeps_the_codes(scheme, llama, much_text, tmp_path):
    stage("calibrate", llama, much_text, tmp_path / "start", "--quant_cfg", scheme)
    flags = ("--learning_rate", 0, "--scale_learning_rate", 1e-2, "--max_steps", 20, "--eval_size", 16)
    stage("qad", tmp_path / "start", much_text, tmp_path / "out", *flags, ranks=2)
    assert metrics(tmp_path / "out")["final"]["kl"] < 0.9 * metrics(tmp_path / "out")["start"]["kl"]
    assert torch.equal(codes(tmp_path / "start"), codes(tmp_path / "out"))


@pytest.mark.parametrize(
    ("script", "flags", "rate"),
    [
        ("qad", ("INT4_W_INT8_A",), "0.002"),
        ("qad", ("INT4_W", "--scale_learning_rate", 5e-4), "0.0005"),
        ("qad", ("INT4_W", "--lora"), "0.0005"),
        ("qad", ("NVFP4_W",), "0.0005"),
        ("qat", ("INT4_W",), "0.0005"),
    ],
)
def test_scales_learn_faster_when_distilling_cannot_change_their_codes(script, flags, rate, llama, text, tmp_path):
    said = stage(script, llama, text, tmp_path / "out", "--quant_cfg", *flags, "--dry_run").stdout
    assert f"scale_learning_rate={rate}," in said


def test_the_scales_start_slowly_and_the_weights_do_not():
    tensors = {name: torch.zeros(2, 2, requires_grad=True) for name in ("a.weight", "a.log_scale")}
    flags = TrainingFlags(learning_rate=1.0, scale_learning_rate=6.0, lr_scheduler_type="constant")
    weights, _, scales = rate_tables(make_optimizer(tensors, flags), flags, 8, ramp=True)
    assert weights.tolist() == [1] * 8 and scales.tolist() == pytest.approx([1, 2, 3, 4, 5, 6, 6, 6])


def test_only_the_raised_default_is_ramped_and_a_resume_keeps_it(llama, text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--max_steps", 4, "--save_steps", 2, "--do_eval", "false")
    stage("qad", llama, text, tmp_path / "whole", *flags)
    stage("qad", llama, text, tmp_path / "given", *flags, "--scale_learning_rate", 2e-3)
    assert differing(tmp_path / "whole", tmp_path / "given")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut", ignore=shutil.ignore_patterns("checkpoint-4", "nanoqat.json"))
    result = stage("qad", llama, text, tmp_path / "cut", *flags, "--scale_learning_rate", 5e-4, ok=False)
    assert_refused(result, "--scale_learning_rate is 0.0005 but was 0.002")
    assert "Resuming" in stage("qad", llama, text, tmp_path / "cut", *flags).stdout
    assert not differing(tmp_path / "whole", tmp_path / "cut")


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

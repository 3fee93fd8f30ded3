"""Fitting a run into its memory, and refusing one that cannot fit."""

import re

import pytest
import tiny
from running import log, metrics
from stages import assert_refused, differing, stage
from transformers import AutoModelForCausalLM

from common.flags.settings import Settings
from common.planning.fitting import what_would_fit
from common.planning.memory import Job, Sizes, Workload
from common.quant.plan import Plan
from common.system.machine import Machine
from common.system.sizes import parse_size, roughly

QUANTIZED = ("--quant_cfg", "INT4_W", "--calib_algorithm", "max", "--own_text_share", 0)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=24)


def planned(script, model, data, out, *flags):
    """What a dry run says, and the bytes that it expects."""
    said = stage(script, model, data, out, *flags, "--dry_run").stdout
    return said, parse_size(re.search(r"tensors: about ([\d.]+ .B)", said)[1])


def kilobytes(count):
    return f"{count / 1000:.0f}KB"


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("llama", 2, ("--quant_cfg", "INT4_W_INT8_A", "--embedding_format", "INT8")),
        ("qwen3_moe", 1, ("--quant_cfg", "INT4_W", "--sparsity", "2:4", "--prune_algorithm", "magnitude")),
        ("gpt2", 1, ("--quant_cfg", "INT3_W", "--compress")),
    ],
)
def test_a_model_that_does_not_fit_is_streamed_and_gives_the_same_stage(family, ranks, flags, text, tmp_path):
    model = tiny.make_model(tmp_path / "model", family, num_hidden_layers=40)
    flags += ("--calib_algorithm", "max", "--model_max_length", 16, "--per_device_eval_batch_size", 1)
    _, needed = planned("calibrate", model, text, tmp_path / "whole", *flags, "--shard_size", ranks)
    stage("calibrate", model, text, tmp_path / "whole", *flags)
    less = ("--device_memory", kilobytes(0.8 * needed))
    assert "from disk" in stage("calibrate", model, text, tmp_path / "streamed", *flags, *less, ranks=ranks).stdout
    assert not differing(tmp_path / "whole", tmp_path / "streamed")
    whole, streamed = (metrics(tmp_path / name)["final"] for name in ("whole", "streamed"))
    assert streamed["kl"] == pytest.approx(whole["kl"], rel=0.05) and whole["kl"] > 0


def test_blocks_are_recomputed_and_batches_split_only_as_memory_requires(deep, much_text, tmp_path):
    flags = (*QUANTIZED, "--max_steps", 2, "--bf16", "false", "--do_eval", "false", "--per_device_train_batch_size", 32)
    said, roomy = planned("qad", deep, much_text, tmp_path, *flags)
    _, recomputing = planned("qad", deep, much_text, tmp_path, *flags, "--gradient_checkpointing")
    assert "To fit" not in said and recomputing < roomy / 2
    memories = {"roomy": 2 * roomy, "some": (roomy + recomputing) / 2, "split": recomputing}
    said = {
        name: stage("qad", deep, much_text, tmp_path / name, *flags, "--device_memory", kilobytes(memory)).stdout
        for name, memory in memories.items()
    }
    assert 0 < int(re.search(r"recomputes (\d+) of 24", said["some"])[1]) < 24 and "split" not in said["some"]
    assert "split into batches of" in said["split"]
    assert not differing(tmp_path / "roomy", tmp_path / "some")
    for key in ("loss", "grad_norm"):
        assert log(tmp_path / "split")[0][key] == pytest.approx(log(tmp_path / "roomy")[0][key], rel=1e-4)


def test_what_cannot_fit_is_refused_before_any_work_and_each_way_out_fits(deep, text, tmp_path):
    flags = (*QUANTIZED, "--max_steps", 1, "--device_memory", "12MB")
    assert_refused(
        stage("qad", deep, text, tmp_path / "out", *flags, ok=False), "12 MB", "--lora", "--skip_memory_check"
    )
    assert not (tmp_path / "out").exists()

    result = stage("qad", deep, text, tmp_path / "out", *flags, "--dry_run", "--num_gpus", 1, ok=False)
    assert_refused(result, "needs about", "1 GPU", "--cpu_offload")
    gpus = int(re.search(r"use (\d+) GPUs", result.stderr)[1])
    for way in (("--num_gpus", gpus), ("--num_gpus", 1, "--lora"), ("--num_gpus", 1, "--cpu_offload")):
        assert planned("qad", deep, text, tmp_path / "out", *flags, *way)[1] < 12e6
    assert stage("qad", deep, text, tmp_path / "out", *flags, "--dry_run", "--num_gpus", gpus // 2, ok=False).returncode
    stage("qad", deep, text, tmp_path / "out", *flags, "--skip_memory_check")


def test_small_steps_of_short_rows_need_no_more_for_a_longer_limit(deep, task, tmp_path):
    said = [planned("qat", deep, task[0], tmp_path, "--model_max_length", limit)[0] for limit in (64, 256)]
    assert len({re.search(r"[\d.]+ .B to train", text)[0] for text in said}) == 1


def test_a_login_node_plans_as_the_gpus_will(llama, tmp_path):
    said, _ = planned("qat", llama, None, tmp_path, "--quant_cfg", "INT4_W", "--num_gpus", 8)
    assert "4096 rows" in said and "128 steps of 32 sequences" in said and "8 GPUs with 80 GB" in said
    assert_refused(stage("qat", llama, None, tmp_path, "--num_gpus", 8, ok=False), "--num_gpus", "--dry_run")
    assert_refused(stage("qat", llama, None, tmp_path, "--device_memory", 80, ok=False), "--device_memory 80", "unit")


def test_a_model_too_large_to_write_text_needs_a_dataset(much_text, tmp_path):
    model = tiny.make_model(tmp_path / "model", num_hidden_layers=60)
    flags = ("--quant_cfg", "INT4_W", "--calib_size", 300, "--device_memory", "4MB", "--dry_run", "--num_gpus", 1)
    assert_refused(stage("calibrate", model, None, tmp_path / "out", *flags, ok=False), "too large", "--dataset")
    assert "own text is up to" not in stage("calibrate", model, much_text, tmp_path / "out", *flags).stdout


@pytest.mark.parametrize(
    ("count", "text"), [(1.23e12, "1.23 TB"), (999.7e9, "1 TB"), (24.34e9, "24.3 GB"), (5e15, "5,000 TB"), (0, "0 KB")]
)
def test_sizes_are_written_as_people_write_them(count, text):
    assert roughly(count) == text


def test_a_model_that_cannot_recompute_is_not_told_to(tmp_path):
    skeleton = AutoModelForCausalLM.from_pretrained(tiny.make_model(tmp_path, num_hidden_layers=24))
    job, gpu = Job(Sizes(skeleton), None, Plan(), length=256, calibration_tokens=0), Machine(1, "25MB", 0)
    asked = Settings(do_train=True, global_batch_size=1, per_device_train_batch_size=1).picked(Workload)
    assert what_would_fit(job, asked, gpu) == ["leave out --gradient_checkpointing false"]
    skeleton.supports_gradient_checkpointing = False
    assert "pass --lora" in what_would_fit(job, asked, gpu)

"""A run on labels: its default schedule, its report, and delayed quantization."""

import json
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from running import Job, log, metrics, run
from stages import assert_refused, differing, export, stage
from tiny import write_jsonl

from common.flags.schedule import for_labels, for_length
from common.flags.settings import Settings

QUICK = ("--torch_compile", "false", "--quant_cfg", "INT3_W", "--calib_algorithm", "gptq", "--calib_size", 32)


def flags_for(model, task, out, *more):
    return (
        "--model_name_or_path",
        model,
        "--dataset",
        task[0],
        "--eval_dataset",
        task[1],
        "--output_dir",
        out,
        *QUICK,
        *more,
    )


class Rows:
    def __init__(self, count, length):
        self.lengths = np.full(count, length)

    def __len__(self):
        return len(self.lengths)


def schedule(rows, length, width, **flags):
    model = SimpleNamespace(width=width)
    settings = Settings(dataset=["rows"], chosen=frozenset(flags), **flags)
    return for_labels(settings, model, SimpleNamespace(train=Rows(rows, length)))[0]


@pytest.mark.parametrize("ranks", [1, 3, 8, 64])
@pytest.mark.parametrize(
    ("rows", "length", "epochs"), [(300, 20, 7), (7500, 20, 3), (2000, 2048, 4), (3_000_000, 500, 1)]
)
def test_the_step_follows_the_data_and_every_rank_has_a_share(rows, length, epochs, ranks):
    flags = schedule(rows, length, 4096, num_gpus=ranks)
    assert flags.global_batch_size % ranks == 0 and flags.packed_length <= flags.model_max_length
    rows_in_a_step = flags.global_batch_size * flags.packed_length / length
    assert rows_in_a_step == pytest.approx(max(rows**0.5 / 4, 4, ranks), rel=0.1)
    assert (flags.num_train_epochs, flags.learning_rate) == (epochs, pytest.approx(1e-5, rel=0.03))


def test_a_flag_that_is_given_keeps_its_meaning():
    given = {"per_device_train_batch_size": 4, "num_train_epochs": 1.0, "learning_rate": 1e-5, "warmup_steps": 0.0}
    flags = for_length(schedule(7500, 20, 128, **given), 1000, 1000)
    assert {name: getattr(flags, name) for name in given} == given
    assert (flags.global_batch_size, flags.packed_length) == (0, None)


@pytest.mark.parametrize(("steps", "warm_up"), [(1, 0), (19, 0), (20, 1), (1000, 50)])
def test_a_very_short_run_spends_no_step_on_warming_up(steps, warm_up):
    assert for_length(Settings(), steps, steps).warmup_steps == warm_up


def test_default_flags_learn_the_task_and_the_run_reports_on_it(llama, task, tmp_path):
    said = run("qat.py", *flags_for(llama, task, tmp_path, "--num_train_epochs", 3)).stdout
    assert "sqrt(300 rows) / 4" in said and "0.04 / hidden size 64" in said
    figures = metrics(tmp_path)
    assert figures["start"]["exact"] < 0.1 and figures["final"]["exact"] > 0.6
    assert re.search(r"loss +perplexity +exact\n", said)
    assert len(log(tmp_path, "eval_loss")) == 7
    answer = figures["answers"][0]
    assert answer["expected"] == answer["final"] != answer["original"]
    assert re.search(r"Expected: +\| Original: +\| This stage:", (tmp_path / "README.md").read_text())


def test_the_suggested_command_keeps_the_data(llama, task, tmp_path):
    said = run("calibrate.py", *flags_for(llama, task, tmp_path / "a b", "--model_max_length", 48)).stdout
    _, script, *flags = shlex.split(said.splitlines()[-1])
    said = run(script, *flags, "--output_dir", tmp_path / "next", "--dry_run").stdout
    assert f"{task[0]}: 300 rows" in said and f"{task[1]}: 40 rows" in said and "--model_max_length 48" in said


DELAYED = ("--lora", "--max_steps", 10, "--quantize_after", 0.6, "--save_steps", 2, "--save_total_limit", 0)
DELAYED += ("--logging_steps", 1, "--eval_answers", 0, "--load_best_model_at_end", "false")


def test_a_delayed_run_is_a_plain_fine_tune_that_is_calibrated_and_goes_on(llama, task, tmp_path):
    whole = tmp_path / "whole"
    run("qat.py", *flags_for(llama, task, whole, *DELAYED), ranks=2)
    plain = [
        word
        for word in flags_for(llama, task, tmp_path / "plain", *DELAYED[:3], *DELAYED[5:])
        if word not in QUICK[2:6]
    ]
    run("qat.py", *plain, ranks=2)
    ours, theirs = log(whole), log(tmp_path / "plain")
    assert [line["learning_rate"] for line in ours] == [line["learning_rate"] for line in theirs]
    assert [line["loss"] for line in ours[:6]] == [line["loss"] for line in theirs[:6]]
    assert ours[6]["loss"] != theirs[6]["loss"] and metrics(whole)["quantized"] == 1

    run("calibrate.py", *flags_for(whole / "checkpoint-6", task, tmp_path / "calibrated"), ranks=2)
    assert metrics(whole)["start"]["loss"] == pytest.approx(metrics(tmp_path / "calibrated")["final"]["loss"], abs=1e-4)
    assert not differing(*(export(each, tmp_path / each.name / "x") for each in (whole, whole / "checkpoint-10")))
    card = (tmp_path / "whole/x/README.md").read_text()
    assert (
        "unquantized for 6 steps" in card and "| compressed after 6 steps |" in card and "before training" not in card
    )

    for step in (4, 6, 8):
        resumed = ("--resume_from_checkpoint", whole / f"checkpoint-{step}")
        run("qat.py", *flags_for(llama, task, tmp_path / f"from-{step}", *DELAYED, *resumed), ranks=2)
        assert not differing(whole, tmp_path / f"from-{step}")


def test_a_kill_while_calibrating_loses_nothing(llama, task, tmp_path):
    flags = (*DELAYED[1:], "--do_eval", "false")  # all weights are trained here
    run("qat.py", *flags_for(llama, task, tmp_path / "whole", *flags))
    job = Job("qat.py", *flags_for(llama, task, tmp_path / "killed", *flags))
    job.wait_until((tmp_path / "killed/start/block-0000.safetensors").exists)
    job.kill()
    run("qat.py", *flags_for(llama, task, tmp_path / "killed", *flags))
    assert not differing(tmp_path / "whole", tmp_path / "killed")


def test_unquantized_steps_that_did_harm_are_dropped(llama, task, tmp_path):
    task = write_jsonl(tmp_path / "other.jsonl", [{"input_ids": [7, 8] * 18}] * 8), task[1]
    flags = ("--max_steps", 13, "--quantize_after", 12, "--learning_rate", 3e-2)
    said = run("qat.py", *flags_for(llama, task, tmp_path / "out", *flags)).stdout
    assert "so they were dropped" in "".join(said.splitlines()[-5:])
    run("calibrate.py", *flags_for(llama, task, tmp_path / "calibrated"))
    assert metrics(tmp_path / "out")["final"]["loss"] <= metrics(tmp_path / "calibrated")["final"]["loss"] + 1e-4


@pytest.mark.parametrize(
    ("flags", "delay"),
    [
        ((), 160),
        (("--quant_cfg", "INT4_W_INT8_A"), 160),
        (("--quant_cfg", "INT3_W"), None),
        (("--quant_cfg", "NVFP4_W_NVFP4_A"), None),
        (("--quant_cfg", "INT3_W", "--lora"), 160),
        (("--lora", "--compress"), None),
        (("--quantize_after", 0), None),
        (("--max_steps", 99), None),
    ],
)
def test_quantization_is_delayed_by_default_from_4_bits_and_for_an_adapter(flags, delay, llama, task, tmp_path):
    flags = ("--quant_cfg", "INT4_W", *flags)
    said = run("qat.py", *flags_for(llama, task, tmp_path, "--max_steps", 200, "--dry_run", *flags)).stdout
    assert re.findall(r"quantized only after step (\d+)", said) == ([str(delay)] if delay else [])


@pytest.mark.parametrize(
    "flags",
    [
        ("--target_size", "110KB"),
        ("--quant_cfg", "Q8_0"),
        ("--quant_cfg", '{"quant_cfg": {"*weight_quantizer": "INT4", "*lm_head.weight_quantizer": "INT8"}}'),
        ("--quant_cfg", "FP8_W_FP8_A_FP8_KV"),
    ],
)
def test_a_delayed_run_of_any_scheme_exports_as_it_was_evaluated(flags, llama, task, tmp_path):
    run("qat.py", *flags_for(llama, task, tmp_path / "out", *DELAYED[1:], *flags))
    run("compare.py", tmp_path / "out", "--dataset", task[1], "--output_dir", tmp_path / "scored", *QUICK[:2])
    export(tmp_path / "out", tmp_path / "export")
    [scored] = json.loads((tmp_path / "scored/comparison.json").read_text())["models"]
    assert scored["loss"] == pytest.approx(metrics(tmp_path / "out")["final"]["loss"], rel=1e-3)
    assert metrics(tmp_path / "out")["quantized"] == 1


def test_a_delay_that_cannot_be_is_refused(llama, task, tmp_path):
    flags = ("--max_steps", 5, "--quantize_after", 5)
    assert_refused(run("qat.py", *flags_for(llama, task, tmp_path, *flags), ok=False), "step 5 of 5")
    assert_refused(stage("qat", llama, task[0], tmp_path, *flags, ok=False), "needs a --quant_cfg")

import json
import math

import pytest
import tiny
import torch
from peft import PeftModel
from running import log, metrics
from stages import assert_refused, differing, export, plain_loss, stage, start, tensors
from transformers import AutoModelForCausalLM


def test_distillation_lowers_the_kl_and_logs_the_label_loss_apart(llama, text, tmp_path):
    flags = ("--quant_cfg", "INT3_W", "--calib_algorithm", "max", "--max_steps", 20, "--learning_rate", 1e-3)
    stage("qad", llama, text, tmp_path / "out", *flags, "--block_loss_weight", 0.1, ranks=2)
    assert metrics(tmp_path / "out")["final"]["kl"] < 0.7 * metrics(tmp_path / "out")["start"]["kl"]
    line = log(tmp_path / "out")[0]
    assert line["loss"] == pytest.approx(line["distill_loss"] + 0.1 * line["block_loss"], rel=1e-5)
    assert line["perplexity"] == pytest.approx(math.exp(line["label_loss"])) and line["label_loss"] > 10 * line["loss"]


def test_a_larger_teacher_with_a_padded_vocabulary_works_and_another_tokenizer_does_not(llama, text, tmp_path):
    larger = tiny.make_model(tmp_path / "larger", "qwen3", seed=1, hidden_size=96, num_hidden_layers=3, vocab_size=384)
    flags = ("--quant_cfg", "INT4_W", "--max_steps", 8, "--learning_rate", 3e-3, "--teacher_model")
    stage("qad", llama, text, tmp_path / "out", *flags, larger, ranks=2)
    assert log(tmp_path / "out")[-1]["distill_loss"] < log(tmp_path / "out")[0]["distill_loss"]
    assert_refused(
        stage("qad", llama, text, tmp_path / "no", *flags, larger, "--block_loss_weight", 1, ok=False),
        "--block_loss_weight",
    )
    other = tiny.make_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(seed=5))
    assert_refused(stage("qad", llama, text, tmp_path / "no", *flags, other, ok=False), other, "another tokenizer")


@pytest.mark.parametrize("flags", [("--distill",), ("--distill", "True", "--teacher_model", "my teacher")])
def test_qat_answers_distillation_flags_with_the_command(flags, llama, text, tmp_path):
    result = stage("qat", llama, text, tmp_path / "out", "--quant_cfg", "INT4_W", *flags, ok=False)
    assert_refused(
        result,
        "python qad.py --model_name_or_path",
        "--quant_cfg INT4_W" + " --teacher_model 'my teacher'" * (len(flags) > 1),
    )
    assert "--distill" not in result.stderr


@pytest.mark.parametrize("packed", [False, True])
def test_adapters_lower_the_kl_resume_exactly_and_export_as_trained(packed, llama, text, scored, scored_rows, tmp_path):
    flags = (
        "--quant_cfg",
        "INT4_W",
        "--calib_algorithm",
        "max",
        "--lora",
        "--compress",
        packed,
        "--eval_dataset",
        scored,
    )
    flags += (
        "--scale_learning_rate",
        0,
        "--learning_rate",
        3e-3,
        "--max_steps",
        20,
        "--save_steps",
        5,
        "--load_best_model_at_end",
    )
    whole, out = tmp_path / "whole", tmp_path / "out"
    stage("qad", llama, text, whole, *flags, ranks=2)
    assert (
        metrics(whole)["final"]["kl"]
        == min(line["eval_kl"] for line in log(whole, "eval_kl"))
        < metrics(whole)["start"]["kl"]
    )
    job = start("qad", llama, text, out, *flags, ranks=2)
    job.wait_until((out / "checkpoint-10").exists)
    job.kill()
    assert "Resuming" in stage("qad", llama, text, out, *flags, ranks=2).stdout
    assert not differing(out, whole)
    adapters = [(folder / "adapter_model/adapter_model.safetensors").read_bytes() for folder in (out, whole)]
    assert adapters[0] == adapters[1]
    assert not any("embed_tokens" in name for name in tensors(out / "checkpoint-20/state", "rank-0"))

    served = AutoModelForCausalLM.from_pretrained(export(out, tmp_path / "export"))
    if packed:
        served(torch.tensor([[1]]))  # transformers unpacks at the first call
        served = PeftModel.from_pretrained(served, tmp_path / "export/adapter_model")
    merged = AutoModelForCausalLM.from_pretrained(export(out, tmp_path / "merged", "--format", "bf16"))
    for model in (served, merged):
        assert plain_loss(model, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=1e-3)
    last = AutoModelForCausalLM.from_pretrained(export(out / "checkpoint-20", tmp_path / "last", "--format", "bf16"))
    assert plain_loss(last, scored_rows) == pytest.approx(log(out, "eval_loss")[-1]["eval_loss"], rel=1e-3)


def test_the_best_adapter_survives_rotation_and_other_ranks(llama, text, tmp_path):
    flags = (
        "--lora",
        "--learning_rate",
        0.15,
        "--lr_scheduler_type",
        "constant",
        "--warmup_steps",
        12,
        "--max_steps",
        12,
    )
    flags += ("--load_best_model_at_end", "--eval_steps", 1, "--save_steps", 1, "--save_total_limit", 1)
    out = tmp_path / "out"
    stage("qat", llama, text, out, *flags, ranks=2)
    best = min(log(out, "eval_loss"), key=lambda line: line["eval_loss"])
    assert 0 < best["step"] < 12 and metrics(out)["final"]["loss"] == best["eval_loss"]
    assert {path.name for path in out.glob("checkpoint-*")} == {f"checkpoint-{best['step']}", "checkpoint-12"}
    of_best = export(out / f"checkpoint-{best['step']}", tmp_path / "best", "--format", "bf16")
    (out / "nanoqat.json").unlink()
    stage("qat", llama, text, out, *flags, ranks=3)
    assert not differing(export(out, tmp_path / "final", "--format", "bf16"), of_best)


@pytest.mark.parametrize(("family", "scheme"), [("llama", "INT4_W"), ("mixtral", "UINT3_W"), ("gpt2", "NVFP4_W")])
def test_packing_keeps_the_model_and_training_keeps_the_codes(family, scheme, text, tmp_path):
    model = tiny.make_model(tmp_path / "model", family)
    for name in ("true", "false"):
        stage("calibrate", model, text, tmp_path / name, "--quant_cfg", scheme, "--compress", name)
    assert metrics(tmp_path / "true")["final"] == metrics(tmp_path / "false")["final"]
    hashes = [json.loads((tmp_path / name / "nanoqat.json").read_text())["codes_sha256"] for name in ("true", "false")]
    assert hashes[0] == hashes[1]
    packed, plain = tensors(tmp_path / "true"), tensors(tmp_path / "false")
    names = [name for name, tensor in packed.items() if tensor.dtype == torch.int32]
    scales = sum(tensor.nbytes for name, tensor in packed.items() if name.endswith(".scale"))
    if scheme == "INT4_W":
        assert sum(packed[name].nbytes for name in names) + scales <= 0.3 * sum(plain[name].nbytes for name in names)
        assert_refused(stage("qat", tmp_path / "true", text, tmp_path / "out", ok=False), "packed", "--lora")

    flags = ("--lora", "--max_steps", 3, "--scale_learning_rate", 0.05)
    stage("qad", tmp_path / "true", text, tmp_path / "out", *flags, ranks=3 if family == "llama" else 1)
    changed = differing(tmp_path / "true", tmp_path / "out")
    assert changed and all(name.endswith(".scale") for name in changed)
    stage("qad", tmp_path / "out", text, tmp_path / "more", *flags)
    assert metrics(tmp_path / "more")["start"] == pytest.approx(metrics(tmp_path / "out")["final"], rel=2e-2)


def test_a_later_stage_runs_the_original_in_the_chains_dtype(llama, text, tmp_path):
    stage("calibrate", llama, text, tmp_path / "start", "--quant_cfg", "INT8_W", "--bf16", "false")
    stage("qad", tmp_path / "start", text, tmp_path / "out", "--max_steps", 1)
    first, second = metrics(tmp_path / "start"), metrics(tmp_path / "out")
    assert second["original"]["loss"] == pytest.approx(first["original"]["loss"], rel=1e-6)
    assert second["start"]["kl"] == pytest.approx(first["final"]["kl"], rel=1e-3)

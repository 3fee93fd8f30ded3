import json
import math
import shutil

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from running import log, metrics
from stages import assert_refused, differing, export, plain_loss, stage, start, tensors
from transformers import AutoModelForCausalLM

import common
from common import losses
from common.batches import make_batch
from common.data import Document
from common.formats import Spec
from common.language_model import Head, LogitTransform
from common.quantizers import dequantize, learned_scale, quantize_weight


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0), LogitTransform(soft_cap=2.0)])
@pytest.mark.parametrize(("temperature", "share"), [(1.0, 0.0), (2.5, 0.3)])
def test_chunked_losses_and_gradients_equal_the_plain_formulas(transform, temperature, share, monkeypatch):
    monkeypatch.setitem(losses.LOGITS_PER_CHUNK, "cpu", 7 * 50)
    torch.manual_seed(0)
    ids = np.random.RandomState(0).randint(45, size=23)
    labels = np.where(np.arange(23) % 3 == 0, -100, ids)
    batch = make_batch([[Document(ids[:9], labels[:9]), Document(ids[9:], labels[9:])]])
    batch.step_tokens, batch.step_labels = 23, len(batch.labelled)
    ours = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((23, 8), (50, 8), (50,))]
    student = common.Output(hidden, Head(weight, bias, transform), [])
    teacher = common.Output(torch.randn(23, 12), Head(torch.randn(48, 12), None, transform), [])

    def logits(output):
        scaled = (
            F.linear(output.hidden, output.head.weight, output.head.bias) * transform.multiplier / transform.divisor
        )
        return torch.tanh(scaled / 2) * 2 if transform.soft_cap else scaled

    theirs = (logits(teacher) / temperature).softmax(-1)
    kl = (
        F.kl_div((logits(student)[:, :48] / temperature).log_softmax(-1), theirs, reduction="batchmean")
        * temperature**2
    )
    targets = torch.tensor([*labels[1:9], -100, *labels[10:], -100])
    on_labels = F.cross_entropy(logits(student), targets)
    terms = common.distillation_loss(student, teacher, batch, common.DistillationFlags(None, temperature, share))
    assert [terms["distill_loss"].item(), terms["label_loss"].item()] == pytest.approx(
        [kl.item(), on_labels.item()], rel=1e-5
    )
    for chunked, plain in (
        (terms["loss"], (1 - share) * kl + share * on_labels),
        (common.label_loss(student, batch), on_labels),
    ):
        torch.testing.assert_close(chunked, plain)
        torch.testing.assert_close(
            torch.autograd.grad(3 * chunked, ours), torch.autograd.grad(3 * plain, ours, retain_graph=True)
        )


def test_gradients_pass_straight_through_and_frozen_codes_give_the_true_one():
    spec, scale = Spec("INT4", "channel"), torch.tensor([[0.5], [0.25]])
    weight, log_scale = (
        torch.tensor([[0.6, -1.1, 9.0], [0.0, 0.0, 0.0]], requires_grad=True),
        torch.zeros(2, 1, requires_grad=True),
    )
    quantize_weight(weight, spec, learned_scale(scale, log_scale, spec)).sum().backward()
    assert weight.grad.tolist() == [[1, 1, 0], [1, 1, 1]]
    assert log_scale.grad.flatten().tolist() == pytest.approx([0.5 * ((1 - 1.2) + (-2 + 2.2) + 7), 0])
    log_scale.grad = None
    dequantize(torch.tensor([[1.0, -2, 7], [3, 0, 0]]), spec, learned_scale(scale, log_scale, spec)).sum().backward()
    assert log_scale.grad.flatten().tolist() == [3.0, 0.75]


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


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_peft_loads_the_adapter_and_a_lone_adapter_is_a_model(family, text, scored, scored_rows, tmp_path):
    model = tiny.make_model(tmp_path / "model", family)
    flags = ("--bf16", "false", "--eval_dataset", scored)
    stage(
        "qat",
        model,
        text,
        tmp_path / "out",
        *flags,
        "--lora",
        "--max_steps",
        4,
        "--save_steps",
        4,
        "--learning_rate",
        1e-2,
        ranks=2,
    )
    final = metrics(tmp_path / "out")["final"]["loss"]
    assert final < metrics(tmp_path / "out")["start"]["loss"] - 0.05
    for folder in ("out", "out/checkpoint-4"):
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        adapted = PeftModel.from_pretrained(base, tmp_path / folder / "adapter_model")
        assert plain_loss(adapted, scored_rows) == pytest.approx(final, rel=1e-5)
    shutil.copytree(tmp_path / "out/adapter_model", tmp_path / "alone")
    stage("qat", tmp_path / "alone", None, tmp_path / "merged", *flags, "--do_train", "false")
    assert not differing(tmp_path / "merged", tmp_path / "out")


def test_an_adapter_that_peft_wrote_is_merged_or_refused_by_name(llama, scored, scored_rows, tmp_path):
    for name, options in (("plain", {"use_rslora": True}), ("dora", {"use_dora": True})):
        base = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
        adapted = get_peft_model(base, LoraConfig(r=4, init_lora_weights=False, **options)).eval()
        adapted.save_pretrained(tmp_path / name)
        flags = ("--eval_dataset", scored, "--bf16", "false", "--quant_cfg", "INT8_W")
        result = stage("calibrate", tmp_path / name, None, tmp_path / f"{name}-out", *flags, ok=name == "plain")
        if name == "plain":
            assert metrics(tmp_path / "plain-out")["original"]["loss"] == pytest.approx(
                plain_loss(adapted, scored_rows), rel=1e-5
            )
    assert_refused(result, "use_dora", "merge_and_unload")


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
    assert b"embed_tokens" not in (out / "checkpoint-20/state/.metadata").read_bytes()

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
    stage("qad", tmp_path / "true", text, tmp_path / "out", *flags, ranks=3)
    changed = differing(tmp_path / "true", tmp_path / "out")
    assert changed and all(name.endswith(".scale") for name in changed)
    stage("qad", tmp_path / "out", text, tmp_path / "more", *flags)
    assert metrics(tmp_path / "more")["start"] == pytest.approx(metrics(tmp_path / "out")["final"], rel=2e-2)

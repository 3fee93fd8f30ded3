import json
import os
import shutil
import subprocess

import pytest
import tiny
import torch
from running import log, metrics, torchrun, torchrun_command
from safetensors.torch import load_file
from stages import arguments, assert_refused, differing, export, plain_loss, stage, tensors
from transformers import AutoModelForCausalLM


def losses(folder):
    return [line["loss"] for line in log(folder)]


def test_the_main_job_under_torchrun_with_nothing_but_a_model(llama, tmp_path):
    """Compiled, on the model's own text, exported, and loaded by transformers."""
    out, flags = tmp_path / "qat", ("--quant_cfg", "INT4_W_INT8_A", "--train_size", 24, "--eval_size", 6)
    result = torchrun("qat.py", "--model_name_or_path", llama, "--output_dir", out, *flags, ranks=2)
    assert "writes its own text" in result.stdout and "export.py" in result.stdout
    assert "not compiled, since compiling would take longer than it saves" in result.stdout
    assert "eagerly" not in result.stderr and "deprecated" not in result.stderr
    assert metrics(out)["steps"] == 3 and metrics(out)["quantized"] == 1 and 0 < metrics(out)["final"]["kl"] < 0.1
    assert {"README.md", "run.json", "nanoqat.json", "log.jsonl", "tokenizer.json"} <= {
        path.name for path in out.iterdir()
    }
    assert {path.suffix for path in out.glob("*/*")} == {".safetensors", ".json"}
    served = AutoModelForCausalLM.from_pretrained(export(out, tmp_path / "export"))
    assert served(torch.tensor([[5, 6, 7]])).logits.isfinite().all()


def test_compiled_and_eager_give_the_same_codes_and_no_compiler_means_eager(llama, text, tmp_path):
    flags = ("--quant_cfg", "INT4_W_INT8_A", "--do_eval", "false", "--torch_compile")
    stage("calibrate", llama, text, tmp_path / "compiled", *flags)
    no_compiler = {"CXX": "/nowhere/c++", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    command = torchrun_command("calibrate.py", *arguments(llama, text, tmp_path / "eager", *flags), ranks=1)
    env = {**os.environ, **{key: str(value) for key, value in no_compiler.items()}, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0 and "Running eagerly" in result.stderr, result.stderr
    assert not differing(tmp_path / "compiled", tmp_path / "eager")


@pytest.mark.parametrize("script", ["qat", "qad"])
def test_ranks_and_accumulation_do_not_change_the_losses(script, llama, text, tmp_path):
    # 7 steps cross the end of an epoch, whose short last step leaves ranks without rows.
    flags = ("--quant_cfg", "INT4_W", "--bf16", "false", "--max_steps", 7, "--learning_rate", 1e-4)
    splits = {"one": (1, 6, 1), "three": (3, 2, 1), "accumulated": (1, 2, 3)}
    for name, (ranks, batch, accumulation) in splits.items():
        split = ("--per_device_train_batch_size", batch, "--gradient_accumulation_steps", accumulation)
        stage(script, llama, text, tmp_path / name, *flags, *split, ranks=ranks)
    for name in ("three", "accumulated"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "one"), rel=1e-3 if script == "qad" else 1e-4)
        assert log(tmp_path / name)[0]["grad_norm"] == pytest.approx(log(tmp_path / "one")[0]["grad_norm"], rel=1e-4)
        assert metrics(tmp_path / name)["start"] == pytest.approx(metrics(tmp_path / "one")["start"], rel=1e-5)


def test_two_copies_of_four_shards_give_the_losses_of_one_process(llama, text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--bf16", "false", "--max_steps", 3, "--save_steps", 2, "--do_eval", "false")
    stage("qat", llama, text, tmp_path / "one", *flags, "--per_device_train_batch_size", 8)
    stage(
        "qat", llama, text, tmp_path / "eight", *flags, "--per_device_train_batch_size", 1, "--shard_size", 4, ranks=8
    )
    for key in ("loss", "grad_norm"):
        one, eight = ([line[key] for line in log(tmp_path / name)] for name in ("one", "eight"))
        assert eight == pytest.approx(one, rel=1e-4)


def test_a_plain_fine_tune_takes_the_steps_that_torch_takes(scored, scored_rows, tmp_path):
    model = tiny.make_model(tmp_path / "model", "qwen2")  # it has biases
    flags = ("--bf16", "false", "--max_steps", 3, "--learning_rate", 1e-3, "--per_device_train_batch_size", 16)
    result = stage("qat", model, scored, tmp_path / "out", *flags, "--do_eval", "false", ranks=2)
    assert "plain fine-tune" in result.stdout

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer, expected = torch.optim.AdamW(reference.parameters(), weight_decay=0), []
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 3)
        sums = [reference(torch.tensor([row]), labels=torch.tensor([row])).loss * (len(row) - 1) for row in scored_rows]
        loss = sum(sums) / sum(len(row) - 1 for row in scored_rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(tmp_path / "out") == pytest.approx(expected, rel=1e-5)
    bias = "model.layers.0.self_attn.v_proj.bias"
    torch.testing.assert_close(tensors(tmp_path / "out")[bias], reference.state_dict()[bias], atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "mamba", "lfm2", "opt", "gpt_neox"])
def test_evaluation_equals_transformers_whatever_the_packing(family, scored, scored_rows, tmp_path):
    settings = {"lfm2": {"layer_types": ["conv", "full_attention"]}}
    model = tiny.make_model(tmp_path / "model", family, **settings.get(family, {}))
    flags = ("--eval_dataset", scored, "--bf16", "false", "--do_train", "false", "--per_device_eval_batch_size", 2)
    result = stage(
        "qat", model, None, tmp_path / "out", *flags, "--quant_cfg", "INT8_W", ranks=3 if family == "llama" else 1
    )
    expected = plain_loss(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), scored_rows)
    assert metrics(tmp_path / "out")["original"]["loss"] == pytest.approx(expected, rel=1e-5)
    served = AutoModelForCausalLM.from_pretrained(export(tmp_path / "out", tmp_path / "export", "--format", "bf16"))
    assert metrics(tmp_path / "out")["final"]["loss"] == pytest.approx(plain_loss(served, scored_rows), rel=1e-3)
    assert ("would see each other" in result.stdout) == (family in ("mamba", "lfm2"))


def test_a_logit_transform_that_we_do_not_know_is_noticed(scored, scored_rows, tmp_path):
    model = tiny.make_model(tmp_path / "model", logit_scale=0.25)  # Llama ignores it, and Cohere does not
    result = stage(
        "qat", model, scored, tmp_path / "out", "--eval_dataset", scored, "--bf16", "false", "--max_steps", 1
    )
    assert "logits in a way of its own" in result.stdout
    expected = plain_loss(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), scored_rows)
    assert metrics(tmp_path / "out")["original"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert metrics(tmp_path / "out")["final"]["loss"] < expected


def test_checkpointing_and_offloading_change_nothing(llama, text, tmp_path):
    flags = (
        "--quant_cfg",
        "INT4_WEIGHT_INT8_ACTIVATIONS",
        "--max_steps",
        3,
        "--learning_rate",
        1e-3,
        "--save_steps",
        2,
    )
    stage("qat", llama, text, tmp_path / "plain", *flags, ranks=2)
    stage("qat", llama, text, tmp_path / "lean", *flags, "--gradient_checkpointing", "--cpu_offload", ranks=2)
    assert not differing(tmp_path / "plain", tmp_path / "lean")


def test_training_moves_every_tensor_and_keeps_fused_scales_equal(llama, text, tmp_path):
    stage("calibrate", llama, text, tmp_path / "start", "--quant_cfg", "FP8_DEFAULT")
    before = {path: path.read_bytes() for path in (tmp_path / "start").rglob("*") if path.is_file()}
    rates = ("--learning_rate", 1e-2, "--scale_learning_rate", 0.05)
    stage("qat", tmp_path / "start", text, tmp_path / "out", "--max_steps", 3, *rates, ranks=3)
    assert before == {path: path.read_bytes() for path in (tmp_path / "start").rglob("*") if path.is_file()}
    trained = tensors(tmp_path / "out")
    assert len(differing(tmp_path / "start", tmp_path / "out")) > 0.9 * len(trained)
    assert "lm_head.weight" not in trained
    for key in ("scale", "input_scale"):
        for names in (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")):
            assert len({trained[f"model.layers.1.{name}.{key}"].item() for name in names}) == 1


def test_a_moved_original_is_asked_for(llama, text, tmp_path):
    shutil.copytree(llama, tmp_path / "here")
    stage("calibrate", tmp_path / "here", text, tmp_path / "start", "--quant_cfg", "INT4_W")
    (tmp_path / "here").rename(tmp_path / "there")
    assert_refused(stage("qad", tmp_path / "start", text, tmp_path / "out", ok=False), "--original_model")
    stage("qad", tmp_path / "start", text, tmp_path / "out", "--max_steps", 1, "--original_model", tmp_path / "there")
    record = json.loads((tmp_path / "out" / "nanoqat.json").read_text())
    assert record["original_model"] == str(tmp_path / "there")
    assert [each["script"] for each in record["stages"]] == ["calibrate", "qad"]
    assert metrics(tmp_path / "out")["start"].items() > metrics(tmp_path / "start")["final"].items()


def test_old_pickled_weights_without_the_prefix_load(text, tmp_path):
    model = tiny.make_model(tmp_path / "model", "gpt2")
    stage("calibrate", model, text, tmp_path / "new", "--quant_cfg", "INT4_W", "--do_eval", "false")
    weights = {name.removeprefix("transformer."): t for name, t in load_file(model / "model.safetensors").items()}
    torch.save({name: tensor.clone() for name, tensor in weights.items()}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    stage("calibrate", model, text, tmp_path / "old", "--quant_cfg", "INT4_W", "--do_eval", "false")
    assert not differing(tmp_path / "new", tmp_path / "old")


def test_tensorboard_and_wandb_get_the_log(llama, text, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags, out = ("--max_steps", 2, "--report_to", "tensorboard", "wandb"), tmp_path / "out"
    private = {f"WANDB_{name}_DIR": tmp_path for name in ("CACHE", "CONFIG", "DATA")}
    stage("qat", llama, text, out, *flags, env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **private})
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses(out))
    assert b"grad_norm" in next(out.glob("wandb/offline-run-*/*.wandb")).read_bytes()

import json
import shutil

import pytest
import tiny
from running import ROOT, free_port, run, torchrun
from stages import assert_refused, stage
from transformers import BertConfig, BertForMaskedLM


def edited_model(model, folder, **config):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


@pytest.fixture(scope="module")
def cases(llama, text, tmp_path_factory):
    """Each mistake, as the flags that make it and the words that its message must have."""
    at = tmp_path_factory.mktemp("bad")
    (at / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": \n')
    (at / "empty.jsonl").write_text("")
    tiny.write_jsonl(at / "columns.jsonl", [{"colour": "red", "size": "small"}] * 9)
    tiny.write_jsonl(at / "ids.jsonl", [{"input_ids": [1, 2, 4000]}] * 9)
    tiny.write_jsonl(at / "unlabelled.jsonl", [{"input_ids": [1, 2], "labels": [-100, -100]}] * 9)
    torn = edited_model(llama, at / "torn") / "model.safetensors"
    torn.write_bytes(torn.read_bytes()[:-100])
    edited_model(llama, at / "packed", quantization_config={"quant_method": "awq"})
    edited_model(llama, at / "wider", intermediate_size=256)
    BertForMaskedLM(
        BertConfig(vocab_size=32, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    ).save_pretrained(at / "bert")
    (at / "full").mkdir()
    (at / "full/thesis.tex").write_text("mine")
    (at / "config.yaml").write_text("learning_rate: fast\n")
    model, data, out = "--model_name_or_path", "--dataset", "--output_dir"
    return {
        "broken row": ((data, at / "broken.jsonl"), ["broken.jsonl", "line 3"]),
        "empty file": ((data, at / "empty.jsonl"), ["empty.jsonl", "empty"]),
        "missing file": ((data, at / "missing.jsonl"), ["missing.jsonl"]),
        "unknown columns": ((data, at / "columns.jsonl"), ["colour", "size", "--columns"]),
        "id outside the vocabulary": ((data, at / "ids.jsonl"), ["4000", "line 1"]),
        "no labels": ((data, at / "unlabelled.jsonl"), ["unlabelled.jsonl", "label"]),
        "misspelt scheme": (("--quant_cfg", "INT4_W_INT8A"), ["INT4_W_INT8_A"]),
        "group size": (("--quant_cfg", "INT4_W", "--group_size", 48), ["--group_size", 48, 64]),
        "ignore": (("--quant_cfg", "INT4_W", "--ignore", "dwon_proj"), ["dwon_proj", "down_proj"]),
        "torn model": ((model, at / "torn"), [torn, "torn"]),
        "packed model": ((model, at / "packed"), ["awq", "unquantized"]),
        "not causal": ((model, at / "bert"), ["BertForMaskedLM", "causal"]),
        "output is input": ((out, llama), ["--output_dir", "input"]),
        "output not writable": ((out, "/proc/nanoqat"), ["--output_dir", "not writable"]),
        "output holds something": ((out, at / "full"), ["thesis.tex", "--overwrite_output_dir"]),
        "hub unreachable": ((model, "some/model"), ["some/model", "hub"]),
        "wrong config": ((model, at / "wider"), ["config.json", 256]),
        "missing model": ((model, at / "nowhere"), ["nowhere", "no such folder"]),
        "bad value in config": (("--config", at / "config.yaml"), ["config.yaml", "--learning_rate", "fast"]),
        "misspelt flag": (("--learning_rte", 1), ["--learning_rate"]),
        "negative": (("--per_device_train_batch_size", -1), ["--per_device_train_batch_size", "at least 1"]),
        "option without its switch": (("--lora_rank", 4), ["--lora_rank", "--lora"]),
        "group without scheme": (("--group_size", 32), ["--group_size", "--quant_cfg"]),
        "adapter target": (("--lora", "--lora_target_modules", "qproj"), ["qproj", "q_proj"]),
        "stream without steps": (("--streaming",), ["--max_steps"]),
        "shard size": (("--shard_size", 2), ["--shard_size", "divide"]),
        "no checkpoint": (("--resume_from_checkpoint", at), ["--resume_from_checkpoint"]),
    }


ON_ANY_RANKS = [
    *("broken row", "empty file", "missing file", "unknown columns", "id outside the vocabulary", "no labels"),
    *("misspelt scheme", "group size", "ignore", "torn model", "packed model", "not causal"),
    *("output is input", "output not writable", "output holds something"),
]
OTHERS = [
    *("wrong config", "missing model", "bad value in config", "misspelt flag", "negative", "no checkpoint"),
    *("option without its switch", "group without scheme", "adapter target", "stream without steps", "shard size"),
]


@pytest.mark.parametrize(
    ("case", "ranks"), [(case, 1) for case in ON_ANY_RANKS + OTHERS] + [(case, 3) for case in ON_ANY_RANKS]
)
def test_one_message_before_anything_is_written(case, ranks, cases, llama, text, tmp_path):
    flags, words = cases[case]
    assert_refused(
        stage("qat", llama, None if "--dataset" in flags else text, tmp_path / "out", *flags, ranks=ranks, ok=False),
        *words,
    )
    assert not (tmp_path / "out").exists()


def test_a_hub_that_cannot_be_reached(cases, tmp_path, monkeypatch):
    """Under the real torchrun, whose own report must end with our message."""
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    flags, words = cases["hub unreachable"]
    result = torchrun("qat.py", *flags, "--output_dir", tmp_path / "out", ranks=2, ok=False)
    assert result.returncode and result.stderr.count("error: --model_name_or_path") == 1
    assert str(ROOT / "common") not in result.stderr
    assert all(word in "".join(result.stderr.splitlines()[-3:]) for word in words), result.stderr


def test_flags_from_other_trainers_are_each_answered(llama, text, tmp_path):
    answers = {
        "warmup_ratio": "--warmup_steps",
        "eval_strategy": "--eval_steps",
        "fsdp_config": "FSDP2",
        "fp16": "--bf16",
    }
    answers |= {
        "train_bs": "--per_device_train_batch_size",
        "eval_accumulation_steps": "chunks",
        "max_seq_length": "--model_max_length",
    }
    result = stage(
        "qat", llama, text, tmp_path / "out", *(word for name in answers for word in (f"--{name}", 1)), ok=False
    )
    assert_refused(result)
    for name, answer in answers.items():
        assert any(f"--{name} " in line and answer in line for line in result.stderr.splitlines())


def test_the_command_line_overrides_the_config_and_unused_flags_are_named(llama, text, tmp_path):
    settings = (
        "quant_cfg: INT4_W\r\nseed: 1\r\ndo_eval: no\r\nignore: [q_proj, k_proj, v_proj]\r\nlearning_rate: 1e-4\r\n"
    )
    (tmp_path / "config.yaml").write_bytes(settings.encode("utf-16"))
    result = stage("calibrate", llama, text, tmp_path / "out", "--config", tmp_path / "config.yaml", "--seed", 2)
    resolved = json.loads((tmp_path / "out/run.json").read_text())
    assert (resolved["seed"], resolved["do_eval"], resolved["ignore"]) == (2, False, ["q_proj", "k_proj", "v_proj"])
    assert "no use for --learning_rate" in result.stderr
    assert_refused(
        stage("qat", tmp_path / "out", text, tmp_path / "next", "--quant_cfg", "INT8_W", ok=False), "INT8_W", "INT4_W"
    )
    assert_refused(
        stage("qat", tmp_path / "out", text, tmp_path / "next", "--bf16", "false", ok=False), "--bf16", "bfloat16"
    )


def test_a_dry_run_describes_the_run_and_writes_nothing(llama, tmp_path):
    rows = [{"question": f"What is {n} and {n}?", "answer": f"It is {2 * n}."} for n in range(40)]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    result = stage("qad", llama, data, tmp_path / "out", "--quant_cfg", "INT4_W", "--dry_run", "--packing", "false")
    for words in (
        "⟦It is 0.<|im_end|>⟧",
        "10 steps of 4 sequences",
        "12 layers: weights INT4 in groups of 64",
        "tensors: about",
        "Disk",
    ):
        assert words in result.stdout
    assert "128 rows" in stage("qat", llama, None, tmp_path / "out", "--dry_run").stdout
    assert not (tmp_path / "out").exists()


def test_running_out_of_memory_names_the_flags_that_help(llama, text, tmp_path):
    result = stage(
        "qat", llama, text, tmp_path / "out", "--lora", "--lora_rank", 10**13, "--skip_memory_check", ok=False
    )
    assert_refused(result, "out of memory", "--gradient_checkpointing", "--per_device_train_batch_size")


@pytest.mark.parametrize("script", ["calibrate", "qat", "qad", "sparse_finetune", "export"])
def test_help_shows_the_commands_and_the_flags(script):
    shown = run(f"{script}.py", "--help").stdout
    assert f"python {script}.py" in shown and "--output_dir" in shown
    assert ("--temperature" in shown) == (script in ("qad", "sparse_finetune"))

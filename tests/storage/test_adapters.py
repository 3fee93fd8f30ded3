"""Adapters, as peft writes and reads them."""

import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from running import metrics
from stages import assert_refused, differing, plain_loss, stage
from transformers import AutoModelForCausalLM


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

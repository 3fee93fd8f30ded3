"""Checkpoints that were published packed, as inputs and as teachers."""

import json

import pytest
import shrunk
import tiny
import torch
from running import metrics, run
from safetensors.torch import load_file, save_file
from stages import assert_refused, export, plain_loss, stage, tensors
from transformers import AutoModelForCausalLM

NO_EVAL = ("--do_eval", "false")
GPT_OSS = ("--quant_cfg", "MXFP4_W", "--ignore", "self_attn")


def same_bytes(one, other):
    one, other = tensors(one), tensors(other)
    assert one.keys() == other.keys()
    return all(
        torch.equal(one[name].flatten().view(torch.uint8), other[name].flatten().view(torch.uint8)) for name in one
    )


@pytest.mark.parametrize("scheme", ["INT4_W", "INT3_W", "INT8_W", "MXFP4_W"])
def test_the_same_scheme_starts_from_the_published_codes(scheme, llama, text, tmp_path):
    stage("calibrate", llama, text, tmp_path / "first", "--quant_cfg", scheme, "--calib_algorithm", "gptq", *NO_EVAL)
    published = export(tmp_path / "first", tmp_path / "published")
    result = stage("calibrate", published, text, tmp_path / "second", "--quant_cfg", scheme, *NO_EVAL)
    assert "Published codes and scales are the start" in result.stdout
    assert same_bytes(export(tmp_path / "second", tmp_path / "again"), published)


def test_block_fp8_as_deepseek_stores_it_is_an_input_and_a_teacher(text, scored, scored_rows, tmp_path):
    model = tiny.make_model(tmp_path / "model", hidden_size=256, intermediate_size=256)
    plain, stored = (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16),
        load_file(model / "model.safetensors"),
    )
    for name in [name for name in stored if name.endswith("proj.weight")]:
        rows, columns = stored[name].shape
        scale = (1 + torch.rand(-(-rows // 128), -(-columns // 128))) * stored[name].float().abs().max() / 448
        spread = torch.kron(scale, torch.ones(128, 128))[:rows, :columns]
        stored |= {name: (stored[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
        plain.get_parameter(name).data = (stored[name].float() * spread).bfloat16()
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (model / "config.json").write_text(json.dumps(config))

    out, flags = tmp_path / "out", ("--quant_cfg", "INT4_W", "--max_steps", 1, "--eval_dataset", scored)
    stage("qad", model, text, out, *flags, "--own_text_share", 0)
    assert metrics(out)["original"]["loss"] == pytest.approx(plain_loss(plain, scored_rows), rel=1e-3)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())

    config["quantization_config"] = {"quant_method": "awq"}
    (model / "config.json").write_text(json.dumps(config))
    assert_refused(stage("qad", model, text, tmp_path / "other", *flags, ok=False), "awq", "unquantized model")


def test_gpt_oss_is_fine_tuned_and_stays_mxfp4(text, scored, scored_rows, tmp_path):
    model_class = shrunk.make_model(tmp_path / "model", "gpt_oss")
    stage("calibrate", tmp_path / "model", text, tmp_path / "first", *GPT_OSS, "--calib_algorithm", "gptq", *NO_EVAL)
    published = export(tmp_path / "first", tmp_path / "published", "--format", "mxfp4")
    assert tensors(published)["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (4, 256, 2, 16)

    out = tmp_path / "out"
    stage("qat", published, text, out, *GPT_OSS, "--max_steps", 2, "--eval_dataset", scored, ranks=2)
    figures = metrics(out)
    assert figures["start"]["loss"] == pytest.approx(figures["original"]["loss"], rel=1e-4)
    served = model_class.from_pretrained(export(out, tmp_path / "export", "--format", "mxfp4"))
    assert plain_loss(served, scored_rows) == pytest.approx(figures["final"]["loss"], rel=2e-3)


def test_the_mxfp4_format_is_refused_for_other_families(llama, tmp_path):
    result = run("export.py", "--model_name_or_path", llama, "--output_dir", tmp_path, "--format", "mxfp4", ok=False)
    assert_refused(result, "gpt_oss", "llama")

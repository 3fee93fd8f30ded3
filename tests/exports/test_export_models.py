"""The served model is the trained model: each scheme on one family, and each family on one scheme, on two ranks."""

import json
import random
import re
from contextlib import nullcontext

import pytest
import shrunk
import torch
from compressed_tensors.entrypoints.convert import ModelOptConverter, convert_checkpoint
from running import run
from safetensors.torch import load_file
from stages import assert_refused
from tiny import make_model, write_jsonl
from transformers import AutoModelForCausalLM

import common

ROWS = [[random.Random(row * 100 + at).randrange(3, 320) for at in range(48)] for row in range(16)]
FAMILIES = "mistral qwen2 qwen3 gemma2 gemma3_text phi3 granite cohere mixtral qwen3_moe".split()  # noqa: SIM905
MIXED = {
    "quant_cfg": [
        {"quantizer_name": "*weight_quantizer", "cfg": "INT4"},
        {"quantizer_name": "*self_attn*weight_quantizer", "cfg": "FP8"},
        {"quantizer_name": "*layers.0.self_attn.o_proj*", "enable": False},
        {"quantizer_name": "*lm_head.weight_quantizer", "cfg": "INT8"},
    ]
}


def make_stage(script, model, tmp_path, quant_cfg, *args, ranks=1):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row} for row in ROWS])
    if isinstance(quant_cfg, dict):
        (tmp_path / "rules.json").write_text(json.dumps(quant_cfg))
        quant_cfg = tmp_path / "rules.json"
    data = ["--dataset", rows, "--eval_dataset", rows, "--model_max_length", 48, "--calib_size", 4]
    rest = [
        "--quant_cfg",
        quant_cfg,
        "--calib_algorithm",
        "max",
        "--eval_answers",
        0,
        "--torch_compile",
        "false",
        *args,
    ]
    run(script, "--model_name_or_path", model, "--output_dir", tmp_path / "stage", *data, *rest, ranks=ranks)
    return tmp_path / "stage"


def train(model, tmp_path, quant_cfg, *args):
    steps = ["--max_steps", 2, "--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 1]
    ranks = 2 if json.loads((model / "config.json").read_text())["model_type"] in ("llama", "mixtral") else 1
    return make_stage("qat.py", model, tmp_path, quant_cfg, *steps, "--learning_rate", 1e-3, *args, ranks=ranks)


def export(stage, format="compressed-tensors"):
    folder = stage.parent / format
    return folder, run("export.py", "--model_name_or_path", stage, "--output_dir", folder, "--format", format).stderr


def loss_of(model):
    with torch.no_grad():
        logits = model(torch.tensor(ROWS)).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(ROWS)[:, 1:].flatten()).item()


def load(folder):
    """The model and its loss. A packed model is unpacked by its first forward."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model, loss_of(model)


def final_loss(stage):
    return json.loads((stage / "metrics.json").read_text())["final"]["loss"]


def trained_weights(stage):
    served = common.open_served(common.ModelFlags(model_name_or_path=str(stage)))
    weights = {name: item if torch.is_tensor(item) else item.values().to(served.dtype) for name, item in served.items()}
    return weights, served


def assert_holds_the_trained_weights(model, stage):
    weights, served = trained_weights(stage)
    loaded = model.state_dict()
    for name, expected in weights.items():
        layer = name.removesuffix(".weight")
        kind = served.layers[layer].kind if layer in served.layers else None
        if kind == "expert":  # in memory a block's experts are one tensor, with gate above up
            block, index, part = layer.replace("block_sparse_moe", "mlp").rsplit(".", 2)
            gate, up = loaded[f"{block}.gate_up_proj"][int(index)].chunk(2)
            down = loaded[f"{block}.down_proj"][int(index)]
            found = {"gate_proj": gate, "w1": gate, "up_proj": up, "w3": up}.get(part, down)
        else:
            found = loaded[name.replace("block_sparse_moe", "mlp")]
        transposed = kind == "conv1d" and served.layers[layer].weight
        assert found.dtype == served.dtype
        assert torch.equal(found.T if transposed else found, expected), name


def assert_is_the_trained_model(folder, stage, rounds_inputs=False):
    model, loss = load(folder)
    assert_holds_the_trained_weights(model, stage)
    assert loss == pytest.approx(final_loss(stage), rel=3e-3 if rounds_inputs else 3e-4)


def test_negative_scales_load_as_trained(llama, tmp_path):
    stage = train(llama, tmp_path, "INT4_W", "--calib_algorithm", "reconstruct")
    folder = export(stage)[0]
    assert (load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight_scale"] < 0).any()
    assert_is_the_trained_model(folder, stage)


@pytest.mark.parametrize(
    "quant_cfg",
    [
        "INT2_W",
        "INT3_W",
        "UINT4_W",
        "INT5_W",
        "UINT6_W",
        "INT4_W_INT8_A",
        "INT4_WEIGHT_INT8_ACTIVATIONS",
        "INT8_W_INT8_A",
        "FP8_DEFAULT",
        "FP8_W_FP8_A_FP8_KV",
        "FP8_BLOCK_W_FP8_BLOCK_A",
        "NVFP4_W_NVFP4_A",
        "MXFP4_W_MXFP4_A",
        "MXFP8_W_MXFP8_A",
    ],
)
def test_each_scheme_loads_as_it_was_trained(quant_cfg, llama, tmp_path):
    if "BLOCK" in quant_cfg:
        llama = make_model(tmp_path / "model", hidden_size=128, head_dim=32, intermediate_size=256)
    stage = train(llama, tmp_path, quant_cfg)
    folder, warnings = export(stage)
    assert "transformers" not in warnings
    assert ("no GPU kernel" in warnings) == (quant_cfg == "INT4_WEIGHT_INT8_ACTIVATIONS")
    assert_is_the_trained_model(folder, stage, rounds_inputs=not quant_cfg.endswith("_W"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_as_it_was_trained(family, tmp_path):
    stage = train(make_model(tmp_path / "model", family), tmp_path, "INT4_W")
    folder, warnings = export(stage)
    assert "warning" not in warnings
    assert_is_the_trained_model(folder, stage)


@pytest.mark.parametrize(("family", "quant_cfg"), [("gpt2", "INT4_W"), ("qwen3_moe", "NVFP4_W")])
def test_where_transformers_misreads_the_packed_form_export_asks_for_a_format(family, quant_cfg, tmp_path):
    stage = train(make_model(tmp_path / "model", family), tmp_path, quant_cfg)
    refused = run("export.py", "--model_name_or_path", stage, "--output_dir", tmp_path / "default", ok=False)
    assert_refused(refused, "--format compressed-tensors for vLLM", "--format bf16 for transformers")
    assert not (tmp_path / "default").exists()
    packed, warnings = export(stage)
    assert "transformers cannot load" in warnings
    assert "--format bf16" in warnings
    served = trained_weights(stage)[1]
    tensors = load_file(packed / "model.safetensors")
    assert {name for name, layer in served.layers.items() if layer.weight} == {
        name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")
    }
    assert_is_the_trained_model(export(stage, "bf16")[0], stage)
    with pytest.raises((AssertionError, RuntimeError)):  # once transformers reads these, the warning can go
        assert_holds_the_trained_weights(load(packed)[0], stage)


@pytest.mark.parametrize(
    ("family", "quant_cfg", "loads"),
    [
        ("mamba2", "INT4_W", False),
        ("mamba2", "FP8_W", True),
        ("gpt_bigcode", "INT4_W", False),
        ("olmo_hybrid", "INT4_W", False),
        ("qianfan_ocr", "INT4_W", False),
        ("molmo2", "INT4_W", True),
        ("ctrl", "INT4_W", False),
    ],
)
def test_the_default_export_is_refused_just_where_transformers_raises(family, quant_cfg, loads, tmp_path):
    model_class = shrunk.make_model(tmp_path / "model", family)
    stage = make_stage("calibrate.py", tmp_path / "model", tmp_path, quant_cfg, "--do_eval", "false")
    default = run("export.py", "--model_name_or_path", stage, "--output_dir", tmp_path / "default", ok=False)
    assert (default.returncode == 0) == loads, default.stderr
    with nullcontext() if loads else pytest.raises((AttributeError, RuntimeError, ValueError)):
        model_class.from_pretrained(export(stage)[0])(input_ids=torch.tensor(ROWS[:1]))


@pytest.mark.parametrize(
    ("quant_cfg", "of_experts"),
    [
        ("INT8_W", "weights INT8 in groups of 64"),
        ("INT4_W_INT8_A", "weights INT4 in groups of 64"),
        ("FP8_W", "weights FP8 per channel, activations FP8 per token"),
    ],
)
def test_experts_get_the_formats_that_vllm_runs_in_them(quant_cfg, of_experts, tmp_path):
    stage = make_stage("calibrate.py", make_model(tmp_path / "model", "qwen3_moe"), tmp_path, quant_cfg)
    folder, warnings = export(stage)
    assert "vLLM" not in warnings
    assert f"- 24 layers: {of_experts}\n" in (folder / "README.md").read_text()
    assert_is_the_trained_model(folder, stage, rounds_inputs=quant_cfg != "INT8_W")


@pytest.mark.parametrize(
    ("family", "quant_cfg", "args"),
    [
        ("mistral", MIXED, []),
        ("llama", "FP8_KV", []),
        ("llama", "UINT3_W", ["--bf16", "false", "--ignore", "down_proj"]),
        ("mixtral", "INT8_W", ["--ignore", "self_attn"]),
    ],
)
def test_mixed_and_partial_schemes_load_as_they_were_calibrated(family, quant_cfg, args, tmp_path):
    stage = make_stage("calibrate.py", make_model(tmp_path / "model", family), tmp_path, quant_cfg, *args)
    assert_is_the_trained_model(export(stage)[0], stage, rounds_inputs=quant_cfg == "FP8_KV")


@pytest.mark.parametrize(
    ("quant_cfg", "algorithm"),
    [
        ("FP8_DEFAULT", "FP8"),
        ("FP8_W_FP8_A_FP8_KV", "FP8_PER_CHANNEL_PER_TOKEN"),
        ("NVFP4_W_NVFP4_A", "NVFP4"),
        ("NVFP4_W", "W4A16_NVFP4"),
    ],
)
def test_an_independent_reader_finds_the_same_model_in_the_modelopt_layout(quant_cfg, algorithm, llama, tmp_path):
    stage = make_stage("calibrate.py", llama, tmp_path, quant_cfg, "--ignore", "layers.0.mlp")
    folder, warnings = export(stage, "modelopt")
    assert "transformers cannot load" in warnings
    described = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    assert described["quant_algo"] == algorithm
    assert described["kv_cache_quant_algo"] == ("FP8" if "KV" in quant_cfg else None)
    settings = json.loads((folder / "config.json").read_text())
    assert settings["rope_theta"] == settings["rope_parameters"]["rope_theta"]
    ignored = [f"model.layers.0.mlp.{part}_proj" for part in ("down", "gate", "up")]
    assert described["exclude_modules"] == ["lm_head", "model.embed_tokens", *ignored]

    convert_checkpoint(folder, tmp_path / "converted", ModelOptConverter.from_pretrained(folder), max_workers=1)

    converted = load_file(tmp_path / "converted/model.safetensors")
    converted = {re.sub(r"[kv]_proj\.([kv]_scale)", r"\1", name): tensor for name, tensor in converted.items()}
    expected = load_file(export(stage)[0] / "model.safetensors")
    assert converted.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(converted[name].float().flatten(), tensor.float().flatten()), name

"""Block-wise reconstruction, and the rows that calibration takes."""

import json

import numpy as np
import pytest
import tiny
import torch
from running import metrics
from safetensors.torch import load_file, save_file
from stages import assert_refused, differing, stage, start, tensors
from transformers import AutoModelForCausalLM

from common.calibration.block_runner import BlockRunner
from common.calibration.reconstruction import residual_gains
from common.data.batches import attention_sink_samples, batch_by_length
from common.system.device import device

ALIKE = ("--eval_size", 24, "--own_text_share", 0)  # so that both algorithms see the same text
ENOUGH = ("--calib_size", 800, *ALIKE)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ("INT3_W",)),
        ("gpt2", ("UINT4_W",)),
        ("granite", ("INT4_W_INT8_A",)),
        ("gpt_neox", ("INT4_W",)),
        ("opt", ("INT4_W",)),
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


@pytest.mark.parametrize(("rows", "algorithm"), [(255, "gptq"), (256, "reconstruct")])
def test_reconstruction_is_the_default_where_there_is_text_enough(rows, algorithm, llama, much_text, tmp_path):
    result = stage(
        "qad", llama, much_text, tmp_path / "out", "--quant_cfg", "INT4_W", "--calib_size", rows, "--dry_run"
    )
    assert f"calibrated by {algorithm}" in result.stdout


def test_the_demo_has_text_enough_to_reconstruct(llama, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--model_max_length", 128, "--calib_size", 128, "--dry_run")
    assert "calibrated by reconstruct" in stage("qat", llama, None, tmp_path / "out", *flags).stdout


@pytest.mark.parametrize(
    ("family", "gain"), [("llama", 1), ("granite", 0.5), ("cohere", 1), ("gemma2", 0), ("gemma3_text", 0)]
)
def test_the_layers_that_add_to_the_stream_are_found_with_their_factor(family, gain, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(tmp_path, family)).to(device()).requires_grad_(False)
    runner = BlockRunner(model, [torch.arange(24).view(2, 12)])
    layers = {
        name: runner.blocks[0].get_submodule(name) for name in ("self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
    }
    expected = {"self_attn.o_proj": gain, "mlp.down_proj": gain}
    assert residual_gains(runner, layers) == pytest.approx(expected, abs=0.01)


def test_a_later_block_makes_up_for_an_earlier_one(much_text, tmp_path):
    """No layer of the first block is fitted here, and INT8 loses next to nothing in the second."""
    model, rules = tiny.make_model(tmp_path / "model"), tmp_path / "rules.yaml"
    bits = {"*layers.0.mlp.up_proj.weight_quantizer": 3, "*layers.1.*weight_quantizer": 8}
    listed = [{"quantizer_name": name, "cfg": {"num_bits": width, "axis": 0}} for name, width in bits.items()]
    rules.write_text(json.dumps({"quant_cfg": listed}))
    for name in ("gptq", "reconstruct"):
        stage("calibrate", model, much_text, tmp_path / name, "--quant_cfg", rules, "--calib_algorithm", name, *ENOUGH)
    assert metrics(tmp_path / "reconstruct")["final"]["kl"] < 0.85 * metrics(tmp_path / "gptq")["final"]["kl"]


@pytest.mark.parametrize(("scheme", "is_signed", "share"), [("INT4_W", True, 0.8), ("INT8_W_INT8_A", False, 0.1)])
def test_outliers_cost_less_and_only_weights_alone_get_negative_scales(scheme, is_signed, share, much_text, tmp_path):
    """These outliers leave the model's function as it was."""
    file = tiny.make_model(tmp_path / "model") / "model.safetensors"
    stored = load_file(file)
    for block in ("model.layers.0", "model.layers.1"):
        stored[f"{block}.input_layernorm.weight"][5] *= 64
        stored[f"{block}.mlp.up_proj.weight"][5] *= 256
        stored[f"{block}.mlp.down_proj.weight"][:, 5] /= 256
        for letter in "qkv":
            stored[f"{block}.self_attn.{letter}_proj.weight"][:, 5] /= 64
    save_file(stored, file, {"format": "pt"})
    flags = ("--quant_cfg", scheme, "--calib_size", 64, *ALIKE, "--calib_algorithm")
    for name in ("gptq", "reconstruct"):
        stage("calibrate", file.parent, much_text, tmp_path / name, *flags, name)
        scales = [scale for key, scale in tensors(tmp_path / name).items() if key.endswith(".scale")]
        assert {bool((scale < 0).any()) for scale in scales} == {is_signed and name == "reconstruct"}
    assert metrics(tmp_path / "reconstruct")["final"]["kl"] < share * metrics(tmp_path / "gptq")["final"]["kl"]


def test_a_single_short_row_does_no_harm(llama, much_text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--calib_size", 1, *ALIKE)
    for name in ("gptq", "reconstruct"):
        stage("calibrate", llama, much_text, tmp_path / name, *flags, "--calib_algorithm", name, ranks=2)
    assert metrics(tmp_path / "reconstruct")["final"]["kl"] < 1.1 * metrics(tmp_path / "gptq")["final"]["kl"]


@pytest.mark.parametrize("layer", ["self_attn.o_proj", "mlp.up_proj"])
def test_a_weight_that_is_not_finite_is_named(layer, text, tmp_path):
    file = tiny.make_model(tmp_path / "model") / "model.safetensors"
    stored = load_file(file)
    stored[f"model.layers.1.{layer}.weight"][0, 0] = torch.nan
    save_file(stored, file, {"format": "pt"})
    flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", "reconstruct")
    result = stage("calibrate", file.parent, text, tmp_path / "out", *flags, ranks=2, ok=False)
    assert_refused(result, f"model.layers.1.{layer}", "not finite")


@pytest.mark.parametrize("seed", range(5))
def test_every_row_is_in_one_batch_and_openings_begin_as_texts_do(seed):
    rng = np.random.RandomState(seed)
    rows = [rng.randint(5, 99, size) for size in rng.choice([3, 40, 41, 700], rng.randint(2, 900))]
    prefix = [1] * (seed % 2)
    extra = attention_sink_samples(rows, prefix, seed)
    assert all(row[:-1].tolist() == prefix and row[-1] >= 5 for row in extra)
    assert sum(map(len, extra)) == pytest.approx(sum(map(len, rows)) / 16, abs=2)

    batches = batch_by_length(rows + extra, 256)
    assert batches[0].numel() <= max(256, *map(len, rows))
    assert sorted(row for batch in batches for row in batch.tolist()) == sorted(row.tolist() for row in rows + extra)


def test_a_shared_expert_is_fitted_as_any_mlp(much_text, tmp_path):
    """INT8 rounding keeps a weight's sign. Making up for the INT2 attention before it does not."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = tiny.make_model(tmp_path / "model", "qwen2_moe", shared_expert_intermediate_size=128, **sizes)
    rules = [{"quantizer_name": "*weight_quantizer", "cfg": "INT8"}]
    rules += [{"quantizer_name": "*self_attn*weight_quantizer", "cfg": "INT2"}]
    flags = ("--quant_cfg", json.dumps({"quant_cfg": rules}), "--calib_algorithm", "reconstruct")
    stage("calibrate", model, much_text, tmp_path / "out", *flags, *ALIKE)
    name = "model.layers.1.mlp.shared_expert.down_proj.weight"
    assert (tensors(model)[name] * tensors(tmp_path / "out")[name] < 0).float().mean() > 0.005

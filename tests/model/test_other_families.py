"""Families that no line of the source names. Layers are found by what they are, so these should just work."""

import json

import pytest
import shrunk
import tiny
import torch
from running import metrics
from stages import assert_refused, export, plain_loss, stage, tensors

FAMILIES = [
    "gptj",
    "bloom",
    "qwen2_moe",
    "afmoe",  # gives attention its mask by name
    "gemma3",  # a wrapper that is the only class
    "mistral3",  # a wrapper with no class for its text alone
    "molmo2",  # a wrapper that insists, in training, on being told where the pictures are
    "qwen3_5",  # a wrapper with one
    "gemma4_text",  # later blocks read earlier blocks' keys and values
]
FUSED_EXPERTS = {
    "gpt_oss": {},  # transposed, interleaved, with biases
    "llama4": {},  # multiplied by the model itself
    "granitemoe": {},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
}
UNUSUAL = [
    *("ergo", "qwen3_vl_moe", "ernie4_5_vl_moe"),  # matrices lie on disk transposed, or joined to others
    "gemma3n_text",  # has projections of four columns
    "ctrl",  # has them in an nn.Sequential
    "kosmos-2.5",  # does not count positions from zero
]
TWO_STEPS = ("--quant_cfg", "INT4_W", "--group_size", 32, "--max_steps", 2, "--own_text_share", 0)


def assert_all_is_quantized(family, out):
    """Gemma 4 has one projection outside its blocks, which is left alone and still counts."""
    assert metrics(out)["quantized"] == (pytest.approx(0.99, abs=0.005) if family == "gemma4_text" else 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_and_exports_as_trained(family, text, scored, scored_rows, tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    model_class = shrunk.make_model(model, family)
    result = stage("qad", model, text, out, *TWO_STEPS, "--eval_dataset", scored)
    assert_all_is_quantized(family, out)
    served, report = model_class.from_pretrained(export(out, tmp_path / "export"), output_loading_info=True)
    assert not report["missing_keys"]
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=2e-3)

    towers = {name: tensor for name, tensor in tensors(model).items() if "vis" in name or "projector" in name}
    assert (
        bool(towers) == (family in ("gemma3", "mistral3", "molmo2", "qwen3_5")) == ("Passed through" in result.stdout)
    )
    for written in (tensors(out), tensors(tmp_path / "export")):
        assert all(torch.equal(written[name], towers[name]) for name in towers)


@pytest.mark.parametrize("family", FUSED_EXPERTS)
def test_fused_experts_are_trained_and_packed_one_by_one(family, text, scored, scored_rows, tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    model_class = shrunk.make_model(model, family, **FUSED_EXPERTS[family])
    result = stage("qad", model, text, out, *TWO_STEPS, "--eval_dataset", scored)
    assert_all_is_quantized(family, out)
    assert "--format compressed-tensors" in result.stdout
    served = model_class.from_pretrained(export(out, tmp_path / "plain", "--format", "bf16"))
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=2e-3)

    # The packed expert, unpacked by hand, must compute what the model's own module does with that expert.
    packed = tensors(export(out, tmp_path / "packed", "--format", "compressed-tensors"))
    prefix = min(name for name in packed if name.endswith("experts.2.up_proj.weight_packed")).rpartition("up_proj")[0]
    own_name, experts = next((name, part) for name, part in served.named_modules() if name.endswith(".experts"))
    assert own_name.partition("layers.")[2] in prefix

    def project(name, x):
        words, scale = packed[f"{prefix}{name}.weight_packed"], packed[f"{prefix}{name}.weight_scale"]
        codes = ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1) - 8
        return x @ (codes * scale.float().repeat_interleave(32, 1)).T + packed.get(f"{prefix}{name}.bias", 0)

    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    gate, up = project("gate_proj", x), project("up_proj", x)
    if family == "gpt_oss":
        inner = (up.clamp(-7, 7) + 1) * gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7))
    else:
        inner = experts.act_fn(gate) * up
    if family == "llama4":
        own = experts.float()(x.repeat(4, 1)).view(4, 4, -1)[2]
    else:
        own = experts.float()(x, torch.full((4, 1), 2), torch.ones(4, 1))
    assert (project("down_proj", inner) - own).norm() < 0.01 * own.norm()
    assert "transformers cannot load this family's experts" in (tmp_path / "packed" / "README.md").read_text()


@pytest.mark.parametrize("family", UNUSUAL)
def test_an_unusual_structure_computes_what_it_did(family, text, scored, scored_rows, tmp_path):
    model_class, out = shrunk.make_model(tmp_path / "model", family), tmp_path / "out"
    flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", "reconstruct", "--own_text_share", 0)
    stage("calibrate", tmp_path / "model", text, out, *flags, "--eval_dataset", scored)
    export(out, tmp_path / "packed", "--format", "compressed-tensors")
    original = model_class.from_pretrained(tmp_path / "model")
    assert plain_loss(original, scored_rows) == pytest.approx(metrics(out)["original"]["loss"], rel=1e-3)
    served = model_class.from_pretrained(export(out, tmp_path / "plain", "--format", "bf16"))
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=2e-3)


@pytest.mark.parametrize(("family", "layer"), [("deepseek_v32", "weights_proj"), ("ergo", "o_proj")])
def test_a_model_that_casts_to_a_weights_dtype_is_served_as_trained(family, layer, text, scored, scored_rows, tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    model_class = shrunk.make_model(model, family)
    flags = (*TWO_STEPS, "--group_size", 16, "--eval_dataset", scored)
    stage("qad", model, text, out, *flags)
    served = model_class.from_pretrained(export(out, tmp_path / "plain", "--format", "bf16"))
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=2e-3)

    qlora = ("--lora", "--compress")
    assert_refused(stage("qad", model, text, tmp_path / "packed", *flags, *qlora, ok=False), "dtype", "--ignore")
    assert not list(tmp_path.glob("packed/start/*"))
    assert_refused(stage("qad", out, text, tmp_path / "later", "--max_steps", 1, *qlora, ok=False), "dtype")
    stage("qad", model, text, tmp_path / "ignored", *flags, *qlora, "--ignore", layer)
    assert metrics(tmp_path / "ignored")["final"]["kl"] < 2 * metrics(out)["start"]["kl"]


def test_a_model_whose_blocks_share_weights_is_refused_at_the_start(text, tmp_path):
    shrunk.make_model(tmp_path / "model", "zamba", layers_block_type=["hybrid", "mamba"] * 2)
    result = stage("calibrate", tmp_path / "model", text, tmp_path / "out", "--quant_cfg", "INT4_W", ok=False)
    assert_refused(result, "one weight in several layers")


@pytest.mark.parametrize("family", ["paligemma", "cpmant"])  # the second puts tokens of its own before each row
def test_a_model_that_looks_ahead_is_refused_at_the_start(family, text, tmp_path):
    shrunk.make_model(tmp_path / "model", family)
    result = stage("calibrate", tmp_path / "model", text, tmp_path / "out", "--quant_cfg", "INT4_W", ok=False)
    assert_refused(result, "sees later ones")


def test_a_dry_run_says_which_formats_can_hold_the_result(llama, text, tmp_path):
    result = stage("calibrate", llama, text, tmp_path / "out", "--quant_cfg", "INT3_W", "--dry_run")
    assert "as --format compressed-tensors, mlx, bf16." in result.stdout
    assert "--format gguf cannot hold" in result.stdout
    assert "vLLM (compressed-tensors), mlx-lm (mlx)." in result.stdout and "engine" not in result.stderr


def test_a_run_warns_about_engines_only_if_none_can_serve_it(llama, text, tmp_path):
    for scheme, warns in (("INT4_WEIGHT_INT8_ACTIVATIONS", False), ("FP8_W_INT8_A", True)):
        said = stage("calibrate", llama, text, tmp_path / "out", "--quant_cfg", scheme, "--dry_run")
        assert ("no engine can serve" in said.stderr) == ("vLLM" in said.stderr) == warns


def test_a_mixed_scheme_names_the_matrices_that_engines_fuse(llama, text, tmp_path):
    rules = {"*weight_quantizer": {"num_bits": 4}, "*layers.0.*weight_quantizer": {"num_bits": 8}}
    scheme = json.dumps({"quant_cfg": rules, "algorithm": "max"})
    stage("calibrate", llama, text, tmp_path / "out", "--quant_cfg", scheme, "--do_eval", "false")
    config = json.loads((export(tmp_path / "out", tmp_path / "export") / "config.json").read_text())
    targets = [group["targets"] for group in config["quantization_config"]["config_groups"].values()]
    assert targets[-1] == ["Linear"]
    assert sum(name.endswith(("self_attn.qkv_proj", "mlp.gate_up_proj")) for name in targets[0]) == 2


@pytest.mark.parametrize("flags", [("--quant_cfg", "INT4_W", "--calib_algorithm", "max"), ("--sparsity", "2:4")])
def test_large_weights_that_no_quantizer_reaches_stop_the_run_unless_they_are_ignored(flags, text, tmp_path):
    model = tiny.make_model(tmp_path / "model", "jetmoe", kv_channels=16, num_local_experts=4, num_experts_per_tok=2)
    refused = stage("calibrate", model, text, tmp_path / "out", *flags, ok=False)
    assert_refused(refused, "cannot be compressed", "mlp.input_linear")
    assert not (tmp_path / "out").exists()
    advised = refused.stderr.rpartition("--ignore")[2].split()
    stage("calibrate", model, text, tmp_path / "out", *flags, "--ignore", *advised)
    assert 0 < metrics(tmp_path / "out")["quantized"] + metrics(tmp_path / "out")["sparsity"] < 0.1

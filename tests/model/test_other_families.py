"""Families that no line of the source names. Layers are found by what they are, so these should just work."""

import pytest
import tiny
from running import metrics, run
from stages import assert_refused, export, plain_loss, stage
from transformers import AutoConfig, AutoModelForCausalLM

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SETTINGS = {
    "gptj": {"rotary_dim": 8},
    "bloom": {},
    "qwen2_moe": {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 64},
    "gpt_oss": {**EXPERTS, "num_local_experts": 4, "sliding_window": 16},
}


def make_multimodal(folder):
    sizes = {"intermediate_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | {"vocab_size": tiny.VOCABULARY, "num_key_value_heads": 2, "head_dim": 16}
    vision = sizes | {"image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", [*SETTINGS, "gemma3"])
def test_it_trains_and_exports_as_trained(family, text, scored, scored_rows, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    model = tiny.make_model(folder, family, **SETTINGS[family]) if family in SETTINGS else make_multimodal(folder)
    result = stage("qad", model, text, out, "--quant_cfg", "INT4_W", "--max_steps", 2, "--eval_dataset", scored)
    assert metrics(out)["quantized"] == 1
    assert ("left alone (outside the blocks): model.vision_tower" in result.stdout) == (family == "gemma3")
    options = ()
    if family == "gpt_oss":
        refused = run("export.py", "--model_name_or_path", out, "--output_dir", tmp_path / "export", ok=False)
        assert_refused(refused, "one tensor", "--format bf16")
        options = ("--format", "bf16")
    served = AutoModelForCausalLM.from_pretrained(export(out, tmp_path / "export", *options))
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=1e-3)

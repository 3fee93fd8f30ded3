"""What a run does not compress reaches the stage, its checkpoints and the export as it came."""

import json
import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from stages import assert_refused, export, stage, tensors
from transformers import AutoModelForCausalLM

ROUND = ("--quant_cfg", "INT8_W", "--calib_algorithm", "max", "--do_eval", "false")
PREDICTOR = {"mtp.fc.weight": torch.arange(64.0 * 128).view(64, 128) / 7, "mtp.steps": torch.tensor([3])}


def with_tensors(model, folder, more):
    shutil.copytree(model, folder)
    save_file(load_file(folder / "model.safetensors") | more, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_tensors_that_no_class_builds_pass_through_checkpoints_too(llama, text, tmp_path):
    model, out = with_tensors(llama, tmp_path / "model", PREDICTOR), tmp_path / "out"
    result = stage("qat", model, text, out, *ROUND, "--max_steps", 2, "--save_steps", 1)
    assert "Passed through unchanged" in result.stdout
    shutil.rmtree(model)
    exports = export(out, tmp_path / "packed"), export(out / "checkpoint-1", tmp_path / "plain", "--format", "bf16")
    for written in map(tensors, (out, *exports)):
        for name, tensor in PREDICTOR.items():
            assert written[name].dtype == tensor.dtype
            assert torch.equal(written[name], tensor)
    assert "mtp.fc" in json.loads((exports[0] / "config.json").read_text())["quantization_config"]["ignore"]


def test_files_are_copied_and_what_stays_behind_is_named(llama, text, tmp_path):
    model, out = shutil.copytree(llama, tmp_path / "model"), tmp_path / "out"
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5e5, "for_an_engine": [1, 2]}  # as transformers 4 saves it
    (model / "config.json").write_text(json.dumps(config))
    for name in ("preprocessor_config.json", "LICENSE", "notes.txt"):
        (model / name).write_text("{ }")
    result = stage("calibrate", model, text, out, *ROUND)
    assert "do not describe the model: notes.txt." in result.stdout
    for folder in (out, export(out, tmp_path / "export")):
        for name in ("preprocessor_config.json", "LICENSE", "tokenizer.json", "tokenizer_config.json"):
            assert (folder / name).read_bytes() == (model / name).read_bytes()
        written = json.loads((folder / "config.json").read_text())
        assert (written["rope_theta"], written["for_an_engine"]) == (5e5, [1, 2])
        assert "rope_parameters" not in written
        assert not (folder / "notes.txt").exists()


def test_a_head_of_its_own_is_kept_though_the_config_says_tied(text, tmp_path):
    tied = tiny.make_model(tmp_path / "tied", tie_word_embeddings=True)
    head = load_file(tied / "model.safetensors")["model.embed_tokens.weight"].flip(0).bfloat16()
    stage("calibrate", with_tensors(tied, tmp_path / "model", {"lm_head.weight": head}), text, tmp_path / "out", *ROUND)
    served = AutoModelForCausalLM.from_pretrained(export(tmp_path / "out", tmp_path / "export"))
    assert not served.config.tie_word_embeddings
    assert torch.equal(served.lm_head.weight, head)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base_is_refused(start, llama, text, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=start)).save_pretrained(tmp_path / "a")
    assert_refused(stage("calibrate", tmp_path / "a", text, tmp_path / "out", *ROUND, ok=False), start)


def test_an_adapter_beside_a_config_is_applied_and_beside_weights_refused(llama, text, tmp_path):
    base, folder = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), tmp_path / "adapter"
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(folder)
    shutil.copy(llama / "config.json", folder)
    stage("calibrate", folder, text, tmp_path / "out", *ROUND)
    name = "model.layers.0.self_attn.q_proj.weight"
    merged = adapted.merge_and_unload().get_parameter(name)
    assert (tensors(tmp_path / "out")[name] - merged).norm() < 0.01 * merged.norm()
    shutil.copy(llama / "model.safetensors", folder)
    assert_refused(stage("calibrate", folder, text, tmp_path / "other", *ROUND, ok=False), "adapter_config.json")

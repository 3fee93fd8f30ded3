"""MLX exports, run by mlx-lm."""

import json
import subprocess
import sys

import pytest
import torch
from running import run
from stages import assert_refused, export, stage
from tiny import make_model
from transformers import AutoModelForCausalLM

IDS = list(range(5, 45))
# In a process of its own, as a user would run it.
SCORE = f"""
import json, sys
import mlx.core as mx
from mlx_lm import load
model, _ = load(sys.argv[1])
layer = model.model.layers[1].self_attn.v_proj
scales, biases = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
values = mx.dequantize(layer.weight, scales, biases, layer.group_size, layer.bits)
model.set_dtype(mx.float32)
print(json.dumps([values.tolist(), model(mx.array([{IDS}]))[0].tolist()]))
"""
MIXED = {"*weight_quantizer": "INT3", "*mlp*weight_quantizer": "UINT6", "*embed_tokens.weight_quantizer": "INT8"}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ("INT4_W", "--embedding_format", "INT5", "--calib_algorithm", "reconstruct")),
        ("llama", (json.dumps({"quant_cfg": MIXED, "tied": True}),)),
        ("qwen3", ("Q4_1",)),
        ("mixtral", ("INT2_W", "--group_size", 32, "--embedding_format", "INT8")),
    ],
)
def test_mlx_has_the_trained_values_and_predicts_alike(family, flags, text, tmp_path):
    model, out = make_model(tmp_path / "model", family), tmp_path / "out"
    stage("calibrate", model, text, out, "--do_eval", "false", "--own_text_share", 0, "--quant_cfg", *flags)
    command = [sys.executable, "-c", SCORE, export(out, tmp_path / "mlx", "--format", "mlx")]
    said = subprocess.run(command, capture_output=True, text=True)
    assert said.returncode == 0, said.stderr
    values, logits = map(torch.tensor, json.loads(said.stdout.splitlines()[-1]))
    served = AutoModelForCausalLM.from_pretrained(export(out, tmp_path / "plain", "--format", "bf16"))
    assert torch.equal(values.bfloat16(), served.model.layers[1].self_attn.v_proj.weight)
    ours = served.float()(torch.tensor([IDS])).logits[0]
    assert (ours - logits).norm(dim=-1).median() < 0.02 * ours.norm(dim=-1).median()


def test_what_mlx_cannot_hold_is_refused(llama, text, tmp_path):
    stage("calibrate", llama, text, tmp_path / "out", "--quant_cfg", "NVFP4_W", "--calib_algorithm", "max")
    flags = ("--model_name_or_path", tmp_path / "out", "--output_dir", tmp_path / "mlx", "--format", "mlx")
    assert_refused(run("export.py", *flags, ok=False), "NVFP4", "INT4_W")

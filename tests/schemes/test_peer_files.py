"""ModelOpt's and llm-compressor's files, in the forms that they publish and save."""

import pytest
import torch
from stages import stage, tensors

from common.quant.formats import Spec
from common.schemes.modifiers import settings_from
from common.schemes.recipes import read_recipe
from common.schemes.rules import parse_quant_cfg
from common.system.errors import UserError, did_you_mean

RECIPE = """
imports:
  all_off: configs/ptq/units/base_disable_all
  cache: configs/ptq/units/kv_fp8_cast
  weights: parts/weights
metadata: {description: For a test.}
quantize:
  quant_cfg:
    - $import: all_off
    - $import: weights
    - {quantizer_name: "*block_sparse_moe*weight_quantizer", cfg: {num_bits: 8}}
    - $import: cache
"""
WEIGHTS = """
imports: {number: configs/numerics/fp8}
---
- quantizer_name: "*weight_quantizer"
  cfg: {$import: number, axis: 0}
"""
SAVED = """
default_stage:
  default_modifiers:
    AWQModifier:
      requires_calibration_data: true
      offload_device: !!python/object/apply:llmcompressor.sentinel.Sentinel [not_provided, sentinel.py]
      duo_scaling: both
    QuantizationModifier:
      bypass_divisibility_checks: false
      config_groups:
        g:
          targets: [Linear]
          weights: {num_bits: 8, type: float, group_size: 32, scale_dtype: torch.uint8, observer: memoryless_minmax}
"""


@pytest.fixture
def recipe(tmp_path):
    for name, text in (("general/recipe.yaml", RECIPE), ("parts/weights.yaml", WEIGHTS)):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    return tmp_path / "general/recipe.yaml"


def test_a_modelopt_recipe_with_imports(recipe, llama, text, tmp_path):
    said = stage("calibrate", llama, text, tmp_path / "out", "--quant_cfg", recipe, "--do_eval", "false").stdout
    assert "calibrated by max" in said
    assert f"14 layers: weights {Spec('FP8', 'channel')}" in said
    assert "'*block_sparse_moe*weight_quantizer' matches nothing" in said
    assert torch.equal(tensors(tmp_path / "out")["model.layers.1.self_attn.kv_scales"].float(), torch.ones(2))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("parts/weights", "parts/gone", "imports parts/gone"),
        ("parts/weights", "general/recipe", "circle"),
        ("$import: cache", "$import: other", "not among its imports"),
        ("*block_sparse_moe*weight_quantizer", "*softmax_quantizer", "has no softmax_quantizer"),
        ("metadata:", "auto_quantize:", "--target_size"),
    ],
)
def test_what_we_lack_is_named(old, new, words, recipe):
    recipe.write_text(RECIPE.replace(old, new))
    with pytest.raises(UserError, match=words):
        parse_quant_cfg(str(recipe), None)


def test_a_recipe_as_llm_compressor_saves_it():
    [found] = read_recipe(SAVED, [], None)
    assert settings_from(found.content, found.where, None).flags["calib_algorithm"] == "awq"


def test_w8a16_has_groups(llama, text, tmp_path):
    recipe = "a_stage: {a_modifiers: {QuantizationModifier: {scheme: W8A16}}}"
    said = stage("sparse_finetune", llama, text, tmp_path, "--recipe", recipe, "--dry_run").stdout
    assert "weights INT8 in groups of 64" in said


def test_only_a_name_that_is_really_close_is_suggested():
    assert not did_you_mean("QuIPModifier", ["GPTQModifier", "SmoothQuantModifier"])
    assert "GPTQModifier" in did_you_mean("GTPQModifier", ["GPTQModifier", "SmoothQuantModifier"])

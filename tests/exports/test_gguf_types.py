"""llama.cpp's own types as schemes: their bytes, what their names mean, and the embedding that stays tied."""

import json
import re

import gguf
import pytest
import shrunk
import torch
from running import metrics, run
from stages import assert_refused, export, plain_loss, stage, tensors
from test_gguf import calibrate, llama_cpp, log_probabilities_in_llama_cpp
from tiny import make_model
from transformers import AutoModelForCausalLM

from common.exports.coded_model import CodedMatrix
from common.exports.gguf_blocks import blocks
from common.flags.settings import Settings
from common.quant.formats import FORMATS
from common.quant.packing import bits_per_weight, from_fields, to_fields
from common.quant.quantizers import fake_quantize_weight, weight_codes
from common.quant.scale_search import find_scales, find_signed_scales
from common.schemes.gguf_mixes import MIXES, MixFacts, formats_of_mix
from common.schemes.presets import WEIGHT_FORMATS
from common.storage.hub import Access
from common.storage.model_folder import open_model

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.04}


@pytest.mark.parametrize("size", [1e-6, 0.02, 30])
@pytest.mark.parametrize("name", [name for name, grid in FORMATS.items() if grid.in_gguf])
def test_the_packed_bytes_are_the_trained_values(name, size):
    spec, generator = WEIGHT_FORMATS[name], torch.Generator().manual_seed(0)
    weight = (torch.randn(8, 512, generator=generator) * torch.rand(8, 512, generator=generator) * size).bfloat16()
    weight[0], weight[1], weight[2, :40], weight[3, 7] = 0, weight[1].abs(), 0, 100 * size
    for importance in (None, torch.rand(512, generator=generator)):
        scale, offset, _ = (find_signed_scales if spec.symmetric else find_scales)(weight, spec, importance)
        assert all(torch.equal(each, each.bfloat16().float()) for each in (scale, offset) if each is not None)
        codes = weight_codes(weight, spec, scale, offset)
        assert torch.equal(from_fields(to_fields(codes, spec), spec), codes)
        data = blocks(CodedMatrix(spec, codes, scale, offset, None, None, None), spec)
        assert data.numel() * 8 == bits_per_weight(spec, weight.shape) * weight.numel()
        values = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name]))
        assert torch.equal(values, fake_quantize_weight(weight.float(), spec, scale, offset))
        if size > 1e-6:
            assert (values - weight)[4:].norm() < 2.2 * 2.0**-spec.grid.bits * weight[4:].float().norm() + 0.01 * size


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", WIDE | {"num_hidden_layers": 17, "num_key_value_heads": 1, "intermediate_size": 96}),
        ("qwen3", WIDE | {"num_hidden_layers": 17, "tie_word_embeddings": False}),
        ("llama", {"num_hidden_layers": 9, "intermediate_size": 256}),
        ("mixtral", WIDE | {"num_local_experts": 8}),
        ("gpt2", {"hidden_size": 256, "num_hidden_layers": 5}),
    ],
)
def test_a_name_gives_each_tensor_the_type_that_llama_quantize_does(family, settings, tmp_path):
    folder = make_model(tmp_path / "model", family, **settings)
    plain, model = (
        export(folder, tmp_path / "plain", "--format", "gguf"),
        open_model(str(folder), Settings().picked(Access)),
    )
    config = model.config
    queries = config.num_attention_heads // (config.num_key_value_heads if family != "gpt2" else 4)
    facts = MixFacts(model.layer_infos, model.layout.is_tied, config.num_hidden_layers, queries)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["LLAMA" if family == "mixtral" else family.upper()], 17)
    for mix in MIXES:
        said = llama_cpp("llama-quantize", "--dry-run", plain / "model.gguf", mix, stream="stderr")
        theirs = {n: kind.upper() for n, kind in re.findall(r"(\S+)\.weight +- \[.*-> .*\((i?q\w+)\)", said)}
        ours = {}
        for layer, spec in formats_of_mix(mix, facts).items():
            found = re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj", layer)
            targets = (
                [f"blk.{found[1]}.ffn_{part}_exps" for part in found[2].split("_")]
                if found
                else [names.get_name(layer)]
            )
            ours |= dict.fromkeys(targets, spec.format)
        if facts.is_tied:
            del ours["output"]
        assert ours == theirs, mix


@pytest.mark.parametrize(("mix", "ranks"), [("Q4_K_M", 2), ("Q2_K", 1), ("IQ4_XS", 1)])
def test_a_name_is_trained_and_served_by_llama_cpp(mix, ranks, text, scored, scored_rows, tmp_path):
    model, out = make_model(tmp_path / "model", **WIDE), tmp_path / "out"
    flags = ("--quant_cfg", mix, "--max_steps", 3, "--eval_dataset", scored, "--own_text_share", 0)
    result = stage("qad", model, text, out, *flags, "--calib_algorithm", "reconstruct", ranks=ranks)
    path = export(out, tmp_path / "export") / "model.gguf"
    assert float(re.search(r"will take (\S+)KB", result.stdout)[1]) * 1000 == pytest.approx(path.stat().st_size, abs=10)
    served = AutoModelForCausalLM.from_pretrained(export(out, tmp_path / "plain", "--format", "bf16"))
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=1e-3)

    reader = gguf.GGUFReader(path)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{mix}"]
    assert "output.weight" not in stored
    table = stored["token_embd.weight"]
    assert table.tensor_type.name == "Q6_K"
    assert torch.equal(
        torch.from_numpy(gguf.dequantize(table.data, table.tensor_type)).bfloat16(), served.lm_head.weight
    )
    ids, theirs = log_probabilities_in_llama_cpp(path, tmp_path)
    ours = served.float()(torch.tensor([ids])).logits[0, len(ids) // 2 : -1].log_softmax(-1)
    assert (ours - theirs).abs().mean(-1).median() < 0.02
    refused = run(
        "export.py",
        "--model_name_or_path",
        out,
        "--output_dir",
        tmp_path / "x",
        "--format",
        "compressed-tensors",
        ok=False,
    )
    assert_refused(refused, "--format gguf")


@pytest.mark.parametrize("more", [(), ("--lora", "--compress")])
def test_a_quantized_embedding_stays_tied_and_is_stored_once(more, llama, text, scored, scored_rows, tmp_path):
    out, flags = tmp_path / "out", ("--quant_cfg", "INT8_W", "--embedding_format", "INT4", "--eval_dataset", scored)
    result = stage("qat", llama, text, out, *flags, "--max_steps", 4, "--learning_rate", 1e-2, *more, ranks=2)
    assert "untied" not in result.stdout
    assert not [name for name in tensors(out) if name.startswith("lm_head")]
    served = AutoModelForCausalLM.from_pretrained(export(out, tmp_path / "export", "--format", "bf16"))
    assert served.lm_head.weight is served.model.embed_tokens.weight
    assert max(len(row.unique()) for row in served.lm_head.weight) <= 16
    assert plain_loss(served, scored_rows) == pytest.approx(metrics(out)["final"]["loss"], rel=3e-3)


def test_a_rule_for_the_embedding_unties_unless_it_says_tied(llama, text, tmp_path):
    rules = {"quant_cfg": {"*weight_quantizer": "INT4", "*embed_tokens.weight_quantizer": "INT8"}}
    said = [
        stage("calibrate", llama, text, tmp_path / "out", "--quant_cfg", json.dumps(rules | more), "--dry_run").stdout
        for more in ({}, {"tied": True})
    ]
    assert ["are untied" in each for each in said] == [True, False]
    untied, tied = (float(re.search(r"will take (\S+)KB", each)[1]) for each in said)
    assert untied - tied == pytest.approx(331 * 64 * 2 / 1000, abs=1)


def test_a_format_without_a_zero_is_not_pruned(llama, text, tmp_path):
    result = stage("calibrate", llama, text, tmp_path / "out", "--quant_cfg", "IQ4_NL", "--sparsity", "2:4", ok=False)
    assert_refused(result, "no code for zero")


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e3, "original_max_position_embeddings": 512}
LONG_ROPE |= {"partial_rotary_factor": 0.75, "short_factor": [1.0, 1, 1, 2, 3, 4], "long_factor": [9.0] * 6}
LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
LINEAR_ATTENTION |= {"rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "idefics3", "qwen2_5_vl", "qwen3_vl_moe"])
def test_llama_cpp_runs_the_text_part_of_a_family(family, text, tmp_path):
    model_class = shrunk.make_model(tmp_path / "model", family)
    out = calibrate(tmp_path / "model", text, tmp_path / "out", "--quant_cfg", "Q5_0")
    ids, theirs = log_probabilities_in_llama_cpp(export(out, tmp_path / "export") / "model.gguf", tmp_path)
    served = model_class.from_pretrained(export(out, tmp_path / "plain", "--format", "bf16"), dtype=torch.float32)
    ours = served(input_ids=torch.tensor([ids])).logits[0, len(ids) // 2 : -1].log_softmax(-1)
    assert (ours - theirs).abs().mean(-1).median() < 0.02 * ours.std()

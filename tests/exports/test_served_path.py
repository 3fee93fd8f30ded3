"""From a conversation to the end of its answer, in each engine. No model here has its family's default settings."""

import json

import engines
import pytest
import shrunk
import torch
from running import run
from stages import assert_refused, export, stage
from test_gguf import GEMMA3_ROPE, LLAMA3_ROPE, YARN
from test_gguf_types import LINEAR_ATTENTION, LONG_ROPE
from tiny import write_jsonl
from transformers import AutoTokenizer

LOW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
USUAL = LOW_ROPE | {"rms_norm_eps": 1e-2, "tie_word_embeddings": True}
GEMMA = {"rms_norm_eps": 1e-2, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 0.5}
LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False}
FAMILIES = {
    "llama": USUAL | {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": USUAL | {"sliding_window": None},
    "mixtral": USUAL | {"tie_word_embeddings": False},
    "qwen2": USUAL | {"rope_parameters": YARN, "max_position_embeddings": 256},
    "qwen3": USUAL,
    "qwen3_moe": USUAL | {"norm_topk_prob": True},
    "qwen3_5_text": LINEAR_ATTENTION | {"rms_norm_eps": 1e-2},
    "qwen3_5_moe_text": LINEAR_ATTENTION | {"rms_norm_eps": 1e-2},
    "gemma2": LOW_ROPE
    | GEMMA
    | {"final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gemma3_text": GEMMA | {"rope_parameters": GEMMA3_ROPE, "query_pre_attn_scalar": 4},
    "gpt2": {"layer_norm_epsilon": 1e-2},
    "gpt_oss": {"rms_norm_eps": 1e-2, "sliding_window": 8},
    "granite": USUAL | GRANITE,
    "lfm2": LOW_ROPE | LFM2 | {"norm_eps": 1e-2},
    "phi3": USUAL | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 2048},
    "smollm3": USUAL | {"no_rope_layers": [1, 1, 1, 0]},
}
# In its own code for these two, Ollama's window is one token wider, which shows in so narrow a window.
SIX_BLOCKS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
FOR_OLLAMA = {"gemma3_text": SIX_BLOCKS | {"sliding_window": 128}, "gpt_oss": {"sliding_window": 128}}
SPLITTING = {"qwen3": "qwen2", "qwen3_moe": "qwen2", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35"}
SPLITTING |= {"gpt_oss": "gpt-4o", "lfm2": "llama-bpe"}
REFUSED_BY_MLX = {"gemma2": "sliding_window=8", "phi3": "longrope"}
REFUSED_BY_MLX |= {family: f"a {family} model" for family in ("gpt2", "gpt_oss", "qwen3_5_text", "qwen3_5_moe_text")}


def make_model(folder, family, tokenizer, **changes):
    settings = FAMILIES[family] | {
        "vocab_size": len(tokenizer),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    model = shrunk.build(family, shrunk.small_settings(family) | settings | changes)
    with torch.no_grad():  # sharper attention, so that positions and masks matter
        for name, parameter in model.named_parameters():
            parameter *= 3 if name.endswith(("q_proj.weight", "k_proj.weight", "qkv_proj.weight")) else 1
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tokenizer_for(family):
    return engines.text_tokenizer(SPLITTING.get(family, "gpt-2"))


@pytest.fixture(scope="module")
def stage_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    rows = write_jsonl(folder / "rows.jsonl", [{"input_ids": list(range(5, 40))}] * 2)

    def made(family, **changes):
        out = folder / "-".join([family, *changes])
        if not out.exists():
            model = make_model(out.with_name(f"{out.name}-model"), family, tokenizer_for(family), **changes)
            flags = ("--quant_cfg", "INT8_W", "--group_size", 32, "--calib_algorithm", "max", "--do_eval", "false")
            stage("calibrate", model, rows, out, *flags)
        return out

    return made


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with engines.ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_serves_the_stage(family, stage_of, tmp_path):
    flags = ("--format", "bf16") if family in ("gpt2", "gpt_oss") else ()
    replies = list(engines.in_transformers(export(stage_of(family), tmp_path, *flags)))
    engines.assert_serves_as_trained(stage_of(family), replies)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_serves_the_stage(family, stage_of, tmp_path):
    replies = list(engines.in_llama_cpp(export(stage_of(family), tmp_path, "--format", "gguf")))
    engines.assert_serves_as_trained(stage_of(family), replies)


@pytest.mark.parametrize("family", FAMILIES)
def test_ollama_serves_the_stage(family, stage_of, ollama, tmp_path):
    source = stage_of(family, **FOR_OLLAMA.get(family, {}))
    folder = export(source, tmp_path, "--format", "gguf")
    engines.assert_serves_as_trained(
        source, list(engines.in_ollama(folder, ollama, AutoTokenizer.from_pretrained(source)))
    )


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [("gemma3_text", {}, "every sixth block"), ("qwen3", {"rope_parameters": YARN}, "YaRN's attention factor")],
)
def test_ollama_is_not_offered_what_its_own_code_would_misread(family, changes, why, stage_of, tmp_path):
    said = run(
        "export.py", "--model_name_or_path", stage_of(family, **changes), "--output_dir", tmp_path, "--format", "gguf"
    )
    assert why in said.stderr
    assert "ollama create" not in said.stdout + (tmp_path / "README.md").read_text()
    assert not (tmp_path / "Modelfile").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_mlx_serves_the_stage_or_export_refuses(family, stage_of, tmp_path):
    flags = ("--model_name_or_path", stage_of(family), "--output_dir", tmp_path, "--format", "mlx")
    if family in REFUSED_BY_MLX:
        return assert_refused(run("export.py", *flags, ok=False), REFUSED_BY_MLX[family])
    run("export.py", *flags)
    engines.assert_serves_as_trained(stage_of(family), engines.in_mlx(tmp_path))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 1e4}}),
        ("config.json", {"rms_norm_eps": 1e-6}),
        ("generation_config.json", {"eos_token_id": 2}),
    ],
)
def test_the_comparison_notices_a_misread_setting(file, change, stage_of, tmp_path):
    path = export(stage_of("llama"), tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(AssertionError):
        engines.assert_serves_as_trained(stage_of("llama"), list(engines.in_transformers(tmp_path)))


def test_a_model_without_a_template_is_served_in_the_one_that_it_learned(ollama, tmp_path):
    tokenizer = engines.text_tokenizer(template=None)
    model = make_model(tmp_path / "model", "llama", tokenizer)
    chats = [[{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]] * 8
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    flags = ("--quant_cfg", "INT8_W", "--max_steps", 2, "--save_steps", 1, "--do_eval", "false")
    trained = stage("qat", model, rows, tmp_path / "stage", *flags).stdout

    assert (
        "<|bos|>User: the cat\n\nAssistant:⟦ sat<|over|>⟧"
        in stage("qat", model, rows, tmp_path / "x", "--dry_run").stdout
    )
    for source in ("stage", "stage/checkpoint-1"):
        folder = export(tmp_path / source, tmp_path / "export", "--overwrite_output_dir")
        served = type(tokenizer).from_pretrained(folder)
        prompt = served.apply_chat_template(chats[0][:1], add_generation_prompt=True, tokenize=False)
        assert prompt == "<|bos|>User: the cat\n\nAssistant:"
    folder = export(tmp_path / "stage", tmp_path / "gguf", "--format", "gguf")
    assert ollama.prompt(ollama.create(folder), chats[0][:1]) == "User: the cat\n\nAssistant:"
    assert "no chat template" in trained
    assert "finished" in stage("qat", model, rows, tmp_path / "stage", *flags).stdout  # the same rows, by the saved one

    stage("calibrate", model, rows, tmp_path / "calibrated", "--quant_cfg", "INT8_W", "--do_eval", "false")
    assert not (tmp_path / "calibrated/chat_template.jinja").exists()

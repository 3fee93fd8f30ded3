"""Write a full-size model of zeros that takes no disk, with a byte tokenizer, and rows of random tokens in data/.

python make_model.py 8b out/8b
python make_model.py 30b out/30b-2 --layers 2
"""

import argparse
import json
import math
import random
from pathlib import Path

from shim.sparse_files import write_sparse

_LLAMA = dict(
    model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=128256, num_key_value_heads=8, rms_norm_eps=1e-5,
    max_position_embeddings=131072, rope_theta=5e5,
    rope_scaling=dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
                      original_max_position_embeddings=8192),
)  # fmt: skip
MODELS = {  # Llama-3.1-8B, Llama-3.3-70B and Qwen3-30B-A3B
    "8b": _LLAMA | dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32),
    "70b": _LLAMA | dict(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64),
    "30b": dict(
        model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], vocab_size=151936, hidden_size=2048,
        intermediate_size=6144, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
        num_hidden_layers=48, num_attention_heads=32, num_key_value_heads=4, rms_norm_eps=1e-6, rope_theta=1e6,
        max_position_embeddings=40960, router_aux_loss_coef=0.001,
    ),
}  # fmt: skip
MODELS["1b"] = _LLAMA | dict(  # Llama-3.2-1B
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32, head_dim=64,
    tie_word_embeddings=True,
)  # fmt: skip
SHARED = dict(
    head_dim=128, hidden_act="silu", dtype="bfloat16", tie_word_embeddings=False, bos_token_id=None, eos_token_id=0
)


def block_shapes(config):
    """As the published checkpoints name them."""
    width, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = dict(q_proj=(queries, width), k_proj=(keys, width), v_proj=(keys, width), o_proj=(width, queries))
    shapes, mlps, inner = (
        dict(input_layernorm=(width,), post_attention_layernorm=(width,)),
        ["mlp"],
        config["intermediate_size"],
    )
    if experts := config.get("num_experts"):
        attention |= dict(q_norm=(head,), k_norm=(head,))
        shapes["mlp.gate"] = (experts, width)
        mlps, inner = [f"mlp.experts.{index}" for index in range(experts)], config["moe_intermediate_size"]
    for mlp in mlps:
        shapes |= {
            f"{mlp}.gate_proj": (inner, width),
            f"{mlp}.up_proj": (inner, width),
            f"{mlp}.down_proj": (width, inner),
        }
    return shapes | {f"self_attn.{name}": shape for name, shape in attention.items()}


def write_weights(folder, config):
    table = config["vocab_size"], config["hidden_size"]
    parts = [{"model.embed_tokens": table}, {"model.norm": table[1:]}]
    if not config["tie_word_embeddings"]:
        parts.append({"lm_head": table})
    for index in range(config["num_hidden_layers"]):
        parts.append({f"model.layers.{index}.{name}": shape for name, shape in block_shapes(config).items()})
    files, total = {}, 0
    for number, part in enumerate(parts, start=1):
        file = f"model-{number:05}-of-{len(parts):05}.safetensors"
        entries = {f"{name}.weight": ("BF16", shape, 2 * math.prod(shape)) for name, shape in part.items()}
        write_sparse(folder / file, entries)
        files, total = files | dict.fromkeys(entries, file), total + sum(size for *_, size in entries.values())
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": files})
    )
    return total // 2


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<eos>"])
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--rows", type=int, default=640)
    parser.add_argument("--row_length", type=int, default=2048)
    flags = parser.parse_args()
    if flags.folder.exists():
        parser.error(f"{flags.folder} exists")
    config = SHARED | MODELS[flags.model] | ({"num_hidden_layers": flags.layers} if flags.layers else {})
    (flags.folder / "data").mkdir(parents=True)
    (flags.folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(flags.folder)
    draw = random.Random(0).choices
    rows = (json.dumps({"input_ids": draw(range(1, 257), k=flags.row_length)}) + "\n" for _ in range(flags.rows))
    (flags.folder / "data/rows.jsonl").write_text("".join(rows))
    print(f"{flags.folder}: {write_weights(flags.folder, config) / 1e9:.2f}B parameters, and data/rows.jsonl")


if __name__ == "__main__":
    main()

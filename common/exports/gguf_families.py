"""What llama.cpp wants to be told of each family, and how its version of the model differs from transformers'."""

import math
import re
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH as Arch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..system.errors import UserError
from .older_keys import OF_EVERY_ROPE, OF_MULTIMODAL_ROPE, period_of_full_attention

ARCHITECTURES = {  # by the text decoder's model_type. On text alone, a Qwen that sees pictures is the plain one
    **dict.fromkeys(("llama", "mistral", "mixtral"), Arch.LLAMA),
    **dict.fromkeys(("qwen2", "qwen2_vl_text", "qwen2_5_vl_text"), Arch.QWEN2),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), Arch.QWEN3),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text"), Arch.QWEN3MOE),
    **{"qwen3_5_text": Arch.QWEN35, "qwen3_5_moe_text": Arch.QWEN35MOE},
    **{"gemma2": Arch.GEMMA2, "gemma3_text": Arch.GEMMA3, "gpt2": Arch.GPT2, "gpt_oss": Arch.GPT_OSS},
    **{"granite": Arch.GRANITE, "lfm2": Arch.LFM2, "phi3": Arch.PHI3, "smollm3": Arch.SMOLLM3},
}
_GEMMAS, _QWEN35S = (Arch.GEMMA2, Arch.GEMMA3), (Arch.QWEN35, Arch.QWEN35MOE)
_ROTATING_NEIGHBOURS = (Arch.LLAMA, Arch.GRANITE, Arch.SMOLLM3)


def refuse(what: str, fix: str = "") -> UserError:
    return UserError(f"--format gguf cannot hold {what}. {fix}".rstrip())


def context_length(config: Any) -> int:
    window = (
        None
        if ARCHITECTURES[config.model_type] in (*_GEMMAS, Arch.GPT_OSS)
        else getattr(config, "sliding_window", None)
    )
    return min(window or config.max_position_embeddings, config.max_position_embeddings)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def gemma_query_factor(config: Any) -> float:
    """Return our attention scale divided by llama.cpp's, which knows Gemma's 27B models by their depth."""
    is_27b = config.num_hidden_layers == (46 if config.model_type == "gemma2" else 62)
    assumed = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    return math.sqrt(assumed / config.query_pre_attn_scalar)


def _assumed(config: Any, arch: Arch) -> dict[str, Any]:
    """Return the settings that llama.cpp has no key for.

    With other values, it would load the file and compute something else.
    """
    if arch == Arch.GPT2:
        return {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    assumed: dict[str, Any] = {"hidden_activation": "gelu_pytorch_tanh"} if arch in _GEMMAS else {"hidden_act": "silu"}
    assumed |= {} if config.model_type in ("llama", "gpt_oss") else {"attention_bias": False}
    if arch == Arch.GEMMA2:
        scalar = round(config.query_pre_attn_scalar * gemma_query_factor(config) ** 2)
        assumed |= {"tie_word_embeddings": True, "query_pre_attn_scalar": scalar}
    blocks = range(config.num_hidden_layers)
    its_own: dict[Arch, dict[str, Any]] = {
        Arch.QWEN3MOE: {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1},
        Arch.GEMMA3: {"use_bidirectional_attention": False, "attn_logit_softcapping": None},
        Arch.SMOLLM3: {"no_rope_layers": [int(index % 4 != 3) for index in blocks]},
        Arch.GPT_OSS: {"layer_types": [("sliding_attention", "full_attention")[index % 2] for index in blocks]},
        Arch.LFM2: {"conv_bias": False},
    }
    return assumed | its_own.get(arch, {})


def add_settings(writer: gguf.GGUFWriter, config: Any, shapes: dict[str, tuple[int, ...]]) -> None:
    """Write the architecture's keys, and refuse settings that llama.cpp would get wrong.

    `shapes` are of the file's tensors, by llama.cpp's names, and of one expert where there are several.
    """
    arch = ARCHITECTURES[config.model_type]
    for key, value in _assumed(config, arch).items():
        if (getattr(config, key, value) or None) != (value or None):  # configs spell "off" in several ways
            raise refuse(
                f"a {config.model_type} model with {key}={getattr(config, key)!r}; llama.cpp assumes {value!r}"
            )

    def inner_width(tensor: str) -> int | None:
        return next((shape[-1] for name, shape in shapes.items() if name.endswith(f".{tensor}.weight")), None)

    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(inner_width("ffn_down") or inner_width("ffn_down_exps") or 0)
    writer.add_head_count(config.num_attention_heads)
    if arch == Arch.GPT2:
        return writer.add_layer_norm_eps(config.layer_norm_epsilon)
    kv_heads = config.num_key_value_heads
    if arch == Arch.LFM2:  # a block without heads is a convolution
        kv_heads = [kv_heads * (kind != "conv") for kind in config.layer_types]
        writer.add_shortconv_l_cache(config.conv_L_cache)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.norm_eps if arch == Arch.LFM2 else config.rms_norm_eps)
    if width := inner_width("ffn_down_exps"):
        writer.add_expert_count(
            next(shape[0] for name, shape in shapes.items() if name.endswith("ffn_gate_inp.weight"))
        )
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(width)
    if width := inner_width("ffn_down_shexp"):
        writer.add_expert_shared_feed_forward_length(width)
    if arch in _GEMMAS:
        add_gemma_settings(writer, config)
    elif arch in _QWEN35S:
        add_qwen35_settings(writer, config)
    elif arch == Arch.GPT_OSS:
        writer.add_sliding_window(config.sliding_window)
    elif arch == Arch.GRANITE:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    return add_rope_settings(writer, config, arch)


def add_rope_settings(writer: gguf.GGUFWriter, config: Any, arch: Arch) -> None:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(rotated_size(config))
    usual = {"beta_fast": 32, "beta_slow": 1} | ({"truncate": False} if arch == Arch.GPT_OSS else {})
    kind, options = rope["rope_type"], {key for key, value in rope.items() if usual.get(key) != value}
    options -= OF_EVERY_ROPE | OF_MULTIMODAL_ROPE
    if kind in ("linear", "yarn") and options <= {"factor", "original_max_position_embeddings"}:
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif (kind, arch) == ("longrope", Arch.PHI3):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config, "cpu")[1])
    elif kind != "default" and (kind, config.model_type) != ("llama3", "llama"):
        raise refuse(f"the rope scaling {rope}")


def rotated_size(config: Any) -> int:
    return int(head_size(config) * config.rope_parameters.get("partial_rotary_factor", 1))


def _period_of_full_attention(config: Any) -> int:
    if not (period := period_of_full_attention(config)):
        raise refuse(f"layer_types that do not repeat ({config.layer_types})")
    return period


def add_qwen35_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_full_attention_interval(_period_of_full_attention(config))
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)
    writer.add_rope_dimension_sections([*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0])


def add_gemma_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    period = _period_of_full_attention(config)
    if period > 1 or config.model_type == "gemma2":
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(period)
    if local := config.rope_parameters.get("sliding_attention"):
        if local["rope_type"] != "default":
            raise refuse(f"rope scaling in sliding layers ({local})")
        writer.add_rope_freq_base_swa(local["rope_theta"])
        writer.add_float32(f"{writer.arch}.rope.local.freq_base", local["rope_theta"])  # Ollama's name for it
    if config.model_type == "gemma2":  # llama.cpp always caps Gemma 2; a cap this far away changes nothing
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or 1e6)
        writer.add_final_logit_softcapping(config.final_logit_softcapping or 1e6)
    elif config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """Return the divisors by which Llama 3 and Phi slow their low rotary frequencies, as llama.cpp's tensors."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{reach}.weight": torch.tensor(rope[f"{reach}_factor"]) for reach in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return {}
    exponents = torch.arange(0, head_size(config), 2) / head_size(config)
    return {"rope_freqs.weight": rope["rope_theta"] ** -exponents / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]}


def name_to_look_up(name: str) -> str:
    """Return a tensor's name as the gguf library's table has it, without a wrapper's prefix."""
    name = re.sub(r"^(model\.)?(language_model|text_model)\.(model\.)?", "model.", name)
    return (
        name.replace("model.lm_head", "lm_head").replace(".dt_bias", ".dt_proj.bias").replace(".sinks", ".sinks.weight")
    )


def rearrange(config: Any, name: str, rows: Tensor) -> Tensor:
    """Return a tensor, or its rows of blocks, as llama.cpp's version of the model uses it."""
    arch = ARCHITECTURES[config.model_type]
    if arch in _ROTATING_NEIGHBOURS and re.search(r"\.[qk]_proj\.", name):
        # transformers rotates row j of a head with row j + half.
        return rows.unflatten(0, (-1, 2, head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
    if arch in _GEMMAS and name.endswith("norm.weight"):
        return (rows + 1) * (gemma_query_factor(config) if name.endswith("q_norm.weight") else 1)
    if arch in _QWEN35S and ".linear_attn." in name:
        return _in_linear_attention(config, name, rows)
    return rows + 1 if arch in _QWEN35S and name.endswith("norm.weight") else rows


def _in_linear_attention(config: Any, name: str, rows: Tensor) -> Tensor:
    """Reorder the value heads of linear attention.

    transformers keeps the value heads of one key head together, and llama.cpp goes round the key heads.
    """
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def in_rounds(part: Tensor) -> Tensor:
        return part.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    if ".norm." in name:
        return rows
    if ".out_proj." in name:
        return in_rounds(rows.T).T if keys != values else rows
    start = 2 * keys * config.linear_key_head_dim if re.search("in_proj_qkv|conv1d", name) else 0
    rows = torch.cat([rows[:start], in_rounds(rows[start:])])
    return -rows.exp() if name.endswith("A_log") else rows

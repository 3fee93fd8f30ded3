"""A tiny model of any architecture in transformers: its default config, with each size made small by its name."""

import re
from functools import cache

import tiny
import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto as auto

LAYERS = 4
SIZES = {  # the first pattern that fits a whole key
    r".*vocab_size.*|vocab_size_base": tiny.VOCABULARY,
    r"(num|n)_(kv_shared|nextn_predict|mtp|dense)_layers|first_k_dense_replace|moe_layer_start_index": 1,
    r".*(num|n)_.*layers?|(de|en)coder_layers|depth|layers|num_blocks": LAYERS,
    r"index_topk": 16,
    r".*(experts_per_tok(en)?|top_?k(_experts)?|moe_k|selected_experts)": 2,
    r"(n|num)_(expert_)?(shared_experts?|groups?)|topk_group|mamba_n_groups|(moe_)?num_shared_experts": 1,
    r".*(num|n)_.*experts?": 4,
    r"mamba_d_head": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r".*heads?(_kv)?|num_query_groups": 4,
    r"qk_head_dim|attention_head_dim": 32,
    r"attention_hidden_size": 128,
    r".*(head_dim|head_size|headdim|d_head|kv_channels|d_kv|d_state|state_size|chunk_size)": 16,
    r"rotary_dim": 8,
    r".*_rank|.*_per_layer_input": 32,
    r".*(intermediate|ffn|inner|mlp|d_ff|dff|d_ssm|expert_hidden).*(size|dim|mlp)": 128,
    r"n_inner|d_inner|d_ff|dim_ff|dff|mamba_d_ssm": 128,
    r".*hidden_(size|dim)|d_model|n_embd|.*_dim|dim|.*_width|width|.*(embed(ding)?|latent)_size": 64,
}
# Defaults of None with which some models cannot be built.
UNSET = r"head_dim|num_key_value_heads|n_(shared|routed)_experts|num_experts_per_tok"
SETTINGS = {  # where sizes depend on each other, or a default is missing
    "mamba2": {"num_heads": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mistral4": {"head_dim": 32},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
}
WIDTHS = (16, 32, 64, 128)
HALF = ("num_key_value_heads", "num_kv_heads", "kv_n_heads", "num_query_groups")


@cache
def decoder_only():
    """Each model type that has a decoder-only language model, and the class that it is published as."""
    names = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    names |= auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return {kind: name for kind, name in sorted(names.items()) if not _has_text_encoder(kind)}


def _has_text_encoder(kind):
    is_masked = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_masked or getattr(transformers.CONFIG_MAPPING[kind], "is_encoder_decoder", False) is True


def shrink(settings, has_pictures=False, wider=1):
    has_pictures |= "vision_config" in settings
    depths = {value for key, value in settings.items() if _size(key, value) == LAYERS and re.search("layer|depth", key)}
    small = {}
    for key, value in settings.items():
        if key == "per_layer_config":
            continue
        if value is None and re.fullmatch(UNSET, key):
            value = _size(key, 2, wider)
        elif isinstance(value, dict) and not re.search("2(id|label)|rope|_dict", key):
            value = shrink(value, has_pictures, wider)
        elif isinstance(value, list) and value and len(value) in depths:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            value = [_size(key, kinds[index % len(kinds)], wider) for index in range(LAYERS)]
        elif isinstance(value, list) and re.search("layer|index|indices|block", key) and _are_numbers(value):
            value = sorted({each % LAYERS if each >= 0 else each for each in value})[:2]
        elif re.search("token_(id|index)s?$", key):
            value = _token(key, value, len(small))
        elif key in HALF and value:
            value = 4 if value in (settings.get("num_attention_heads"), settings.get("n_heads")) else 2
        else:
            value = [_size(key, each, wider) for each in value] if isinstance(value, list) else _size(key, value, wider)
        small[key] = value
    if "num_kv_shared_layers" in small:
        small["num_kv_shared_layers"] = 2
    for rope in (small.get("rope_parameters"), small.get("rope_scaling")):
        if rope and ("mrope_section" in rope or (has_pictures and rope.get("rope_type") == "default")):
            pairs = int(8 * wider * rope.get("partial_rotary_factor", 1))
            rope["mrope_section"] = [pairs * 3 // 8, pairs * 3 // 8, pairs - pairs * 3 // 8 * 2]
    return small


def _are_numbers(values):
    return all(type(each) is int for each in values)


def _size(key, value, wider=1):
    sizes = (size * (wider if size in WIDTHS else 1) for pattern, size in SIZES.items() if re.fullmatch(pattern, key))
    return next(sizes, value) if type(value) is int and value > 1 else value


def _token(key, value, number):
    """Tokens that stand for pictures and sound get ids that the tokenizer never gives."""
    if not isinstance(value, int | list):
        return value
    token = {"pad": 0, "bos": 1, "eos": 2}.get(key[:3], 320 + number % 11)
    return [token] if isinstance(value, list) else token


def make_model(folder, kind, wider=1, **settings):
    """Saves it, with a tokenizer, and returns its class."""
    model = build(kind, small_settings(kind, wider) | settings)
    model.bfloat16().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return type(model)


def small_settings(kind, wider=1):
    return shrink(AutoConfig.for_model(kind).to_dict(), wider=wider) | SETTINGS.get(kind, {})


def build(kind, settings):
    model_class = getattr(transformers, decoder_only()[kind])
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    with torch.device("meta"):
        if (count := model_class._from_config(config).num_parameters()) > 2e8:
            raise ValueError(f"It still has {count} parameters.")
    torch.manual_seed(0)
    model = model_class._from_config(config)
    with torch.no_grad():  # norms of all ones, and blocks that add next to nothing, would hide mistakes
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.nan_to_num_(0, 0, 0).add_(0.05 * torch.randn_like(parameter))
    return model

"""Gives each tensor the type that llama-quantize gives it for a name such as Q4_K_M, without an importance matrix.

The tests compare this with the program itself.

A tensor whose width is no multiple of 256 gets a simpler type. So does Qwen3.5's `linear_attn.out_proj` where there are
more value heads than key heads: llama.cpp reads its columns in another order, which would cut blocks of 256.
"""

import re
from typing import Any, NamedTuple

from ..quant.formats import Spec
from ..quant.plan import LayerInfo
from .presets import WEIGHT_FORMATS

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
MIXES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L"),
    *("Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", *_ALIASES),
)
# These types stand in where a width is no multiple of 256.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_ROLES = {
    "value": r"v_proj|qkv_proj|c_attn|query_key_value|kv_b_proj|in_proj_qkv",
    "key": r"k_proj",
    "attention output": r"o_proj|(self_attn|attn|attention)\.(out_proj|c_proj|dense)",
    "down": r"down_proj|mlp\.c_proj|w2|fc2|dense_4h_to_h",
}


class MixFacts(NamedTuple):
    """Holds what llama-quantize looks at in a model when it chooses types."""

    layer_infos: dict[str, LayerInfo]
    is_tied: bool
    blocks: int
    queries_per_key: int


def with_llama_cpp_widths(layer_infos: dict[str, LayerInfo], config: Any) -> dict[str, LayerInfo]:
    """Return the layers, each with the width that a GGUF block has to divide.

    That is the whole width, except in Qwen3.5's linear attention. If it has more value heads than key heads, llama.cpp
    reorders the value heads, so no block may straddle two of them.
    """
    if getattr(config, "linear_num_value_heads", 0) == getattr(config, "linear_num_key_heads", 0):
        return layer_infos
    reordered = {
        name: info._replace(shape=(info.shape[0], config.linear_value_head_dim))
        for name, info in layer_infos.items()
        if name.endswith("linear_attn.out_proj")
    }
    return layer_infos | reordered


def formats_of_mix(name: str, model: MixFacts) -> dict[str, Spec]:
    """Return each layer's format. A layer whose width 32 does not divide has none, as llama-quantize leaves it too."""
    mix = _ALIASES.get(name, name)
    usual = re.sub(r"_[SML]$", "", mix)
    layer_infos = {layer: info for layer, info in model.layer_infos.items() if info.kind != "router"}
    roles = {layer: _role_of(layer) for layer in layer_infos}
    value_layers = [layer for layer in layer_infos if roles[layer] == "value"]
    has_8_experts = any(info.kind == "expert" and info.shape[0] == 8 for info in layer_infos.values())
    formats: dict[str, Spec] = {}
    for layer, info in layer_infos.items():
        chosen: str | None = None
        if info.kind == "head" or (info.kind == "embedding" and model.is_tied):
            chosen = "Q8_0" if usual == "Q8_0" or info.shape[-1] % WEIGHT_FORMATS[usual].width_multiple else "Q6_K"
        elif has_8_experts and roles[layer] in ("value", "key"):
            chosen = "Q8_0"
        elif roles[layer] == "value":
            chosen = _for_values(mix, value_layers.index(layer), len(value_layers), model) or usual
            is_70b = model.blocks == 80 and model.queries_per_key > 1
            if is_70b and chosen in ("Q3_K", "Q4_K"):
                chosen = "Q5_K"
        elif roles[layer] == "attention output":
            chosen = _for_attention_output(mix, has_8_experts)
        elif roles[layer] == "down":
            block = int(re.findall(r"\.(\d+)\.", layer)[0])
            chosen = _for_down(mix, block, model.blocks)
        chosen = chosen or usual
        for spec in (WEIGHT_FORMATS[chosen], WEIGHT_FORMATS[_FALLBACKS.get(chosen, chosen)]):
            if info.shape[-1] % spec.width_multiple == 0:
                formats[layer] = spec
                break
    return formats


def _role_of(layer: str) -> str | None:
    for role, endings in _ROLES.items():
        if re.search(rf"\.({endings})$", layer):
            return role
    return None


def _gets_more_bits(index: int, count: int) -> bool:
    """Say whether a layer is in the first or the last eighth of the model, or is every third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _for_values(mix: str, index: int, count: int, model: MixFacts) -> str | None:
    has_few_kv_heads = model.queries_per_key >= 4
    return {
        "Q2_K": "Q4_K" if has_few_kv_heads else "Q3_K",
        "Q2_K_S": "Q4_K" if has_few_kv_heads else None,
        "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if has_few_kv_heads else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more_bits(index, count) else None),
    }.get(mix)


def _for_attention_output(mix: str, has_8_experts: bool) -> str | None:
    if has_8_experts:
        return "Q5_K" if mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS") else None
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix)


def _for_down(mix: str, block: int, blocks: int) -> str | None:
    is_early = block < blocks // 8
    return {
        "Q2_K": "Q3_K",
        "Q2_K_S": "Q4_K" if is_early else None,
        "Q3_K_M": "Q5_K" if block < blocks // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        **dict.fromkeys(("IQ4_NL", "IQ4_XS", "Q4_K_S"), "Q5_K" if is_early else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more_bits(block, blocks) else None),
    }.get(mix)

"""What a name such as Q4_K_M means to llama-quantize, without an importance matrix: a type for each tensor.

The tests compare this with the program itself.
"""

import re
from typing import Any, NamedTuple

from ..quant.formats import Spec
from ..quant.plan import Site
from .presets import WEIGHT_FORMATS

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
MIXES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L"),
    *("Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", *_ALIASES),
)
# Where a width is no multiple of 256.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_ROLES = {
    "value": r"v_proj|qkv_proj|c_attn|query_key_value|kv_b_proj|in_proj_qkv",
    "key": r"k_proj",
    "attention output": r"o_proj|(self_attn|attn|attention)\.(out_proj|c_proj|dense)",
    "down": r"down_proj|mlp\.c_proj|w2|fc2|dense_4h_to_h",
}


class MixFacts(NamedTuple):
    sites: dict[str, Site]
    is_tied: bool
    blocks: int
    queries_per_key: int


def as_llama_cpp_cuts(sites: dict[str, Site], config: Any) -> dict[str, Site]:
    """Each layer with the width of the runs of columns that stay together, which no block may straddle.

    llama.cpp takes the value heads of Qwen3.5's linear attention in another order, where there are more than key heads.
    """
    if getattr(config, "linear_num_value_heads", 0) == getattr(config, "linear_num_key_heads", 0):
        return sites
    moved = {name: site for name, site in sites.items() if name.endswith("linear_attn.out_proj")}
    return sites | {n: site._replace(shape=(site.shape[0], config.linear_value_head_dim)) for n, site in moved.items()}


def formats_of_mix(name: str, model: MixFacts) -> dict[str, Spec]:
    """A layer whose width not even 32 divides is left out, as llama-quantize leaves it in 16 bits."""
    mix, sites = _ALIASES.get(name, name), {n: site for n, site in model.sites.items() if site.kind != "router"}
    roles = {n: next((r for r, ends in _ROLES.items() if re.search(rf"\.({ends})$", n)), None) for n in sites}
    values = {layer: place for place, layer in enumerate(n for n in sites if roles[n] == "value")}
    has_8_experts = any(site.kind == "expert" and site.shape[0] == 8 for site in sites.values())
    usual, formats = re.sub(r"_[SML]$", "", mix), dict[str, Spec]()
    for layer, site in sites.items():
        if site.kind == "head" or (site.kind == "embedding" and model.is_tied):
            chosen: str | None = "Q8_0" if usual == "Q8_0" or site.shape[-1] % WEIGHT_FORMATS[usual].span else "Q6_K"
        elif has_8_experts and roles[layer] in ("value", "key"):
            chosen = "Q8_0"
        elif roles[layer] == "value":
            chosen = _for_values(mix, values[layer], len(values), model) or usual
            is_70b = model.blocks == 80 and model.queries_per_key > 1
            chosen = "Q5_K" if is_70b and chosen in ("Q3_K", "Q4_K") else chosen
        elif roles[layer] == "attention output":
            chosen = _for_attention_output(mix, has_8_experts)
        elif roles[layer] == "down":
            chosen = _for_down(mix, int(re.findall(r"\.(\d+)\.", layer)[0]), model.blocks)
        else:
            chosen = None
        chosen = chosen or usual
        for spec in (WEIGHT_FORMATS[chosen], WEIGHT_FORMATS[_FALLBACKS.get(chosen, chosen)]):
            if site.shape[-1] % spec.span == 0:
                formats.setdefault(layer, spec)
    return formats


def _is_favoured(place: int, count: int) -> bool:
    """The first and the last eighth, and every third in between."""
    return not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2


def _for_values(mix: str, place: int, count: int, model: MixFacts) -> str | None:
    are_few = model.queries_per_key >= 4
    return {
        "Q2_K": "Q4_K" if are_few else "Q3_K",
        "Q2_K_S": "Q4_K" if are_few else None,
        "Q3_K_M": "Q5_K" if place < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if place < 4 else None,
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if are_few else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(place, count) else None),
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
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(block, blocks) else None),
    }.get(mix)

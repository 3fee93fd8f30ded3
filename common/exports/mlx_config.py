"""A config as mlx-lm reads it, and the settings that it would get wrong.

mlx-lm takes the keys that it knows and drops the others without a word. mlx_families.json has what that comes to for
each family: the values that it assumes, and the kinds of RoPE that it has. benchmarks/mlx_families.py finds them.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..system.errors import UserError
from .older_keys import OF_EVERY_ROPE, OF_MULTIMODAL_ROPE, older_rope_keys, period_of_full_attention, ropes_of

FAMILIES = Path(__file__).with_name("mlx_families.json")
_ROPE_OPTIONS = {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "beta_fast"}
_ROPE_OPTIONS |= {"beta_slow", "mscale", "mscale_all_dim", "short_factor", "long_factor", "llama_4_scaling_beta"}
_ROPE_OPTIONS |= {"max_position_embeddings"}


def _named(text: Any, full: str, other: str) -> list[str]:
    return [full if kind == "full_attention" else other for kind in text.layer_types]


def _rotated_share(text: Any) -> float:
    return text.rope_parameters.get("partial_rotary_factor", 1.0)


_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
# Keys that the first published config of a family had, and that transformers does not keep.
_OF_ONE_FAMILY: dict[str, Callable[[Any], dict[str, Any]]] = {
    "apertus": lambda text: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "exaone4": lambda text: {"sliding_window_pattern": text.sliding_window and "".join(_named(text, "G", "L"))},
    "exaone_moe": lambda text: {"is_moe_layer": [kind == "sparse" for kind in text.mlp_layer_types]},
    "glm_moe_dsa": lambda text: _ROUTER,
    "gpt_bigcode": lambda text: {"n_inner": text.n_inner or 4 * text.n_embd},
    "gpt_neox": lambda text: {
        "rotary_emb_base": text.rope_parameters["rope_theta"],
        "rotary_pct": _rotated_share(text),
    },
    "granitemoehybrid": lambda text: {"layer_types": _named(text, "attention", "mamba")},
    "lfm2": lambda text: {"block_dim": text.hidden_size, "block_ff_dim": text.intermediate_size},
    "mamba2": lambda text: {"intermediate_size": int(text.expand * text.hidden_size)},
    "minimax_m2": lambda text: {"shared_intermediate_size": 0, "rotary_dim": int(text.head_dim * _rotated_share(text))},
}


def check_settings(config: Any) -> None:
    """Refuse a model of which mlx-lm would compute something else."""
    family = json.loads(FAMILIES.read_text()).get(config.model_type)
    if family is None:
        raise _refuse(f"a {config.model_type} model: mlx-lm lacks that family, or computes it otherwise")
    text = config.get_text_config()
    for key, assumed in family["assumes"].items():
        if _is_ignored(text, key, assumed):
            raise _refuse(f"a {config.model_type} model with {key}={getattr(text, key)!r}, which mlx-lm would ignore")
    for rope in ropes_of(text):
        if rope["rope_type"] not in family["ropes"] or _has_ignored_options(rope):
            raise _refuse(f"a {config.model_type} model with the RoPE {rope}, some of which mlx-lm would ignore")


def needs_stacked_experts(config: Any) -> bool:
    """Say whether mlx-lm stacks only unquantized experts by itself in this family."""
    return json.loads(FAMILIES.read_text())[config.model_type].get("needs_stacked_experts", False)


def _refuse(what: str) -> UserError:
    return UserError(f"--format mlx cannot hold {what}.")


def _has_ignored_options(rope: dict[str, Any]) -> bool:
    """Say whether a RoPE needs more than mlx-lm has. Its YaRN truncates, and its LongRoPE has no short factors."""
    options = {key for key, value in rope.items() if value is not None and (key, value) != ("truncate", True)}
    has_others = bool(options - OF_EVERY_ROPE - OF_MULTIMODAL_ROPE - _ROPE_OPTIONS)
    return has_others or rope.get("short_factor") != rope.get("long_factor")


def _is_ignored(text: Any, key: str, assumed: Any) -> bool:
    if key == "layer_types":  # mlx-lm takes a period in their place
        return period_of_full_attention(text) is None
    if key == "rope_parameters":  # and one theta for all kinds of layers
        return len({rope["rope_theta"] for rope in ropes_of(text)}) > 1
    value = getattr(text, key, None)
    if key == "sliding_window":
        slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
        return bool(value and slides) and value < text.max_position_embeddings
    return value != assumed


def as_mlx_reads(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    """Add to config.json's `settings` what transformers takes for granted or spells otherwise."""
    text = config.get_text_config()
    spelled_out = {key: value for key, value in text.to_dict().items() if not key.startswith("_")}
    spelled_out |= {alias: spelled_out[key] for alias, key in text.attribute_map.items() if key in spelled_out}
    derived = older_rope_keys(text)
    if getattr(text, "layer_types", None) and (period := period_of_full_attention(text)):
        derived |= dict.fromkeys(("sliding_window_pattern", "full_attention_interval"), period)
    derived |= _OF_ONE_FAMILY.get(text.model_type, lambda _: {})(text)
    if not spelled_out.get("head_dim") and spelled_out.get("num_attention_heads"):
        derived["head_dim"] = text.hidden_size // text.num_attention_heads
    if text is config or "text_config" not in settings:
        return spelled_out | settings | derived
    shared = {"tie_word_embeddings": getattr(config, "tie_word_embeddings", False), "vocab_size": text.vocab_size}
    return settings | shared | {"text_config": spelled_out | settings["text_config"] | derived | shared}

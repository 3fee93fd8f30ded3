"""Says which layers vLLM joins into one matrix or module. It reads the parts of each with one scheme."""

import re
from collections.abc import Iterable

_QKV = "q_proj k_proj v_proj"
# The parts, by their names on disk, and vLLM's name for the whole. A layer goes to the first entry that is all there.
_FUSED = {
    f"{_QKV} b_proj f_a_proj g_a_proj": "in_proj_qkvbfg_a",
    f"{_QKV} b_proj f_a_proj g_proj": "in_proj_qkvgfab",
    f"{_QKV} b_proj f_a_proj": "in_proj_qkvgfab",
    f"{_QKV} g_proj": "in_proj_qkvz",
    f"{_QKV} b_proj": "qkvb_proj",
    f"{_QKV} output_gate_proj": "qkv_gate_proj",
    _QKV: "qkv_proj",
    "q_proj k_proj g_proj": "qkg_proj",
    "q_proj k_proj": "qkv_proj",  # as in those of Gemma 4's layers whose values are their keys
    "gate_proj up_proj": "gate_up_proj",
    "w1 w3": "w13",
    "in_proj_qkv in_proj_z": "in_proj_qkvz",
    "in_proj_b in_proj_a": "in_proj_ba",
    "q_a_proj kv_a_proj_with_mqa g_proj": "fused_qkv_a_proj",
    "q_a_proj kv_a_proj_with_mqa": "fused_qkv_a_proj",
    "wk weights_proj": "wk_weights_proj",
    "wq_a wkv": "fused_wqa_wkv",
    "wkv wgate": "fused_wkv_wgate",
    "wq_du wk_dv wv_dv wr_du": "qkvr",
    "key_proj value_proj": "kv_proj",
    "input_mix_weight_down block_inject_weight": "input_mix_weight_down_block_inject",
}
_EXPERT = re.compile(r"(.*\.experts)\.\d+\..*")


def fused_layers(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the parts of each fused matrix, and the experts of each block, by vLLM's name for the whole."""
    fused: dict[str, list[str]] = {}
    siblings: dict[str, set[str]] = {}
    for name in names:
        if expert := _EXPERT.fullmatch(name):
            fused.setdefault(expert[1], []).append(name)
        else:
            parent, _, own = name.rpartition(".")
            siblings.setdefault(parent, set()).add(own)
    for parent, left in siblings.items():
        for parts, whole in _FUSED.items():
            if left.issuperset(parts.split()):
                left -= set(parts.split())
                fused[f"{parent}.{whole}"] = [f"{parent}.{part}" for part in parts.split()]
    return fused

"""Says what the names in --quant_cfg and --sparsity stand for: our own names, and the presets of ModelOpt 0.49."""

import re
from dataclasses import replace
from typing import NamedTuple

from ..quant.formats import BLOCK, FORMATS, Spec
from ..quant.masks import Sparsity
from ..system.errors import UserError

# Each number format with its usual scales: in its own groups if it has any, and otherwise per channel.
_USUAL = {
    name: Spec(name, "group" if grid.group_size else "channel", grid.group_size, not grid.has_offset)
    for name, grid in FORMATS.items()
}
MICROSCALED = {name: spec for name, spec in _USUAL.items() if spec.grid.is_microscaled}
_ASYMMETRIC = {f"U{name}": replace(spec, symmetric=False) for name, spec in _USUAL.items() if spec.is_integer}
WEIGHT_FORMATS = _USUAL | _ASYMMETRIC | {"FP8_BLOCK": Spec("FP8", "block")}
INTEGER_BITS = [spec.grid.bits for spec in _USUAL.values() if spec.is_integer]
_PER_TOKEN = {name: Spec(name, "token") for name in ("INT8", "FP8")}
ACTIVATION_FORMATS = _PER_TOKEN | {"FP8_BLOCK": Spec("FP8", "group", BLOCK)} | MICROSCALED
STATIC_INT8 = Spec("INT8", "tensor")
STATIC_FP8 = Spec("FP8", "tensor")
_IN_RULES = {"INT8_GROUPS": Spec("INT8", "group", 128)}
NAMED_FORMATS = {"weight": WEIGHT_FORMATS | _IN_RULES, "input": ACTIVATION_FORMATS, "kv": {"FP8": STATIC_FP8}}


class Preset(NamedTuple):
    weight: Spec | None
    activations: Spec | None = None
    kv: Spec | None = None
    algorithm: str | None = "max"
    layers: tuple[str, ...] = ("*",)


EXPERTS = ("*block_sparse_moe*", "*.experts.*")
MLPS = ("*mlp*", "*.mixer.up_proj.", "*.mixer.down_proj.", *EXPERTS)
PRESETS = {
    "INT4_WEIGHT_INT8_ACTIVATIONS": Preset(WEIGHT_FORMATS["INT4"], STATIC_INT8),
    "INT8_DEFAULT": Preset(WEIGHT_FORMATS["INT8"], STATIC_INT8),
    "INT8_SMOOTHQUANT": Preset(WEIGHT_FORMATS["INT8"], STATIC_INT8, algorithm="smoothquant"),
    "INT8_WEIGHT_ONLY": Preset(WEIGHT_FORMATS["INT8"]),
    "INT4_BLOCKWISE_WEIGHT_ONLY": Preset(WEIGHT_FORMATS["INT4"]),
    "INT4_AWQ": Preset(WEIGHT_FORMATS["INT4"], algorithm="awq"),
    "FP8_DEFAULT": Preset(STATIC_FP8, STATIC_FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Preset(WEIGHT_FORMATS["FP8"], ACTIVATION_FORMATS["FP8"]),
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY": Preset(WEIGHT_FORMATS["FP8_BLOCK"]),
    "FP8_KV": Preset(None, kv=STATIC_FP8),
    "NVFP4_DEFAULT": Preset(MICROSCALED["NVFP4"], MICROSCALED["NVFP4"]),
    "W4A16_NVFP4": Preset(MICROSCALED["NVFP4"]),
    "NVFP4_MLP_ONLY": Preset(MICROSCALED["NVFP4"], MICROSCALED["NVFP4"], layers=MLPS),
    "NVFP4_EXPERTS_ONLY": Preset(MICROSCALED["NVFP4"], MICROSCALED["NVFP4"], layers=EXPERTS),
    "MXFP4_DEFAULT": Preset(MICROSCALED["MXFP4"], MICROSCALED["MXFP4"]),
    "MXFP8_DEFAULT": Preset(MICROSCALED["MXFP8"], MICROSCALED["MXFP8"]),
}

# Our nearest scheme, then the presets of ModelOpt that it stands in for.
STAND_INS = {
    "FP8_DEFAULT": "MAMBA_MOE_FP8_AGGRESSIVE MAMBA_MOE_FP8_CONSERVATIVE",
    "FP8_KV": "FP8_AFFINE_KV NVFP4_KV NVFP4_AFFINE_KV NVFP4_KV_ROTATE",
    "INT4_W_FP8_A": "W4A8_AWQ_BETA",
    "MXFP4_W": "MXFP4_MLP_WEIGHT_ONLY",
    "MXFP4_W_MXFP8_A": "W4A8_MXFP4_FP8",
    "MXFP8_DEFAULT": "MXFP6_DEFAULT MXINT8_DEFAULT",
    "NVFP4_MLP_ONLY": "NVFP4_OMLP_ONLY",
    "NVFP4_W": "NVFP4_MLP_WEIGHT_ONLY W4A8_NVFP4_FP8",
    "NVFP4_W_NVFP4_A": "MAMBA_MOE_NVFP4_AGGRESSIVE MAMBA_MOE_NVFP4_CONSERVATIVE NVFP4_AWQ_LITE NVFP4_AWQ_CLIP "
    "NVFP4_AWQ_FULL NVFP4_FOUR_OVER_SIX NVFP4_FP8_MHA NVFP4_SVDQUANT_DEFAULT NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN "
    "NVFP4_W4A4_WEIGHT_MSE_FP8_SWEEP",
}
NEAREST = {theirs: ours for ours, names in STAND_INS.items() for theirs in names.split()}

# Every ModelOpt preset ends by switching these off, so files made from one list them whether a model has them or not.
STOCK_EXCLUSIONS = (
    *("*lm_head*", "*output_layer*", "output.*", "*proj_out.*", "*mtp.*"),
    *("*router*", "*mlp.gate.*", "*mlp.shared_expert_gate.*", "*block_sparse_moe.gate*"),
    *("*linear_attn.conv1d*", "*self_attention.conv1d*", "*mixer.conv1d*"),
    *("*linear_attn.in_proj_a*", "*linear_attn.in_proj_b*", "*gdn_state_quantizer", "*gdn_w_quantizer"),
    *("*embed_vision*", "*vision_tower*", "*visual*", "*vision_model*", "*multi_modal_projector*"),
)


def parse_sparsity(text: str) -> Sparsity:
    """Parse N:M, which keeps N weights of every M, or the fraction or percentage of weights to prune."""
    pattern = re.fullmatch(r"\s*(\d{1,4})\s*:\s*(\d{1,4})\s*", text)
    if pattern:
        kept, group_size = int(pattern[1]), int(pattern[2])
        if 0 < kept < group_size:
            return Sparsity(1 - kept / group_size, group_size)
    number = re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", text)
    if number:
        fraction = float(number[1]) / (100 if number[2] else 1)
        if 0 < fraction < 1:
            return Sparsity(fraction)
    fix = 'Give 2:4 or 0.5, say. In YAML, quote it: "2:4".'
    raise UserError(f"--sparsity {text} is neither N:M with 0 < N < M nor a fraction between 0 and 1. {fix}")

"""--format mxfp4: experts as gpt-oss is published, each fused tensor as `_blocks` and `_scales`, and all else plain."""

from pathlib import Path

import torch
from torch import Tensor

from ..quant.formats import Spec
from ..quant.packing import from_fields, unpack
from ..quant.quantizers import dequantize
from ..schemes.engines import name_some
from ..system.errors import UserError
from .advice import refuse_adapter, vllm_commands
from .checked_writing import Parts, add_quantization_config, each_tensor, exponent_bytes, float_codes, write_checked
from .coded_model import CodedMatrix, CodedModel

MXFP4 = Spec("MXFP4", "group", 32)


def check(model: CodedModel) -> list[str]:
    refuse_adapter(model, "mxfp4")
    if model.config.model_type != "gpt_oss":  # engines read this layout into no other class
        raise UserError(f"--format mxfp4 is for gpt_oss, not {model.config.model_type}.")
    wanted = {name: (MXFP4 if layer.kind == "expert" else None, None) for name, layer in model.layers.items()}
    if odd := [*(n for n, layer in model.layers.items() if (layer.weight, layer.input) != wanted[n]), *model.kv]:
        problem = (
            f"--format mxfp4 holds MXFP4 experts and nothing else quantized, which is not so for {name_some(odd)}."
        )
        raise UserError(f"{problem} Calibrate with --quant_cfg MXFP4_W --ignore self_attn.")
    return []


def write(model: CodedModel, folder: Path) -> None:
    def encode(_layer: str, coded: CodedMatrix) -> Parts:
        return {"blocks": float_codes(coded, MXFP4).unflatten(-1, (-1, 16)), "scales": exponent_bytes(coded.scale)}

    def decode(_layer: str, parts: Parts) -> Tensor:
        packed = parts["blocks"].flatten(-2)
        codes = from_fields(unpack(packed, 4, 2 * packed.shape[-1]), MXFP4)
        return dequantize(codes, MXFP4, torch.exp2(parts["scales"].float() - 127))

    write_checked(model, folder, each_tensor(model), encode, decode, joint="_")
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    add_quantization_config(folder, {"quant_method": "mxfp4", "modules_to_not_convert": plain})


def commands(model: CodedModel, folder: str) -> list[str]:
    return vllm_commands(model, folder)

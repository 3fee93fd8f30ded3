"""--format modelopt: FP8 and NVFP4 as NVIDIA's ModelOpt lays them out, for TensorRT-LLM and vLLM.

Every scale is a float32 multiplier, except NVFP4's e4m3 group scales, which `weight_scale_2` multiplies in turn.
"""

import re
import shlex
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from ..quant.formats import Spec
from ..quant.packing import from_fields, unpack
from ..quant.quantizers import dequantize
from ..schemes import engines
from ..system.errors import UserError
from ..system.files import read_json, write_json
from . import plain
from .advice import check_experts_apart, refuse_adapter, refuse_partial_kv, vllm_commands
from .checked_writing import Parts, add_quantization_config, each_tensor, float_codes, write_checked
from .coded_model import CodedMatrix, CodedModel
from .older_keys import older_rope_keys

NVFP4 = Spec("NVFP4", "group", 16)
ALGORITHMS: dict[tuple[Spec | None, Spec | None], str] = {
    (Spec("FP8", "tensor"), Spec("FP8", "tensor")): "FP8",
    (Spec("FP8", "channel"), Spec("FP8", "token")): "FP8_PER_CHANNEL_PER_TOKEN",
    (NVFP4, NVFP4): "NVFP4",
    (NVFP4, None): "W4A16_NVFP4",
}


def algorithm(model: CodedModel) -> str:
    schemes = set(model.schemes.values())
    if len(schemes) == 1 and (found := ALGORITHMS.get(next(iter(schemes)))):
        return found
    held = "; ".join(sorted(engines.describe(*scheme) for scheme in schemes)) or "only a quantized KV cache"
    raise UserError(
        f"--format modelopt cannot hold this stage, which has {held}. For that, calibrate "
        "with --quant_cfg FP8_DEFAULT, FP8_PER_CHANNEL_PER_TOKEN, NVFP4_W_NVFP4_A or NVFP4_W."
    )


def check(model: CodedModel) -> list[str]:
    refuse_adapter(model, "modelopt")
    if not model.is_quantized:
        return []
    refuse_partial_kv(model, "modelopt")
    model = model.in_matrices
    warnings = ["transformers cannot load this layout correctly. For it, export with --format compressed-tensors."]
    experts = any(layer.kind == "expert" and layer.weight for layer in model.layers.values())
    if algorithm(model) == "FP8_PER_CHANNEL_PER_TOKEN" and experts:
        warnings.append("vLLM cannot load per-channel FP8 experts, but from --format compressed-tensors.")
    return warnings + check_experts_apart(model, "modelopt") + engines.warnings_for(model.layers)


def write(model: CodedModel, folder: Path) -> None:
    if not model.is_quantized:
        return plain.write(model, folder)
    model = model.in_matrices

    def encode(layer: str, coded: CodedMatrix) -> Parts:
        assert coded.spec
        parts = {"weight": model.on_disk(layer, float_codes(coded, coded.spec))}
        if coded.global_scale is None:
            parts["weight_scale"] = coded.scale.reshape(-1 if coded.spec.per == "channel" else ())
        else:
            parts["weight_scale"] = (coded.scale / coded.global_scale).to(torch.float8_e4m3fn)
            parts["weight_scale_2"] = coded.global_scale.reshape(())
        return parts | ({} if coded.input_scale is None else {"input_scale": coded.input_scale.reshape(())})

    def decode(layer: str, parts: Parts) -> Tensor:
        weight = model.on_disk(layer, parts["weight"])
        if "weight_scale_2" not in parts:
            return weight.float() * parts["weight_scale"].reshape(-1, 1)
        codes = from_fields(unpack(weight, 4, 2 * weight.shape[1]), NVFP4)
        return dequantize(codes, NVFP4, parts["weight_scale"].float() * parts["weight_scale_2"])

    kv = [(f"{name}.{letter}_proj.{letter}_scale", scale.reshape(())) for name, letter, scale in model.kv_scales()]
    write_checked(model, folder, chain(each_tensor(model), kv), encode, decode)
    write_configs(model, folder)


def write_configs(model: CodedModel, folder: Path) -> None:
    """Write hf_quant_config.json for TensorRT-LLM, and the same facts under vLLM's names in config.json."""
    name = algorithm(model)
    excluded = sorted({re.sub(r"\.experts\.\d+\..*", ".experts*", key) for key in model.left_alone()})
    shared_facts = {"quant_algo": name} | ({"group_size": 16} if "NVFP4" in name else {})
    producer = {"producer": {"name": "modelopt", "version": "0.49.0", "written_by": "nanoqat"}}  # whose layout it is
    quantization = shared_facts | {"kv_cache_quant_algo": "FP8" if model.kv else None, "exclude_modules": excluded}
    write_json(folder / "hf_quant_config.json", producer | {"quantization": quantization})
    kv = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if model.kv else {}
    add_quantization_config(folder, {"quant_method": "modelopt", "ignore": excluded, **shared_facts, **kv, **producer})
    settings = read_json(folder / "config.json")
    of_text = settings.get("text_config", settings)
    if "rope_parameters" in of_text:  # TensorRT-LLM is on transformers 4, which ignores that key
        of_text |= older_rope_keys(model.config.get_text_config())
        write_json(folder / "config.json", settings)


def commands(model: CodedModel, folder: str) -> list[str]:
    return [*vllm_commands(model.in_matrices, folder), shlex.join(["trtllm-serve", folder])]

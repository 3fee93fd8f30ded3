"""--format modelopt: FP8 and NVFP4 as NVIDIA's ModelOpt lays them out, for TensorRT-LLM and vLLM.

Every scale is a float32 multiplier, except NVFP4's e4m3 group scales, which `weight_scale_2` multiplies in turn.
"""

import re
import shlex
from pathlib import Path

import torch
from torch import Tensor

from .. import engines
from ..errors import UserError
from ..folders import write_json
from ..formats import Spec
from ..packing import from_fields, unpack
from ..quantizers import dequantize
from ..served import Coded, Served
from . import plain, shared

NVFP4 = Spec("NVFP4", "group", 16)
ALGORITHMS: dict[tuple[Spec | None, Spec | None], str] = {
    (Spec("FP8", "tensor"), Spec("FP8", "tensor")): "FP8",
    (Spec("FP8", "channel"), Spec("FP8", "token")): "FP8_PER_CHANNEL_PER_TOKEN",
    (NVFP4, NVFP4): "NVFP4",
    (NVFP4, None): "W4A16_NVFP4",
}


def algorithm(served: Served) -> str:
    schemes = {(layer.weight, layer.input) for layer in served.layers.values() if layer.weight or layer.input}
    if len(schemes) == 1 and (found := ALGORITHMS.get(next(iter(schemes)))):
        return found
    held = "; and ".join(sorted(engines.describe(*scheme) for scheme in schemes)) or "only a quantized KV cache"
    raise UserError(
        f"--format modelopt cannot hold this stage, which has {held}. Use --format compressed-tensors, or calibrate "
        "with --quant_cfg FP8_DEFAULT, FP8_PER_CHANNEL_PER_TOKEN, NVFP4_W_NVFP4_A or NVFP4_W."
    )


def check(served: Served) -> list[str]:
    shared.refuse_adapter(served, "modelopt")
    if not shared.is_quantized(served):
        return []
    shared.refuse_partial_kv(served, "modelopt")
    shared.refuse_fused_experts(served, "modelopt")
    warnings = ["transformers cannot load this layout correctly. For it, export with --format compressed-tensors."]
    experts = any(layer.kind == "expert" and layer.weight for layer in served.layers.values())
    if algorithm(served) == "FP8_PER_CHANNEL_PER_TOKEN" and experts:
        warnings.append("vLLM reads per-channel FP8 experts only from --format compressed-tensors.")
    return warnings + engines.warnings_for(served.layers)


def write(served: Served, folder: Path) -> None:
    if not shared.is_quantized(served):
        return plain.write(served, folder)

    items = shared.with_kv_scales(served, lambda name, kv, scale: (f"{name}.{kv}_proj.{kv}_scale", scale.reshape(())))

    def encode(layer: str, coded: Coded) -> shared.Parts:
        assert coded.spec
        parts = {"weight": shared.on_disk(served, layer, shared.float_codes(coded, coded.spec))}
        if coded.global_scale is None:
            parts["weight_scale"] = coded.scale.reshape(-1 if coded.spec.per == "channel" else ())
        else:
            parts["weight_scale"] = (coded.scale / coded.global_scale).to(torch.float8_e4m3fn)
            parts["weight_scale_2"] = coded.global_scale.reshape(())
        return parts | ({} if coded.input_scale is None else {"input_scale": coded.input_scale.reshape(())})

    def decode(layer: str, parts: shared.Parts) -> Tensor:
        weight = shared.on_disk(served, layer, parts["weight"])
        if "weight_scale_2" not in parts:
            return weight.float() * parts["weight_scale"].reshape(-1, 1)
        codes = from_fields(unpack(weight, 4, 2 * weight.shape[1]), NVFP4)
        return dequantize(codes, NVFP4, parts["weight_scale"].float() * parts["weight_scale_2"])

    shared.write_checked(served, folder, items, encode, decode)
    write_configs(served, folder)


def write_configs(served: Served, folder: Path) -> None:
    """TensorRT-LLM reads hf_quant_config.json, and vLLM the same facts under other names in config.json."""
    name = algorithm(served)
    excluded = sorted({re.sub(r"\.experts\.\d+\..*", ".experts*", key) for key in shared.left_alone(served)})
    shared_facts = {"quant_algo": name} | ({"group_size": 16} if "NVFP4" in name else {})
    producer = {"producer": {"name": "modelopt", "version": "0.49.0", "written_by": "nanoqat"}}  # whose layout it is
    quantization = shared_facts | {"kv_cache_quant_algo": "FP8" if served.kv else None, "exclude_modules": excluded}
    write_json(folder / "hf_quant_config.json", producer | {"quantization": quantization})
    kv = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if served.kv else {}
    shared.add_quantization_config(
        folder, {"quant_method": "modelopt", "ignore": excluded, **shared_facts, **kv, **producer}
    )


def commands(served: Served, folder: str) -> list[str]:
    return [*shared.vllm_commands(served, folder), shlex.join(["trtllm-serve", folder])]

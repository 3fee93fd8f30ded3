"""--format compressed-tensors: packed codes and their scales, for vLLM and transformers.

The library's own compressor would round the weights again, so the codes are packed here. Its decompressor, which is
what transformers loads with, reads them back.

Pruned weights are stored as zeros, since vLLM refuses a sparsity config.

Every engine gets the same weights, but rounds activations itself. Training follows vLLM, which does that in float32.
transformers does it in bfloat16, divides INT8's largest value by 127.5 and not by 127, and may choose an MX scale that
saturates. So the tests allow its loss to differ by 0.3%. Some vLLM kernels multiply by the scale's reciprocal, which
can move a near tie to the next code.
"""

import re
from collections import Counter, defaultdict
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quant.formats import BLOCK, Spec
from ..quant.packing import pack, to_fields
from ..quant.quantizers import expand_scales
from ..schemes import engines
from ..system.errors import UserError
from . import plain
from .advice import check_experts_apart, refuse_partial_kv, vllm_commands
from .checked_writing import Parts, add_quantization_config, each_tensor, exponent_bytes, float_codes, write_checked
from .coded_model import CodedMatrix, CodedModel
from .misreadings import misreadings

FLOAT_LAYOUTS = {"FP8": "float", "NVFP4": "nvfp4-pack", "MXFP4": "mxfp4-pack", "MXFP8": "mxfp8"}


def check(model: CodedModel) -> list[str]:
    model = model.in_matrices
    refuse_partial_kv(model, "compressed-tensors")
    if theirs := [spec for spec in model.plan.weights.values() if spec.grid.in_gguf]:
        raise UserError(f"--format compressed-tensors cannot hold {theirs[0]}, a type of llama.cpp.")
    warnings = check_experts_apart(model, "compressed-tensors")
    warnings += engines.warnings_for(model.layers, model.config.model_type)
    advice = "To run the trained weights in transformers, export with --format bf16."
    return warnings + [f"transformers {text}. {advice}" for text in misreadings(model)]


def write(model: CodedModel, folder: Path) -> None:
    from compressed_tensors.compressors import BaseCompressor  # slow to import, and every run makes the check
    from compressed_tensors.quantization import QuantizationScheme

    if not model.is_quantized:
        return plain.write(model, folder)
    model = model.in_matrices

    def decode(layer: str, parts: Parts) -> Tensor:
        scheme = QuantizationScheme(targets=[layer], **group(model.layers[layer].weight, model.layers[layer].input))
        if "weight" in parts:
            parts["weight"] = model.on_disk(layer, parts["weight"])
        if parts["weight_scale"].dtype == model.dtype:  # the product would be rounded to the scale's dtype
            parts["weight_scale"] = parts["weight_scale"].float()
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]

    kv = [(f"{name}.{letter}_scale", scale.to(model.dtype)) for name, letter, scale in model.kv_scales()]
    write_checked(model, folder, chain(each_tensor(model), kv), partial(encode, model), decode)
    add_quantization_config(folder, quantization_config(model))


def encode(model: CodedModel, layer: str, coded: CodedMatrix) -> Parts:
    spec, parts = coded.spec, {}
    if coded.input_spec and coded.input_scale is not None:
        if coded.input_spec.format == "NVFP4":
            parts["input_global_scale"] = 1 / coded.input_scale  # a divisor here
        else:
            parts["input_scale"] = coded.input_scale.to(model.dtype)
    if spec is None:
        return parts | {"weight": model.on_disk(layer, coded.codes.to(model.dtype))}

    scale, zero_point = coded.scale, coded.zero_point
    if coded.global_scale is not None:
        parts["weight_scale"] = (scale / coded.global_scale).to(torch.float8_e4m3fn)
        parts["weight_global_scale"] = 1 / coded.global_scale.reshape(1)
    elif spec.grid.scale_type == "e8m0":
        parts["weight_scale"] = exponent_bytes(scale)
    else:
        parts["weight_scale"] = (scale.reshape(1) if spec.per == "tensor" else scale).to(model.dtype)

    if layout(spec, coded.input_spec) == "pack-quantized":
        if zero_point is not None:
            packed = pack(to_fields(zero_point.T, spec), spec.grid.bits).T  # along N, unlike the codes
            as_is = (zero_point.reshape(1) if spec.per == "tensor" else zero_point).to(torch.int8)
            parts["weight_zero_point"] = packed if spec.per in ("group", "channel") else as_is
            zero_point = expand_scales(zero_point, spec, coded.codes.shape)
        parts["weight_packed"] = pack(to_fields(coded.codes, spec, zero_point), spec.grid.bits)
        parts["weight_shape"] = torch.tensor(coded.codes.shape)
    elif spec.grid.bits == 4:
        parts["weight_packed"] = float_codes(coded, spec)
    else:
        codes = coded.codes.to(torch.int8) if spec.is_integer else float_codes(coded, spec)
        parts["weight"] = model.on_disk(layer, codes)
    return parts


def layout(weight: Spec | None, inputs: Spec | None) -> str:
    if weight is None:
        return "dense"
    return FLOAT_LAYOUTS.get(weight.format, "int" if engines.is_w8a8(weight, inputs) else "pack") + "-quantized"


def arguments(spec: Spec | None, is_input: bool = False) -> dict[str, Any] | None:
    if spec is None:
        return None
    two_levels = spec.grid.scale_type == "e4m3"
    return {
        "num_bits": spec.grid.bits,
        "type": "int" if spec.is_integer else "float",
        "symmetric": spec.symmetric,
        "strategy": "tensor_group" if two_levels else spec.per,
        "group_size": spec.group_size,
        "block_structure": [BLOCK, BLOCK] if spec.per == "block" else None,
        "dynamic": is_input and spec.per != "tensor" and ("local" if two_levels else True),
        "scale_dtype": {"e4m3": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}.get(spec.grid.scale_type),
    }


def group(weight: Spec | None, inputs: Spec | None) -> dict[str, Any]:
    arguments_of_both = {"weights": arguments(weight), "input_activations": arguments(inputs, True)}
    return {"format": layout(weight, inputs), **arguments_of_both}


def quantization_config(model: CodedModel) -> dict[str, Any]:
    """Return config.json's `quantization_config`.

    The commonest scheme targets "Linear", as engines expect. Other schemes, and what is left alone, go by name.
    """
    schemes = model.schemes
    # transformers tells the experts' scheme from the others' only by a pattern that names them.
    kinds = ("linear", "conv1d", *(["expert"] if len(set(schemes.values())) == 1 else []))
    by_class = {name: scheme for name, scheme in schemes.items() if model.layers[name].kind in kinds}
    commonest = [scheme for scheme, _ in Counter(by_class.values()).most_common(1)]
    targets: dict[tuple[Spec | None, Spec | None], set[str]] = defaultdict(set)
    for name, scheme in sorted(schemes.items(), key=lambda item: item[1] in commonest):  # "Linear" is matched last
        targets[scheme] |= {"Linear"} if by_class.get(name) in commonest else patterns(model, name)
    ignored = {pattern for name in model.left_alone() for pattern in patterns(model, name)}
    # SGLang tries "Linear" before a fused matrix's parts, and so does vLLM where the model lacks one of them.
    for fused, scheme in engines.fused_alike(model.layers).items():
        if scheme in targets and scheme not in commonest:
            targets[scheme].add(fused)
        elif not any(scheme):
            ignored.add(fused)
    groups = [{"targets": sorted(names), **group(*scheme)} for scheme, names in targets.items()]
    layouts = {entry["format"] for entry in groups} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "version": version("compressed-tensors"),
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": entry for index, entry in enumerate(groups)},
        "ignore": sorted(ignored),
        "kv_cache_scheme": arguments(next(iter(model.kv.values()), None)),
    }


def patterns(model: CodedModel, layer: str) -> set[str]:
    """Return the targets that select a layer.

    vLLM matches its name on disk, and transformers its name in memory, or a pattern for experts.
    """
    if re.search(r"experts\.\d+\.", layer):
        return {"re:" + re.sub(r"(?<=experts\\\.)\d+", lambda _: r"\d+", re.escape(layer)) + "$"}
    in_memory = model.memory_names.get(layer)
    return {layer, in_memory, model.layout.published_name(in_memory)} if in_memory else {layer}


def commands(model: CodedModel, folder: str) -> list[str]:
    return vllm_commands(model.in_matrices, folder, adapter_rank=model.plan.adapter.rank if model.plan.adapter else 0)

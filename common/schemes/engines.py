"""What serving engines accept. The facts were read in the source of vLLM 0.36 and SGLang 1.0; see docs/schemes.md."""

import math
import re
import shlex
from collections import defaultdict
from typing import Any, NamedTuple

from ..quant.formats import BLOCK, Spec

# vLLM makes one matrix of q, k and v, one of gate and up, and one module of all the experts of a block.
FUSED = re.compile(r"(?<=\.)experts\.\d+\..*|(?P<qkv>[qkv]_proj)$|(?P<mlp>gate_proj|up_proj)$")
# Tensor parallelism cuts these along K, where the groups lie, and the others along N.
CUT_ALONG_K = ("o_proj", "out_proj", "down_proj", "c_proj", "w2", "fc2", "dense", "dense_4h_to_h")


class LayerSpecs(NamedTuple):
    shape: tuple[int, ...]
    weight: Spec | None
    input: Spec | None
    kind: str


def describe(weight: Spec | None, inputs: Spec | None) -> str:
    return f"weights {weight or 'unquantized'}" + (f", inputs {inputs}" if inputs else "")


def is_w8a8(weight: Spec | None, inputs: Spec | None) -> bool:
    """Whether the layer is a plain INT8 matrix product, whose weights engines want unpacked."""
    both_int8 = weight and inputs and weight.format == inputs.format == "INT8"
    return bool(both_int8 and weight and weight.symmetric and weight.per in ("tensor", "channel"))


def has_kernel(layer: LayerSpecs) -> bool:
    weight, inputs, expert = layer.weight, layer.input, layer.kind == "expert"
    if weight is None:
        return inputs is None
    given = (inputs.format, inputs.per) if inputs else None
    if layer.kind == "embedding":
        fills_words = weight.is_integer and 32 % weight.grid.bits == 0
        return fills_words and weight.symmetric and weight.per in ("channel", "group") and not inputs
    if weight.grid.is_microscaled:
        return not inputs or inputs.format == weight.format
    if weight.format == "FP8" and expert:
        pairs = {"tensor": "tensor", "channel": "token", "block": "group"}
        return given == ("FP8", pairs.get(weight.per))
    if weight.format == "FP8":
        return weight.per != "group" and (not inputs or inputs.format == "FP8")
    if is_w8a8(weight, inputs) and inputs:
        return (weight.per, inputs.per) == ("channel", "token") or not expert
    if given == ("FP8", "token"):
        return weight == Spec("INT4", "group", 128)
    dynamic_int8 = given in (("INT8", "token"), ("INT8", "group"))
    return weight.per in ("channel", "group") and (not inputs or (dynamic_int8 and not expert))


def _sglang_refuses(layer: LayerSpecs) -> bool:
    weight, inputs = layer.weight, layer.input
    if not (weight and weight.is_integer):
        return False
    return weight.grid.bits not in (4, 8) or bool(inputs and weight.grid.bits == 4 and layer.kind != "expert")


def fused_alike(layers: dict[str, LayerSpecs]) -> dict[str, tuple[Spec | None, Spec | None]]:
    """The matrices that engines fuse from parts that all have one scheme, by the engines' names."""
    schemes = defaultdict(set)
    for name, layer in layers.items():
        if (match := FUSED.search(name)) and (match["qkv"] or match["mlp"]):
            fused = name[: match.start()] + ("qkv_proj" if match["qkv"] else "gate_up_proj")
            schemes[fused].add((layer.weight, layer.input))
    return {name: each.pop() for name, each in schemes.items() if len(each) == 1}


def warnings_for(layers: dict[str, LayerSpecs]) -> list[str]:
    """Why an engine would refuse these layers, or run them otherwise than they were trained."""
    if any(layer.weight and layer.weight.grid.in_gguf for layer in layers.values()):
        return []  # these are for llama.cpp, whose limits the export's own check knows
    found: dict[str, list[str]] = defaultdict(list)
    fused: dict[str, set[tuple[Spec | None, Spec | None]]] = defaultdict(set)
    for name, layer in layers.items():
        weight, scheme = layer.weight, describe(layer.weight, layer.input)
        if match := FUSED.search(name):
            part = "{q,k,v}_proj" if match["qkv"] else "{gate,up}_proj" if match["mlp"] else "experts"
            fused[name[: match.start()] + part].add((weight, layer.input))
        if not has_kernel(layer):
            nearest = "INT4_W or INT8_W_INT8_A" if not weight or weight.is_integer else "FP8_W_FP8_A or NVFP4_W"
            where = {"expert": " in experts", "embedding": " in an embedding"}.get(layer.kind, "")
            found[f"vLLM has no GPU kernel for {scheme}{where}; it has one for --quant_cfg {nearest}"].append(name)
        elif weight and weight.grid.scale_type == "e8m0" and not layer.input:
            found[f"on Blackwell vLLM rounds inputs to {weight.format} too, which this scheme leaves out"].append(name)
        elif weight and weight.per == "block" and layer.input and layer.input.group_size != BLOCK:
            found[f"with FP8 blocks vLLM scales inputs in groups of {BLOCK}, not as {layer.input}"].append(name)
        if has_kernel(layer) and layer.kind == "embedding" and weight:
            found["vLLM loads a quantized embedding in few families: in Gemma 3, and not in Llama"].append(name)
        elif has_kernel(layer) and _sglang_refuses(layer):
            found[f"SGLang refuses {scheme}; vLLM serves it"].append(name)
        followed = name.endswith(("q_proj", "k_proj", "gate_proj", "w1"))  # the last part may end in a ragged block
        if weight and weight.per == "block" and followed and layer.shape[-2] % BLOCK:
            found[f"vLLM refuses FP8 blocks in fused layers whose rows are no multiple of {BLOCK}"].append(name)
    for name, schemes in fused.items():
        if len(schemes) > 1:
            found["vLLM fuses layers that are quantized differently here; give them all one rule"].append(name)
    return [f"{text} ({name_some(names)})." for text, names in found.items()]


def name_some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def attention_heads(config: Any) -> tuple[int, int]:
    """Of queries, and of keys and values. Where layers differ, what divides them all."""
    layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

    def count(key: str, default: int) -> int:
        return math.gcd(*(n if isinstance(n := getattr(layer, key, None), int) and n else default for layer in layers))

    return (heads := count("num_attention_heads", 1)), count("num_key_value_heads", heads)


def tensor_parallel_sizes(layers: dict[str, LayerSpecs], config: Any) -> list[int]:
    """The numbers of GPUs, up to 16, that cut neither a head nor a group of weights in two."""
    heads, kv_heads = attention_heads(config)

    def fits(name: str, layer: LayerSpecs, size: int) -> bool:
        along_k = name.rpartition(".")[2] in CUT_ALONG_K
        if layer.weight is None or size == 1:
            return True
        if layer.weight.per == "block":
            copies = max(1, size // kv_heads) if name.endswith(("k_proj", "v_proj")) else 1
            return layer.shape[-1 if along_k else -2] * copies % (size * BLOCK) == 0
        return not along_k or layer.shape[-1] % (size * (layer.weight.group_size or 1)) == 0

    whole_heads = [size for size in range(1, 17) if heads % size == 0 and 0 in (kv_heads % size, size % kv_heads)]
    return [size for size in whole_heads if all(fits(name, layer, size) for name, layer in layers.items())]


def vllm_command(folder: str, layers: dict[str, LayerSpecs], adapter_rank: int = 0) -> str:
    words = ["vllm", "serve", folder]
    # vLLM tries Humming last, and the kernels before it would leave these inputs unquantized.
    needs_humming = (each for each in layers.values() if has_kernel(each) and not is_w8a8(each.weight, each.input))
    if any(layer.input and layer.input.is_integer for layer in needs_humming):
        words += ["--linear-backend", "humming"]
    if adapter_rank:
        allowed = next((rank for rank in (8, 16, 32, 64, 128, 256, 320, 512) if rank >= adapter_rank), adapter_rank)
        words += ["--enable-lora", "--max-lora-rank", str(allowed), "--lora-modules", f"trained={folder}/adapter_model"]
    return shlex.join(words)

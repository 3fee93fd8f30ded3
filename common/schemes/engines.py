"""Says what serving engines accept. The facts come from the source of vLLM 0.36 and SGLang 1.0; see docs/schemes.md."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..quant.formats import BLOCK, Spec

# vLLM makes one matrix of q, k and v, one of gate and up, and one module of all the experts of a block.
FUSED = re.compile(r"(?<=\.)experts\.\d+\..*|(?P<qkv>[qkv]_proj)$|(?P<mlp>gate_proj|up_proj)$")
# Tensor parallelism cuts these along K, where the groups lie, and the others along N.
CUT_ALONG_K = ("o_proj", "out_proj", "down_proj", "c_proj", "w2", "fc2", "dense", "dense_4h_to_h")


class LayerSpecs(NamedTuple):
    shape: tuple[int, ...]
    weight: Spec | None
    input: Spec | None  # the format of its activations
    kind: str


def describe(weight: Spec | None, activations: Spec | None) -> str:
    return f"weights {weight or 'unquantized'}" + (f", activations {activations}" if activations else "")


def is_w8a8(weight: Spec | None, activations: Spec | None) -> bool:
    """Say whether the layer is a plain INT8 matrix product, whose weights engines want unpacked."""
    if weight is None or activations is None:
        return False
    return weight.format == activations.format == "INT8" and weight.symmetric and weight.per in ("tensor", "channel")


def has_kernel(layer: LayerSpecs) -> bool:
    """Say whether vLLM has a GPU kernel for a layer's formats."""
    weight, activations = layer.weight, layer.input
    if weight is None:
        return activations is None
    is_expert = layer.kind == "expert"
    activation_scheme = (activations.format, activations.per) if activations else None
    if layer.kind == "embedding":
        fills_words = weight.is_integer and 32 % weight.grid.bits == 0
        return fills_words and weight.symmetric and weight.per in ("channel", "group") and not activations
    if weight.grid.is_microscaled:
        return not activations or activations.format == weight.format
    if weight.format == "FP8" and is_expert:
        matching_scales = {"tensor": "tensor", "channel": "token", "block": "group"}
        return activation_scheme == ("FP8", matching_scales.get(weight.per))
    if weight.format == "FP8":
        return weight.per != "group" and (not activations or activations.format == "FP8")
    if is_w8a8(weight, activations) and activations:
        return (weight.per, activations.per) == ("channel", "token") or not is_expert
    if activation_scheme == ("FP8", "token"):
        return weight == Spec("INT4", "group", 128)
    dynamic_int8 = activation_scheme in (("INT8", "token"), ("INT8", "group"))
    return weight.per in ("channel", "group") and (not activations or (dynamic_int8 and not is_expert))


def _sglang_refuses(layer: LayerSpecs) -> bool:
    weight, activations = layer.weight, layer.input
    if not (weight and weight.is_integer):
        return False
    return weight.grid.bits not in (4, 8) or bool(activations and weight.grid.bits == 4 and layer.kind != "expert")


def fused_alike(layers: dict[str, LayerSpecs]) -> dict[str, tuple[Spec | None, Spec | None]]:
    """Return the scheme of each fused matrix whose parts all have the same one, by the engines' name for the matrix."""
    schemes = defaultdict(set)
    for name, layer in layers.items():
        match = FUSED.search(name)
        if match and (match["qkv"] or match["mlp"]):
            fused = name[: match.start()] + ("qkv_proj" if match["qkv"] else "gate_up_proj")
            schemes[fused].add((layer.weight, layer.input))
    return {name: each.pop() for name, each in schemes.items() if len(each) == 1}


def warnings_for(layers: dict[str, LayerSpecs]) -> list[str]:
    """Return the reasons why an engine would refuse these layers, or compute them otherwise than in training."""
    if any(layer.weight and layer.weight.grid.in_gguf for layer in layers.values()):
        return []  # these are for llama.cpp, whose limits the export's own check knows
    layers_by_warning: dict[str, list[str]] = defaultdict(list)
    fused: dict[str, set[tuple[Spec | None, Spec | None]]] = defaultdict(set)
    for name, layer in layers.items():
        for warning in _layer_warnings(name, layer):
            layers_by_warning[warning].append(name)
        match = FUSED.search(name)
        if match:
            parts = {"qkv": "{q,k,v}_proj", "mlp": "{gate,up}_proj", None: "experts"}[match.lastgroup]
            fused[name[: match.start()] + parts].add((layer.weight, layer.input))
    mixed = "vLLM fuses layers that are quantized differently here; give them all one rule"
    for name, schemes in fused.items():
        if len(schemes) > 1:
            layers_by_warning[mixed].append(name)
    return [f"{warning} ({name_some(names)})." for warning, names in layers_by_warning.items()]


def _layer_warnings(name: str, layer: LayerSpecs) -> Iterator[str]:
    weight, activations = layer.weight, layer.input
    scheme = describe(weight, activations)
    if not has_kernel(layer):
        nearest = "INT4_W or INT8_W_INT8_A" if not weight or weight.is_integer else "FP8_W_FP8_A or NVFP4_W"
        where = {"expert": " in experts", "embedding": " in an embedding"}.get(layer.kind, "")
        yield f"vLLM has no GPU kernel for {scheme}{where}; it has one for --quant_cfg {nearest}"
    elif weight:
        if weight.grid.scale_type == "e8m0" and not activations:
            yield f"on Blackwell vLLM rounds activations to {weight.format} too, which this scheme leaves out"
        elif weight.per == "block" and activations and activations.group_size != BLOCK:
            yield f"with FP8 blocks vLLM scales activations in groups of {BLOCK}, not as {activations}"
        if layer.kind == "embedding":
            yield "vLLM loads a quantized embedding in few families: in Gemma 3, and not in Llama"
        elif _sglang_refuses(layer):
            yield f"SGLang refuses {scheme}; vLLM serves it"
    # Only the last part of a fused matrix may end in a partial block.
    is_followed = name.endswith(("q_proj", "k_proj", "gate_proj", "w1"))
    if weight and weight.per == "block" and is_followed and layer.shape[-2] % BLOCK:
        yield f"vLLM refuses FP8 blocks in fused layers whose rows are no multiple of {BLOCK}"


def kinds_of_layers(names: list[str]) -> list[str]:
    """Name model.layers.0.mlp.up_proj and its kin in the other blocks once, as mlp.up_proj."""
    return list(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in names))


def name_some(names: list[str]) -> str:
    """Shorten a list of names for a message, as in "lm_head and 3 more"."""
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def attention_heads(config: Any) -> tuple[int, int]:
    """Return the numbers of query heads and of KV heads. Where layers differ, each is their greatest common divisor."""
    layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

    def count(key: str, default: int) -> int:
        values = [getattr(layer, key, None) for layer in layers]
        return math.gcd(*(value if isinstance(value, int) and value else default for value in values))

    heads = count("num_attention_heads", 1)
    return heads, count("num_key_value_heads", heads)


def tensor_parallel_sizes(layers: dict[str, LayerSpecs], config: Any) -> list[int]:
    """Return the numbers of GPUs, up to 16, that cut neither an attention head nor a group of weights in two."""
    heads, kv_heads = attention_heads(config)

    def fits(name: str, layer: LayerSpecs, size: int) -> bool:
        along_k = name.rpartition(".")[2] in CUT_ALONG_K
        if layer.weight is None or size == 1:
            return True
        if layer.weight.per == "block":
            copies = max(1, size // kv_heads) if name.endswith(("k_proj", "v_proj")) else 1
            return layer.shape[-1 if along_k else -2] * copies % (size * BLOCK) == 0
        return not along_k or layer.shape[-1] % (size * (layer.weight.group_size or 1)) == 0

    # The GPUs either share out the KV heads, or each have a copy of one.
    sizes = [size for size in range(1, 17) if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)]
    return [size for size in sizes if all(fits(name, layer, size) for name, layer in layers.items())]


def vllm_command(folder: str, layers: dict[str, LayerSpecs], adapter_rank: int = 0) -> str:
    """Return the shell command that serves an export as it was trained."""
    words = ["vllm", "serve", folder]
    # vLLM tries Humming last, and the kernels before it would leave these activations unquantized.
    needs_humming = (each for each in layers.values() if has_kernel(each) and not is_w8a8(each.weight, each.input))
    if any(layer.input and layer.input.is_integer for layer in needs_humming):
        words += ["--linear-backend", "humming"]
    if adapter_rank:
        allowed = next((rank for rank in (8, 16, 32, 64, 128, 256, 320, 512) if rank >= adapter_rank), adapter_rank)
        words += ["--enable-lora", "--max-lora-rank", str(allowed), "--lora-modules", f"trained={folder}/adapter_model"]
    return shlex.join(words)

"""Says what vLLM accepts. `make vllm-check` tests this against vLLM 0.36."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..quant.formats import BLOCK, FORMATS, Spec
from .fused_layers import fused_layers

_WITH_PACKED_EMBEDDINGS = ("llama", "qwen3", "qwen3_moe")
_NO_PACKED_EMBEDDING = (
    "vLLM cannot load a quantized embedding in every model: it is known to only where it is not tied to the head, "
    f"in {', '.join(_WITH_PACKED_EMBEDDINGS)}"
)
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
    if is_expert and not weight.symmetric and weight.format == "INT8":
        return False
    if is_expert and weight.per == "channel":
        return _needs_marlin(layer)
    dynamic_int8 = activation_scheme in (("INT8", "token"), ("INT8", "group"))
    return weight.per in ("channel", "group") and (not activations or (dynamic_int8 and not is_expert))


def _needs_marlin(layer: LayerSpecs) -> bool:
    """Say whether these are experts that only vLLM's Marlin kernel loads: INT4 or INT8 with a scale for each row."""
    weight = layer.weight
    if not (layer.kind == "expert" and weight and weight.per == "channel" and not layer.input):
        return False
    return weight.format == "INT4" or (weight.format == "INT8" and weight.symmetric)


def for_experts(weight: Spec | None, activations: Spec | None) -> tuple[Spec | None, Spec | None]:
    """Return the nearest formats to these that vLLM runs in experts, on any GPU and with no flag."""
    if weight is None or weight.grid.in_gguf:
        return weight, activations
    if weight.format == "FP8" and activations is None:
        return weight, Spec("FP8", "group", BLOCK) if weight.per == "block" else Spec("FP8", "token")
    if weight.is_integer and (activations is None or (activations.is_integer and not is_w8a8(weight, activations))):
        symmetric = weight.symmetric or weight.format == "INT8"
        return Spec(weight.format, "group", weight.group_size or FORMATS["INT4"].group_size, symmetric), None
    return weight, activations


def fused_alike(layers: dict[str, LayerSpecs]) -> dict[str, tuple[Spec | None, Spec | None]]:
    """Return the scheme of each fused matrix whose parts all have the same one, by the engines' name for the matrix."""
    schemes = {name: each for name, each in _schemes_of_parts(layers).items() if not name.endswith(".experts")}
    return {name: each.pop() for name, each in schemes.items() if len(each) == 1}


def _schemes_of_parts(layers: dict[str, LayerSpecs]) -> dict[str, set[tuple[Spec | None, Spec | None]]]:
    fused = fused_layers(layers)
    return {name: {(layers[part].weight, layers[part].input) for part in parts} for name, parts in fused.items()}


def warnings_for(layers: dict[str, LayerSpecs], family: str = "") -> list[str]:
    """Return the reasons why vLLM would refuse these layers, or compute them otherwise than in training.

    The layers go by their names on disk, where a tied head is absent.
    """
    if any(layer.weight and layer.weight.grid.in_gguf for layer in layers.values()):
        return []  # these are for llama.cpp, whose limits the export's own check knows
    layers_by_warning: dict[str, list[str]] = defaultdict(list)
    loads_embedding = family in _WITH_PACKED_EMBEDDINGS and any(layer.kind == "head" for layer in layers.values())
    for name, layer in layers.items():
        for warning in _layer_warnings(name, layer):
            layers_by_warning[warning].append(name)
        if layer.kind == "embedding" and layer.weight and not loads_embedding:
            layers_by_warning[_NO_PACKED_EMBEDDING].append(name)
    mixed = "vLLM cannot load layers that it fuses, and that are quantized differently here; give them all one rule"
    for name, schemes in _schemes_of_parts(layers).items():
        if len(schemes) > 1:
            layers_by_warning[mixed].append(name)
    return [f"{warning} ({name_some(names)})." for warning, names in layers_by_warning.items()]


def _layer_warnings(name: str, layer: LayerSpecs) -> Iterator[str]:
    weight, activations = layer.weight, layer.input
    scheme = describe(weight, activations)
    if not has_kernel(layer):
        nearest = "INT4_W or INT8_W_INT8_A" if not weight or weight.is_integer else "FP8_W_FP8_A or NVFP4_W"
        where = {"expert": " in experts", "embedding": " in an embedding"}.get(layer.kind, "")
        yield f"vLLM cannot run {scheme}{where}: it has no GPU kernel for that. It has one for --quant_cfg {nearest}"
    elif weight:
        if weight.is_integer and activations and activations.format == "FP8":
            yield f"vLLM cannot run {scheme} but on Hopper"
        elif weight.grid.scale_type == "e8m0" and not activations:
            yield f"on Blackwell vLLM rounds activations to {weight.format} too, which this scheme leaves out"
        elif weight.per == "block" and activations and activations.group_size != BLOCK:
            yield f"with FP8 blocks vLLM scales activations in groups of {BLOCK}, not as {activations}"
    # Only the last part of a fused matrix may end in a partial block.
    is_followed = name.endswith(("q_proj", "k_proj", "gate_proj", "w1"))
    if weight and weight.per == "block" and is_followed and layer.shape[-2] % BLOCK:
        yield f"vLLM cannot load FP8 blocks in fused layers whose rows are no multiple of {BLOCK}"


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
    if any(map(_needs_marlin, layers.values())):  # on Hopper vLLM would choose Humming, which then fails
        words += ["--moe-backend", "marlin"]
    if adapter_rank:
        allowed = next((rank for rank in (8, 16, 32, 64, 128, 256, 320, 512) if rank >= adapter_rank), adapter_rank)
        words += ["--enable-lora", "--max-lora-rank", str(allowed), "--lora-modules", f"trained={folder}/adapter_model"]
    return shlex.join(words)

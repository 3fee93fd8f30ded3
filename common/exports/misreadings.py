"""What transformers gets wrong about a model in compressed-tensors. It often says nothing, and computes garbage."""

import re
from collections.abc import Iterator
from functools import lru_cache

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ..schemes import engines
from .coded_model import CodedModel


def misreadings(model: CodedModel) -> Iterator[str]:
    """Yield each, as what follows "transformers". Those that leave the weights right do not begin with "cannot"."""
    if not model.is_quantized:
        return
    layers = model.layers.values()
    kinds = {name: model.layers[name].kind for name in model.schemes}
    if odd := [name for name, kind in kinds.items() if kind in ("conv1d", "router", "embedding")]:
        yield f"cannot load quantized layers that are not nn.Linear ({engines.name_some(odd)})"
    elif _initializes_packed_weights(model):
        yield "cannot load this family packed, since it initializes weights that packed layers do not have"
    elif converted := _converted_on_loading(model):
        yield f"cannot load this family packed, since it joins or splits {converted} as it loads"
    elif kinds and model.config.model_type == "ctrl":
        yield "cannot run this family packed, since it then mixes two dtypes"
    if model.kv and any(layer.kind == "conv1d" for layer in layers):
        yield "leaves the KV cache of GPT-2's attention unquantized"
    specs = [spec for layer in layers for spec in (layer.weight, layer.input) if spec]
    if model.dtype == torch.float32 and any(spec.grid.is_microscaled for spec in specs):
        yield "cannot run NVFP4 and MX formats in float32, which is this chain's dtype"
    yield from _of_experts(model)


def _of_experts(model: CodedModel) -> Iterator[str]:
    experts = {(layer.weight, layer.input) for layer in model.layers.values() if layer.kind == "expert"}
    if not experts:
        return
    weight, inputs = next(iter(experts))
    if model.taken_apart:
        yield "cannot load this family's experts packed, since it expects them as one tensor"
    elif len(experts) > 1 or (not weight and any(".experts.0." in name for name in model.layers)):
        yield "cannot load a packed model whose experts are unquantized, or not all quantized alike"
    elif weight and (weight.format in ("NVFP4", "MXFP8") or weight.per == "block" or engines.is_w8a8(weight, inputs)):
        yield f"cannot load experts with {engines.describe(weight, inputs)} correctly"
    elif weight and not weight.symmetric:
        yield "cannot load experts with zero points correctly"
    elif inputs:
        yield "leaves the activations of experts unquantized, so its loss will differ from the stage's"


@lru_cache(maxsize=1)  # it builds the whole model again, and one model is checked several times
def _initializes_packed_weights(model: CodedModel) -> bool:
    """Take the `weight` from the layers that lose it by packing, and see whether the family's own code misses it."""
    empty = model.layout.new_published()
    for name, spec in model.plan.weights.items():
        has_bytes = spec.grid.bits == 8 and (not spec.is_integer or engines.is_w8a8(spec, model.plan.inputs.get(name)))
        if not has_bytes and model.source.layer_infos[name].kind != "expert":
            del empty.get_submodule(model.layout.published_name(name)).weight
    for module in empty.modules():
        module._is_hf_initialized = False
    for parameter in empty.parameters():  # as loading marks them
        parameter._is_hf_initialized = True
    try:
        empty.initialize_weights()
    except AttributeError:
        return True
    return False


def _converted_on_loading(model: CodedModel) -> str | None:
    """Name a weight whose rearranging on loading fails. That works for experts, and to split a packed one."""
    packed = "\n".join(f"{model.layout.published_name(name)}.weight" for name in model.plan.weights)
    on_disk = "\n".join([*model.shapes, *model.unchanged])
    for converter in get_model_conversion_mapping(model.layout.published):
        sources, targets = converter.source_patterns, converter.target_patterns
        if (
            not isinstance(converter, WeightConverter)
            or not sources[0].endswith(".weight")
            or "experts.*" in sources[0]
        ):
            continue
        if len(sources) == 1 and re.search(f"{targets[0]}$", packed, re.MULTILINE):
            continue
        if len(targets) > 1 or re.search(sources[0].replace("*", ".*"), on_disk):
            return sources[0].replace("\\", "").strip(".")
    return None

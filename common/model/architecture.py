"""Find the parts of a transformers model by what they are, inside whatever wraps its text decoder."""

import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..quant.plan import LayerInfo
from ..system.errors import UserError
from .experts import bare_experts, has_interface

_NARROWEST_PROJECTION = 32  # narrower matrices are kernels of convolutions, rates of decay and their like


def unique_tensors(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the state dict with each tied tensor under its first name only, and a map from every name to that one."""
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    aliases = {name: first_names.setdefault(id(tensor), name) for name, tensor in state.items()}
    return {name: state[name] for name in first_names.values()}, aliases


def _around_the_embedding(model: Any) -> list[Any]:
    """Return the transformers models that hold the tokens' embedding, the outermost first."""
    embedding = model.get_input_embeddings()
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and embedding in part.modules()]


def find_decoder(model: Any) -> Any:
    """Return the innermost transformers model that holds the tokens' embedding."""
    return _around_the_embedding(model)[-1]


def wrappers_of(model: Any) -> list[Any]:
    """Return the multimodal models around the decoder: those whose config describes more than text."""
    return [part for part in _around_the_embedding(model) if part.config.get_text_config() is not part.config]


def find_head(model: Any) -> Any:
    """Return the layer that gives the logits, or None."""
    return next(filter(None, (part.get_output_embeddings() for part in _around_the_embedding(model))), None)


def text_modules(model: Any) -> set[nn.Module]:
    """Return the modules that predict text from text, without any vision or audio tower and what joins it on."""
    around = _around_the_embedding(model)
    is_wrapper = model.config.get_text_config() is not model.config
    towers = [part for part in model.modules() if isinstance(part, PreTrainedModel) and part not in around]
    inside = nn.ModuleList([around[-1], find_head(model)] if is_wrapper else [model])
    return set(inside.modules()) - set(nn.ModuleList(towers).modules())


def text_names(model: Any) -> list[str]:
    """Return the names of the parameters and saved buffers in `text_modules`."""
    inside = text_modules(model)
    return [name for name in model.state_dict() if model.get_submodule(name.rpartition(".")[0]) in inside]


def float32_parameters(model: Any) -> list[str]:
    """Return the names of the parameters that transformers keeps in float32 when the model has another dtype.

    The embedding and the head are left out, as too large for that.
    """
    if model.config.dtype == torch.float32:
        return []
    globs = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    patterns = [glob.replace("*", ".*") for glob in globs]
    inside = text_modules(model) - {model.get_input_embeddings(), find_head(model)}
    names = []
    for prefix, module in model.named_modules():
        if module in inside:
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if parameter.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns):
                    names.append(name)
    return names


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """Return the name of the stack of repeated blocks, and the stack. It is the decoder's largest list of modules."""
    inside = text_modules(model)
    lists = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList) and part in inside]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of blocks to shard and calibrate. Use another model.")
    return max(lists, key=lambda named: sum(parameter.numel() for parameter in named[1].parameters()))


def first_tensor(output: Any) -> torch.Tensor:
    """Return a module's output, or the first of several: the hidden states, or a router's logits."""
    return output if isinstance(output, torch.Tensor) else output[0]


def describe_layers(model: Any) -> dict[str, LayerInfo]:
    """Return every layer whose weight can be quantized, by name."""
    stack, _ = find_blocks(model)
    inside = text_modules(model)
    embedding = model.get_input_embeddings()
    head = find_head(model)
    infos = {}
    for name, module in model.named_modules():
        if module not in inside:
            continue
        weight = getattr(module, "weight", None)
        if has_interface(module):
            for key, parameter in module.named_parameters(name, recurse=False):
                if parameter.ndim == 3:
                    shape = (parameter.mT if module.is_transposed else parameter).shape
                    infos[key] = LayerInfo("expert", tuple(shape), key, module.is_transposed)
        elif name.endswith(".experts"):
            for attribute in bare_experts(module, embedding.weight.shape[-1]):
                key = f"{name}.{attribute}"
                shape = getattr(module, attribute).mT.shape
                infos[key] = LayerInfo("expert", tuple(shape), key, transposed=True, is_bare=True)
        elif isinstance(weight, nn.Parameter) and weight.ndim == 2:
            if module in (head, embedding):
                kind = "head" if module is head else "embedding"
            elif _is_router(model, name):
                kind = "router"
            elif name.startswith(f"{stack}.") and isinstance(module, nn.Linear | Conv1D):
                kind = "conv1d" if isinstance(module, Conv1D) else "linear"
            else:
                continue
            shape = (weight.T if kind == "conv1d" else weight).shape
            infos[name] = LayerInfo(kind, tuple(shape), f"{name}.weight", transposed=kind == "conv1d")
    return infos


def _is_beside_experts(model: Any, name: str) -> bool:
    return hasattr(model.get_submodule(name.rpartition(".")[0]), "experts")


def _is_router(model: Any, name: str) -> bool:
    """Return whether this matrix is beside the experts, or is the only one in a module that is beside them."""
    parent = name.rpartition(".")[0]
    if _is_beside_experts(model, name):
        return True
    is_nested = _is_beside_experts(model, parent) and isinstance(model.get_submodule(name), nn.Linear)
    return is_nested and sum(p.ndim > 1 for p in model.get_submodule(parent).parameters()) == 1


def text_size(model: Any) -> int:
    """Return how many parameters predict text. No others are ever loaded."""
    names = set(text_names(model))
    return sum(parameter.numel() for name, parameter in model.named_parameters() if name in names)


def unreached_weights(model: Any, infos: dict[str, LayerInfo]) -> dict[str, int]:
    """Return the sizes of the decoder's matrices that look like projections, and that no quantizer can reach."""
    inside = text_modules(model)
    reached = {info.parameter for info in infos.values()}
    sizes = {}
    for prefix, module in model.named_modules():
        if module not in inside or isinstance(module, nn.Embedding):
            continue
        for name, parameter in module.named_parameters(prefix, recurse=False):
            is_matrix = parameter.ndim > 1 and min(parameter.shape[-2:]) >= _NARROWEST_PROJECTION
            if is_matrix and name not in reached and "bias" not in name.rpartition(".")[2]:
                sizes[name.removesuffix(".weight")] = parameter.numel()
    return sizes


def find_attention(model: Any) -> list[str]:
    """Return the names of the attention modules in the blocks."""
    stack, blocks = find_blocks(model)
    inside = blocks.named_modules(prefix=stack)
    return [name for name, module in inside if hasattr(module, "is_causal") and hasattr(module, "config")]


def find_routers(model: Any) -> dict[nn.Module, int]:
    """Return the modules that transformers takes router logits from, and the logits' index in each one's output."""
    recorders = getattr(find_decoder(model), "_can_record_outputs", None) or {}
    recorder: Any = recorders.get("router_logits")
    router_class = getattr(recorder, "target_class", None) or ()
    part_of_name = getattr(recorder, "layer_name", None) or ""
    return {
        module: recorder.index
        for name, module in model.named_modules()
        if isinstance(module, router_class) and part_of_name in name
    }

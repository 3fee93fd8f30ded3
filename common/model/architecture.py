"""Find the parts of a transformers model by what they are, inside whatever wraps its text decoder."""

import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..quant.plan import Site
from ..system.errors import UserError
from .experts import bare_experts, has_interface

_NARROWEST_PROJECTION = 32  # narrower matrices are kernels of convolutions, rates of decay and their like


def unique_tensors(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Parameters and saved buffers, a tied one only under its first name; and a map from every name to that one."""
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    aliases = {name: first_names.setdefault(id(tensor), name) for name, tensor in state.items()}
    return {name: state[name] for name in first_names.values()}, aliases


def _around_the_embedding(model: Any) -> list[Any]:
    """The transformers models that hold the tokens' embedding, the outermost first."""
    embedding = model.get_input_embeddings()
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and embedding in part.modules()]


def find_decoder(model: Any) -> Any:
    return _around_the_embedding(model)[-1]


def wrappers_of(model: Any) -> list[Any]:
    """Those whose config describes more than the decoder."""
    return [part for part in _around_the_embedding(model) if part.config.get_text_config() is not part.config]


def find_head(model: Any) -> Any:
    return next(filter(None, (part.get_output_embeddings() for part in _around_the_embedding(model))), None)


def text_modules(model: Any) -> set[nn.Module]:
    """What predicts text from text: not the towers for pictures and sound, nor what a wrapper adds to join them."""
    around, is_wrapper = _around_the_embedding(model), model.config.get_text_config() is not model.config
    towers = [part for part in model.modules() if isinstance(part, PreTrainedModel) and part not in around]
    inside = nn.ModuleList([around[-1], find_head(model)] if is_wrapper else [model])
    return set(inside.modules()) - set(nn.ModuleList(towers).modules())


def text_names(model: Any) -> list[str]:
    """Of those modules' parameters and saved buffers."""
    inside = text_modules(model)
    return [name for name in model.state_dict() if model.get_submodule(name.rpartition(".")[0]) in inside]


def float32_parameters(model: Any) -> list[str]:
    """Those that transformers keeps in float32 when the model is not. The two ends are too large for that."""
    patterns = [each.replace("*", ".*") for each in getattr(model, "_keep_in_fp32_modules_strict", None) or ()]
    inside = text_modules(model) - {model.get_input_embeddings(), find_head(model)}
    return [
        name
        for prefix, module in model.named_modules()
        if module in inside and model.config.dtype != torch.float32
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
    ]


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The stack of repeated blocks, and its name: the decoder's list of modules that holds the most weights."""
    inside = text_modules(model)
    lists = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList) and part in inside]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of blocks to shard and calibrate. Use another model.")
    return max(lists, key=lambda named: sum(parameter.numel() for parameter in named[1].parameters()))


def first_tensor(output: Any) -> torch.Tensor:
    """Of a module's output. Those that give several put the hidden states, or a router's logits, first."""
    return output if isinstance(output, torch.Tensor) else output[0]


def find_sites(model: Any) -> dict[str, Site]:
    stack, inside, sites = find_blocks(model)[0] + ".", text_modules(model), {}
    embedding, head = model.get_input_embeddings(), find_head(model)
    for name, module in ((name, module) for name, module in model.named_modules() if module in inside):
        weight = getattr(module, "weight", None)
        if has_interface(module):
            for key, parameter in module.named_parameters(name, recurse=False):
                if parameter.ndim == 3:
                    shape = (parameter.mT if module.is_transposed else parameter).shape
                    sites[key] = Site("expert", tuple(shape), key, module.is_transposed)
        elif name.endswith(".experts"):
            for key in bare_experts(module, embedding.weight.shape[-1]):
                shape = getattr(module, key).mT.shape
                sites[f"{name}.{key}"] = Site("expert", tuple(shape), f"{name}.{key}", transposed=True, is_bare=True)
        elif isinstance(weight, nn.Parameter) and weight.ndim == 2:
            if module in (head, embedding):
                kind = "head" if module is head else "embedding"
            elif _is_router(model, name):
                kind = "router"
            elif name.startswith(stack) and isinstance(module, nn.Linear | Conv1D):
                kind = "conv1d" if isinstance(module, Conv1D) else "linear"
            else:
                continue
            shape = (weight.T if kind == "conv1d" else weight).shape
            sites[name] = Site(kind, tuple(shape), f"{name}.weight", transposed=kind == "conv1d")
    return sites


def _is_beside_experts(model: Any, name: str) -> bool:
    return hasattr(model.get_submodule(name.rpartition(".")[0]), "experts")


def _is_router(model: Any, name: str) -> bool:
    """A matrix beside the experts, or the only one of a module that is beside them."""
    parent = name.rpartition(".")[0]
    if _is_beside_experts(model, name):
        return True
    is_nested = _is_beside_experts(model, parent) and isinstance(model.get_submodule(name), nn.Linear)
    return is_nested and sum(p.ndim > 1 for p in model.get_submodule(parent).parameters()) == 1


def text_size(model: Any) -> int:
    """How many parameters predict text. No others are ever loaded."""
    names = set(text_names(model))
    return sum(parameter.numel() for name, parameter in model.named_parameters() if name in names)


def unreached_weights(model: Any, sites: dict[str, Site]) -> dict[str, int]:
    """The sizes of the decoder's matrices that look like projections or experts, and that no quantizer can reach."""
    inside, known = text_modules(model), {site.parameter for site in sites.values()}
    return {
        name.removesuffix(".weight"): parameter.numel()
        for prefix, module in model.named_modules()
        if module in inside and not isinstance(module, nn.Embedding)
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if name not in known and "bias" not in name.rpartition(".")[2]
        if parameter.ndim > 1 and min(parameter.shape[-2:]) >= _NARROWEST_PROJECTION
    }


def find_attention(model: Any) -> list[str]:
    stack, blocks = find_blocks(model)
    inside = blocks.named_modules(prefix=stack)
    return [name for name, module in inside if hasattr(module, "is_causal") and hasattr(module, "config")]


def find_routers(model: Any) -> dict[nn.Module, int]:
    """The modules that transformers takes the routers' logits from, and where those are in each one's output."""
    wanted: Any = (getattr(find_decoder(model), "_can_record_outputs", None) or {}).get("router_logits")
    kind, inside = getattr(wanted, "target_class", None) or (), getattr(wanted, "layer_name", None) or ""
    return {each: wanted.index for name, each in model.named_modules() if isinstance(each, kind) and inside in name}

"""Change a model that has no weights yet so that it follows a plan: projections, experts, keys and values."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..quant.plan import Plan
from ..quant.quantizers import quantize_input
from ..system.device import widen_head
from ..system.errors import UserError
from .architecture import find_attention, find_sites, float32_parameters, text_modules
from .attention import redirect
from .experts import INTERFACE
from .projection import Projection, TiedHead


def install(model: Any, plan: Plan, learn_scales: bool = False) -> dict[str, Projection]:
    """Returns the model's projections by name."""
    dtype, in_float32, layers = model.config.dtype, float32_parameters(model), {}
    for module in set(model.modules()) - text_modules(model):  # text never reaches these, so they are not loaded
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            setattr(module, name, None)
    sites = find_sites(model)
    for name, site in sites.items():
        if (site.role != "projection" or site.is_bare) and not plan.changes(name):
            continue
        parent_name, _, attribute = name.rpartition(".")
        parent, layer = model.get_submodule(parent_name), Projection(name, site, plan, dtype, learn_scales)
        if site.kind != "expert":
            _take_over(name, layer, getattr(parent, attribute))
        elif not site.is_bare:
            parent.config._experts_implementation = INTERFACE
        if site.kind == "expert":  # a module keeps its place, which is its turn in an nn.Sequential
            delattr(parent, attribute)
        setattr(parent, attribute, layer)
        layers[name] = layer

    if plan.tied:
        head = next(name for name, site in sites.items() if site.kind == "head")
        table = next(layer for layer in layers.values() if layer.kind == "embedding")
        model.set_submodule(head, TiedHead(table, model.get_submodule(head).bias))

    for name in in_float32:
        owner, _, attribute = name.rpartition(".")
        if not {name, owner} & layers.keys():
            _freeze_in_float32(model.get_submodule(owner), attribute)
    widen_head(model)
    for name in find_attention(model):
        if model._supports_attention_backend or name in plan.kv:
            redirect(model.get_submodule(name))
    for names in plan.same_input:
        _share_learned_scales([layers[name] for name in names if name in layers])
    for name, spec in plan.kv.items():
        attention = model.get_submodule(name)
        attention.kv_scales = nn.Parameter(torch.empty(2, dtype=dtype, device="meta"), requires_grad=False)
        attention.quantize_kv = partial(_quantize_kv, spec)
    return layers


def _freeze_in_float32(module: nn.Module, name: str) -> None:
    """As a buffer, since FSDP2 would cast a parameter. These are small: routers, their biases, rates of decay."""
    shape = getattr(module, name).shape
    delattr(module, name)
    module.register_buffer(name, torch.zeros(shape))


def _take_over(name: str, layer: Projection, module: nn.Module) -> None:
    layer.bias = getattr(module, "bias", None)
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return
    # Embeddings, routers and subclasses of Linear keep their own forward, and are lent the quantized weight.
    module.register_parameter("weight", None)
    module.register_parameter("bias", None)
    if others := list(module.state_dict()):
        raise UserError(f"{name} cannot be compressed, since it also holds {others[0]}. Leave it out of the rules.")
    layer.wrapped = module


def _share_learned_scales(layers: list[Projection]) -> None:
    for index, layer in enumerate(layers):
        for earlier in layers[:index]:
            if layer.spec and layer.spec.per == "tensor" and layer.spec == earlier.spec:
                layer.log_scale = earlier.log_scale
            if layer.input_spec == earlier.input_spec:
                layer.log_input_scale = earlier.log_input_scale


def _quantize_kv(spec: Any, attention: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_input(key, spec, attention.kv_scales[:1]), quantize_input(value, spec, attention.kv_scales[1:])

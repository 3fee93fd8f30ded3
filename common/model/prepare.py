"""Prepare a transformers model for a plan: swap in Projections, and attach the quantizers of keys and values."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..quant.formats import Spec
from ..quant.plan import LayerInfo, Plan
from ..quant.quantizers import fake_quantize_activations
from ..system.errors import UserError
from .architecture import describe_layers, find_attention, float32_parameters, text_modules
from .attention import redirect_attention
from .experts import INTERFACE
from .matmul import upcast_head
from .projection import Projection
from .special_layers import BareExperts, TiedHead, WrappingProjection


def prepare_model(model: Any, plan: Plan, learn_scales: bool = False) -> dict[str, Projection]:
    """Change a model that has no weights yet so that it follows `plan`, and return its Projections by name."""
    in_float32 = float32_parameters(model)
    _drop_unused_tensors(model)

    layers = {}
    infos = describe_layers(model)
    for name, info in infos.items():
        is_always_replaced = info.role == "projection" and not info.is_bare
        if is_always_replaced or plan.changes(name):
            layers[name] = _replace_layer(model, name, info, plan, learn_scales)
    for names in plan.same_input:
        _share_learned_scales([layers[name] for name in names if name in layers])

    if plan.tied:
        head = next(name for name, info in infos.items() if info.kind == "head")
        embedding = next(layer for layer in layers.values() if layer.kind == "embedding")
        model.set_submodule(head, TiedHead(embedding, model.get_submodule(head).bias))
    for name in in_float32:
        owner, _, attribute = name.rpartition(".")
        if name not in layers and owner not in layers:
            _freeze_in_float32(model.get_submodule(owner), attribute)
    upcast_head(model)

    for name in find_attention(model):
        if model._supports_attention_backend or name in plan.kv:
            redirect_attention(model.get_submodule(name))
    for name, spec in plan.kv.items():
        attention = model.get_submodule(name)
        scales = torch.empty(2, dtype=model.config.dtype, device="meta")  # one for the keys, and one for the values
        attention.kv_scales = nn.Parameter(scales, requires_grad=False)
        attention.quantize_kv = partial(_fake_quantize_kv, spec)
    return layers


def _drop_unused_tensors(model: Any) -> None:
    """Remove the tensors that text never reaches, such as a vision tower's, so that they are not loaded."""
    for module in set(model.modules()) - text_modules(model):
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            setattr(module, name, None)


def _replace_layer(model: Any, name: str, info: LayerInfo, plan: Plan, learn_scales: bool) -> Projection:
    """Put the right kind of Projection in place of a module, or of a parameter that holds experts."""
    parent_name, _, attribute = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    replaced = getattr(parent, attribute)
    arguments = (name, info, plan, model.config.dtype, learn_scales)
    layer: Projection
    if info.kind == "expert":
        delattr(parent, attribute)  # a module is not deleted, since it would lose its place in an nn.Sequential
        if info.is_bare:
            layer = BareExperts(*arguments)
        else:
            layer = Projection(*arguments)
            parent.config._experts_implementation = INTERFACE
    elif type(replaced).forward in (nn.Linear.forward, Conv1D.forward):
        layer = Projection(*arguments)
        layer.bias = getattr(replaced, "bias", None)
    else:
        layer = WrappingProjection(*arguments)
        layer.bias = getattr(replaced, "bias", None)
        layer.wrapped = _without_parameters(name, replaced)
    setattr(parent, attribute, layer)
    return layer


def _without_parameters(name: str, module: nn.Module) -> nn.Module:
    module.register_parameter("weight", None)
    module.register_parameter("bias", None)
    if others := list(module.state_dict()):
        raise UserError(f"{name} cannot be compressed, since it also holds {others[0]}. Leave it out of the rules.")
    return module


def _freeze_in_float32(module: nn.Module, name: str) -> None:
    """Turn a parameter into a float32 buffer, which FSDP2 does not cast. These are small, such as routers' biases."""
    shape = getattr(module, name).shape
    delattr(module, name)
    module.register_buffer(name, torch.zeros(shape))


def _share_learned_scales(layers: list[Projection]) -> None:
    """Tie the learned per-tensor scales of layers that engines fuse into one matrix, such as q, k and v."""
    for index, layer in enumerate(layers):
        for earlier in layers[:index]:
            if layer.spec and layer.spec.per == "tensor" and layer.spec == earlier.spec:
                layer.log_scale = earlier.log_scale
            if layer.input_spec == earlier.input_spec:
                layer.log_input_scale = earlier.log_input_scale


def _fake_quantize_kv(spec: Spec, attention: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    key = fake_quantize_activations(key, spec, attention.kv_scales[:1])
    value = fake_quantize_activations(value, spec, attention.kv_scales[1:])
    return key, value

"""Put projections into a transformers model, and reach its experts and its keys and values."""

import copy
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.pytorch_utils import Conv1D

from .architecture import Site, find_attention
from .errors import UserError
from .plan import Plan
from .process import device
from .products import CPU_LACKS_BF16, causal_attention, linear
from .projection import Projection
from .quantizers import quantize_input

_INTERFACE, _WIDENED_SDPA = "nanoqat", "nanoqat_widened_sdpa"
_SDPA_EXTRAS = ("position_bias", "softcap")


def install(model: Any, sites: dict[str, Site], plan: Plan, learn_scales: bool = False) -> dict[str, Projection]:
    """Change a model that has no weights yet so that it follows the plan. Returns its projections by name."""
    dtype = model.config.dtype
    layers = {}
    for name, site in sites.items():
        if site.role != "projection" and not plan.changes(name):
            continue
        parent_name, _, attribute = name.rpartition(".")
        parent, layer = model.get_submodule(parent_name), Projection(name, site, plan, dtype, learn_scales)
        if site.kind == "expert":
            parent.config._experts_implementation = _INTERFACE
        else:
            _take_over(name, layer, getattr(parent, attribute))
        delattr(parent, attribute)
        setattr(parent, attribute, layer)
        layers[name] = layer

    if CPU_LACKS_BF16 and device().type == "cpu" and dtype == torch.bfloat16:
        _widen_other_products(model)
    for names in plan.same_input:
        _share_learned_scales([layers[name] for name in names if name in layers])
    for name, spec in plan.kv.items():
        attention = model.get_submodule(name)
        attention.kv_scales = nn.Parameter(torch.empty(2, dtype=dtype, device="meta"), requires_grad=False)
        attention.quantize_kv = partial(_quantize_kv, spec)
        attention.own_config = attention.config
        _redirect(attention, _INTERFACE)
    return layers


def _redirect(attention: Any, interface: str) -> None:
    """Only this module changes. The model still builds the mask that its own implementation wants."""
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation_internal = interface


class _WidenedHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        is_few = x.shape[:-1].numel() < 16  # widening the weight would take longer than the product
        return super().forward(x) if is_few else linear(x, self.weight, self.bias)


def _widen_other_products(model: Any) -> None:
    """Attention and the head, which are not projections; see products.py."""
    for attention in map(model.get_submodule, find_attention(model)):
        if model._supports_attention_backend and attention.config._attn_implementation == "sdpa":
            _redirect(attention, _WIDENED_SDPA)
    if type(head := model.get_output_embeddings()) is nn.Linear:
        replacement = _WidenedHead(head.in_features, head.out_features, device="meta")
        replacement.weight, replacement.bias = head.weight, head.bias
        model.set_output_embeddings(replacement)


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


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """Sort the tokens by expert, so that each projection is called once, whichever experts were chosen."""
    sorted_experts, order = chosen.flatten().sort(stable=True)
    counts = torch.bincount(sorted_experts, minlength=experts.down_proj.shape[0]).tolist()

    def project(name: str, x: Tensor) -> Tensor:
        y = getattr(experts, name)(x, counts)
        return y + getattr(experts, f"{name}_bias")[sorted_experts] if experts.has_bias else y

    x = hidden.repeat_interleave(chosen.shape[-1], dim=0)[order]
    x = experts._apply_gate(project("gate_up_proj", x)) if experts.has_gate else experts.act_fn(project("up_proj", x))
    x = project("down_proj", x)
    if experts.has_post_expert_norm:
        x = experts._apply_post_expert_norm(x, sorted_experts)
    x = x[order.argsort()].view(*chosen.shape, -1)
    return (x * routing_weights[..., None]).sum(dim=1).to(hidden.dtype)


def _quantize_kv(spec: Any, attention: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_input(key, spec, attention.kv_scales[:1]), quantize_input(value, spec, attention.kv_scales[1:])


def _run_attention(attention: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    key, value = attention.quantize_kv(attention, key, value)
    redirected, attention.config = attention.config, attention.own_config
    try:
        eager = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
        attend = AttentionInterface().get_interface(attention.config._attn_implementation, eager)
        return attend(attention, query, key, value, *args, **kwargs)
    finally:
        attention.config = redirected


def _run_widened_sdpa(attention: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    wide = query.float(), key.float(), value.float()
    is_causal = getattr(attention, "is_causal", True) and kwargs.get("is_causal") is not False
    is_plain = mask is None and not kwargs.get("dropout") and all(kwargs.get(name) is None for name in _SDPA_EXTRAS)
    if is_causal and is_plain and query.shape[2] == key.shape[2] and value.shape[-1] == key.shape[-1]:
        return causal_attention(*wide, kwargs.get("scaling")).to(query.dtype), None
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    output, _ = sdpa_attention_forward(attention, *wide, mask, **kwargs)
    return output.to(query.dtype), None


AttentionInterface.register(_WIDENED_SDPA, _run_widened_sdpa)
ExpertsInterface.register(_INTERFACE, _run_experts)
AttentionInterface.register(_INTERFACE, _run_attention)

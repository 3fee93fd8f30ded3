"""Find the parts of a transformers model by what they are, put projections in, and reach experts, keys and values."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from ..quant.plan import Plan, Site
from ..quant.quantizers import quantize_input
from ..system.device import widen_head
from ..system.errors import UserError
from .attention import redirect
from .projection import Projection

_INTERFACE = "nanoqat"


def unique_tensors(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Parameters and saved buffers, a tied one only under its first name; and a map from every name to that one."""
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    aliases = {name: first_names.setdefault(id(tensor), name) for name, tensor in state.items()}
    return {name: state[name] for name in first_names.values()}, aliases


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The stack of repeated blocks, and its name: the decoder's list of modules that holds the most weights."""
    inside = set(model.get_decoder().modules())
    lists = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList) and part in inside]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of blocks to shard and calibrate. Use another model.")
    return max(lists, key=lambda named: sum(parameter.numel() for parameter in named[1].parameters()))


def first_tensor(output: Any) -> torch.Tensor:
    """Of a module's output. Those that give several put the hidden states, or a router's logits, first."""
    return output if isinstance(output, torch.Tensor) else output[0]


def find_sites(model: Any) -> dict[str, Site]:
    stack = find_blocks(model)[0] + "."
    sites = {}
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):  # set by the experts interface
            for key, parameter in module.named_parameters(recurse=False):
                if parameter.ndim == 3:
                    shape = (parameter.mT if module.is_transposed else parameter).shape
                    sites[f"{name}.{key}"] = Site("expert", tuple(shape), f"{name}.{key}", module.is_transposed)
        elif isinstance(weight, nn.Parameter) and weight.ndim == 2:
            if module is model.get_output_embeddings():
                kind = "head"
            elif module is model.get_input_embeddings():
                kind = "embedding"
            elif hasattr(model.get_submodule(name.rpartition(".")[0]), "experts"):
                kind = "router"
            elif name.startswith(stack) and isinstance(module, nn.Linear | Conv1D):
                kind = "conv1d" if isinstance(module, Conv1D) else "linear"
            else:
                continue
            shape = (weight.T if kind == "conv1d" else weight).shape
            sites[name] = Site(kind, tuple(shape), f"{name}.weight", transposed=kind == "conv1d")
    return sites


def find_attention(model: Any) -> list[str]:
    stack, blocks = find_blocks(model)
    inside = blocks.named_modules(prefix=stack)
    return [name for name, module in inside if hasattr(module, "is_causal") and hasattr(module, "config")]


def find_routers(model: Any) -> dict[nn.Module, int]:
    """The modules that transformers takes the routers' logits from, and where those are in each one's output."""
    wanted: Any = (getattr(model.get_decoder(), "_can_record_outputs", None) or {}).get("router_logits")
    kind, inside = getattr(wanted, "target_class", None) or (), getattr(wanted, "layer_name", None) or ""
    return {each: wanted.index for name, each in model.named_modules() if isinstance(each, kind) and inside in name}


def install(model: Any, plan: Plan, learn_scales: bool = False) -> dict[str, Projection]:
    """Change a model that has no weights yet so that it follows the plan. Returns its projections by name."""
    dtype = model.config.dtype
    layers = {}
    for name, site in find_sites(model).items():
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
    """Sort the tokens by expert, so that each projection is one grouped product, whichever experts were chosen."""
    sorted_experts, order = chosen.flatten().sort(stable=True)
    back, each_expert = order.argsort(), torch.arange(experts.down_proj.shape[0], device=chosen.device)
    ends = torch.searchsorted(sorted_experts, each_expert, right=True, out_int32=True)

    def project(name: str, x: Tensor) -> Tensor:
        y = getattr(experts, name)(x, ends)
        return y + getattr(experts, f"{name}_bias")[sorted_experts] if experts.has_bias else y

    x = _Permuted.apply(hidden.repeat_interleave(chosen.shape[-1], dim=0), order, back)
    x = experts._apply_gate(project("gate_up_proj", x)) if experts.has_gate else experts.act_fn(project("up_proj", x))
    x = project("down_proj", x)
    if getattr(experts, "has_post_expert_norm", False):
        x = experts._apply_post_expert_norm(x, sorted_experts)
    x = _Permuted.apply(x, back, order).view(*chosen.shape, -1)
    return (x * routing_weights[..., None]).sum(dim=1).to(hidden.dtype)


class _Permuted(torch.autograd.Function):
    """Indexing's own gradient allows for rows that repeat, which takes a sort or atomic additions."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[ctx.saved_tensors[0]], None, None


def _quantize_kv(spec: Any, attention: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_input(key, spec, attention.kv_scales[:1]), quantize_input(value, spec, attention.kv_scales[1:])


ExpertsInterface.register(_INTERFACE, _run_experts)

"""Any torch optimizer on FSDP2's shards: its step, and its state for a checkpoint.

An optimizer that treats every number by itself works on the shards. For any other, such as Muon, each parameter has an
owner among its ranks, whose optimizer gets it whole. That computes what one process would, with state and work divided.
"""

import copy
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_all, tree_map_only

from ..model.language_model import LanguageModel
from ..system.device import device
from ..system.ranks import is_main, rank, world_size
from ..system.shards import SavedState, local, my_rows, shard_group, shards_to_save, whole

Optimizers = Sequence[Optimizer]
_ELEMENTWISE = [getattr(optim, n) for n in ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")]
_GROUPS = "param_groups"  # beside the names of parameters


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _owners(optimizer: Optimizer) -> dict[Any, int]:
    """Share the parameters out evenly among the ranks. An elementwise optimizer needs no owners."""
    if type(optimizer) in _ELEMENTWISE:
        return {}
    owners, loads = {}, [0] * world_size()
    for parameter in sorted(parameters_of(optimizer), key=lambda parameter: -parameter.numel()):
        owners[parameter] = min(range(shard_group(parameter).size()), key=loads.__getitem__)
        loads[owners[parameter]] += parameter.numel()
    return owners


@contextmanager
def stepping_whole_tensors(optimizer: Optimizer) -> Iterator[None]:
    """Give an optimizer that is not elementwise only this rank's own parameters, whole, during each `step()`."""
    owners, lists = _owners(optimizer), [group["params"] for group in optimizer.param_groups]
    mine: dict[Tensor, Tensor] = {}
    depth = 0  # a subclass's step may call its parent's, which runs the hooks again

    def gather_mine(*_: Any) -> None:
        nonlocal depth
        depth += 1
        if depth > 1:
            return
        for parameter in (parameter for parameter in owners if parameter.grad is not None):
            sharded = [parameter, parameter.grad, optimizer.state.pop(parameter, {})]
            value, gradient, state = tree_map_only(DTensor, lambda each: whole(each).to(local(each).device), sharded)
            if shard_group(parameter).rank() == owners[parameter]:
                mine[parameter] = nn.Parameter(value)
                mine[parameter].grad, optimizer.state[mine[parameter]] = gradient, state
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = [mine[parameter] for parameter in parameters if parameter in mine]

    def share_out(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if depth:
            return
        for parameter in (parameter for parameter in owners if parameter.grad is not None):
            if parameter in mine:
                optimizer.state[parameter] = optimizer.state.pop(mine[parameter])
                value = mine.pop(parameter).detach().to(device()).contiguous()
            else:
                value = torch.empty(parameter.shape, dtype=parameter.dtype, device=device())
            dist.broadcast(value, group=shard_group(parameter), group_src=owners[parameter])
            local(parameter).copy_(my_rows(value, parameter))
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters

    with ExitStack() as hooks:
        if owners:
            hooks.enter_context(optimizer.register_step_pre_hook(gather_mine))
            hooks.enter_context(optimizer.register_step_post_hook(share_out))
        yield


def describe_optimizers(optimizers: Optimizers) -> list[dict[str, Any]]:
    """Return what a resume must find unchanged: each optimizer's class, and the sizes of its groups."""
    return [{"class": type(one).__name__, "groups": [len(g["params"]) for g in one.param_groups]} for one in optimizers]


def state_to_save(
    model: LanguageModel, optimizers: Optimizers, leave_out: Container[str]
) -> tuple[dict[str, Tensor], dict]:
    """Return this rank's shards of the model and of the optimizers' state, and its part of their unsharded state."""
    names = {tensor: name for name, tensor in model.tensors.items()}
    shards: dict[str, Tensor] = {}
    rest: dict[str, Any] = {}
    for optimizer in optimizers:
        owners = _owners(optimizer)
        for parameter, state in optimizer.state.items():
            sharded = {key for key, value in state.items() if isinstance(value, DTensor)}
            if not owners:
                shards |= {f"optimizer.{names[parameter]}.{key}": state[key] for key in sorted(sharded)}
            if rank() == owners.get(parameter, 0) and not (owners and sharded):  # or else it has taken no step yet
                rest[names[parameter]] = {key: value for key, value in state.items() if key not in sharded}
    if is_main():
        rest[_GROUPS] = [_settings_of(group) for optimizer in optimizers for group in optimizer.param_groups]
    shards |= {f"model.{name}": tensor for name, tensor in model.tensors.items() if name not in leave_out}
    return shards_to_save(shards), rest


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's plain values, where some optimizers count their steps. The rest comes from the script again."""
    plain = partial(tree_all, lambda leaf: isinstance(leaf, int | float | str | Tensor | None))
    return {key: item for key, item in group.items() if key != "params" and plain(item)}


def restore(saved: SavedState, model: LanguageModel, optimizers: Optimizers = ()) -> None:
    """Load a checkpoint's state. torch's own `load_state_dict` would cast every tensor to its parameter's dtype."""
    # Frozen tensors are loaded too, since calibrating again may have given other scales.
    for name in sorted(saved.names("model.") & model.tensors.keys()):
        saved.fill(f"model.{name}", model.tensors[name])

    names = {tensor: name for name, tensor in model.tensors.items()}
    rest, sharded_keys = saved.unsharded, defaultdict(list)
    for name, _, key in (entry.rpartition(".") for entry in sorted(saved.names("optimizer."))):
        sharded_keys[name].append(key)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group, settings in zip(groups, rest.get(_GROUPS, []), strict=False):
        group.update(copy.deepcopy(settings))

    for optimizer in optimizers:
        owners = _owners(optimizer)
        for group in optimizer.param_groups:
            for parameter in (parameter for parameter in group["params"] if names[parameter] in rest):
                optimizer.state.pop(parameter, None)
                if not owners or shard_group(parameter).rank() == owners[parameter]:
                    name, place = names[parameter], partial(_placed, parameter, group)
                    sharded = {key: torch.empty_like(parameter) for key in sharded_keys[name]}
                    optimizer.state[parameter] = tree_map_only(Tensor, place, rest[name]) | sharded
                    for key, tensor in sharded.items():
                        saved.fill(f"optimizer.{name}.{key}", tensor)


def _placed(parameter: Tensor, group: dict[str, Any], tensor: Tensor) -> Tensor:
    """Copy a tensor to where the optimizer keeps it. Counters are on the host, unless its step is one kernel."""
    is_on_host = not (tensor.ndim or group.get("fused") or group.get("capturable"))
    return tensor.to("cpu" if is_on_host else local(parameter).device, copy=True)

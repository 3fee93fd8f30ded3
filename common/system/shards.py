"""Tensors that are spread over the ranks, and any torch optimizer on them: its step, and its state for a checkpoint.

FSDP2 cuts a tensor's first dimension, and the last pieces may be empty. An optimizer that treats every number by itself
works on those shards. For any other, such as Muon, each parameter has an owner among its ranks, whose optimizer gets it
whole. That computes what one process would, with state and work divided.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_all, tree_map_only

from .device import device
from .ranks import is_main, rank, stop_alone_if_requested, world_size

Optimizers = Sequence[Optimizer]
_ELEMENTWISE = [getattr(optim, n) for n in ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")]
_GROUPS = "param_groups"  # beside the names of parameters


@cache
def device_mesh(shard_size: int) -> DeviceMesh:
    if shard_size in (0, world_size()):
        return init_device_mesh(device().type, (world_size(),), mesh_dim_names=("shard",))
    return init_device_mesh(device().type, (world_size() // shard_size, shard_size), mesh_dim_names=("copy", "shard"))


def shard_group(tensor: Any) -> dist.ProcessGroup:
    """The ranks that hold one copy of it between them."""
    return tensor.device_mesh.get_group("shard")


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def my_rows(whole: Any, sharded: Any) -> Any:
    mesh = sharded.device_mesh
    size = -(-len(whole) // mesh.size(mesh.ndim - 1))
    return whole[size * mesh.get_local_rank("shard") :][:size]


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for the same tensor."""
    tensor = tensor.detach().to(device())
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like_fsdp(parameter: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """A meta parameter that FSDP2 does not manage. So optimizers and checkpoints meet one kind of tensor."""
    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    return nn.Parameter(distribute_tensor(parameter, mesh, placements, src_data_rank=None), parameter.requires_grad)


def gathered(tensor: Any) -> Any:
    """Such a parameter whole, with its gradient, within a forward pass."""
    if not isinstance(tensor, DTensor):
        return tensor
    tensor = tensor.to(tensor.device_mesh.device_type)
    return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def allocate(parameter: Any, where: torch.device) -> None:
    """Give a meta parameter memory. It stays the same object, so tied and shared parameters stay so."""
    memory = torch.empty_like(local(parameter), device=where)
    sharded = DTensor(memory, parameter._spec, requires_grad=False) if isinstance(parameter, DTensor) else memory
    torch.utils.swap_tensors(parameter, nn.Parameter(sharded, parameter.requires_grad))


def fill(tensors: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    with torch.no_grad():
        for name, tensor in tensors.items():
            stop_alone_if_requested()
            local(tensor).copy_(my_rows(read(name), tensor) if isinstance(tensor, DTensor) else read(name))


def shards_to_save(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return this rank's part of these. The ranks that hold the first copy of a tensor save it between them."""
    ranks = {name: shard_group(t).size() if isinstance(t, DTensor) else 1 for name, t in tensors.items()}
    return {name: local(tensor).detach() for name, tensor in tensors.items() if rank() < ranks[name]}


class Piece(NamedTuple):
    """The rows of a tensor that one rank saved."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class SavedState(NamedTuple):
    pieces: dict[str, list[Piece]]  # of `model.<name>` and `optimizer.<name>.<key>`, in the order of their rows
    unsharded: dict[str, Any]  # the rest of what `optimizer_state` gave, from all ranks

    def names(self, prefix: str) -> set[str]:
        return {name.removeprefix(prefix) for name in self.pieces if name.startswith(prefix)}

    def read(self, name: str) -> Tensor:
        parts = [piece.read() for piece in self.pieces[name]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @torch.no_grad()
    def fill(self, name: str, tensor: Tensor) -> None:
        """Copy this rank's rows into `tensor`. Another number of ranks may have saved them."""
        if not isinstance(tensor, DTensor):
            tensor.copy_(self.read(name))
            return
        mine, start = my_rows(range(len(tensor)), tensor), 0
        for piece in self.pieces[name]:
            first, end = max(mine.start, start), min(mine.stop, start + piece.shape[0])
            if first < end:
                local(tensor)[first - mine.start : end - mine.start] = piece.read()[first - start : end - start]
            start += piece.shape[0]


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _owners(optimizer: Optimizer) -> dict[Any, int]:
    if type(optimizer) in _ELEMENTWISE:
        return {}
    owners, loads = {}, [0] * world_size()
    for parameter in sorted(parameters_of(optimizer), key=lambda parameter: -parameter.numel()):
        owners[parameter] = min(range(shard_group(parameter).size()), key=loads.__getitem__)
        loads[owners[parameter]] += parameter.numel()
    return owners


@contextmanager
def stepping_whole_tensors(optimizer: Optimizer) -> Iterator[None]:
    """If it needs that, during each `step()` the optimizer has only this rank's own parameters, as ordinary tensors."""
    owners, lists = _owners(optimizer), [group["params"] for group in optimizer.param_groups]
    mine: dict[Tensor, Tensor] = {}
    depth = 0  # a subclass's step may call its parent's, which runs the hooks again

    def gather_mine(*_: Any) -> None:
        nonlocal depth
        if (depth := depth + 1) > 1:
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
        if depth := depth - 1:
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


def optimizer_state(optimizers: Optimizers, names: dict[Tensor, str]) -> tuple[dict[str, Tensor], dict]:
    """The sharded part, and what this rank has to keep of the rest. One copy of the model speaks for all."""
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
    return shards, rest


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Some optimizers count their steps there. Functions and other objects come from the script again."""
    plain = partial(tree_all, lambda leaf: isinstance(leaf, int | float | str | Tensor | None))
    return {key: item for key, item in group.items() if key != "params" and plain(item)}


def restore_optimizers(optimizers: Optimizers, names: dict[Tensor, str], saved: SavedState) -> None:
    """Torch's own `load_state_dict` would cast every tensor to its parameter's dtype."""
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
    """Optimizers keep their counters on the host, unless their step is one kernel."""
    is_on_host = not (tensor.ndim or group.get("fused") or group.get("capturable"))
    return tensor.to("cpu" if is_on_host else local(parameter).device, copy=True)

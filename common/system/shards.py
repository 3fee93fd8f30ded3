"""Tensors that are spread over the ranks. FSDP2 cuts a tensor's first dimension, and the last pieces may be empty."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from .device import device
from .ranks import progress_bar, rank, stop_alone_if_requested, world_size


@cache
def device_mesh(shard_size: int) -> DeviceMesh:
    if shard_size in (0, world_size()):
        return init_device_mesh(device().type, (world_size(),), mesh_dim_names=("shard",))
    return init_device_mesh(device().type, (world_size() // shard_size, shard_size), mesh_dim_names=("copy", "shard"))


def shard_group(tensor: Any) -> dist.ProcessGroup:
    """Return the ranks that hold one copy of the tensor between them."""
    return tensor.device_mesh.get_group("shard")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard, as an ordinary tensor that shares its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def my_rows(whole: Any, sharded: Any) -> Any:
    """Cut from `whole` the rows that this rank holds of `sharded`."""
    mesh = sharded.device_mesh
    size = -(-len(whole) // mesh.size(mesh.ndim - 1))
    return whole[size * mesh.get_local_rank("shard") :][:size]


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor. Every rank must ask for the same one."""
    tensor = tensor.detach().to(device())
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like_fsdp(parameter: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """Shard a meta parameter that FSDP2 does not manage, so that optimizers and checkpoints meet one kind of tensor."""
    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    return nn.Parameter(distribute_tensor(parameter, mesh, placements, src_data_rank=None), parameter.requires_grad)


def gathered(tensor: Any) -> Any:
    """Gather such a parameter within a forward pass, with its gradient. Any other tensor is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    tensor = tensor.to(tensor.device_mesh.device_type)
    return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def allocate(parameter: Any, where: torch.device) -> None:
    """Give a meta parameter memory. It stays the same object, so tied and shared parameters stay so."""
    memory = torch.empty_like(local(parameter), device=where)
    sharded = DTensor(memory, parameter._spec, requires_grad=False) if isinstance(parameter, DTensor) else memory
    torch.utils.swap_tensors(parameter, nn.Parameter(sharded, parameter.requires_grad))


def move_buffers(model: nn.Module) -> None:
    """Move a model's buffers to the device, and leave its parameters where they are."""
    for buffer in model.buffers():
        torch.utils.swap_tensors(buffer, buffer.to(device(), copy=True))


def fill(tensors: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    with torch.no_grad(), progress_bar("loading", len(tensors), delay=5) as progress:
        for name, tensor in tensors.items():
            stop_alone_if_requested()
            local(tensor).copy_(my_rows(read(name), tensor) if isinstance(tensor, DTensor) else read(name))
            progress.update()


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
    unsharded: dict[str, Any]  # the rest of the optimizers' state, from all ranks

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

"""FSDP2: wrap a model that has no weights, fill each rank's shards from a reader, and gather a tensor back."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from .flags import RunFlags
from .process import device, world_size
from .weights import Reader


@cache
def device_mesh(shard_size: int) -> DeviceMesh:
    if shard_size in (0, world_size()):
        return init_device_mesh(device().type, (world_size(),), mesh_dim_names=("shard",))
    return init_device_mesh(device().type, (world_size() // shard_size, shard_size), mesh_dim_names=("copy", "shard"))


def shard(root: nn.Module, blocks: nn.ModuleList, dtype: torch.dtype, flags: RunFlags) -> list[Any]:
    """Returns the FSDP2 units: each block, and the root with all that is outside them."""
    options: dict[str, Any] = {
        "mesh": device_mesh(flags.shard_size),
        # Inputs are left alone: casting would round the rotary tables, and wrap position ids for nothing.
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(device().type == "cuda") if flags.cpu_offload else OffloadPolicy(),
    }
    units: list[Any] = [fully_shard(block, **options) for block in blocks]
    # The loss uses the head after the forward pass, so the root stays gathered until backward ends.
    units.append(fully_shard(root, reshard_after_forward=False, **options))
    for unit in units if world_size() > 1 else []:
        # Losses are already divided by the step's global token count, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return units


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def my_rows(whole: Tensor, sharded: Any) -> Tensor:
    """FSDP2 cuts the first dimension into equal pieces, of which the last ones may be short or empty."""
    mesh = sharded.device_mesh
    size = -(-len(whole) // mesh.size(mesh.ndim - 1))
    return whole[size * mesh.get_local_rank("shard") :][:size]


def allocate(parameter: Any, where: torch.device) -> None:
    """Give a sharded meta parameter memory. It stays the same object, so tied and shared parameters stay so."""
    memory = torch.empty_like(local(parameter), device=where)
    sharded = DTensor(memory, parameter._spec, requires_grad=False)
    torch.utils.swap_tensors(parameter, nn.Parameter(sharded, parameter.requires_grad))


def fill(tensors: dict[str, Tensor], read: Reader) -> None:
    with torch.no_grad():
        for name, tensor in tensors.items():
            local(tensor).copy_(my_rows(read(name), tensor) if isinstance(tensor, DTensor) else read(name))


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for the same tensor."""
    tensor = tensor.detach().to(device())
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

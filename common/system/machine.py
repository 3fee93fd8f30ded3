"""The devices that a run is planned for: those that it runs on, or those that a --dry_run is told of."""

from dataclasses import dataclass

from .device import device, device_memory, kind_of
from .ranks import world_size
from .sizes import parse_size

_USUAL_GPU = 80 * 10**9


@dataclass(frozen=True)
class Machine:
    """Each field means what the flag of its name means."""

    num_gpus: int
    device_memory: str | None
    shard_size: int

    @property
    def ranks(self) -> int:
        return self.num_gpus or max(world_size(), self.shard_size)

    @property
    def shards(self) -> int:
        """The ranks that share one copy of the model."""
        return self.shard_size or self.ranks

    @property
    def kind(self) -> str:
        return "accelerator" if self.num_gpus else kind_of(device())

    @property
    def memory(self) -> int:
        """One rank's, in bytes."""
        if self.device_memory:
            return parse_size(self.device_memory, "--device_memory")
        return device_memory() if self.kind == kind_of(device()) else _USUAL_GPU

    @property
    def usable_memory(self) -> float:
        """What tensors may take. The rest is for CUDA, NCCL and the gaps that the allocator leaves."""
        return 0.9 * self.memory

"""The device that this rank computes on: choosing it, copying to it, and its memory."""

import ctypes
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import UserError

LOGITS_PER_CHUNK = {"cpu": 15 << 20, "accelerator": 256 << 20}  # how many logits a loss computes at a time
CPU_LACKS_BF16 = not any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


@cache
def _accelerator() -> str | None:
    """Return the type of this machine's accelerator, such as "cuda", or None."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and found.type != "mps" else None  # mps has neither float64 nor collectives


def device() -> torch.device:
    """Return this rank's device."""
    kind = _accelerator()
    return torch.device(kind, torch.accelerator.current_device_index()) if kind else torch.device("cpu")


def kind_of(where: torch.device) -> str:
    return "cpu" if where.type == "cpu" else "accelerator"


def take_device() -> str:
    """Select this rank's device, and return the back ends for a process group on it."""
    kind = _accelerator()
    if not kind:
        reuse_freed_memory()
        return "gloo"
    # cuDNN's attention builds a plan for each new shape, and sampling, calibration and padded batches have many.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    return f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"


def check_enough_devices() -> None:
    """Refuse to start more ranks on this machine than it has GPUs."""
    if not _accelerator():
        return
    gpus = torch.accelerator.device_count()
    ranks = int(os.getenv("LOCAL_WORLD_SIZE", 1))
    if gpus < ranks:
        raise UserError(f"--nproc_per_node {ranks} is more than the {gpus} GPUs here. Lower it.")


@contextmanager
def deterministic() -> Iterator[None]:
    """Use only kernels that repeat bit for bit."""
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, so it stays
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def upload(values: Any) -> Tensor:
    """Copy values to this rank's device, without waiting for the work that the device has queued."""
    return torch.as_tensor(values).to(device(), non_blocking=True)


def device_memory() -> int:
    """Return the memory of this rank's device, in bytes. Ranks on a CPU share their machine's."""
    if device().type == "cpu":
        return host_memory()
    return torch.get_device_module(device()).get_device_properties(device()).total_memory


def host_memory() -> int:
    """Return this rank's share of its machine's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.getenv("LOCAL_WORLD_SIZE", 1))


def peak_bytes() -> int:
    """Return the most memory that this rank has used on its device."""
    if _accelerator():
        return torch.get_device_module(device()).max_memory_allocated()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Not getrusage, which on Linux starts from the peak of the process that launched this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def reuse_freed_memory() -> None:
    """Tell glibc to keep freed memory. By default it hands large blocks back, and page faults slow each step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, most_mappings = -1, -4
        mallopt(trim_threshold, 2**31 - 1)  # the most that it takes
        mallopt(most_mappings, 0)

"""Ranks and devices: joining the group, agreeing on small things, and stopping together."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from .errors import Interrupted, UserError

T = TypeVar("T")

# Huge pages fault far less often. torch reads this when it makes its first tensor, which importing transformers does.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Ranks wait for one another's slow work on a gloo group of their own, so that NCCL's watchdog never sees the wait.
# The limit can be this long because a rank that dies closes its sockets, which ends the wait at once.
_PATIENCE = timedelta(days=7)
_control_group: Any = None
_stop_signal = 0


def join_ranks() -> None:
    """Start the process group. Plain `python` is a group of one, so every run takes the same path."""
    global _control_group
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, _note_signal)
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    else:
        _reuse_freed_memory()
    alone: dict[str, Any] = {} if "MASTER_ADDR" in os.environ and "RANK" in os.environ else _group_of_one()
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(minutes=30), **alone)
    _control_group = patient_group()


def patient_group() -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def _group_of_one() -> dict[str, Any]:
    return {"store": dist.HashStore(), "rank": 0, "world_size": 1}


def _reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and a CPU step then spends its time on page faults.

    Huge pages fault cheaply, though, and torch aligns its blocks from 2 MiB on to them, which riddles a heap with gaps.
    """
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    has_huge_pages = (
        os.environ["THP_MEM_ALLOC_ENABLE"] == "1" and setting.exists() and "[never]" not in setting.read_text()
    )
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, (2 if has_huge_pages else 32) << 20)


def _note_signal(number: int, _frame: object) -> None:
    global _stop_signal
    _stop_signal = number


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def control_group() -> Any:
    return _control_group


def say(text: str, file: TextIO | None = None) -> None:
    """Print once, whatever the number of ranks, and above any progress bar."""
    if is_main():
        with tqdm.external_write_mode() if sys.stderr.isatty() else nullcontext():
            print(text, file=file, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def progress_bar(label: str, total: int, done: int = 0) -> tqdm:
    options: dict[str, Any] = {"leave": False}
    if not sys.stderr.isatty():  # a job's log keeps every refresh, so it gets few, a line each
        line = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]\n"
        options |= {"bar_format": line, "mininterval": 30, "maxinterval": 600, "position": 0}
    return tqdm(desc=label, total=total, initial=done, disable=not is_main(), **options)


def gather(value: T) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_control_group)
    return values


def sum_over_ranks(*numbers: float) -> list[float]:
    totals = torch.tensor(numbers, dtype=torch.float64)
    if world_size() > 1:
        dist.all_reduce(totals, group=_control_group)
    return totals.tolist()


def together(work: Callable[[], T]) -> T:
    """Do `work` on every rank, each for itself. If it fails on any, it fails on all, with the same message."""
    result: Any = None
    failure = None
    try:
        result = work()
    except (UserError, Interrupted, OSError) as error:
        failure = error
    for shared in gather(failure):
        if shared:
            raise shared
    return result


def on_main(work: Callable[[], T]) -> T:
    """Do `work` on the first rank while the others wait, however long it takes. All get its result or its error."""
    results: list[Any] = gather(together(work if is_main() else lambda: None))
    return results[0]


def stop_requested() -> bool:
    """Whether any rank got SIGTERM or SIGUSR1. Every rank must ask at the same point."""
    return sum_over_ranks(_stop_signal)[0] > 0


def stop_if_requested() -> None:
    if stop_requested():
        raise Interrupted


def stop_alone_if_requested() -> None:
    """For long work inside `on_main` or `together`, which pass the interruption on to the other ranks."""
    if _stop_signal:
        raise Interrupted

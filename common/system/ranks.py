"""The ranks of a job: starting them, agreeing on small things, and stopping or failing together with one message."""

import atexit
import ctypes
import errno
import gc
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TextIO, TypeVar

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

from .device import check_enough_devices, take_device
from .errors import Interrupted, UserError

T = TypeVar("T")

# Ranks wait for one another's slow work on a gloo group of their own, so that NCCL's watchdog never sees the wait.
# A rank that dies closes its sockets, which ends the wait at once. The limit is for one that hangs.
LONGEST_WAIT = _patience = 24 * 3600  # seconds: for downloads, tokenizing, export, and a script's own `on_main`
_stop_signal = _lone_users = 0
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: try again
_failing = threading.Lock()  # never released: of this rank's threads, the first to fail reports and exits
_RANK_FAILED = "another rank failed or was killed. Run the same command to go on from the last checkpoint."
_OUT_OF_MEMORY = (
    "out of memory. Lower --per_device_train_batch_size (and raise --gradient_accumulation_steps), "
    "--per_device_eval_batch_size, --model_max_length or --calib_size; or use --gradient_checkpointing, --lora, "
    "--lora --compress, --cpu_offload, or more GPUs. If another program shares the GPU, say what is left with "
    "--device_memory."
)


@contextmanager
def joined() -> Iterator[None]:
    """Start the process group, unless there is one. Plain `python` is a group of one, so every run takes one path.

    That group ends with its last user: compressed-tensors cannot load a model while there is one.
    """
    global _lone_users
    is_launched = "MASTER_ADDR" in os.environ and "RANK" in os.environ
    is_lone = bool(_lone_users) or not (is_launched or dist.is_initialized())
    if not dist.is_initialized():
        alone: dict[str, Any] = {} if is_launched else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(take_device(), timeout=timedelta(minutes=30), **alone)
        atexit.register(_end_groups)
        check_enough_devices()
    patient_group()
    _lone_users += is_lone
    try:
        yield
    finally:
        _lone_users -= is_lone
        if is_lone and not _lone_users:
            _end_groups()


def _end_groups() -> None:
    """Destroy the process groups, and drop every reference to them.

    gloo's threads end only with the last reference. They need Python to free the tensors of their last exchange, and
    abort the process if it is shutting down by then.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    _group.cache_clear()


def patient_group() -> Any:
    return _group("agreeing", _patience)


@cache
def _group(_purpose: str, seconds: int) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds)) if world_size() > 1 else None


@contextmanager
def waiting_at_most(seconds: int) -> Iterator[None]:
    """Limit how long ranks wait for each other. Every rank must call this, and the limit holds once all are here."""
    global _patience
    sum_over_ranks(0)
    before, _patience = _patience, seconds
    try:
        patient_group()
        yield
    finally:
        _patience = before


@contextmanager
def noting_signals() -> Iterator[None]:
    """Make SIGTERM and SIGUSR1 only set a flag, on which the work acts where it can stop."""

    def note(number: int, _frame: object = None) -> None:
        global _stop_signal
        _stop_signal = number

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        if "RANK" not in os.environ:  # a notebook lives on; a job is about to exit, and must not die of a late signal
            note(0)
            for number, handler in before.items():
                signal.signal(number, handler)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def say(text: str, file: TextIO | None = None) -> None:
    """Print once, whatever the number of ranks, and above any progress bar."""
    if is_main():
        with tqdm.external_write_mode() if sys.stderr.isatty() else nullcontext():
            print(text, file=file, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


class _LineByLine:
    """Stands in for a terminal, without the carriage returns and spaces by which tqdm redraws its line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(label: str, total: int, done: int = 0, shown: bool = True, delay: float = 0) -> tqdm:
    """Show a phase's progress and the time that is left, unless it ends within `delay` seconds."""
    options: dict[str, Any] = {"leave": False, "delay": delay}
    if not sys.stderr.isatty():  # a job's log keeps every refresh, so it gets few, a line each
        count = "{n_fmt} of {total_fmt} after {elapsed}, time left {remaining}" if total else "{n_fmt} after {elapsed}"
        line = "{desc}: " + count + "{postfix}"
        options |= {"file": _LineByLine(), "bar_format": line, "mininterval": 30, "maxinterval": 600, "position": 0}
    return tqdm(desc=label, total=total, initial=done, disable=not (shown and is_main()), **options)


def gather(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=patient_group())
    return values


def sum_over_ranks(*numbers: float) -> list[float]:
    totals = torch.tensor(numbers, dtype=torch.float64)
    if world_size() > 1:
        dist.all_reduce(totals, group=patient_group())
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
    """Do `work` on the first rank while the others wait. All get its result or its error."""
    results: list[Any] = gather(together(work if is_main() else lambda: None))
    return results[0]


@contextmanager
def entered_on_main(context: AbstractContextManager[T]) -> Iterator[T]:
    """Enter and leave `context` on the first rank alone. All ranks get its value, or its error."""
    with ExitStack() as stack:
        yield on_main(lambda: stack.enter_context(context))
        on_main(stack.close)


def stop_requested() -> bool:
    """Return whether any rank got SIGTERM or SIGUSR1. Every rank must ask at the same point."""
    return sum_over_ranks(_stop_signal)[0] > 0


def stop_if_requested() -> None:
    if stop_requested():
        raise Interrupted


def is_stop_requested_here() -> bool:
    return bool(_stop_signal)


def stop_alone_if_requested() -> None:
    """Raise Interrupted if this rank got a signal.

    This is for long work inside `on_main` or `together`, which pass the interruption on to the other ranks.
    """
    if _stop_signal:
        raise Interrupted


def run_on_this_rank(main: Callable[[], None]) -> None:
    if not gc.get_freeze_count():
        gc.freeze()  # so that collections do not walk all that the imports made
    if "TORCHELASTIC_RUN_ID" in os.environ:  # a worker that outlived torchrun would go on writing, and hold the lock
        die_with_parent()
    transformers.logging.disable_progress_bar()
    with noting_signals():
        try:
            with joined(), _watching_neighbour():
                main()
                if stop_requested():  # too late to matter, but torchrun reports a failure if it passed the signal on
                    _ask_for_requeue()
        except Interrupted:
            _ask_for_requeue()
            _fail("Stopped by a signal. Run the same command to go on.", EXIT_INTERRUPTED, prefix="")
        except KeyboardInterrupt:
            _fail("Interrupted. Run the same command to go on from the last checkpoint.", 130, prefix="")
        except Exception as error:
            _fail(_explain(error) or traceback.format_exc(), 1)


def _ask_for_requeue() -> None:
    if marker := os.environ.get("NANOQAT_REQUEUE_FILE"):
        Path(marker).touch()  # torchrun hides our exit status from the job script


@contextmanager
def _watching_neighbour() -> Iterator[None]:
    """Exit when the rank before this one dies, and so on round the ring. NCCL would wait until its timeout."""

    def listen() -> None:
        try:
            dist.recv(torch.zeros(1), (rank() - 1) % world_size(), group=ring)
        except RuntimeError:  # a dead rank's gloo socket closes at once
            _fail(_RANK_FAILED, 1)

    if ring := _group("watching", 1000 * LONGEST_WAIT):
        (listener := threading.Thread(target=listen, daemon=True)).start()
    yield
    if ring:
        dist.send(torch.zeros(1), (rank() + 1) % world_size(), group=ring)
        listener.join()
        gather(None)  # no rank leaves while another still listens
        _end_groups()


def _explain(error: Exception) -> str | None:
    text = str(error)
    if isinstance(error, UserError):
        return text
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return _OUT_OF_MEMORY
    code = error.errno if isinstance(error, OSError) else None
    from_rust = re.search(r"\(os error (\d+)\)", text)  # tokenizers and safetensors raise plain exceptions
    if (int(from_rust[1]) if from_rust else code) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "free some space, or lower --save_total_limit, and run the same command."
        return f"the disk is full ({text}). Earlier checkpoints are whole: {fix}"
    if isinstance(error, UnicodeEncodeError | UnicodeDecodeError) and error.encoding == "ascii":
        return f"this locale has only ASCII, which cannot hold {error.object!a:.200}. Set LC_ALL=C.UTF-8."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    if isinstance(error, RuntimeError) and "gloo/transport" in text and "Timed out" in text:
        fix = "Run the same command to go on from the last checkpoint. If it was only slow, raise --ddp_timeout."
        return f"another rank hangs. {fix} ({text})"
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in text):
        return f"{_RANK_FAILED} ({text})"
    return None


def _fail(message: str, status: int, prefix: str = "error: ") -> NoReturn:
    first = True
    if world_size() > 1:
        _failing.acquire()
        with suppress(RuntimeError):  # the store may have gone with the rank that held it
            first = dist.distributed_c10d._get_default_store().add("nanoqat/failures", 1) == 1
    sys.stdout.flush()
    if first:
        print(f"\n{prefix}{message}", file=sys.stderr, flush=True)
    # torchrun ends with a long report of its own, and closes it with the earliest of these files.
    if report := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        entry = {"message": message if first else "see the root cause", "timestamp": int(time.time()) - 60 * first}
        with suppress(OSError):
            Path(report).write_text(json.dumps(entry))
    if world_size() == 1:
        raise SystemExit(status)  # which a notebook survives
    time.sleep(0.5 if first else 1)  # let the others reach the same error before they see a closed connection
    os._exit(status)  # tearing the process group down would wait for ranks that may never come


def die_with_parent() -> None:
    """Have the kernel kill this process when the one that started it dies."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(signal.SIGKILL))

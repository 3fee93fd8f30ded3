"""Run a script's main function on this rank, and turn each expected failure into one message."""

import ctypes
import errno
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
import transformers

from .errors import Interrupted, UserError
from .process import join_ranks, world_size

EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: try again
_OUT_OF_MEMORY = (
    "out of memory. Lower --per_device_train_batch_size (and raise --gradient_accumulation_steps), "
    "--per_device_eval_batch_size, --model_max_length or --calib_size; or use --gradient_checkpointing, --lora, "
    "--lora --compress, --cpu_offload, or more ranks. --dry_run estimates what a run needs."
)


def launch(main: Callable[[], None]) -> None:
    """Join the other ranks, run `main`, and exit."""
    gc.freeze()  # so that collections do not walk all that the imports made
    _die_with_torchrun()
    transformers.logging.disable_progress_bar()
    join_ranks()
    try:
        main()
    except Interrupted:
        if marker := os.environ.get("NANOQAT_REQUEUE_FILE"):
            Path(marker).touch()  # torchrun hides our exit status from the job script
        _fail("stopped by a signal. Run the same command to go on.", EXIT_INTERRUPTED, prefix="")
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        _fail(message, 1)
    dist.destroy_process_group()


def _explain(error: Exception) -> str | None:
    text = str(error)
    if isinstance(error, UserError):
        return text
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return _OUT_OF_MEMORY
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"the disk is full ({text}). Earlier checkpoints are whole: free some space, or lower "
            "--save_total_limit, and run the same command."
        )
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in text):
        return f"another rank failed or was killed. Run the same command to go on from the last checkpoint. ({text})"
    return None


def _fail(message: str, status: int, prefix: str = "error: ") -> NoReturn:
    first = True
    if world_size() > 1:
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
    if world_size() > 1:
        time.sleep(0.5 if first else 1)  # let the others reach the same error before they see a closed connection
    os._exit(status)  # tearing the process group down would wait for ranks that may never come


def _die_with_torchrun() -> None:
    """A worker that outlived a killed torchrun would go on writing, and hold the output directory's lock."""
    if "TORCHELASTIC_RUN_ID" in os.environ and sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(signal.SIGKILL))

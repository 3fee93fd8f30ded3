"""Estimate the disk that a run needs, and warn if there is less."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..system.files import existing_parent
from ..system.ranks import warn
from ..system.sizes import roughly
from .memory import Job, Workload, frozen_bytes, stored_bytes, trained_numbers


@dataclass(frozen=True)
class Saving:
    """Each field means what the flag of its name means."""

    save_steps: int
    save_total_limit: int
    quantize_after: float | None


class Disk(NamedTuple):
    checkpoint: float
    fullest: float


def estimate_disk(job: Job, work: Workload, saving: Saving, steps: int, kept_outputs: int) -> Disk:
    """The disk holds the result, any fake-quantized copy of it, the calibrated start, and the checkpoints."""
    checkpoint = 12 * trained_numbers(job, work) + (0 if job.plan.adapter else frozen_bytes(job, work))
    copies = 1 + bool(job.plan.weights and job.plan.is_plain_model) + bool(job.calibration_tokens)
    checkpoints = _checkpoints_at_once(saving, steps) if work.do_train else 0
    return Disk(checkpoint, stored_bytes(job) * copies + checkpoint * checkpoints + kept_outputs)


def _checkpoints_at_once(saving: Saving, steps: int) -> int:
    """Count those that are kept, and the one being written. A signal or the clock can always ask for one."""
    planned = max(steps // saving.save_steps if saving.save_steps else 0, 1) + bool(saving.quantize_after)
    return min(planned, saving.save_total_limit + 1) if saving.save_total_limit else planned


def warn_if_disk_is_short(disk: Disk, folder: Path) -> None:
    used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    needed = disk.fullest - used
    free = shutil.disk_usage(existing_parent(folder)).free
    if needed > free:
        fix = "Free some space, lower --save_total_limit, or choose another --output_dir."
        warn(f"the disk of {folder} has {roughly(free)} free, and this run needs {roughly(needed)}. {fix}")

"""Fit a run into its memory before any weights are fetched, or refuse it and say what would fit."""

from dataclasses import replace

from ..data.own_text import OwnText
from ..flags.defaults import calibration_tokens
from ..planning.disk import Disk, Saving, estimate_disk
from ..planning.fitting import fit, what_would_fit
from ..planning.memory import Job, Needs, Sizes, Workload, estimate
from ..system.device import device, host_memory, kind_of
from ..system.errors import UserError
from ..system.machine import Machine
from ..system.ranks import on_main, say
from ..system.sizes import roughly
from .deciding import sampling_fit, sequence_length
from .frozen import teachers_bytes
from .own_text import has_only_own_text
from .run import Run

_OVERRIDE = "To try it all the same, pass --skip_memory_check."


def fitted(run: Run) -> Run:
    """Return the run with the batch sizes, recomputed blocks and streaming that its memory calls for."""
    flags, job = run.flags, _job_of(run)
    asked = flags.picked(Workload)
    recomputes = flags.gradient_checkpointing
    work = on_main(lambda: fit(job, asked, recomputes, flags.picked(Machine)))  # ranks may have unequal devices
    flags = flags.having(**vars(work))
    if not flags.skip_memory_check:
        on_main(lambda: _refuse_what_cannot_fit(replace(run, flags=flags), job, asked))

    if work.streams_blocks:
        say("To fit in memory, evaluation reads the weights from disk, one block at a time.")
        if "eval_answers" not in flags.chosen:
            flags = flags.having(eval_answers=0)  # each token would read the whole model
    if work.recomputed_blocks and recomputes is None:
        say(f"To fit in memory, the backward pass recomputes {work.recomputed_blocks} of {job.model.blocks} blocks.")
    if work.per_device_train_batch_size < asked.per_device_train_batch_size:
        say(f"To fit in memory, each step's sequences are split into batches of {work.per_device_train_batch_size}.")
    return replace(run, flags=flags)


def _refuse_what_cannot_fit(run: Run, job: Job, asked: Workload) -> None:
    flags, machine = run.flags, run.flags.picked(Machine)
    needs = estimate(job, flags.picked(Workload), machine)
    if needs.peak > machine.usable_memory:
        needed = f"This run needs about {roughly(needs.peak)} on each {_unit(machine)}, even in its smallest batches."
        changes = what_would_fit(job, asked, machine) or ["use a device with more memory"]
        choices = "".join(f"\n  - {change}" for change in changes)
        raise UserError(f"{needed} {_describe_machine(machine)} Any one of these makes it fit:{choices}\n{_OVERRIDE}")
    if has_only_own_text(run) and not sampling_fit(run.original, flags).fits:
        problem = f"Without --dataset, {run.original.name} must write its own text, and it is too large for that."
        raise UserError(f"{problem} {_describe_machine(machine)} Give a --dataset, or use more GPUs. {_OVERRIDE}")
    is_this_host = machine.kind == kind_of(device()) and not machine.num_gpus
    if is_this_host and needs.on_host > host_memory():
        problem = f"Each rank needs about {roughly(needs.on_host)} of host memory, and has {roughly(host_memory())}."
        fix = "Use --lora or more machines." if flags.cpu_offload else "Lower --calib_size or --model_max_length."
        raise UserError(f"{problem} {fix} {_OVERRIDE}")


def describe_needs(run: Run) -> str:
    machine, needs, disk = run.flags.picked(Machine), needs_of(run), disk_of(run)
    phases = {"calibrate": needs.calibrating, "evaluate and save": needs.evaluating, "train": needs.training}
    by_phase = ", ".join(f"{roughly(size)} to {phase}" for phase, size in phases.items() if size)
    checkpoint = f" A checkpoint takes {roughly(disk.checkpoint)}." if run.flags.do_train else ""
    on_host = f" It also keeps {roughly(needs.on_host)} in the machine's main memory." if needs.on_host else ""
    return (
        f"Memory for each process's tensors: about {roughly(needs.peak)} ({by_phase}).{on_host}\n"
        f"  {_describe_machine(machine)} To plan for another machine, pass --num_gpus and --device_memory.\n"
        f"Disk: about {roughly(disk.fullest)}.{checkpoint}"
    )


def needs_of(run: Run) -> Needs:
    return estimate(_job_of(run), run.flags.picked(Workload), run.flags.picked(Machine))


def disk_of(run: Run) -> Disk:
    flags = run.flags
    return estimate_disk(_job_of(run), flags.picked(Workload), flags.picked(Saving), run.steps, teachers_bytes(run))


def _unit(machine: Machine) -> str:
    return "CPU rank" if machine.kind == "cpu" else "GPU"


def _describe_machine(machine: Machine) -> str:
    count = f"is 1 {_unit(machine)}" if machine.ranks == 1 else f"are {machine.ranks} {_unit(machine)}s"
    return f"There {count} with {roughly(machine.memory)}, of which a run may fill {roughly(machine.usable_memory)}."


def _job_of(run: Run) -> Job:
    flags, data = run.flags, run.data
    longest = max(int(each.lengths.max(initial=1)) for each in (data.train, data.eval))
    if has_only_own_text(run) or flags.own_text_share:
        longest = max(longest, flags.picked(OwnText).length)
    length = sequence_length(flags) or (flags.model_max_length if flags.streaming else longest)
    to_calibrate = 0
    if run.calibration:
        with_own_text = round(calibration_tokens(flags, data) / (1 - (flags.own_text_share or 0)))
        to_calibrate = with_own_text if run.calibration.reads_data(run.plan) or flags.target_size else 1
    teacher = Sizes(run.teacher.skeleton) if run.teacher else None
    packed_length = flags.packed_length and max(flags.packed_length, longest)
    return Job(Sizes(run.input.skeleton), teacher, run.plan, length, to_calibrate, packed_length)

"""Fit a run into its devices' memory by means that cost no accuracy, or else say what would fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..quant.plan import Adapter
from ..system.machine import Machine
from ..system.sizes import roughly
from .memory import Job, Needs, Sizes, Workload, estimate, gathered_bytes, sampling_bytes

_TOKENS_PER_STREAMED_BATCH = 32768  # for each batch, the whole model is read from disk
_MOST_DOCUMENTS_AT_ONCE = {"cpu": 64, "accelerator": 512}
_FEWEST_DOCUMENTS_AT_ONCE = 8
_MOST_GPUS = 1024


def fit(job: Job, asked: Workload, recomputes: bool | None, machine: Machine) -> Workload:
    """Return the fastest way to do the work that fits, or else the leanest. `recomputes` None leaves that choice."""

    def first_that_fits(ways: Iterator[Workload], phase: str) -> Workload:
        for work in ways:
            if getattr(estimate(job, work, machine), phase) <= machine.usable_memory:
                break
        return work

    evaluating = first_that_fits(_ways_to_evaluate(job, asked), "evaluating")
    return first_that_fits(_ways_to_train(job, evaluating, recomputes), "training")


def _halvings(size: int) -> Iterator[int]:
    while size:
        yield size
        size //= 2


def _ways_to_evaluate(job: Job, asked: Workload) -> Iterator[Workload]:
    for size in _halvings(asked.per_device_eval_batch_size):
        yield replace(asked, per_device_eval_batch_size=size)
    # Beside a model that trains, only the original is streamed, and the batch is the trained model's too.
    largest = asked.per_device_eval_batch_size if asked.do_train else _TOKENS_PER_STREAMED_BATCH // job.length
    for size in _halvings(max(largest, 1) if asked.do_eval or not asked.do_train else 0):
        yield replace(asked, per_device_eval_batch_size=size, streams_blocks=True)


def _ways_to_train(job: Job, asked: Workload, recomputes: bool | None) -> Iterator[Workload]:
    """Recompute more and more blocks, and then split the batch. The step keeps its sequences either way."""
    blocks = job.model.blocks
    can_recompute = job.model.model.supports_gradient_checkpointing
    counts = {None: range(blocks + 1), True: [blocks], False: [0]}[can_recompute and recomputes]
    for size in _halvings(asked.per_device_train_batch_size):
        for count in counts:
            yield replace(asked, per_device_train_batch_size=size, recomputed_blocks=count)


def what_would_fit(job: Job, asked: Workload, machine: Machine) -> list[str]:
    """Return changes to a run that is too large, each of which is enough."""

    def needs(job: Job, work: Workload, machine: Machine) -> Needs:
        return estimate(job, fit(job, work, None, machine), machine)

    def fits(job: Job, work: Workload = asked, machine: Machine = machine) -> bool:
        return needs(job, work, machine).peak <= machine.usable_memory

    if fits(job):
        return ["leave out --gradient_checkpointing false"]
    changes = []
    if machine.kind != "cpu":
        counts = [count for count in reversed(list(_halvings(_MOST_GPUS))) if count > machine.shards]
        larger = (replace(machine, num_gpus=count, shard_size=0) for count in counts)
        if enough := next((each for each in larger if fits(job, machine=each)), None):
            changes.append(f"use {enough.ranks} GPUs" + (", without --shard_size" if machine.shard_size else ""))
    if asked.do_train:
        layers = [name for name, info in job.model.layers.items() if info.role == "projection"]
        adapted = replace(job.plan, adapter=job.plan.adapter or Adapter(8, 16, layers))
        if fits(job._replace(plan=adapted)):
            changes.append("pass --lora")
        elif adapted.weights and not adapted.masks and fits(job._replace(plan=replace(adapted, packed=True))):
            changes.append("pass --lora --compress")
        offloading = replace(asked, cpu_offload=True)
        if machine.kind != "cpu" and fits(job, offloading):
            on_host = roughly(needs(job, offloading, machine).on_host)
            changes.append(f"pass --cpu_offload, which takes {on_host} of host memory for each GPU")
    if shorter := next(
        (length for length in _halvings(job.length) if length >= 256 and fits(job._replace(length=length))), None
    ):
        changes.append(f"pass --model_max_length {shorter}")
    return changes


class SamplingFit(NamedTuple):
    documents: int  # that a rank writes at once
    is_gathered: bool  # whether each rank holds the whole model, and so needs no other for a token
    fits: bool


def fit_sampling(model: Sizes, length: int, machine: Machine) -> SamplingFit:
    """Decide how a model writes its own text."""
    whole = model.total * model.itemsize
    of_a_rank = whole / machine.shards
    when_gathered = whole + (of_a_rank if machine.shards > 1 else 0)
    if machine.kind == "cpu":
        when_gathered += 4 * model.total  # it may multiply float32 copies
    when_sharded = of_a_rank + gathered_bytes(model, machine)
    for held, is_gathered in ((when_gathered, True), (when_sharded, False)):
        for documents in _halvings(_MOST_DOCUMENTS_AT_ONCE[machine.kind]):
            has_room = held + documents * sampling_bytes(model, length) <= machine.usable_memory
            if has_room and documents >= _FEWEST_DOCUMENTS_AT_ONCE:
                return SamplingFit(documents, is_gathered, fits=True)
    return SamplingFit(_FEWEST_DOCUMENTS_AT_ONCE, is_gathered=False, fits=False)

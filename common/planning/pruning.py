"""Decide which layers get masks, whether they are to be pruned or were pruned elsewhere, and when the masks change."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..model.architecture import find_blocks
from ..quant.plan import Plan
from ..schemes.engines import name_some
from ..schemes.existing_zeros import has_zeros, looks_pruned
from ..schemes.presets import parse_sparsity
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.ranks import on_main, say
from ..training.pruning import MaskSchedule
from .layers import ignored_layers

_MASK_UPDATES = 20  # over the window of gradual pruning, unless `prune_every_epochs` says how often


@dataclass(frozen=True)
class Pruning:
    """Each field means what the flag of its name means."""

    sparsity: str | None
    prune_algorithm: str | None
    prune_layers: list[str] | None
    ignore: list[str]
    prune_steps: int
    prune_epochs: tuple[float, float] | None
    prune_every_epochs: float | None
    initial_sparsity: float
    prune_power: float
    keep_zeros: bool | None
    keep_zeros_layers: list[str] | None
    hold_epochs: tuple[float, float] | None
    do_train: bool

    @property
    def is_gradual(self) -> bool:
        return bool(self.prune_steps or self.prune_epochs)


def layers_to_prune(model: ModelFolder, settings: Pruning) -> list[str]:
    if not settings.sparsity:
        if settings.is_gradual or settings.prune_algorithm:
            flag = "--prune_steps" if settings.is_gradual else "--prune_algorithm"
            raise UserError(f"{flag} needs a --sparsity, such as 2:4.")
        return []
    group_size = parse_sparsity(settings.sparsity).group_size
    names = settings.prune_layers or _not_ignored(model, model.projections, settings)
    if settings.is_gradual and (settings.prune_algorithm not in (None, "magnitude") or not settings.do_train):
        raise UserError(
            f"--prune_steps prunes by magnitude during training, so it cannot go with --prune_algorithm "
            f"{settings.prune_algorithm or 'magnitude'} and --do_train {str(settings.do_train).lower()}. Leave one out."
        )
    if not names:
        raise UserError(f"--ignore {' '.join(settings.ignore)} leaves no layer to prune. Ignore fewer.")
    for name in names:
        width = model.layer_infos[name].shape[-1]
        if group_size and width % group_size:
            problem = f"--sparsity {settings.sparsity}: {group_size} does not divide the width of {name} ({width})."
            raise UserError(f"{problem} Choose another pattern, or --ignore that layer.")
    if model.plan.packed:
        raise UserError(f"{model.name} is packed, so it cannot be pruned. Prune first, and --compress afterwards.")
    return names


def _not_ignored(model: ModelFolder, names: Iterable[str], settings: Pruning) -> list[str]:
    ignored = ignored_layers(model, settings.ignore)
    return [name for name in names if name not in ignored]


def layers_with_zeros(model: ModelFolder, settings: Pruning, may_fetch: bool) -> list[str]:
    """Find the layers that were pruned elsewhere. Their zeros become masks, or the run would fill them in."""
    if model.plan.packed or settings.keep_zeros is False:
        return []
    candidates = [name for name in settings.keep_zeros_layers or model.projections if name not in model.plan.masks]

    def found_in(names: list[str], is_pruned: Callable) -> list[str]:
        return on_main(lambda: [name for name in names if is_pruned(model.read(f"{name}.weight"))])

    if settings.keep_zeros or settings.keep_zeros_layers:
        if not settings.keep_zeros_layers:
            candidates = _not_ignored(model, candidates, settings)
        sparse = found_in(candidates, has_zeros)
        if not (sparse or model.plan.masks or settings.sparsity):
            fix = "Pass --sparsity (2:4, or a fraction such as 0.5), a --recipe that prunes, or a pruned model."
            raise UserError(f"{model.name} is dense, so there are no zeros to keep. {fix}")
    elif model.plan.is_quantized or (model.revision and not may_fetch):
        return []
    else:
        # A plain matrix is quickly sampled. Experts and packed layers are read whole, so three blocks stand for all.
        stack, blocks = find_blocks(model.skeleton)
        some_blocks = tuple(f"{stack}.{index}." for index in (0, len(blocks) // 2, len(blocks) - 1))
        is_slow = {name: model.packing or model.layer_infos[name].kind == "expert" for name in candidates}
        probed = [name for name in candidates if name.startswith(some_blocks) or not is_slow[name]]
        if not found_in(probed, looks_pruned):
            return []
        sparse = found_in(candidates, looks_pruned)
        say(f"{name_some(sparse)} came pruned, so the zeros are kept. --keep_zeros false would fill them in.")
    dense = [name for name in candidates if name not in sparse]
    if sparse and dense:
        say(f"{len(dense)} layers have no zeros to keep and stay dense, such as {dense[0]}.")
    return sparse


def mask_schedule(settings: Pruning, plan: Plan, to_prune: list[str], steps: int, steps_per_epoch: int) -> MaskSchedule:
    """Say at which of the run's steps the masks change."""
    schedule = MaskSchedule()
    if settings.sparsity and settings.is_gradual:
        begin, end = 0, settings.prune_steps
        if settings.prune_epochs:
            begin, end = (math.ceil(epoch * steps_per_epoch) for epoch in settings.prune_epochs)
        if end > steps:
            problem = f"Pruning would end at step {end} (--prune_steps, or the recipe's `end`)"
            raise UserError(f"{problem}, after the run's {steps}. Prune sooner, or train longer.")
        every = (end - begin) / _MASK_UPDATES
        if settings.prune_every_epochs:
            every = settings.prune_every_epochs * steps_per_epoch
        schedule = MaskSchedule(
            sparsity=parse_sparsity(settings.sparsity),
            prune_layers=to_prune,
            prune_from=begin,
            prune_until=end,
            prune_every=max(round(every), 1),
            initial=settings.initial_sparsity,
            power=settings.prune_power,
        )
    if settings.hold_epochs:
        held = [name for name in settings.keep_zeros_layers or [] if name in plan.masks]
        first, last = (epoch * steps_per_epoch for epoch in settings.hold_epochs)
        schedule = replace(schedule, hold_layers=held, hold_from=math.ceil(first), hold_until=last)
    return schedule

"""Masks during training: holding the zeros after every step, and pruning further on a schedule (Zhu and Gupta)."""

import math

import torch

from .language_model import LanguageModel
from .masks import partial_mask
from .run import Run
from .sharding import local, my_rows
from .weights import settled

_UPDATES = 20  # over the window, unless a recipe says how often


def pruning_window(run: Run) -> tuple[int, int]:
    """The steps at which gradual pruning begins and ends."""
    if run.recipe.prune_epochs:
        begin, end = (math.ceil(epoch * run.steps_per_epoch) for epoch in run.recipe.prune_epochs)
        return begin, end
    return 0, run.flags.prune_steps


def masks_can_change(run: Run) -> bool:
    return run.compression.gradual or run.recipe.hold_epochs is not None


@torch.no_grad()
def update_masks(run: Run, model: LanguageModel, steps_done: int) -> None:
    """It depends on the weights and the step alone, so a resume needs no state of its own."""
    masks = {name: model.tensors[f"{name}.mask"] for name in run.plan.masks}
    read = settled(model.read, model.aliases, run.plan, run.config.dtype)

    if run.compression.sparsity and (fraction := _scheduled_fraction(run, steps_done)):
        for name in run.compression.prune_layers:
            # Chosen from the whole weight, so that the ranks have no say in it.
            scores = read(f"{name}.weight").float().abs().where(model.read(f"{name}.mask").bool(), -1)
            chosen = partial_mask(scores, run.compression.sparsity, fraction)
            local(masks[name]).bitwise_and_(my_rows(chosen, masks[name]).to(local(masks[name])))

    if run.recipe.hold_epochs:
        begin, end = (epoch * run.steps_per_epoch for epoch in run.recipe.hold_epochs)
        for name in (name for name in run.recipe.keep_zeros_layers or [] if name in masks):
            if steps_done == math.ceil(begin):
                local(masks[name]).copy_(my_rows(read(f"{name}.weight") != 0, masks[name]))
            elif steps_done < begin or end <= steps_done < run.steps:
                local(masks[name]).fill_(1)

    for name, mask in masks.items():
        # A pruned weight gets no gradient, but momentum from before it was pruned would still move it.
        if (weight := model.tensors[f"{name}.weight"]).requires_grad:
            local(weight).mul_(local(mask))


def _scheduled_fraction(run: Run, steps_done: int) -> float:
    """The sparsity to prune to now, or 0 when no update is due."""
    how, recipe, (begin, end) = run.compression, run.recipe, pruning_window(run)
    every = recipe.prune_every_epochs * run.steps_per_epoch if recipe.prune_every_epochs else (end - begin) / _UPDATES
    is_due = begin <= steps_done <= end and (steps_done == end or (steps_done - begin) % max(round(every), 1) == 0)
    if not (how.gradual and how.sparsity and is_due):
        return 0.0
    left = (end - steps_done) / (end - begin) if end > begin else 0.0
    return how.sparsity.fraction + (recipe.initial_sparsity - how.sparsity.fraction) * left**recipe.prune_power

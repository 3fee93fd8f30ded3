"""Masks that change during training: prune further on a schedule (Zhu and Gupta, 2017), or hold zeros for a while.

The forward pass and saving both apply a layer's mask, so what a master weight holds under it never counts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.language_model import LanguageModel
from ..model.projection import merged_weight
from ..quant.masks import Sparsity, partial_mask
from ..system.shards import local, my_rows, whole


@dataclass(frozen=True)
class MaskSchedule:
    """Says when the masks change, in steps. By default they stay as they are."""

    sparsity: Sparsity | None = None  # to reach gradually, by magnitude
    prune_layers: Sequence[str] = ()
    prune_from: int = 0
    prune_until: int = 0
    prune_every: int = 1
    initial: float = 0.0
    power: float = 3.0  # at progress t the sparsity is final + (initial - final) * (1 - t) ** power
    hold_layers: Sequence[str] = ()  # these have masks only within a window: their zeros at its start
    hold_from: int = 0
    hold_until: float = math.inf

    def fraction_due(self, step: int) -> float:
        """Return the sparsity to prune to now, or 0 when no update is due."""
        begin, end = self.prune_from, self.prune_until
        is_due = begin <= step <= end and (step == end or (step - begin) % self.prune_every == 0)
        if not (self.sparsity and is_due):
            return 0.0
        left = (end - step) / (end - begin) if end > begin else 0.0
        return self.sparsity.fraction + (self.initial - self.sparsity.fraction) * left**self.power


@torch.no_grad()
def update_masks(model: LanguageModel, schedule: MaskSchedule, step: int, is_last: bool = False) -> None:
    """Change the masks if that is due. It keeps no state for a resume to restore."""
    masks = {name: model.tensors[f"{name}.mask"] for name in model.plan.masks}
    fraction = schedule.fraction_due(step)
    if schedule.sparsity and fraction:
        for name in schedule.prune_layers:
            # The whole weight is ranked, so that the number of ranks has no say. What is pruned already ranks lowest.
            scores = _whole_weight(model, name).float().abs().where(whole(masks[name]).bool(), -1)
            kept = partial_mask(scores, schedule.sparsity, fraction)
            local(masks[name]).bitwise_and_(my_rows(kept, masks[name]).to(local(masks[name])))

    for name in schedule.hold_layers:
        if step == schedule.hold_from:
            local(masks[name]).copy_(my_rows(_whole_weight(model, name) != 0, masks[name]))
        elif step < schedule.hold_from or (step >= schedule.hold_until and not is_last):
            _lift_mask(model.tensors[f"{name}.weight"], masks[name])


def _lift_mask(weight: Tensor, mask: Tensor) -> None:
    """Let the pruned weights train again, from zero. Under its mask, momentum or Muon may have moved a weight."""
    if weight.requires_grad:
        local(weight).mul_(local(mask))
    local(mask).fill_(1)


def _whole_weight(model: LanguageModel, name: str) -> Tensor:
    """Gather mask * (W + B @ A), as the forward pass sees it before fake quantization."""
    layer = model.layers[name]
    weight = model.read(f"{name}.weight").to(layer.dtype)
    lora_A = lora_B = None
    if model.plan.has_adapter(name):
        lora_A = model.read(f"{name}.lora_A").to(layer.dtype)
        lora_B = model.read(f"{name}.lora_B").to(layer.dtype)
    return merged_weight(weight, model.read(f"{name}.mask"), lora_A, lora_B, layer.lora_scaling)

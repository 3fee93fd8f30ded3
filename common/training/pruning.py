"""Masks during training: holding the zeros after every step, and pruning further on a schedule (Zhu and Gupta)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ..model.language_model import LanguageModel
from ..model.projection import merged_weight
from ..quant.masks import Sparsity, partial_mask
from ..system.shards import local, my_rows, whole


@dataclass(frozen=True)
class MaskSchedule:
    """By default the masks stay as they are. Times are in steps."""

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
        """The sparsity to prune to now, or 0 when no update is due."""
        begin, end = self.prune_from, self.prune_until
        if not (self.sparsity and begin <= step <= end and (step == end or (step - begin) % self.prune_every == 0)):
            return 0.0
        left = (end - step) / (end - begin) if end > begin else 0.0
        return self.sparsity.fraction + (self.initial - self.sparsity.fraction) * left**self.power


@torch.no_grad()
def update_masks(model: LanguageModel, how: MaskSchedule, step: int, is_last: bool = False) -> None:
    """It depends on the weights and the step alone, so a resume needs no state of its own."""
    masks = {name: model.tensors[f"{name}.mask"] for name in model.plan.masks}
    if how.sparsity and (fraction := how.fraction_due(step)):
        for name in how.prune_layers:
            # Chosen from the whole weight, so that the ranks have no say in it.
            scores = _whole_weight(model, name).float().abs().where(whole(masks[name]).bool(), -1)
            chosen = partial_mask(scores, how.sparsity, fraction)
            local(masks[name]).bitwise_and_(my_rows(chosen, masks[name]).to(local(masks[name])))

    for name in how.hold_layers:
        if step == how.hold_from:
            local(masks[name]).copy_(my_rows(_whole_weight(model, name) != 0, masks[name]))
        elif step < how.hold_from or (step >= how.hold_until and not is_last):
            local(masks[name]).fill_(1)

    for name, mask in masks.items():
        # A pruned weight gets no gradient, but momentum, or an optimizer that mixes a matrix, would still move it.
        if (weight := model.tensors[f"{name}.weight"]).requires_grad:
            local(weight).mul_(local(mask))


def _whole_weight(model: LanguageModel, name: str) -> Tensor:
    """As the forward pass sees it before rounding."""
    layer, parts = model.layers[name], [model.tensors.get(f"{name}.{key}") for key in ("weight", "lora_A", "lora_B")]
    weight, lora_A, lora_B = (None if part is None else whole(part).to(layer.dtype) for part in parts)
    return merged_weight(cast(Tensor, weight), model.read(f"{name}.mask"), lora_A, lora_B, layer.lora_scaling)

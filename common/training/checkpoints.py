"""All that an exact resume needs, as plain values: where the run is, its tensors, and its optimizers' state."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..model.language_model import LanguageModel
from ..system.shards import Optimizers, SavedState, optimizer_state, restore_optimizers, shards_to_save


@dataclass
class Progress:
    """All of a run's state that is not a tensor."""

    step: int = 0
    position: int = 0  # in the data
    updates: int = 0  # steps that reached the weights
    bad_steps: int = 0  # non-finite ones in a row
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    evaluated_step: int = -1
    best_step: int | None = None
    evaluations: dict[str, dict[str, float]] = field(default_factory=dict)  # "original", "start", "latest", "best"
    criterion: str = "objective"  # the evaluation's figure that training is to lower


class Checkpoints(NamedTuple):
    """The loop says when to call these. Its caller knows where the files go."""

    save: Callable[[], None]
    resume: Callable[[], None] | None = None


def state_to_save(
    model: LanguageModel, optimizers: Optimizers, leave_out: Container[str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return this rank's shards by name, and what else it keeps for the optimizers."""
    tensors, unsharded = optimizer_state(optimizers, {tensor: name for name, tensor in model.tensors.items()})
    tensors |= {f"model.{name}": tensor for name, tensor in model.tensors.items() if name not in leave_out}
    return shards_to_save(tensors), unsharded


def restore(saved: SavedState, model: LanguageModel, optimizers: Optimizers = ()) -> None:
    """Load a saved state. Frozen tensors are loaded too, since calibrating again may have given other scales."""
    for name in sorted(saved.names("model.") & model.tensors.keys()):
        saved.fill(f"model.{name}", model.tensors[name])
    restore_optimizers(optimizers, {tensor: name for name, tensor in model.tensors.items()}, saved)

"""Save and load all that an exact resume needs. Each rank writes and reads only its own shards."""

import math
from collections.abc import Callable, Container
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..model.language_model import LanguageModel
from ..system.checkpoint_files import MANIFEST, StateFiles, list_checkpoints, new_checkpoint
from ..system.errors import UserError
from ..system.files import read_json
from ..system.ownership import remove_checkpoint
from ..system.ranks import on_main, say
from ..system.shards import Optimizers, optimizer_state, restore_optimizers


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


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    limit: int = 0  # how many to keep; 0 keeps all
    resume_from: Path | None = None
    leave_out: Container[str] = ()  # tensors that never change, and are stored elsewhere
    describe: Callable[[Path], dict[str, Any]] = lambda _folder: {}  # may add files, and gives more for the manifest


def save_checkpoint(where: Checkpoints, model: LanguageModel, optimizers: Optimizers, progress: Progress) -> None:
    kept = {name: tensor for name, tensor in model.tensors.items() if name not in where.leave_out}
    shards, rest = optimizer_state(optimizers, {tensor: name for name, tensor in model.tensors.items()})
    shards |= {f"model.{name}": tensor.detach() for name, tensor in kept.items()}
    final = where.folder / f"checkpoint-{progress.step}"
    with new_checkpoint(final, shards, rest) as (draft, manifest):
        manifest |= where.describe(draft) | {"progress": asdict(progress), "optimizers": _kinds(optimizers)}
        manifest |= {"aliases": model.aliases, "trained": [name for name in kept if kept[name].requires_grad]}

    def remove_old() -> None:
        """The best counts towards the limit, and the newest stays whatever the limit."""
        steps = [step for step in list_checkpoints(where.folder) if step <= progress.step]
        spare = [f"checkpoint-{step}" for step in steps if step not in (progress.step, progress.best_step)]
        for name in spare[: max(len(steps) - where.limit, 0) if where.limit else 0]:
            remove_checkpoint(where.folder / name)

    on_main(remove_old)
    say(f"Saved {final}.")


def read_progress(folder: Path) -> Progress:
    progress = Progress(**read_json(folder / MANIFEST)["progress"])
    for figures in progress.evaluations.values():
        figures |= {name: math.inf for name, value in figures.items() if value is None}  # JSON has only null for it
    return progress


def load_checkpoint(folder: Path, model: LanguageModel, optimizers: Optimizers = ()) -> None:
    """Frozen tensors are loaded too, since calibrating again may have given other scales."""
    files = StateFiles(folder)
    files.fill({f"model.{name}": model.tensors[name].detach() for name in sorted(files.names() & model.tensors.keys())})
    if optimizers:
        manifest, now = read_json(folder / MANIFEST), _kinds(optimizers)
        then = manifest.get("optimizers", ["AdamW"])  # release 0.1 had no other, and kept none of its groups' settings
        if then not in (now, [type(optimizer).__name__ for optimizer in optimizers]):
            problem = f"{folder} was trained by {' and '.join(then)}, and this run has {' and '.join(now)}."
            raise UserError(f"{problem} Use those, or give the checkpoint to a new run as its model.")
        names = {tensor: name for name, tensor in model.tensors.items()}
        restore_optimizers(optimizers, names, folder, manifest["progress"]["updates"])


def _kinds(optimizers: Optimizers) -> list[str]:
    return [f"{type(one).__name__} on groups of {[len(g['params']) for g in one.param_groups]}" for one in optimizers]

"""Write and read a run's checkpoints. Each is also a model, which export and later runs can open."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..model.language_model import LanguageModel
from ..storage import checkpoint_files as files
from ..storage.model_folder import identity_of_start
from ..storage.stage_files import has_custom_codes
from ..system.errors import UserError
from ..system.ranks import on_main, say, together, warn
from ..training.loop import Progress
from ..training.optimizers import Optimizers, describe_optimizers, restore, state_to_save
from ..training.pruning import MaskSchedule
from .run import Run
from .saving import save_adapter


def save_checkpoint(run: Run, model: LanguageModel, optimizers: Optimizers, progress: Progress) -> None:
    manifest: dict[str, Any] = {"record": run.record(), "plan": asdict(model.plan), "progress": asdict(progress)}
    manifest["frozen"] = on_main(lambda: _frozen_base(run))
    manifest["optimizers"] = describe_optimizers(optimizers)
    manifest["aliases"] = model.aliases
    manifest["trained"] = [name for name, tensor in model.tensors.items() if tensor.requires_grad]
    manifest["has_custom_codes"] = has_custom_codes(model)
    shards, unsharded = state_to_save(model, optimizers, leave_out=_stored_elsewhere(run, model))

    with files.new_checkpoint(run.output, progress.step, manifest, shards, unsharded) as folder:
        save_adapter(run, model, folder)
        on_main(lambda: run.save_config_and_tokenizer(folder))
        if run.calibration or not run.plan.adapter:  # or else the input is the frozen base, and has these
            on_main(lambda: files.write_unchanged(folder, run.input.weights.each_unchanged()))
    on_main(lambda: files.remove_old(run.output, progress.step, progress.best_step, run.flags.save_total_limit))
    say(f"Saved {run.folder / folder.name}.")


def _stored_elsewhere(run: Run, model: LanguageModel) -> set[str]:
    """Name the tensors that an adapter's checkpoint does not repeat: the frozen ones that its base has."""
    if not model.plan.adapter:
        return set()
    stored = model.plan.masks if run.calibration else run.input.plan.masks
    is_fixed = run.training.masks == MaskSchedule()
    new_masks = {f"{name}.mask" for name in model.plan.masks if not (is_fixed and name in stored)}
    return {name for name, tensor in model.tensors.items() if not tensor.requires_grad} - new_masks


def _frozen_base(run: Run) -> dict[str, Any] | None:
    if not run.plan.adapter:
        return None
    if run.calibration:
        return {"folder": run.start_folder.name, "identity": identity_of_start(run.start_folder, run.flags.cache_dir)}
    return {"model": run.input.name, "revision": run.input.revision, "identity": run.input.identity}


def read_progress(checkpoint: Path) -> Progress:
    progress = Progress(**files.read_manifest(checkpoint)["progress"])
    for figures in progress.evaluations.values():
        figures |= {name: math.inf for name, value in figures.items() if value is None}  # JSON has only null for it
    return progress


def resume_from(checkpoint: Path, model: LanguageModel, optimizers: Optimizers) -> None:
    now, then = describe_optimizers(optimizers), files.read_manifest(checkpoint)["optimizers"]
    if then not in (now, [each | {"groups": None} for each in now]):
        was, has = (" and ".join("{class} on groups of {groups}".format(**one) for one in each) for each in (then, now))
        fix = "Use those, or give the checkpoint to a new run as its model."
        raise UserError(f"{checkpoint} was trained by {was}, and this run has {has}. {fix}")
    together(lambda: restore(files.read_state(checkpoint), model, optimizers))


def load_best(run: Run, model: LanguageModel, progress: Progress) -> bool:
    """Load the best checkpoint's weights, and return whether that could be done."""
    best = run.folder / f"checkpoint-{progress.best_step}"
    if run.checkpoint and not best.exists():  # the run began in another directory
        best = run.checkpoint.with_name(best.name)
    try:
        files.check_whole_together(best)
    except UserError as error:
        warn(f"the best checkpoint cannot be used, so the run ends on the better of its start and its end. ({error})")
        return False
    together(lambda: restore(files.read_state(best), model))
    return True

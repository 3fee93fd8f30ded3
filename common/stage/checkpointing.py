"""Write and read a run's checkpoints. Each is also a model, which export and later runs can open."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..model.language_model import LanguageModel
from ..storage.checkpoint_files import (
    MANIFEST,
    STATE,
    checksum,
    list_checkpoints,
    read_manifest,
    read_state,
    write_state,
)
from ..storage.model_folder import identity_of_start
from ..storage.tensor_files import TensorWriter
from ..system.errors import UserError
from ..system.files import FORMAT_VERSION, write_json
from ..system.ranks import entered_on_main, gather, on_main, rank, say, together, world_size
from ..system.shards import Optimizers
from ..training.checkpoints import Progress, restore, state_to_save
from ..training.pruning import MaskSchedule
from .run import Run
from .saving import save_adapter


def save_checkpoint(run: Run, model: LanguageModel, optimizers: Optimizers, progress: Progress) -> None:
    name, leave_out = f"checkpoint-{progress.step}", _stored_elsewhere(run, model)
    manifest = {"format_version": FORMAT_VERSION, "record": run.record(), "plan": asdict(model.plan)}
    manifest |= {"frozen": on_main(lambda: _frozen_base(run)), "progress": asdict(progress), "ranks": world_size()}
    manifest |= {"optimizers": _describe(optimizers), "aliases": model.aliases}
    manifest["trained"] = [name for name, tensor in model.tensors.items() if tensor.requires_grad]
    with entered_on_main(run.output.drafting()) as draft:
        folder = draft / name
        together(lambda: write_state(folder, *state_to_save(model, optimizers, leave_out)))
        save_adapter(run, model, folder)
        on_main(lambda: _write_what_passes_through(run, folder))
        files = on_main(lambda: sorted(path for path in (folder / STATE).rglob("*") if path.is_file()))
        mine = together(lambda: {path: checksum(path) for path in files[rank() :: world_size()]})
        checksums = {path.relative_to(folder).as_posix(): part[path] for part in gather(mine) for path in part}
        on_main(lambda: write_json(folder / MANIFEST, manifest | {"checksums": checksums}))
        on_main(lambda: run.output.remove(f"{name}/*"))
    on_main(lambda: _remove_old(run, progress))
    say(f"Saved {run.folder / name}.")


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


def _write_what_passes_through(run: Run, folder: Path) -> None:
    run.input.save_config_and_tokenizer(folder, run.config)
    if run.calibration or not run.plan.adapter:  # or else the input is the base, and has them
        writer = TensorWriter(folder / STATE, 0)
        writer.add_all(run.input.weights.each_unchanged())
        writer.close()


def _remove_old(run: Run, progress: Progress) -> None:
    """Keep --save_total_limit of the run's own. The best counts towards that, and the newest always stays."""
    manifests = {path / MANIFEST: step for step, path in list_checkpoints(run.folder).items() if step <= progress.step}
    steps, limit = [manifests[path] for path in run.output.own(manifests)], run.flags.save_total_limit
    spare = [step for step in steps if step not in (progress.step, progress.best_step)]
    for step in spare[: max(len(steps) - limit, 0)] if limit else []:
        run.output.remove(f"checkpoint-{step}/*")


def read_progress(checkpoint: Path) -> Progress:
    progress = Progress(**read_manifest(checkpoint)["progress"])
    for figures in progress.evaluations.values():
        figures |= {name: math.inf for name, value in figures.items() if value is None}  # JSON has only null for it
    return progress


def resume_from(checkpoint: Path, model: LanguageModel, optimizers: Optimizers) -> None:
    now, then = _describe(optimizers), read_manifest(checkpoint)["optimizers"]
    if then not in (now, [each | {"groups": None} for each in now]):
        was, has = (" and ".join("{class} on groups of {groups}".format(**one) for one in each) for each in (then, now))
        fix = "Use those, or give the checkpoint to a new run as its model."
        raise UserError(f"{checkpoint} was trained by {was}, and this run has {has}. {fix}")
    together(lambda: restore(read_state(checkpoint), model, optimizers))


def _describe(optimizers: Optimizers) -> list[dict[str, Any]]:
    return [{"class": type(one).__name__, "groups": [len(g["params"]) for g in one.param_groups]} for one in optimizers]

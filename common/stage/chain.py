"""Run a recipe as a chain of ordinary runs. The last writes to --output_dir, and the others below it."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ..flags.groups import output_dir_of
from ..flags.recipes import RecipeRun, runs_of_recipe, without_recipe
from ..flags.resuming import resumed_settings
from ..flags.settings import Settings, settings_of
from ..schemes.modifiers import StageRecipe
from ..schemes.recipes import read_recipe
from ..storage.hub import Access
from ..storage.model_folder import open_model
from ..storage.run_folder import RunFolder
from ..system.files import holding, lock
from ..system.ranks import joined, on_main, say, together
from .provenance import check_finished
from .startup import files_to_read


def recipe_stages(flags: Any) -> Iterator[tuple[Any, StageRecipe]]:
    """Yield the two arguments of `open_run` for each run that the command stands for: just one, without a recipe."""
    if not flags.recipe:
        yield without_recipe(flags)[:2]
        return
    flags = replace(flags, output_dir=output_dir_of(flags))
    settings = Settings(**vars(flags))
    folder = settings.picked(RunFolder)
    stages = read_recipe(flags.recipe, flags.recipe_args, flags.recipe_stage)
    with joined():
        if flags.overwrite_output_dir:
            on_main(lambda: folder.refuse_losing_files(False, files_to_read(settings) | {"recipe": [flags.recipe]}))
        model = together(lambda: open_model(flags.model_name_or_path, settings.picked(Access)))
    runs = runs_of_recipe(flags, stages, model)

    is_writing_chain = len(runs) > 1 and not flags.dry_run
    if flags.dry_run:
        runs = runs[:1]
    elif is_writing_chain and on_main(lambda: _claim(folder, settings)):
        _check_earlier_runs(runs, settings.picked(Access))
        runs, is_writing_chain = runs[-1:], False
    with holding(folder.path) if is_writing_chain else nullcontext():
        for run in runs:
            say("\n".join(run.notices))
            yield run.flags, run.recipe
    if flags.dry_run and len(stages) > 1:
        say("Later stages were checked against the model's layers, and start from this one's output.")
    if not (flags.lora or flags.dry_run):  # an adapter's checkpoints refer to the stage before
        on_main(folder.remove_earlier_stages)


def _claim(folder: RunFolder, flags: Settings) -> bool:
    """Take the directory for a chain, or return True if the chain there is already finished."""
    folder.check_usable([flags.model_name_or_path, flags.original_model], may_hold_earlier_stages=False)
    if folder.is_finished:
        return True
    folder.refuse_losing_files(True, {})
    lock(folder.path)
    if folder.overwrite_output_dir:
        folder.files.remove("*")
        folder.remove_earlier_stages()
    folder.mark_unfinished()
    return False


@joined()
def _check_earlier_runs(runs: list[RecipeRun], access: Access) -> None:
    """Check the flags and inputs of a finished chain's earlier runs, which its last stage recorded."""
    last = together(lambda: open_model(runs[-1].flags.output_dir, access))
    for run, stage in zip(runs, last.record["stages"][-len(runs) : -1], strict=False):
        check_finished(resumed_settings(settings_of(run.flags), stage["flags"]), stage["flags"], last)

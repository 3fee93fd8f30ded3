"""Turn an llm-compressor recipe into the flags of one run for each of its stages. Nothing further in sees a recipe."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..schemes.modifiers import StageRecipe, settings_from
from ..schemes.recipe_fields import ModelNames
from ..schemes.recipes import Stage
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError

_FOR_THE_RECIPE_ALONE = ("sparsity", "prune_algorithm", "prune_steps", "quant_cfg", "ignore", "group_size")
# SparseTrainingFlags has a field of each of these names.
_SCHEDULES = ["prune_layers", "prune_epochs", "prune_every_epochs", "initial_sparsity", "prune_power"]
_SCHEDULES += ["keep_zeros_layers", "hold_epochs", "distill_modules"]


class RecipeRun(NamedTuple):
    flags: Any  # of the script's own class
    recipe: StageRecipe  # for the script's loss, which asks it when to distil
    notices: list[str]


def without_recipe(flags: Any) -> RecipeRun:
    """Return the one run of a command that has no recipe. If that prunes nothing, it is there to keep zeros."""
    if flags.recipe_stage or flags.recipe_args:
        raise UserError("--recipe_stage and --recipe_args have no effect without a --recipe. Add one.")
    if flags.keep_zeros is None and not flags.sparsity:
        flags = replace(flags, keep_zeros=True)
    return RecipeRun(flags, StageRecipe(), [])


def runs_of_recipe(flags: Any, stages: list[Stage], model: ModelFolder) -> list[RecipeRun]:
    """Check every stage against the model. Each run reads the output of the one before, below --output_dir."""
    classes = {name: tuple(c.__name__ for c in type(module).__mro__) for name, module in model.skeleton.named_modules()}
    classes |= {name: ("Linear",) for name, info in model.layer_infos.items() if info.kind == "expert"}
    names = ModelNames(model.layer_infos, classes)

    runs: list[RecipeRun] = []
    for number, stage in enumerate(stages, 1):
        recipe = settings_from(stage.content, stage.where, names)
        own = _as_flags(flags, stage.name, recipe)
        own.recipe = stage.text  # so that a resume notices a changed recipe
        own.files_to_save = {"recipe/recipe.yaml": "".join(each.text for each in stages[:number])}
        if runs:
            own.model_name_or_path = runs[-1].flags.output_dir
        if number < len(stages):
            own.output_dir = str(Path(flags.output_dir, "stages", str(number)))
        own.overwrite_output_dir &= len(stages) == 1  # a chain is cleared once, as a whole

        notices = [f"\nRecipe stage {stage.name}", *stage.notices, *recipe.notices]
        if own.streaming and own.do_train:
            notices.append(f"For the recipe, the stream counts as one epoch of --max_steps {own.max_steps}.")
        runs.append(RecipeRun(own, recipe, notices))
    return runs


def _as_flags(flags: Any, name: str, recipe: StageRecipe) -> Any:
    decided = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in recipe.flags.items()}
    for key in flags.given.intersection([*_FOR_THE_RECIPE_ALONE, *decided]):
        if key != "do_train" and getattr(flags, key) != decided.get(key):
            raise UserError(f"--{key} {getattr(flags, key)} is for the recipe to decide (stage {name}). Put it there.")
    if recipe.distill_modules is not None and not flags.teacher_model:
        raise UserError(f"Stage {name} of the recipe distils, and needs a --teacher_model; `self` is the dense model.")
    schedules = {key: getattr(recipe, key) for key in _SCHEDULES}
    own_text_share = flags.own_text_share or 0.0  # a recipe means what it means in its own tool, which mixes in none
    return replace(flags, **decided, **schedules, own_text_share=own_text_share, set_by_recipe=frozenset(decided))

"""Recipes in llm-compressor's YAML, read into stages. modifiers.py turns a stage into settings."""

import os
from dataclasses import dataclass
from typing import Any

import yaml

from .assignment import Layer
from .errors import UserError, did_you_mean
from .modifiers import Settings, settings_from
from .recipe_fields import ModelNames
from .recipe_variables import Variables, parse_recipe_args
from .textfiles import parse_settings, read_settings


@dataclass(frozen=True)
class Stage:
    name: str  # without "_stage"
    content: dict[str, Any]  # with the variables filled in
    where: str
    notices: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return yaml.safe_dump({f"{self.name}_stage": self.content}, sort_keys=False)


def recipe_text(stages: list[Stage]) -> str:
    return "".join(stage.text for stage in stages)


def stage_settings(stage: Stage, layers: list[Layer], modules: dict[str, tuple[str, ...]]) -> Settings:
    """`modules` has the class names, along the MRO, of every module in the model."""
    settings = settings_from(stage.content, stage.where, ModelNames(layers, modules))
    settings.notices[:0] = stage.notices
    return settings


def read_recipe(value: str | dict, recipe_args: list[str], recipe_stage: str | None) -> list[Stage]:
    """The stages to run, in order. Everything that can be checked without a model is checked, in all stages."""
    recipe, where, notices = load(value)
    written = {key: item for key, item in recipe.items() if key.endswith("_stage")}
    if loose := {key: item for key, item in recipe.items() if key.endswith("_modifiers")}:
        if written:
            raise UserError(f"{where}: {', '.join(loose)} is outside the stages. Indent it under one.")
        written = {"default_stage": loose}
    declared = {key: item for key, item in recipe.items() if not key.endswith(("_stage", "_modifiers"))}
    if isinstance(declared.get("args"), dict):
        declared |= {str(key): item for key, item in declared.pop("args").items()}
    for key, item in declared.items():
        if isinstance(item, dict):
            raise UserError(f"{where}: {key!r} is neither a variable nor a stage, whose name ends in _stage.")
    if not written:
        raise UserError(f"{where} has no stage. Write <name>_stage, in it <group>_modifiers, and in that a modifier.")

    given = {str(name): item for name, item in parse_recipe_args(recipe_args).items()}
    variables = Variables(declared | given, where)
    contents = {key.removesuffix("_stage"): variables.resolve(item) for key, item in written.items()}
    for name in (name for name in given if name not in variables.used):
        hint = did_you_mean(name, variables.used)
        raise UserError(f"--recipe_args {name}: nothing in {where} says eval({name}), so it has no effect.{hint}")
    if unused := [name for name in declared if name not in variables.used]:
        notices.append(f"{where}: no modifier uses the variables {', '.join(unused)}, so they have no effect.")

    stages = [Stage(name, content, f"{where}, {name}_stage", tuple(notices)) for name, content in contents.items()]
    for stage in stages:
        settings_from(stage.content, stage.where, None)
    if recipe_stage is None:
        return stages
    if chosen := [stage for stage in stages if recipe_stage in (stage.name, f"{stage.name}_stage")]:
        return chosen[:1]
    raise UserError(f"--recipe_stage {recipe_stage!r} is not in {where}. Its stages are {', '.join(contents)}.")


def load(value: Any) -> tuple[dict[str, Any], str, list[str]]:
    """The recipe as a mapping, what messages call it, and notices."""
    where = "--recipe"
    notices: list[str] = []
    if isinstance(value, str) and (os.path.isfile(value) or not any(mark in value for mark in ("\n", ": ", "{"))):
        where, value = f"--recipe {value}", read_settings(value)
    elif isinstance(value, str):
        value = parse_settings(value, where)
    for key in ("llmcompressor", "recipe"):  # where an axolotl config keeps it
        if isinstance(value, dict) and key in value:
            if len(value) > 1 and not notices:
                notices.append(f"{where}: only what is under `{key}` is read. Give the other settings as flags.")
            value = value[key]
            value = parse_settings(value, where) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected a mapping of stages, but got {value!r:.80}. Give a recipe or its file.")
    return {str(key): item for key, item in value.items()}, where, notices

"""Reads a recipe in llm-compressor's YAML into its stages. modifiers.py turns a stage into settings.

Recipes come from strangers, so their `eval(...)` arithmetic is worked out here, and Python's eval is never called.
"""

import ast
import math
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from ..system.errors import UserError, did_you_mean
from ..system.textfiles import parse_settings, read_settings
from .modifiers import settings_from

OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Pow: math.pow,  # in floats, so that 9**9**9 overflows at once
}
FUNCTIONS: dict[str, Callable] = {"min": min, "max": max, "abs": abs, "int": int, "float": float}
FUNCTIONS |= {"round": lambda x: round(x), "math.floor": math.floor, "math.ceil": math.ceil, "math.sqrt": math.sqrt}
LONGEST_TEXT = 1000
LARGEST_NUMBER = 1e15  # without a limit, a few variables that each square the last would take hours


@dataclass(frozen=True)
class Stage:
    name: str  # without "_stage"
    content: dict[str, Any]  # with the variables filled in
    where: str  # what messages call it
    notices: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return yaml.safe_dump({f"{self.name}_stage": self.content}, sort_keys=False)


def read_recipe(value: str | dict, recipe_args: list[str], recipe_stage: str | None) -> list[Stage]:
    """Return the stages to run, in order. Whatever can be checked without a model is checked, in all stages."""
    recipe, where, notices = _load(value)
    written, declared = _stages_and_variables(recipe, where)
    given = {str(name): item for name, item in parse_recipe_args(recipe_args).items()}
    variables = Variables(declared | given, where)
    contents = {key.removesuffix("_stage"): variables.resolve(item) for key, item in written.items()}
    for name in given:
        if name not in variables.used:
            hint = did_you_mean(name, variables.used)
            raise UserError(f"--recipe_args {name}: nothing in {where} says eval({name}), so it has no effect.{hint}")
    unused = [name for name in declared if name not in variables.used]
    if unused:
        notices.append(f"{where}: no modifier uses the variables {', '.join(unused)}, so they have no effect.")

    stages = [Stage(name, content, f"{where}, {name}_stage", tuple(notices)) for name, content in contents.items()]
    for stage in stages:
        settings_from(stage.content, stage.where, None)  # only for its checks
    if recipe_stage is None:
        return stages
    for stage in stages:
        if recipe_stage in (stage.name, f"{stage.name}_stage"):
            return [stage]
    raise UserError(f"--recipe_stage {recipe_stage!r} is not in {where}. Its stages are {', '.join(contents)}.")


def _stages_and_variables(recipe: dict[str, Any], where: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a recipe's top level into its stages and its variables. Modifiers outside any stage make up one stage."""
    stages = {key: item for key, item in recipe.items() if key.endswith("_stage")}
    loose = {key: item for key, item in recipe.items() if key.endswith("_modifiers")}
    if loose and stages:
        raise UserError(f"{where}: {', '.join(loose)} is outside the stages. Indent it under one.")
    if loose:
        stages = {"default_stage": loose}
    variables = {key: item for key, item in recipe.items() if not key.endswith(("_stage", "_modifiers"))}
    if isinstance(variables.get("args"), dict):
        variables |= {str(key): item for key, item in variables.pop("args").items()}
    for key, item in variables.items():
        if isinstance(item, dict):
            raise UserError(f"{where}: {key!r} is neither a variable nor a stage, whose name ends in _stage.")
    if not stages:
        raise UserError(f"{where} has no stage. Write <name>_stage, in it <group>_modifiers, and in that a modifier.")
    return stages, variables


def _load(value: Any) -> tuple[dict[str, Any], str, list[str]]:
    """Read a recipe from a file, a text or a mapping. Return it, what messages call it, and notices for the user."""
    where = "--recipe"
    notices: list[str] = []
    if isinstance(value, str):
        looks_like_yaml = any(mark in value for mark in ("\n", ": ", "{"))
        if looks_like_yaml and not os.path.isfile(value):
            value = parse_settings(value, where)
        else:
            where = f"--recipe {value}"
            value = read_settings(value)
    for key in ("llmcompressor", "recipe"):  # where an axolotl config keeps it
        if isinstance(value, dict) and key in value:
            if len(value) > 1 and not notices:
                notices.append(f"{where}: only what is under `{key}` is read. Give the other settings as flags.")
            value = value[key]
            value = parse_settings(value, where) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected a mapping of stages, but got {value!r:.80}. Give a recipe or its file.")
    return {str(key): item for key, item in value.items()}, where, notices


def parse_recipe_args(recipe_args: list[str]) -> dict[str, Any]:
    """Parse --recipe_args, each of which is a JSON object or name=value pairs with commas between them."""
    values: dict[str, Any] = {}
    for argument in recipe_args:
        given = parse_settings(argument, "--recipe_args") if argument.lstrip().startswith("{") else None
        if isinstance(given, dict):
            values |= given
            continue
        for pair in re.split(r",(?=\s*\w+\s*=)", argument):  # other commas are inside a list
            name, _, text = (part.strip() for part in pair.partition("="))
            if not name or not text:
                raise UserError(f"--recipe_args {pair!r}: give name=value pairs or one JSON object.")
            values[name] = parse_settings(text, f"--recipe_args {name}")
    return values


class Variables:
    """Works out a recipe's eval(...) expressions, and remembers which variables they used."""

    def __init__(self, written: dict[str, Any], where: str) -> None:
        self.written = written
        self.where = where
        self.used: dict[str, Any] = {}  # each is worked out once

    def resolve(self, value: Any) -> Any:
        """Return a copy of `value` with every eval(...) worked out, whether it is a whole value or a part of a text."""
        if isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.resolve(item) for item in value]
        if not isinstance(value, str) or "eval(" not in value:
            return value
        whole = re.fullmatch(r"eval\((.*)\)", value)
        if whole and value.count("eval(") == 1:
            return self.evaluate(whole[1])
        text = re.sub(r"eval\(([^()]*)\)", lambda part: str(self.evaluate(part[1])), value)
        if "eval(" in text or len(text) > LONGEST_TEXT:
            raise UserError(f"{self.where}: cannot work out {value[:80]!r}. Make one eval(...) the whole value.")
        return text

    def evaluate(self, expression: str) -> Any:
        try:
            if len(expression) > LONGEST_TEXT:
                raise ValueError("it is too long")
            value = self.value_of(ast.parse(expression.strip(), mode="eval").body)
        except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
            reason = "a variable depends on itself, or is nested too deep" if type(error) is RecursionError else error
            fix = f"Use numbers, variables, + - * / // % ** and {', '.join(FUNCTIONS)}."
            raise UserError(f"{self.where}: cannot work out eval({expression[:80]}): {reason}. {fix}") from None
        return list(value) if isinstance(value, list) else value

    def value_of(self, node: ast.expr) -> Any:
        """Compute one node of an expression's syntax tree. Anything but arithmetic on small numbers is refused."""
        function: Callable
        match node:
            case ast.Name(id=name):
                return self.variable(name)
            case ast.Constant(value=int() | float() as number):
                function, operands = operator.pos, [number]
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
                function, operands = OPERATORS[type(op)], [self.value_of(left), self.value_of(right)]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                function, operands = OPERATORS[type(op)], [self.value_of(operand)]
            case ast.Call(func=callee, args=args, keywords=[]) if ast.unparse(callee) in FUNCTIONS:
                function, operands = FUNCTIONS[ast.unparse(callee)], [self.value_of(arg) for arg in args]
            case _:
                raise ValueError(f"{ast.unparse(node)} is not arithmetic")
        if not all(isinstance(operand, int | float) and abs(operand) <= LARGEST_NUMBER for operand in operands):
            raise ValueError(f"{operands} are not all numbers within {LARGEST_NUMBER:g}")
        return function(*operands)

    def variable(self, name: str) -> Any:
        if name not in self.written:
            hint = did_you_mean(name, self.written)
            raise UserError(f"{self.where}: {name!r} is not defined.{hint} Set it in the recipe or in --recipe_args.")
        if name not in self.used:
            value = self.resolve(self.written[name])
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, list | dict) for item in items):
                raise UserError(f"{self.where}: the variable {name!r} must be a number, a text or a flat list of them.")
            self.used[name] = value
        return self.used[name]

"""A recipe's variables and `eval(...)` arithmetic. Recipes come from strangers, so Python's eval is never called."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from .errors import UserError, did_you_mean
from .textfiles import parse_settings

OPERATORS: dict[type, Callable] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    ast.USub: operator.neg,
    ast.Pow: math.pow,  # in floats, so that 9**9**9 overflows at once
}
FUNCTIONS: dict[str, Callable] = {"min": min, "max": max, "abs": abs, "int": int, "float": float}
FUNCTIONS |= {"round": lambda x: round(x), "math.floor": math.floor, "math.ceil": math.ceil, "math.sqrt": math.sqrt}
LONGEST_TEXT, LARGEST_NUMBER = 1000, 1e15


def parse_recipe_args(recipe_args: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for argument in recipe_args:
        if argument.lstrip().startswith("{") and isinstance(given := parse_settings(argument, "--recipe_args"), dict):
            values |= given
            continue
        for pair in re.split(r",(?=\s*\w+\s*=)", argument):  # other commas are inside a list
            name, _, text = (part.strip() for part in pair.partition("="))
            if not name or not text:
                raise UserError(f"--recipe_args {pair!r}: give name=value pairs or one JSON object.")
            values[name] = parse_settings(text, f"--recipe_args {name}")
    return values


class Variables:
    def __init__(self, written: dict[str, Any], where: str) -> None:
        self.written, self.where = written, where
        self.used: dict[str, Any] = {}  # each is worked out once

    def resolve(self, value: Any) -> Any:
        """A copy of `value` with every eval(...) worked out, whether it is a whole value or a part of a text."""
        if isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.resolve(item) for item in value]
        if not isinstance(value, str) or "eval(" not in value:
            return value
        if value.count("eval(") == 1 and (whole := re.fullmatch(r"eval\((.*)\)", value)):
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
            raise UserError(
                f"{self.where}: cannot work out eval({expression[:80]}): {reason}. Use numbers, variables, "
                f"+ - * / // % ** and {', '.join(FUNCTIONS)}."
            ) from None
        return list(value) if isinstance(value, list) else value

    def value_of(self, node: ast.expr) -> Any:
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
            if any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value])):
                raise UserError(f"{self.where}: the variable {name!r} must be a number, a text or a flat list of them.")
            self.used[name] = value
        return self.used[name]

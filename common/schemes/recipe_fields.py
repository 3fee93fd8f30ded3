"""Reads and checks the fields of a recipe's modifier, and finds what its `targets` and `ignore` select in a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..quant.plan import LayerInfo
from ..system.errors import UserError, did_you_mean
from .assignment import matches

EVERYTHING = ("__ALL__", "__ALL_PRUNABLE__", "__ALL_QUANTIZABLE__")


class ModelNames(NamedTuple):
    layer_infos: dict[str, LayerInfo]
    modules: dict[str, tuple[str, ...]]  # the class names, along the MRO, of every module


@dataclass
class Fields:
    """Hands out a mapping's fields one by one. A field that nobody took is unknown, and `finish` refuses it."""

    values: Any
    where: str
    model: ModelNames | None  # None while a recipe is only checked; every target then selects nothing
    notices: list[str]

    def __post_init__(self) -> None:
        if not isinstance(self.values, dict):
            raise UserError(f"{self.where}: expected a mapping of fields, but got {self.values!r}.")
        self.known: dict[str, None] = {}  # the names taken so far, in order

    def within(self, name: str, values: Any) -> "Fields":
        """Return the fields of a mapping that is nested in this one under `name`."""
        return Fields(values, f"{self.where}, {name}", self.model, self.notices)

    def take(self, name: str, default: Any = None) -> Any:
        """Return a field's value, or `default` if it is missing or null."""
        self.known[name] = None
        return default if self.values.get(name) is None else self.values[name]

    def refusal(self, name: str, fix: str) -> UserError:
        problem = "is missing" if self.values.get(name) is None else f"{self.values[name]!r} is not supported"
        return UserError(f"{self.where}: {name} {problem}. {fix}")

    def choice(self, name: str, *allowed: Any) -> Any:
        """Take a field that must have one of the allowed values. The first of them is the default."""
        value = self.take(name, allowed[0])
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.refusal(name, f"Use {' or '.join('null' if item is None else str(item) for item in allowed)}.")
        return value

    def number(self, name: str, default: float | None, lowest: float = 0, highest: float = 1e9) -> float:
        value = self.take(name, default)
        if type(value) not in (int, float) or not lowest <= value <= highest:
            raise self.refusal(name, f"Give one number from {lowest:g} to {highest:g}.")
        return float(value)

    def epochs(self) -> tuple[float, float]:
        """Take `start` and `end`, which count epochs. Older recipes write -1 for no start and for no end."""
        start = max(self.number("start", 0, lowest=-1), 0.0)
        end = self.number("end", -1, lowest=-1)
        if 0 <= end < start:
            raise self.refusal("end", f"Give an epoch after the start, {start:g}.")
        return start, math.inf if end < 0 else end

    def names(self, name: str, default: list[str] | None) -> list[str]:
        """Take a field that holds one target or a list of them. It may be empty only if its default is."""
        value = self.take(name, default)
        value = [value] if isinstance(value, str) else value
        is_list_of_names = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if not is_list_of_names or (not value and default != []):
            raise self.refusal(name, "Give a list of module names, class names or re: patterns.")
        for pattern in value:
            matches(pattern, "", f"{self.where}: {name}")  # refuses a malformed one before the model loads
        return value

    def without_effect(self, why: str, *names: str) -> None:
        """Take fields that change nothing here, and leave a notice if the recipe gives any of them."""
        given = [name for name in names if self.take(name) not in (None, [], {})]
        if given:
            self.notices.append(f"{self.where}: no effect from {', '.join(given)}: {why}.")

    def finish(self) -> None:
        for name in self.values:
            if name not in self.known:
                hint = did_you_mean(str(name), self.known)
                raise UserError(f"{self.where}: unknown field {name!r}.{hint} The fields are {', '.join(self.known)}.")

    def modules(self, target: str) -> list[str]:
        """Return the modules, of any kind, that a target names."""
        modules = self.model.modules if self.model else {}
        matched = [name for name, classes in modules.items() if _is_target(target, [name], classes)]
        self._require_match(target, matched)
        return matched

    def layers(self, targets: list[str], ignore: list[str], nested: bool = False) -> dict[str, str]:
        """Return the selected layers, each with the first target that took it.

        With `nested`, a target that names a module, such as a decoder block, selects all the layers inside it.
        """
        if self.model is None:
            return {}
        layer_infos = self.model.layer_infos
        ignored = set()
        for pattern in ignore:
            matched = _matching_layers(self.model, pattern, nested)
            if not matched:
                self.notices.append(f"{self.where}: ignore {pattern!r} matches no layer of this model.")
            ignored.update(matched)
        selected: dict[str, str] = {}
        for target in targets:
            matched = _matching_layers(self.model, target, nested)
            self._require_match(target, matched)
            taken = [layer for layer in matched if layer not in ignored]
            if any(layer_infos[layer].role == "projection" for layer in matched):
                spared = " and ".join(sorted({layer_infos[layer].role for layer in taken} - {"projection"}))
                if spared:
                    self.notices.append(f"{self.where}: {target!r} spares the {spared}, which must be named to count.")
                taken = [layer for layer in taken if layer_infos[layer].role == "projection"]
            for layer in taken:
                selected.setdefault(layer, target)
        if not selected:
            raise self.refusal("ignore", f"It leaves nothing of the targets {targets}; narrow it.")
        return {layer: selected[layer] for layer in layer_infos if layer in selected}

    def _require_match(self, target: str, matched: list[str]) -> None:
        if self.model and not matched:
            layer_infos, modules = self.model
            class_names = {classes[0] for classes in modules.values()}
            hint = did_you_mean(target, {*modules, *class_names})
            raise UserError(
                f"{self.where}: the target {target!r} matches nothing in this model.{hint} Give a class name, a full "
                f"name such as {list(layer_infos)[len(layer_infos) // 2]}, or a re: pattern for one."
            )


def _matching_layers(model: ModelNames, target: str, nested: bool) -> list[str]:
    layer_infos, modules = model
    if target in EVERYTHING:
        return list(layer_infos)
    if target == "Linear":  # which also stands for GPT-2's Conv1D
        return [name for name, info in layer_infos.items() if info.role != "embedding"]
    parents = tuple(f"{name}." for name, classes in modules.items() if nested and _is_target(target, [name], classes))
    return [
        name
        for name, info in layer_infos.items()
        if name.startswith(parents) or _is_target(target, _recipe_names(name, info), modules.get(name, ()))
    ]


def _is_target(target: str, names: Iterable[str], classes: tuple[str, ...]) -> bool:
    if target.startswith("re:"):
        return any(matches(target, name) for name in names)
    return target in names or target in classes


def _recipe_names(layer: str, info: LayerInfo) -> list[str]:
    """Return the names by which a recipe may mean a layer.

    Recipes name a layer or its weight, and were written when experts had a gate_proj and an up_proj.
    """
    names = [layer]
    if info.kind == "expert":
        names += [layer.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
    return names + [f"{name}.weight" for name in names]

"""Checked access to the fields of a recipe's modifier, and what its `targets` and `ignore` select in a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..quant.plan import Site
from ..system.errors import UserError, did_you_mean
from .assignment import matches

EVERYTHING = ("__ALL__", "__ALL_PRUNABLE__", "__ALL_QUANTIZABLE__")


class ModelNames(NamedTuple):
    sites: dict[str, Site]
    modules: dict[str, tuple[str, ...]]  # the class names, along the MRO, of every module


@dataclass
class Fields:
    """A mapping whose fields are taken one by one. What nobody took is unknown, and `finish` refuses it."""

    values: Any
    where: str
    model: ModelNames | None  # None while a recipe is only checked; every target then selects nothing
    notices: list[str]

    def __post_init__(self) -> None:
        if not isinstance(self.values, dict):
            raise UserError(f"{self.where}: expected a mapping of fields, but got {self.values!r}.")
        self.known: dict[str, None] = {}

    def within(self, name: str, values: Any) -> "Fields":
        return Fields(values, f"{self.where}, {name}", self.model, self.notices)

    def take(self, name: str, default: Any = None) -> Any:
        self.known[name] = None
        return default if self.values.get(name) is None else self.values[name]

    def refusal(self, name: str, fix: str) -> UserError:
        problem = "is missing" if self.values.get(name) is None else f"{self.values[name]!r} is not supported"
        return UserError(f"{self.where}: {name} {problem}. {fix}")

    def choice(self, name: str, *allowed: Any) -> Any:
        """The first allowed value is the default."""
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
        """Older recipes write -1 for no start and for no end."""
        start, end = max(self.number("start", 0, -1), 0.0), self.number("end", -1, -1)
        if 0 <= end < start:
            raise self.refusal("end", f"Give an epoch after the start, {start:g}.")
        return start, math.inf if end < 0 else end

    def names(self, name: str, default: list[str] | None) -> list[str]:
        value = self.take(name, default)
        value = [value] if isinstance(value, str) else value
        optional = default == []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value) or not (value or optional):
            raise self.refusal(name, "Give a list of module names, class names or re: patterns.")
        for pattern in value:
            matches(pattern, "", f"{self.where}: {name}")  # refuses a malformed one before the model loads
        return value

    def without_effect(self, why: str, *names: str) -> None:
        if given := [name for name in names if self.take(name) not in (None, [], {})]:
            self.notices.append(f"{self.where}: no effect from {', '.join(given)}: {why}.")

    def finish(self) -> None:
        for name in (name for name in self.values if name not in self.known):
            hint = did_you_mean(str(name), self.known)
            raise UserError(f"{self.where}: unknown field {name!r}.{hint} The fields are {', '.join(self.known)}.")

    def modules(self, target: str) -> list[str]:
        modules = self.model.modules if self.model else {}
        return self.found(target, [name for name, classes in modules.items() if is_target(target, [name], classes)])

    def layers(self, targets: list[str], ignore: list[str], nested: bool = False) -> dict[str, str]:
        """The selected layers, each with the first target that took it. With `nested`, a block gives its layers."""
        if self.model is None:
            return {}
        sites, ignored = self.model.sites, set()
        for pattern in ignore:
            ignored.update(matched := self.matching(pattern, nested))
            if not matched:
                self.notices.append(f"{self.where}: ignore {pattern!r} matches no layer of this model.")
        selected: dict[str, str] = {}
        for target in targets:
            reached = self.found(target, self.matching(target, nested))
            matched = [layer for layer in reached if layer not in ignored]
            if any(sites[layer].role == "projection" for layer in reached):
                if spared := sorted({sites[layer].role for layer in matched} - {"projection"}):
                    roles = " and ".join(spared)
                    self.notices.append(f"{self.where}: {target!r} spares the {roles}, which must be named to count.")
                matched = [layer for layer in matched if sites[layer].role == "projection"]
            selected = {layer: target for layer in matched} | selected
        if not selected:
            raise self.refusal("ignore", f"It leaves nothing of the targets {targets}; narrow it.")
        return {layer: selected[layer] for layer in sites if layer in selected}

    def matching(self, target: str, nested: bool) -> list[str]:
        sites, modules = self.model or ({}, {})
        if target in EVERYTHING or target == "Linear":  # which also stands for GPT-2's Conv1D
            return [name for name, site in sites.items() if target in EVERYTHING or site.role != "embedding"]
        blocks = tuple(f"{name}." for name in modules if nested and is_target(target, [name], modules[name]))
        named = {name for name, site in sites.items() if is_target(target, aliases(name, site), modules.get(name, ()))}
        return [name for name in sites if name in named or name.startswith(blocks)]

    def found(self, target: str, matched: list) -> list:
        if self.model and not matched:
            hint = did_you_mean(target, {*self.model.modules, *(kinds[0] for kinds in self.model.modules.values())})
            raise UserError(
                f"{self.where}: the target {target!r} matches nothing in this model.{hint} Give a class name, a full "
                f"name such as {list(self.model.sites)[len(self.model.sites) // 2]}, or a re: pattern for one."
            )
        return matched


def is_target(target: str, names: Iterable[str], classes: tuple[str, ...]) -> bool:
    if target.startswith("re:"):
        return any(matches(target, name) for name in names)
    return target in names or target in classes


def aliases(layer: str, site: Site) -> list[str]:
    """Recipes name a layer or its weight, and were written when experts had a gate_proj and an up_proj."""
    halves = [layer.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj") if site.kind == "expert"]
    return [name + ending for name in (layer, *halves) for ending in ("", ".weight")]

"""--target_size: what sizes a scheme can give a model, and the rules for one of them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..exports import expected_bytes
from ..exports.coded_model import CodedModel
from ..model.architecture import find_attention
from ..quant.formats import Spec
from ..quant.plan import Plan
from ..schemes.assignment import assign
from ..schemes.budget import Option, as_rules, choose, options_for, with_formats
from ..schemes.rules import Scheme
from ..storage.layout import Layout
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from .flags import Settings
from .layer_plan import config_under, ignored_layers, scheme_for, untied_by, with_adapter

_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}
_PADDING = 32  # that a tensor of a GGUF file may get, in another format than the one whose file was measured


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{0,15}\.?\d{1,15})\s*([A-Z]+)\s*", text.upper())
    if not found or found[2] not in _UNITS:
        raise UserError(f"--target_size {text} is no size. Give a number with its unit, such as 4.5GB, 90MB or 7GiB.")
    return int(float(found[1]) * _UNITS[found[2]])


def as_size(count: int) -> str:
    """Rounded up, so that the smallest size that a message names is itself possible."""
    unit = "GB" if count >= 10**9 else "MB" if count >= 10**6 else "KB"
    return f"{math.ceil(count * 100 / _UNITS[unit]) / 100:.2f}{unit}"


def stage_to_come(flags: Settings, model: ModelFolder, plan: Plan) -> CodedModel:
    is_fetched = not (flags.dry_run and model.revision)
    unchanged = model.weights.unchanged if is_fetched else {}
    if untied_by(plan, model):
        model = replace(model, layout=Layout(config_under(plan, model), model.access))
    return CodedModel(model, (plan, unchanged))


@dataclass
class Budget:
    plan: Plan  # the scheme's own
    options: list[list[Option]]
    counts: dict[str, int]  # of weights
    size: int  # for the layers that have options
    scheme: Scheme

    def rules(self, factors: Mapping[str, float]) -> dict[str, Any]:
        """`factors` has each layer's KL for a unit of squared error."""
        return as_rules(with_formats(self.plan, choose(self.options, factors, self.size)), self.scheme)

    def low_formats(self) -> dict[str, Spec | None]:
        """As even a choice as there is, with every layer quantized: no more bits than the target allows on average."""

        def bits(option: Option) -> float:
            return option.size / sum(self.counts[name] for name in option.weights)

        average = self.size / sum(self.counts.values())
        low = [[o for o in each if all(o.weights.values()) and bits(o) <= average] or each[:1] for each in self.options]
        return {name: spec for each in low for name, spec in each[-1].weights.items()}


def budget_for(flags: Settings, model: ModelFolder, pruned: list[str]) -> Budget:
    assert flags.target_size
    target, ends = parse_size(flags.target_size), [n for n, site in model.sites.items() if site.role != "projection"]
    scheme = scheme_for(flags.having(sized_rules=None), model)
    plan = assign(
        scheme, model.sites, find_attention(model.skeleton), ignored_layers(flags, model), model.layout.is_tied
    )
    plan = with_adapter(flags, model, replace(plan, masks=[*model.plan.masks, *pruned], packed=flags.compress))
    is_gguf = plan.has_gguf_types
    options = options_for(plan, model.sites, ends if flags.embedding_format or not is_gguf else [], model.config.dtype)
    if not options:
        raise UserError(
            f"--target_size chooses the weights' formats, and --quant_cfg {flags.quant_cfg} quantizes none."
        )
    least, most = (sum(each[end].size for each in options) for end in (0, -1))
    smallest = with_formats(plan, {name: spec for each in options for name, spec in each[0].weights.items()})
    rest = expected_bytes(stage_to_come(flags, model, smallest)) - least + _PADDING * len(options) * is_gguf
    if not rest + least <= target <= (rest + most) * 1.02:
        possible = f"from {as_size(rest + least)} to {as_size(rest + most)}"
        advice = "" if is_gguf or flags.embedding_format else " --embedding_format INT8 makes it smaller."
        raise UserError(
            f"--target_size {flags.target_size} is out of reach: {flags.quant_cfg} gives {possible}.{advice}"
        )
    counts = {name: math.prod(model.sites[name].shape) for each in options for name in each[0].weights}
    return Budget(plan, options, counts, target - rest, scheme)

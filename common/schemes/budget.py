"""Choose a format for each layer, for the least KL within a number of bytes.

A layer's KL is taken to be proportional to its format's squared error, by a factor that is the layer's own.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from ..quant.formats import BLOCK, FORMATS, Spec, stored_bytes
from ..quant.plan import Plan, Site
from ..quant.quantizers import quantize_weight
from ..quant.solvers import find_scales, find_signed_scales
from .engines import FUSED
from .presets import INPUT_FORMATS, INTEGER_BITS, NAMED_FORMATS, WEIGHT_FORMATS
from .rules import QUANTIZERS, Scheme


class Option(NamedTuple):
    size: int
    weights: dict[str, Spec | None]  # for each of the layers that go together


def options_for(plan: Plan, sites: dict[str, Site], fixed: list[str], dtype: torch.dtype) -> list[list[Option]]:
    """For each set of layers that must have one format, the formats of the plan's kind, from small to large."""
    together, is_gguf = defaultdict(list), plan.has_gguf_types
    for name in (name for name in plan.weights if name not in fixed):
        fused = None if is_gguf else FUSED.search(name)
        key = (name[: fused.start()], fused.lastgroup) if fused else name
        # Engines read all experts with one scheme. llama.cpp has a type for each tensor.
        together["experts" if sites[name].kind == "expert" and not is_gguf else key].append(name)
    found = []
    for names in together.values():
        options = []
        for specs in zip(*(_of_its_kind(plan.weights[name], is_gguf) for name in names), strict=True):
            weights = dict(zip(names, specs, strict=True))
            if all(not spec or _suits(spec, sites[name], name in plan.masks) for name, spec in weights.items()):
                options.append(Option(sum(stored_bytes(sites[n].shape, s, dtype) for n, s in weights.items()), weights))
        options.sort(key=lambda option: (option.size, _error(option)))
        found.append([o for i, o in enumerate(options) if all(_error(o) < _error(smaller) for smaller in options[:i])])
    return found


def _suits(spec: Spec, site: Site, is_pruned: bool) -> bool:
    return site.shape[-1] % spec.span == 0 and (spec.grid.holds_zero or not is_pruned)


def _of_its_kind(spec: Spec, is_gguf: bool) -> list[Spec | None]:
    if is_gguf:
        return [WEIGHT_FORMATS[name] for name, grid in FORMATS.items() if grid.in_gguf]
    if spec.is_integer:
        return [replace(spec, format=f"INT{bits}") for bits in INTEGER_BITS]
    return [WEIGHT_FORMATS["NVFP4"], spec if spec.format == "FP8" else WEIGHT_FORMATS["FP8"], None]


def _error(option: Option) -> float:
    return squared_error(next(iter(option.weights.values())))


@cache
def squared_error(spec: Spec | None) -> float:
    """On normal numbers."""
    if spec is None:
        return 0.0
    width = spec.span * -(-2048 // spec.span)
    weight = torch.randn(16, width, generator=torch.Generator().manual_seed(0))
    is_signed = spec.symmetric and spec.grid.mantissa_bits is None and spec.scales_within_rows
    scale, zero_point, _ = (find_signed_scales if is_signed else find_scales)(weight, spec, torch.ones(width))
    return float((quantize_weight(weight, spec, scale, zero_point) - weight).square().mean())


def choose(options: list[list[Option]], factors: Mapping[str, float], budget: int) -> dict[str, Spec | None]:
    """From the smallest formats, keep taking the step up that gains most for each byte, among those that still fit."""
    chosen, left, steps = [0] * len(options), budget - sum(each[0].size for each in options), list[tuple]()

    def offer(index: int) -> None:
        now, factor = options[index][chosen[index]], sum(factors[name] for name in options[index][0].weights)
        for place, option in list(enumerate(options[index]))[chosen[index] + 1 :]:
            gain = factor * (_error(now) - _error(option)) / (option.size - now.size)
            heapq.heappush(steps, (-gain, index, chosen[index], place))

    for index in range(len(options)):
        offer(index)
    while steps:
        _, index, start, place = heapq.heappop(steps)
        if chosen[index] == start and (cost := options[index][place].size - options[index][start].size) <= left:
            chosen[index], left = place, left - cost
            offer(index)
    return {
        name: spec for each, place in zip(options, chosen, strict=True) for name, spec in each[place].weights.items()
    }


def with_formats(plan: Plan, formats: dict[str, Spec | None]) -> Plan:
    """Float inputs follow their weights, since kernels take both in one format."""
    inputs: dict[str, Spec | None] = dict(plan.inputs)
    for name, spec in formats.items():
        if name in inputs and not (spec and spec.grid.mantissa_bits is None) and spec != plan.weights[name]:
            inputs[name] = spec and INPUT_FORMATS[spec.format]
    weights = {name: spec for name, spec in (plan.weights | formats).items() if spec}
    return replace(plan, weights=weights, inputs={name: spec for name, spec in inputs.items() if spec})


def as_rules(plan: Plan, scheme: Scheme) -> dict[str, Any]:
    """What a rule file says to give this plan, calibrated as `scheme` is."""
    rules: dict[str, Any] = {}
    for kind, specs, quantizers in (
        ("weight", plan.weights, ["weight"]),
        ("input", plan.inputs, ["input"]),
        ("kv", plan.kv, ["k_bmm", "v_bmm"]),
    ):
        names = {spec: name for name, spec in NAMED_FORMATS[kind].items()}
        for layer, spec in specs.items():
            rules |= {f"{layer}.{each}_quantizer": names.get(spec) or _attributes(spec, kind) for each in quantizers}
    if scheme.casts_kv:
        cast = {"num_bits": "e4m3", "use_constant_amax": True}
        rules |= {name: dict(cast) for name in rules if name.endswith(QUANTIZERS["kv"])}
    content: dict[str, Any] = {"quant_cfg": rules, "tied": plan.tied}
    if scheme.smoothing_strength is not None:
        return content | {"algorithm": {"method": scheme.algorithm, "alpha": scheme.smoothing_strength}}
    return content | ({"algorithm": scheme.algorithm} if scheme.algorithm else {})


def _attributes(spec: Spec, kind: str) -> dict[str, Any]:
    attributes: dict[str, Any] = {"num_bits": spec.grid.bits if spec.is_integer else "e4m3"}
    if spec.per in ("group", "block"):
        attributes["block_sizes"] = {"-1": spec.group_size} if spec.group_size else {"-1": BLOCK, "-2": BLOCK}
        attributes |= {"type": "dynamic"} if kind == "input" else {}
    return (
        attributes | ({"axis": 0} if spec.per == "channel" else {}) | ({} if spec.symmetric else {"symmetric": False})
    )

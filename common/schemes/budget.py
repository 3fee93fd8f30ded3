"""Chooses mixed precision for --target_size: a format for each layer, for the least KL within a number of bytes.

The KL that a layer causes is taken to be its format's squared error times the layer's sensitivity.

The layers that vLLM fuses get one format, and so do all experts. Quantized activations follow their weights.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from ..quant.formats import BLOCK, FORMATS, Spec
from ..quant.packing import stored_bytes
from ..quant.plan import LayerInfo, Plan
from ..quant.quantizers import fake_quantize_weight
from ..quant.scale_search import find_scales, find_signed_scales
from .presets import ACTIVATION_FORMATS, INTEGER_BITS, NAMED_FORMATS, WEIGHT_FORMATS
from .rules import QUANTIZERS, Scheme


class Option(NamedTuple):
    """Holds one way to quantize a set of layers that must share a format."""

    size: int  # in bytes
    weights: dict[str, Spec | None]  # None leaves a layer unquantized


def options_for(
    plan: Plan, layer_infos: dict[str, LayerInfo], fixed: list[str], fused_into: dict[str, str], dtype: torch.dtype
) -> list[list[Option]]:
    """Return the options of each set of layers that must share a format, from small to large.

    Layers in `fixed` keep the plan's format, and those that are `fused_into` one matrix share theirs.
    An option is dropped if a smaller one has no more error.
    """
    is_gguf = plan.has_gguf_types
    layer_sets = defaultdict(list)
    for name in plan.weights:
        if name not in fixed:
            layer_sets[name if is_gguf else fused_into.get(name, name)].append(name)  # llama.cpp fuses nothing

    all_options = []
    for names in layer_sets.values():
        candidates = [_candidate_formats(plan.weights[name], is_gguf) for name in names]
        options = []
        for specs in zip(*candidates, strict=True):
            weights = dict(zip(names, specs, strict=True))
            if all(_suits(spec, layer_infos[name], name in plan.masks) for name, spec in weights.items()):
                size = sum(stored_bytes(layer_infos[name].shape, spec, dtype) for name, spec in weights.items())
                options.append(Option(size, weights))
        options.sort(key=lambda option: (option.size, _error(option)))
        worthwhile: list[Option] = []
        for option in options:
            if not worthwhile or _error(option) < _error(worthwhile[-1]):
                worthwhile.append(option)
        all_options.append(worthwhile)
    return all_options


def _suits(spec: Spec | None, info: LayerInfo, is_pruned: bool) -> bool:
    """Say whether a format divides the layer's width, and can store a pruned layer's zeros."""
    if spec is None:
        return True
    return info.shape[-1] % spec.width_multiple == 0 and (spec.grid.holds_zero or not is_pruned)


def _candidate_formats(spec: Spec, is_gguf: bool) -> list[Spec | None]:
    """Return the formats of the same family as `spec`: llama.cpp's types, integers, or floats."""
    if is_gguf:
        return [WEIGHT_FORMATS[name] for name, grid in FORMATS.items() if grid.in_gguf]
    if spec.is_integer:
        return [replace(spec, format=f"INT{bits}") for bits in INTEGER_BITS]
    return [WEIGHT_FORMATS["NVFP4"], spec if spec.format == "FP8" else WEIGHT_FORMATS["FP8"], None]


def _error(option: Option) -> float:
    return squared_error(next(iter(option.weights.values())))


@cache
def squared_error(spec: Spec | None) -> float:
    """Return a format's mean squared error on weights from the standard normal distribution."""
    if spec is None:
        return 0.0
    width = spec.width_multiple * math.ceil(2048 / spec.width_multiple)
    weight = torch.randn(16, width, generator=torch.Generator().manual_seed(0))
    is_signed = spec.symmetric and spec.grid.mantissa_bits is None and spec.scales_within_rows
    scale, zero_point, _ = (find_signed_scales if is_signed else find_scales)(weight, spec, torch.ones(width))
    return float((fake_quantize_weight(weight, spec, scale, zero_point) - weight).square().mean())


def choose(options: list[list[Option]], sensitivities: Mapping[str, float], budget: int) -> dict[str, Spec | None]:
    """Choose an option for each set of layers within `budget` bytes, and return each layer's format.

    This is a greedy knapsack. It starts from the smallest formats, and keeps taking the upgrade that saves the most KL
    for each byte, among those that still fit.
    """
    chosen = [0] * len(options)
    bytes_left = budget - sum(set_options[0].size for set_options in options)
    upgrades: list[tuple[float, int, int, int]] = []  # a heap of (-gain, set of layers, from option, to option)

    def add_upgrades(layer_set: int) -> None:
        start = chosen[layer_set]
        current = options[layer_set][start]
        sensitivity = sum(sensitivities[name] for name in current.weights)
        for end in range(start + 1, len(options[layer_set])):
            larger = options[layer_set][end]
            gain = sensitivity * (_error(current) - _error(larger)) / (larger.size - current.size)
            heapq.heappush(upgrades, (-gain, layer_set, start, end))

    for layer_set in range(len(options)):
        add_upgrades(layer_set)
    while upgrades:
        _, layer_set, start, end = heapq.heappop(upgrades)
        cost = options[layer_set][end].size - options[layer_set][start].size
        is_outdated = chosen[layer_set] != start
        if not is_outdated and cost <= bytes_left:
            chosen[layer_set] = end
            bytes_left -= cost
            add_upgrades(layer_set)

    formats: dict[str, Spec | None] = {}
    for set_options, index in zip(options, chosen, strict=True):
        formats |= set_options[index].weights
    return formats


def with_formats(plan: Plan, formats: dict[str, Spec | None]) -> Plan:
    """Return the plan with these weight formats. Float activations follow, since kernels take both in one format."""
    activations = dict(plan.inputs)
    for name, spec in formats.items():
        has_integer_grid = spec is not None and spec.grid.mantissa_bits is None
        if name not in activations or has_integer_grid or spec == plan.weights[name]:
            continue
        if spec is None:
            del activations[name]
        else:
            activations[name] = ACTIVATION_FORMATS[spec.format]
    weights = {name: spec for name, spec in (plan.weights | formats).items() if spec}
    return replace(plan, weights=weights, inputs=activations)


def as_rules(plan: Plan, scheme: Scheme) -> dict[str, Any]:
    """Return the content of a rule file that gives this plan, with the calibration algorithm of `scheme`."""
    rules: dict[str, Any] = {}
    for kind, specs, quantizers in (
        ("weight", plan.weights, ["weight"]),
        ("input", plan.inputs, ["input"]),
        ("kv", plan.kv, ["k_bmm", "v_bmm"]),
    ):
        names = {spec: name for name, spec in NAMED_FORMATS[kind].items()}
        for layer, spec in specs.items():
            for quantizer in quantizers:
                rules[f"{layer}.{quantizer}_quantizer"] = names.get(spec) or _attributes(spec, kind)
    if scheme.casts_kv:
        cast = {"num_bits": "e4m3", "use_constant_amax": True}
        rules |= {name: dict(cast) for name in rules if name.endswith(QUANTIZERS["kv"])}
    content: dict[str, Any] = {"quant_cfg": rules, "tied": plan.tied}
    if scheme.smoothing_strength is not None:
        return content | {"algorithm": {"method": scheme.algorithm, "alpha": scheme.smoothing_strength}}
    return content | ({"algorithm": scheme.algorithm} if scheme.algorithm else {})


def _attributes(spec: Spec, kind: str) -> dict[str, Any]:
    """Describe a format that has no name by ModelOpt's quantizer attributes."""
    attributes: dict[str, Any] = {"num_bits": spec.grid.bits if spec.is_integer else "e4m3"}
    if spec.per in ("group", "block"):
        attributes["block_sizes"] = {"-1": spec.group_size} if spec.group_size else {"-1": BLOCK, "-2": BLOCK}
        if kind == "input":
            attributes["type"] = "dynamic"
    if spec.per == "channel":
        attributes["axis"] = 0
    if not spec.symmetric:
        attributes["symmetric"] = False
    return attributes

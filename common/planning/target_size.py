"""For --target_size: the sizes that a scheme can give a model, and the rules that reach one of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..exports.forecast import expected_bytes
from ..quant.formats import Spec
from ..quant.plan import Plan
from ..schemes.budget import Option, as_rules, choose, options_for, squared_error, with_formats
from ..schemes.fused_layers import fused_layers
from ..schemes.rules import Scheme
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.sizes import as_size, parse_size
from .layers import Lora, Quantization, assign_formats, scheme_for, with_adapter

_PADDING = 32  # bytes that a tensor of a GGUF file may get, in another format than the one whose file was measured


@dataclass
class Budget:
    plan: Plan  # the scheme's own
    options: list[list[Option]]  # for each set of layers that must be alike, the smallest first
    counts: dict[str, int]  # each layer's number of weights
    size: int  # the bytes for the layers that have options
    scheme: Scheme

    def rules(self, sensitivities: Mapping[str, float] | None = None) -> dict[str, Any]:
        """Choose the formats. `sensitivities` is each layer's share of the KL under `low_plan`.

        Without them, every weight counts alike.
        """
        kl_per_error: Mapping[str, float] = self.counts
        if sensitivities:
            low = self.low_plan().weights
            kl_per_error = {name: share / squared_error(low[name]) for name, share in sensitivities.items()}
        return as_rules(with_formats(self.plan, choose(self.options, kl_per_error, self.size)), self.scheme)

    def low_plan(self) -> Plan:
        """Return a plan that quantizes every weight, to no more bits than the target allows on average."""
        average = self.size / sum(self.counts.values())

        def is_low(option: Option) -> bool:
            bytes_per_weight = option.size / sum(self.counts[name] for name in option.weights)
            return all(option.weights.values()) and bytes_per_weight <= average

        formats: dict[str, Spec | None] = {}
        for options in self.options:
            fitting = list(filter(is_low, options)) or options[:1]
            formats |= fitting[-1].weights
        return replace(with_formats(self.plan, formats), masks=[], inputs={}, kv={}, packed=False, adapter=None)


def _fused_into(model: ModelFolder) -> dict[str, str]:
    """Name the whole that each layer is a part of for vLLM. transformers also wants all experts of a model alike."""
    on_disk: dict[str, str] = {}
    for name, info in model.projections.items():
        if info.kind != "expert":
            pieces = model.layout.to_disk(info.parameter, model.layout.tensors[info.parameter].detach())
            on_disk |= {piece.removesuffix(".weight"): name for piece in pieces}
    found = {on_disk[part]: whole for whole, parts in fused_layers(on_disk).items() for part in parts}
    return found | {name: "experts" for name, info in model.projections.items() if info.kind == "expert"}


def budget_for(model: ModelFolder, settings: Quantization, lora: Lora, masked: list[str]) -> Budget:
    assert settings.target_size
    target = parse_size(settings.target_size)
    scheme = scheme_for(model, replace(settings, sized_rules=None))
    plan = replace(assign_formats(model, scheme, settings.ignore), masks=[*model.plan.masks, *masked])
    plan = with_adapter(plan, model, lora)

    # llama.cpp's names cover the embedding and the head, so there those are chosen for too.
    chooses_ends = plan.has_gguf_types and not settings.embedding_format
    fixed = [] if chooses_ends else [name for name, info in model.layer_infos.items() if info.role != "projection"]
    options = options_for(plan, model.layer_infos, fixed, _fused_into(model), model.config.dtype)
    if not options:
        problem = f"--target_size chooses the weights' formats, and --quant_cfg {settings.quant_cfg} quantizes none."
        raise UserError(problem)

    least = sum(each[0].size for each in options)
    most = sum(each[-1].size for each in options)
    smallest_formats = {name: spec for each in options for name, spec in each[0].weights.items()}
    rest = expected_bytes(model, with_formats(plan, smallest_formats), settings.dry_run) - least
    if plan.has_gguf_types:
        rest += _PADDING * len(options)
    if not rest + least <= target <= (rest + most) * 1.02:
        possible = f"{settings.quant_cfg} gives from {as_size(rest + least)} to {as_size(rest + most)}"
        advice = (
            "" if plan.has_gguf_types or settings.embedding_format else " --embedding_format INT8 makes it smaller."
        )
        raise UserError(f"--target_size {settings.target_size} is out of reach: {possible}.{advice}")
    counts = {name: math.prod(model.layer_infos[name].shape) for name in smallest_formats}
    return Budget(plan, options, counts, target - rest, scheme)

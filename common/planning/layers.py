"""Make the plan: which layers are quantized, masked, packed or adapted, given what the input already is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..calibration.algorithms import algorithm_named
from ..model.architecture import find_attention, find_blocks, unreached_weights
from ..quant.plan import Adapter, Plan
from ..schemes.assignment import assign, ignored_by
from ..schemes.engines import attention_heads, kinds_of_layers, name_some
from ..schemes.gguf_mixes import MixFacts, with_llama_cpp_widths
from ..schemes.rules import Scheme, parse_quant_cfg, with_embedding
from ..storage.adapters import adapted_layers
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.ranks import say
from ..system.textfiles import parse_settings

# Shares of the projections and experts. A run names a smaller share and goes on. Matrices outside the blocks do not
# grow with the depth, so in a shallow model they can be much.
_MOST_UNREACHED, _MOST_UNREACHED_IN_BLOCKS = 0.25, 0.05
_ONLY_WITH_A_SCHEME = ("group_size", "calib_algorithm", "smoothing_strength", "embedding_format", "target_size")


@dataclass(frozen=True)
class Quantization:
    """Each field means what the flag of its name means."""

    quant_cfg: str | None
    group_size: int | None
    embedding_format: str | None
    target_size: str | None
    sized_rules: dict[str, Any] | None  # what --target_size chose
    ignore: list[str]
    calib_algorithm: str | None
    smoothing_strength: float | None
    dry_run: bool


@dataclass(frozen=True)
class Lora:
    """Each field means what the flag of its name means."""

    lora: bool
    lora_rank: int
    lora_alpha: float
    lora_target_modules: list[str]
    compress: bool
    do_train: bool
    given: frozenset[str]


def make_plan(
    model: ModelFolder, quantization: Quantization, lora: Lora, to_prune: Sequence[str], with_zeros: list[str]
) -> tuple[Plan, Scheme | None]:
    """Return the plan, and the scheme if this run is the one that applies it. `with_zeros` were pruned elsewhere."""
    plan, scheme = _quantize(model, quantization, prunes=bool(to_prune))
    if shared := [name for name, info in model.projections.items() if info.parameter not in model.layout.tensors]:
        problem = f"{model.name} uses one weight in several layers, such as {shared[0]}"
        raise UserError(f"{problem}, and blocks are compressed one at a time. Use another model.")
    if to_prune or (scheme and plan.weights):
        _refuse_unreached_weights(model, quantization.ignore)

    masked = {*plan.masks, *to_prune, *with_zeros}
    plan = replace(plan, masks=[name for name in model.layer_infos if name in masked], masks_from_zeros=with_zeros)
    plan = with_adapter(plan, model, lora)
    for name in plan.masks:
        if name in plan.weights and not plan.weights[name].grid.holds_zero:
            problem = f"{name} is pruned, and its format {plan.weights[name]} has no code for zero."
            raise UserError(f"{problem} Use Q4_0, Q5_0, Q8_0, Q3_K_W, Q6_K or an integer scheme{_or_fill_in(plan)}.")
    if end := model.untied_by(plan):
        say(f"The head and the embeddings are untied, since {end} is compressed and they are one matrix.")
    return plan, scheme


def scheme_for(model: ModelFolder, settings: Quantization) -> Scheme:
    """Read --quant_cfg. llama.cpp's names mean other formats for each model."""
    assert settings.quant_cfg
    if settings.sized_rules:
        name = f"{settings.quant_cfg} within {settings.target_size}"
        return replace(parse_quant_cfg(settings.sized_rules, None), name=name)
    is_inline = settings.quant_cfg.startswith(("{", "["))
    written = parse_settings(settings.quant_cfg, "--quant_cfg") if is_inline else settings.quant_cfg
    config = model.config.get_text_config()
    heads, kv_heads = attention_heads(config)
    blocks = len(find_blocks(model.skeleton)[1])

    def parse() -> Scheme:
        layers = with_llama_cpp_widths(model.layer_infos, config)
        scheme = parse_quant_cfg(
            written, settings.group_size, MixFacts(layers, model.layout.is_tied, blocks, heads // kv_heads)
        )
        if settings.embedding_format:
            return with_embedding(scheme, settings.embedding_format, settings.group_size, model.layer_infos)
        return scheme

    scheme = parse()
    if not scheme.tied or (settings.dry_run and model.revision):
        return scheme
    model.check_files_together()  # only the weights show whether the head is really the embedding
    return parse()


def assign_formats(model: ModelFolder, scheme: Scheme, ignore: list[str]) -> Plan:
    attention = find_attention(model.skeleton)
    return assign(scheme, model.layer_infos, attention, ignored_layers(model, ignore), model.layout.is_tied)


def ignored_layers(model: ModelFolder, patterns: list[str]) -> dict[str, str]:
    others = [*find_attention(model.skeleton), *unreached_weights(model.skeleton, model.layer_infos)]
    return ignored_by(patterns, model.layer_infos, others)


def _quantize(model: ModelFolder, settings: Quantization, prunes: bool) -> tuple[Plan, Scheme | None]:
    plan = model.plan
    if not settings.quant_cfg:
        useless = [name for name in _ONLY_WITH_A_SCHEME if getattr(settings, name) is not None]
        if settings.ignore and not prunes:
            useless.append("ignore")
        if useless:
            done = f"{model.name} is already quantized. Leave it out"
            why = done if plan.is_quantized else "there is no --quant_cfg. Add one"
            raise UserError(f"--{useless[0]} {getattr(settings, useless[0])} can have no effect, since {why}.")
        return plan, None

    scheme = scheme_for(model, settings)
    wanted = assign_formats(model, scheme, settings.ignore)
    if plan.is_quantized:
        has_those_formats = (wanted.weights, wanted.inputs, wanted.kv) == (plan.weights, plan.inputs, plan.kv)
        is_adjusted = settings.group_size or settings.ignore or settings.embedding_format or settings.target_size
        has_that_name = scheme.name == plan.quant_cfg != "(rules)" and not is_adjusted
        if not (has_those_formats or has_that_name):
            raise UserError(
                f"--quant_cfg {scheme.name} differs from how {model.name} is already quantized ({plan.quant_cfg}), and "
                "nothing is quantized twice. Leave out --quant_cfg, --group_size and --ignore, or start from the "
                "original."
            )
        say(f"{model.name} is already quantized this way, so it is not calibrated again.")
        return plan, None

    strength = settings.smoothing_strength
    algorithm = algorithm_named(settings.calib_algorithm or scheme.algorithm)
    if strength is not None and (strength > 1 or algorithm.applies_awq):
        raise UserError(f"--smoothing_strength {strength} must be from 0 to 1, and not go with awq.")
    plan = replace(plan, quant_cfg=scheme.name, weights=wanted.weights, inputs=wanted.inputs, kv=wanted.kv)
    return replace(plan, tied=wanted.tied, left_alone=wanted.left_alone | _other_matrices(model)), scheme


def _other_matrices(model: ModelFolder) -> dict[str, str]:
    """Return the matrices that cannot be quantized, and why."""
    known = {info.parameter for info in model.layer_infos.values()}
    in_blocks = find_blocks(model.skeleton)[0] + "."
    return {
        name.removesuffix(".weight"): "not a linear layer" if name.startswith(in_blocks) else "outside the blocks"
        for name, parameter in model.skeleton.named_parameters()
        if parameter.ndim > 1 and name not in known
    }


def _refuse_unreached_weights(model: ModelFolder, ignore: list[str]) -> None:
    sizes = unreached_weights(model.skeleton, model.layer_infos)
    ignored = ignored_layers(model, ignore)
    unreached = [name for name in sizes if name not in ignored]
    total = sum(sizes.values()) + sum(math.prod(info.shape) for info in model.projections.values())
    share = sum(sizes[name] for name in unreached) / total
    in_blocks = find_blocks(model.skeleton)[0] + "."
    share_in_blocks = sum(sizes[name] for name in unreached if name.startswith(in_blocks)) / total
    if share > _MOST_UNREACHED or share_in_blocks > _MOST_UNREACHED_IN_BLOCKS:
        raise UserError(
            f"{share:.0%} of the decoder's weights cannot be compressed, since {model.name} multiplies them in a way "
            f"of its own ({name_some(unreached)}). Use another model, or leave them as they are with "
            f"--ignore {' '.join(kinds_of_layers(unreached))}"
        )


def with_adapter(plan: Plan, model: ModelFolder, settings: Lora) -> Plan:
    """Add the adapter and the packing that the flags ask for."""
    if settings.compress and not plan.weights:
        raise UserError("--compress packs quantized weights, and there are none. Add a --quant_cfg, such as INT4_W.")
    plan = replace(plan, packed=plan.packed or settings.compress)
    if not settings.do_train:
        return plan
    if plan.packed and not settings.lora:
        cause = "--compress packs the weights" if settings.compress else f"{model.name} is packed"
        fix = "Add --lora to train an adapter beside them, or work without --compress."
        raise UserError(f"{cause}: only their codes are kept, and codes take no gradient. {fix}")
    if plan.packed and plan.masks:
        fix = f"Train the sparse model with --lora and without --compress{_or_fill_in(plan)}."
        raise UserError(f"An adapter beside packed weights would fill in the pruned zeros. {fix}")
    if not settings.lora:
        return plan

    layers = adapted_layers(settings.lora_target_modules, model.layer_infos)
    if not plan.adapter:
        return replace(plan, adapter=Adapter(settings.lora_rank, settings.lora_alpha, layers))
    agrees = {
        "lora_rank": settings.lora_rank == plan.adapter.rank,
        "lora_alpha": settings.lora_alpha == plan.adapter.alpha,
    }
    agrees["lora_target_modules"] = not settings.lora_target_modules or layers == plan.adapter.layers
    if changed := [name for name in agrees if name in settings.given and not agrees[name]]:
        raise UserError(
            f"--{changed[0]} differs from the adapter in {model.name}, which goes on training. Leave it out."
        )
    return plan


def _or_fill_in(plan: Plan) -> str:
    return ", or let the zeros be filled in with --keep_zeros false" if plan.masks_from_zeros else ""

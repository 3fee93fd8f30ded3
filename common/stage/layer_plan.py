"""From the flags and what the input already is, to the plan: which layers are quantized, masked, packed or adapted."""

import copy
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ..calibration.algorithms import algorithm_named
from ..model.architecture import find_attention, find_blocks, unreached_weights
from ..quant.plan import Adapter, LayerInfo, Plan
from ..schemes.assignment import assign, ignored_by
from ..schemes.engines import LayerSpecs, attention_heads, name_some, warnings_for
from ..schemes.existing_zeros import has_zeros, looks_pruned
from ..schemes.gguf_mixes import MixFacts, with_llama_cpp_widths
from ..schemes.modifiers import StageRecipe
from ..schemes.presets import parse_sparsity
from ..schemes.rules import Scheme, parse_quant_cfg, with_embedding
from ..storage.adapters import adapted_layers
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.ranks import on_main, say, warn
from ..system.textfiles import parse_settings
from .flags import Settings
from .settings import is_gradual

_MOST_UNREACHED = 0.05  # of the decoder's weights. A run names a smaller share, and goes on
_ONLY_WITH_A_SCHEME = ("group_size", "calib_algorithm", "smoothing_strength", "embedding_format", "target_size")


def make_plan(
    flags: Settings, model: ModelFolder, pruned: list[str], with_zeros: list[str]
) -> tuple[Plan, Scheme | None]:
    """Also returns the scheme, if this stage is the one that applies it. `with_zeros` were pruned elsewhere."""
    plan, scheme = _quantized(flags, model)
    _refuse_shared_layers(model)
    if pruned or (scheme and plan.weights):
        _refuse_unreached_weights(flags, model)
    masks = [name for name in model.sites if name in plan.masks or name in pruned or name in with_zeros]
    plan = replace(plan, masks=masks, masks_from_zeros=with_zeros, packed=plan.packed or flags.compress)
    plan = with_adapter(flags, model, plan)
    if lacking := [name for name in plan.masks if name in plan.weights and not plan.weights[name].grid.holds_zero]:
        problem = f"{lacking[0]} is pruned, and its format {plan.weights[lacking[0]]} has no code for zero."
        raise UserError(f"{problem} Use Q4_0, Q5_0, Q8_0, Q3_K_W, Q6_K or an integer scheme{_or_fill_in(plan)}.")
    if not (plan.is_quantized or plan.masks or "do_train" in flags.taken):
        raise UserError(f"There is nothing to do to {model.name}. Pass --quant_cfg (such as INT4_W) or --sparsity.")
    if end := untied_by(plan, model):
        say(f"The head and the embeddings are untied, since {end} is compressed and they are one matrix.")
    specs = {n: LayerSpecs(s.shape, plan.weights.get(n), plan.inputs.get(n), s.kind) for n, s in model.sites.items()}
    for warning in warnings_for(specs) if scheme else []:
        warn(warning)
    return plan, scheme


def untied_by(plan: Plan, model: ModelFolder) -> str | None:
    """The head or the embedding, if the plan changes it and the two are one matrix."""
    ends = [name for name, site in model.sites.items() if site.kind in ("head", "embedding") and plan.changes(name)]
    return ends[0] if ends and model.layout.is_tied and not plan.tied else None


def config_under(plan: Plan, model: ModelFolder) -> Any:
    config = copy.deepcopy(model.config)
    if untied_by(plan, model):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def _refuse_shared_layers(model: ModelFolder) -> None:
    if shared := [name for name, site in model.projections.items() if site.parameter not in model.layout.tensors]:
        problem = f"{model.name} uses one weight in several layers, such as {shared[0]}"
        raise UserError(f"{problem}, and blocks are compressed one at a time. Use another model.")


def scheme_for(flags: Settings, model: ModelFolder) -> Scheme:
    assert flags.quant_cfg
    if flags.sized_rules:
        return replace(parse_quant_cfg(flags.sized_rules, None), name=f"{flags.quant_cfg} within {flags.target_size}")
    is_inline = flags.quant_cfg.startswith(("{", "["))
    written = parse_settings(flags.quant_cfg, "--quant_cfg") if is_inline else flags.quant_cfg
    heads, kv_heads = attention_heads(model.config.get_text_config())
    blocks = len(find_blocks(model.skeleton)[1])

    def parse() -> Scheme:
        facts = MixFacts(
            with_llama_cpp_widths(model.sites, model.config.get_text_config()),
            model.layout.is_tied,
            blocks,
            heads // kv_heads,
        )
        scheme = parse_quant_cfg(written, flags.group_size, facts)
        if not flags.embedding_format:
            return scheme
        return with_embedding(scheme, flags.embedding_format, flags.group_size, model.sites)

    if not (scheme := parse()).tied or (flags.dry_run and model.revision):
        return scheme
    model.check_files_together()  # only the weights show whether the head is really the embedding
    return parse()


def _quantized(flags: Settings, model: ModelFolder) -> tuple[Plan, Scheme | None]:
    plan = model.plan
    tuning = [name for name in _ONLY_WITH_A_SCHEME if getattr(flags, name) is not None]
    if flags.ignore and not flags.sparsity:
        tuning.append("ignore")
    if not flags.quant_cfg:
        if tuning:
            done = f"{model.name} is already quantized. Leave it out"
            why = done if plan.is_quantized else "there is no --quant_cfg. Add one"
            raise UserError(f"--{tuning[0]} {getattr(flags, tuning[0])} can have no effect, since {why}.")
        return plan, None

    scheme = scheme_for(flags, model)
    chosen = assign(
        scheme, model.sites, find_attention(model.skeleton), ignored_layers(flags, model), model.layout.is_tied
    )
    if plan.is_quantized:
        wanted, has = (chosen.weights, chosen.inputs, chosen.kv), (plan.weights, plan.inputs, plan.kv)
        is_adjusted = flags.group_size or flags.ignore or flags.embedding_format or flags.target_size
        if wanted != has and (scheme.name != plan.quant_cfg or scheme.name == "(rules)" or is_adjusted):
            raise UserError(
                f"--quant_cfg {scheme.name} differs from how {model.name} is already quantized ({plan.quant_cfg}), and "
                "nothing is quantized twice. Leave out --quant_cfg, --group_size and --ignore, or start from the "
                "original."
            )
        say(f"{model.name} is already quantized this way, so it is not calibrated again.")
        return plan, None

    strength, is_awq = flags.smoothing_strength, algorithm_named(flags.calib_algorithm or scheme.algorithm).applies_awq
    if strength is not None and (strength > 1 or is_awq):
        raise UserError(f"--smoothing_strength {strength} must be from 0 to 1, and not go with awq.")
    plan = replace(plan, quant_cfg=scheme.name, weights=chosen.weights, inputs=chosen.inputs, kv=chosen.kv)
    return replace(
        plan, tied=chosen.tied, left_alone=chosen.left_alone | _passed_over(model.skeleton, model.sites)
    ), scheme


def _passed_over(model: Any, sites: dict[str, LayerInfo]) -> dict[str, str]:
    """The matrices that are no site, and why."""
    known, stack = {site.parameter for site in sites.values()}, find_blocks(model)[0] + "."
    others = [name for name, parameter in model.named_parameters() if parameter.ndim > 1 and name not in known]
    why = {True: "not a linear layer", False: "outside the blocks"}
    return {name.removesuffix(".weight"): why[name.startswith(stack)] for name in others}


def ignored_layers(flags: Settings, model: ModelFolder) -> dict[str, str]:
    others = [*find_attention(model.skeleton), *unreached_weights(model.skeleton, model.sites)]
    return ignored_by(flags.ignore, model.sites, others)


def _refuse_unreached_weights(flags: Settings, model: ModelFolder) -> None:
    sizes, ignored = unreached_weights(model.skeleton, model.sites), ignored_layers(flags, model)
    unreached = [name for name in sizes if name not in ignored]
    total = sum(sizes.values()) + sum(math.prod(site.shape) for site in model.projections.values())
    if (share := sum(sizes[name] for name in unreached) / total) > _MOST_UNREACHED:
        kinds = " ".join(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in unreached))
        raise UserError(
            f"{share:.0%} of the decoder's weights cannot be compressed, since {model.name} multiplies them in a way "
            f"of its own ({name_some(unreached)}). Use another model, or leave them as they are with --ignore {kinds}"
        )


def _projections(flags: Settings, model: ModelFolder, names: Iterable[str]) -> list[str]:
    ignored = ignored_layers(flags, model)
    return [name for name in names if name not in ignored]


def layers_to_prune(flags: Settings, recipe: StageRecipe, model: ModelFolder) -> list[str]:
    gradual = is_gradual(flags, recipe)
    if not flags.sparsity:
        if gradual or flags.prune_algorithm:
            raise UserError(f"--{'prune_steps' if gradual else 'prune_algorithm'} needs a --sparsity, such as 2:4.")
        return []
    pattern, names = (
        parse_sparsity(flags.sparsity),
        recipe.prune_layers or _projections(flags, model, model.projections),
    )
    if gradual and (flags.prune_algorithm not in (None, "magnitude") or not flags.do_train):
        raise UserError(
            f"--prune_steps prunes by magnitude during training, so it cannot go with --prune_algorithm "
            f"{flags.prune_algorithm or 'magnitude'} and --do_train {str(flags.do_train).lower()}. Leave one out."
        )
    if not names:
        raise UserError(f"--ignore {' '.join(flags.ignore)} leaves no layer to prune. Ignore fewer.")
    for name in names:
        if (width := model.sites[name].shape[-1]) % (pattern.group_size or 1):
            problem = (
                f"--sparsity {flags.sparsity}: {pattern.group_size} does not divide the width of {name} ({width})."
            )
            raise UserError(f"{problem} Choose another pattern, or --ignore that layer.")
    if model.plan.packed:
        raise UserError(f"{model.name} is packed, so it cannot be pruned. Prune first, and --compress afterwards.")
    return names


def layers_with_zeros(flags: Settings, recipe: StageRecipe, model: ModelFolder) -> list[str]:
    """Find the layers that were pruned elsewhere. Their zeros become masks, or the run would fill them in."""
    needs_masks = "recipe" in flags.taken and not (flags.recipe or flags.sparsity or model.plan.masks)
    if model.plan.packed or flags.keep_zeros is False:
        return []
    candidates = [name for name in recipe.keep_zeros_layers or model.projections if name not in model.plan.masks]

    def found_in(names: list[str], is_pruned: Callable) -> list[str]:
        return on_main(lambda: [name for name in names if is_pruned(model.read(f"{name}.weight"))])

    if flags.keep_zeros or needs_masks or recipe.keep_zeros_layers:
        sparse = found_in(candidates if recipe.keep_zeros_layers else _projections(flags, model, candidates), has_zeros)
        if not (sparse or model.plan.masks or flags.sparsity):
            fix = "Pass --sparsity (2:4, or a fraction such as 0.5), a --recipe that prunes, or a pruned model."
            raise UserError(f"{model.name} is dense, so there are no zeros to keep. {fix}")
    elif model.plan.is_quantized or (flags.dry_run and model.revision):
        return []
    else:
        # A few rows of a plain matrix are quickly read. Experts and packed layers come whole, so a few stand for all.
        stack, blocks = find_blocks(model.skeleton)
        some_blocks = tuple(f"{stack}.{index}." for index in (0, len(blocks) // 2, len(blocks) - 1))
        is_slow = {name: model.packing or model.sites[name].kind == "expert" for name in candidates}
        probed = [name for name in candidates if name.startswith(some_blocks) or not is_slow[name]]
        sparse = found_in(probed, looks_pruned) and found_in(candidates, looks_pruned)
        if sparse:
            say(f"{name_some(sparse)} came pruned, so the zeros are kept. --keep_zeros false would fill them in.")
    if sparse and (dense := [name for name in candidates if name not in sparse]):
        say(f"{len(dense)} layers have no zeros to keep and stay dense, such as {dense[0]}.")
    return sparse


def _or_fill_in(plan: Plan) -> str:
    return ", or let the zeros be filled in with --keep_zeros false" if plan.masks_from_zeros else ""


def with_adapter(flags: Settings, model: ModelFolder, plan: Plan) -> Plan:
    if flags.compress and not plan.weights:
        raise UserError("--compress packs quantized weights, and there are none. Add a --quant_cfg, such as INT4_W.")
    if not flags.do_train:
        return plan
    if plan.packed and not flags.lora:
        raise UserError(
            f"{'--compress packs the weights' if flags.compress else f'{model.name} is packed'}: only their codes are "
            "kept, and codes take no gradient. Add --lora to train an adapter beside them, or work without --compress."
        )
    if plan.packed and plan.masks:
        fix = f"Train the sparse model with --lora and without --compress{_or_fill_in(plan)}."
        raise UserError(f"An adapter beside packed weights would fill in the pruned zeros. {fix}")
    if flags.lora and plan.adapter:
        has = {"lora_rank": plan.adapter.rank, "lora_alpha": plan.adapter.alpha}
        changed = [name for name in has if name in flags.given and getattr(flags, name) != has[name]]
        if flags.lora_target_modules and adapted_layers(flags.lora_target_modules, model.sites) != plan.adapter.layers:
            changed.append("lora_target_modules")
        if changed:
            fix = "Leave it out."
            raise UserError(f"--{changed[0]} differs from the adapter in {model.name}, which goes on training. {fix}")
    elif flags.lora:
        layers = adapted_layers(flags.lora_target_modules, model.sites)
        return replace(plan, adapter=Adapter(flags.lora_rank, flags.lora_alpha, layers))
    return plan

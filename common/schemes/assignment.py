"""Applies a scheme's rules to a model, and so decides each layer's formats. It needs only names and shapes."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ..quant.formats import BLOCK, Spec
from ..quant.plan import LayerInfo, Plan
from ..system.errors import UserError, did_you_mean
from ..system.ranks import say
from .engines import for_experts
from .presets import STOCK_EXCLUSIONS
from .rules import CLASSES_WITHOUT_QUANTIZERS, Rule, Scheme

SMALLER_GROUPS = (64, 32)  # these stand in where the default group size does not divide a layer's width
# The `parent_class` by which a rule names each role.
CLASSES = dict.fromkeys(("projection", "head", "router"), "nn.Linear") | {"embedding": "nn.Embedding", "kv": None}
# These stay unquantized unless a rule is about them alone. The values go into `Plan.left_alone`.
SPARED_ROLES = {"head": "output head", "embedding": "embedding", "router": "MoE router"}


@dataclass
class Choice:
    """Holds what the rules so far say about one quantizer."""

    kind: str
    role: str
    enabled: bool = False
    format_rule: Rule | None = None  # the last rule that matched it and gave a format
    why_not: str = "matched by no rule"


def matches(pattern: str, name: str, origin: str = "The pattern") -> bool:
    """Say whether a pattern matches a layer's name.

    A `re:` pattern must match from the start. A name or glob may match any consecutive parts between the dots.
    """
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except (re.error, OverflowError) as error:
        raise UserError(f"{origin} {pattern!r} is not a valid regular expression: {error}.") from None


def ignored_by(patterns: list[str], layer_infos: dict[str, LayerInfo], others: list[str]) -> dict[str, str]:
    """Return the layers, and those of `others`, that --ignore names, each with the words that name it."""
    ignored: dict[str, str] = {}
    names = [*layer_infos, *others]
    for pattern in patterns:
        matched = [name for name in names if matches(pattern, name, "--ignore")]
        if not matched:
            hint = did_you_mean(pattern, {name.rpartition(".")[2] for name in names})
            raise UserError(
                f"--ignore {pattern!r} matches no layer.{hint} Names look like {names[len(layer_infos) // 2]}."
            )
        ignored |= dict.fromkeys(matched, f"--ignore {pattern}")
    return ignored


def assign(
    scheme: Scheme,
    layer_infos: dict[str, LayerInfo],
    attention: list[str],
    ignored: dict[str, str],
    is_tied: bool = False,
) -> Plan:
    """Return the plan that a scheme gives for a model's layers and attention modules.

    `ignored` is what `ignored_by` gives. `is_tied` says that the model's head is its embedding.
    """
    choices = _apply_rules(scheme, layer_infos, attention)
    plan = Plan(scheme.name)
    smaller_groups: dict[int, int | None] = {}  # for each width that needed one, the group size that it got
    experts = {name: info for name, info in layer_infos.items() if info.kind == "expert" and name not in ignored}
    for name, info in layer_infos.items():
        choice = choices[f"{name}.weight_quantizer"]
        if name in ignored:
            plan.left_alone[name] = ignored[name]
            continue
        if _is_too_narrow(info, choice):
            plan.left_alone[name] = "narrower than a group"
            continue
        weight = _chosen_spec(scheme, choices, f"{name}.weight_quantizer")
        activations = _chosen_spec(scheme, choices, f"{name}.input_quantizer")
        is_usual_group = bool(choice.format_rule and choice.format_rule.default_group)
        if scheme.fits_experts and name in experts:
            regrouped, activations = for_experts(weight, activations)
            weight = regrouped if is_usual_group else weight
        if weight:
            may_shrink = is_usual_group and weight.is_integer
            spec = _fit_to_layer(weight, name, info, may_shrink)
            if may_shrink and name in experts:
                # Engines read all of a block's experts with one scheme, so its group must fit each of their matrices.
                for expert_name, expert_site in experts.items():
                    spec = _fit_to_layer(spec, expert_name, expert_site, may_shrink)
            plan.weights[name] = spec
            if spec != weight:
                smaller_groups[info.shape[-1]] = spec.group_size
                default_size = weight.group_size
        if activations:
            plan.inputs[name] = _fit_to_layer(activations, name, info, may_shrink=False)
        if not weight and not activations:
            plan.left_alone[name] = choice.why_not

    for name in attention:
        if name in ignored:
            continue
        keys = _chosen_spec(scheme, choices, f"{name}.k_bmm_quantizer")
        values = _chosen_spec(scheme, choices, f"{name}.v_bmm_quantizer")
        if keys != values:
            problem = f"--quant_cfg {scheme.name} quantizes only one of the keys and values of {name}"
            raise UserError(f"{problem}, and engines cache both alike. Match both, as '*[kv]_bmm_quantizer' does.")
        if keys:
            plan.kv[name] = keys

    if scheme.tied and is_tied:
        plan = _tie_head_to_embedding(plan, layer_infos)
    if not plan.is_quantized:
        reasons = ", ".join(f"{count} x {why}" for why, count in Counter(plan.left_alone.values()).most_common(5))
        fix = "Change it or --ignore."
        raise UserError(f"--quant_cfg {scheme.name} quantizes nothing in this model ({reasons}). {fix}")
    if smaller_groups:
        uses = "; ".join(f"groups of {size} where it is {width}" for width, size in sorted(smaller_groups.items()))
        say(f"Groups of {default_size} do not divide every layer's width. Using {uses}.")
    return plan


def _tie_head_to_embedding(plan: Plan, layer_infos: dict[str, LayerInfo]) -> Plan:
    """Return the plan with no format of the head's own. The head is the embedding, whether quantized or not."""
    embedding = next(name for name, info in layer_infos.items() if info.kind == "embedding")
    head = next(name for name, info in layer_infos.items() if info.kind == "head")
    embedding_spec = plan.weights.get(embedding)
    head_spec = plan.weights.get(head)
    if head in plan.inputs or (head_spec and embedding_spec and head_spec != embedding_spec):
        problem = f"--quant_cfg {plan.quant_cfg} quantizes {head} otherwise than {embedding}, and the two are tied."
        raise UserError(f"{problem} Leave out the rule for {head}, or else `tied` and --embedding_format.")
    weights = {name: spec for name, spec in plan.weights.items() if name != head}
    if not embedding_spec:
        return replace(plan, weights=weights, left_alone=plan.left_alone | {head: "tied to the embedding"})
    left_alone = {name: why for name, why in plan.left_alone.items() if name != head}
    return replace(plan, weights=weights, left_alone=left_alone, tied=True)


def _is_too_narrow(info: LayerInfo, choice: Choice) -> bool:
    """Say whether a layer is narrower than any group that a named scheme could give it.

    Some models mix a handful of numbers with an nn.Linear. A scheme that is given by name does not mean those.
    """
    rule = choice.format_rule
    if not (choice.enabled and rule and rule.built_in and rule.specs):
        return False
    spec = rule.specs.get("weight")
    return isinstance(spec, Spec) and info.shape[-1] < min(spec.group_size or 0, SMALLER_GROUPS[-1])


def _apply_rules(scheme: Scheme, layer_infos: dict[str, LayerInfo], attention: list[str]) -> dict[str, Choice]:
    """Return what the rules say about each quantizer of the model, by its name. Later rules win."""
    choices = {f"{name}.{which}_bmm_quantizer": Choice("kv", "kv") for name in attention for which in "kv"}
    for name, info in layer_infos.items():
        why_not = SPARED_ROLES.get(info.role, Choice.why_not)
        choices[f"{name}.weight_quantizer"] = Choice("weight", info.role, why_not=why_not)
        if info.role != "embedding":
            choices[f"{name}.input_quantizer"] = Choice("input", info.role, why_not=why_not)

    for rule in scheme.rules:
        if rule.pattern in choices:  # a recipe gives thousands of exact names; looking them up keeps this linear
            matched = [choices[rule.pattern]]
        else:
            matched = [choice for name, choice in choices.items() if fnmatchcase(name, rule.pattern)]
        matched = [choice for choice in matched if rule.parent_class in (None, CLASSES[choice.role])]
        if not matched and rule.may_miss and rule.enable:
            say(f"--quant_cfg {scheme.name}: the rule {rule.pattern!r} matches nothing in this model.")
        elif not (matched or rule.may_miss or _may_match_nothing(rule)):
            raise UserError(
                f"--quant_cfg {scheme.name}: the rule {rule.pattern!r} matches nothing. It must match the whole of a "
                f"name that ends in weight_quantizer, input_quantizer or [kv]_bmm_quantizer, such as "
                f"{list(layer_infos)[len(layer_infos) // 2]}.weight_quantizer."
            )
        # A wide pattern such as "*self_attn*" is about the projections. The head, the embedding, a router or the KV
        # cache is switched on only by a rule that matches no projection. A named scheme may also switch on the cache.
        is_specific = not rule.built_in and all(choice.role != "projection" for choice in matched)
        for choice in matched:
            if rule.specs:
                choice.format_rule = rule
            if not rule.enable:
                choice.enabled = False
                choice.why_not = SPARED_ROLES.get(choice.role, f"disabled by rule {rule.pattern}")
            elif is_specific or choice.role == "projection" or (choice.role == "kv" and rule.built_in):
                choice.enabled = True
    return choices


def _may_match_nothing(rule: Rule) -> bool:
    """Say whether it is no mistake if a rule matches nothing.

    Files written for ModelOpt switch off a stock list of things that few models have.
    """
    is_stock = rule.pattern in STOCK_EXCLUSIONS or rule.pattern.endswith("output_quantizer")
    has_no_quantizer = bool(CLASSES_WITHOUT_QUANTIZERS.fullmatch(rule.parent_class or ""))
    return rule.built_in or (not rule.enable and (is_stock or has_no_quantizer))


def _chosen_spec(scheme: Scheme, choices: dict[str, Choice], quantizer: str) -> Spec | None:
    """Return the format that the rules give a quantizer, or None if it is switched off."""
    choice = choices.get(quantizer)
    if choice is None or not choice.enabled:
        return None
    if choice.format_rule is None or choice.format_rule.specs is None:
        fix = "Add one, or narrow the rule's pattern."
        raise UserError(f"--quant_cfg {scheme.name}: a rule enables {quantizer}, but none gives it a cfg. {fix}")
    spec = choice.format_rule.specs[choice.kind]
    if isinstance(spec, str):
        raise UserError(f"{spec} The rule matches {quantizer}; narrow its pattern if that is not meant.")
    return spec


def _fit_to_layer(spec: Spec, name: str, info: LayerInfo, may_shrink: bool) -> Spec:
    """Return `spec` if it fits the layer's shape, and refuse it if not. With `may_shrink`, try smaller groups first."""
    *experts, rows, width = info.shape
    leave_out = f"leave it out with --ignore {name.rpartition('.')[2]}"
    if spec.per == "block" and experts and name.endswith("gate_up_proj") and rows % (2 * BLOCK):
        problem = f"{name} is stored as two halves of {rows // 2} rows, and a block of {BLOCK} would straddle them."
        raise UserError(f"{problem} Use FP8 per channel, or {leave_out}.")
    if spec.group_size is None:
        return spec
    for size in (spec.group_size, *SMALLER_GROUPS) if may_shrink else (spec.group_size,):
        divisor = max(size, spec.width_multiple) if spec.grid.in_gguf else size  # a GGUF block can hold several groups
        if width % divisor == 0:
            return replace(spec, group_size=size)
    if spec.grid.in_gguf:
        fix = f"Choose a format whose blocks divide it; this one has {spec.width_multiple} weights in each"
    elif spec.is_integer:
        fix = "Choose a --group_size (or a rule's block_sizes) that divides it, or -1 for per channel"
    else:
        fix = "Choose a format per channel, or integer weights and a --group_size"
    raise UserError(f"{name} has a width of {width}, which does not fit {spec}. {fix}; or {leave_out}.")

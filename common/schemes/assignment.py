"""Which layers of a model a scheme quantizes, and how. It needs only their names and shapes."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ..quant.formats import BLOCK, Spec
from ..quant.plan import Plan, Site
from ..system.errors import UserError, did_you_mean
from ..system.ranks import say
from .presets import STOCK_EXCLUSIONS
from .rules import CLASSES_WITHOUT_QUANTIZERS, Rule, Scheme

SMALLER_GROUPS = (64, 32)
CLASSES = dict.fromkeys(("projection", "head", "router"), "nn.Linear") | {"embedding": "nn.Embedding", "kv": None}
SPARED_ROLES = {"head": "output head", "embedding": "embedding", "router": "MoE router"}


@dataclass
class Choice:
    """What the rules so far say about one quantizer."""

    kind: str
    role: str
    enabled: bool = False
    format_rule: Rule | None = None
    why_not: str = "matched by no rule"


def matches(pattern: str, name: str, origin: str = "The pattern") -> bool:
    """A `re:` pattern matches from the start of the name; a name or glob matches any run of its dotted parts."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except (re.error, OverflowError) as error:
        raise UserError(f"{origin} {pattern!r} is not a valid regular expression: {error}.") from None


def ignored_by(patterns: list[str], sites: dict[str, Site], others: list[str]) -> dict[str, str]:
    """Each layer, and each of the `others`, that --ignore names, and the words that name it."""
    ignored: dict[str, str] = {}
    names = [*sites, *others]
    for pattern in patterns:
        if not (matched := [name for name in names if matches(pattern, name, "--ignore")]):
            hint = did_you_mean(pattern, {name.rpartition(".")[2] for name in names})
            raise UserError(f"--ignore {pattern!r} matches no layer.{hint} Names look like {names[len(sites) // 2]}.")
        ignored |= dict.fromkeys(matched, f"--ignore {pattern}")
    return ignored


def assign(
    scheme: Scheme, sites: dict[str, Site], attention: list[str], ignored: dict[str, str], is_tied: bool = False
) -> Plan:
    """`ignored` is what `ignored_by` gives. `is_tied` says that the model's head is its embedding."""
    ignored, choices = dict(ignored), apply_rules(scheme, sites, attention)
    result = Plan(scheme.name)
    shrunk: dict[int, int | None] = {}
    experts = {name: site for name, site in sites.items() if site.kind == "expert" and name not in ignored}
    for name, site in sites.items():
        weight = choices[f"{name}.weight_quantizer"]
        if name not in ignored and is_too_narrow(site, weight):
            ignored[name] = "narrower than a group"
        if name not in ignored:
            if wanted := chosen_spec(scheme, choices, f"{name}.weight_quantizer"):
                flexible = bool(weight.format_rule and weight.format_rule.default_group and wanted.is_integer)
                spec = fitted(wanted, name, site, flexible)
                # Engines read all of a block's experts with one scheme, so its group must fit each of their matrices.
                for expert in experts.items() if flexible and name in experts else []:
                    spec = fitted(spec, *expert, flexible)
                result.weights[name] = spec
                if spec != wanted:
                    shrunk[site.shape[-1]], usual = spec.group_size, wanted.group_size
            if wanted := chosen_spec(scheme, choices, f"{name}.input_quantizer"):
                result.inputs[name] = fitted(wanted, name, site, flexible=False)
        if name not in result.weights and name not in result.inputs:
            result.left_alone[name] = ignored.get(name, weight.why_not)
    for name in (name for name in attention if name not in ignored):
        keys, values = (chosen_spec(scheme, choices, f"{name}.{which}_bmm_quantizer") for which in "kv")
        if keys != values:
            problem = f"--quant_cfg {scheme.name} quantizes only one of the keys and values of {name}"
            raise UserError(f"{problem}, and engines cache both alike. Match both, as '*[kv]_bmm_quantizer' does.")
        if keys:
            result.kv[name] = keys

    if scheme.tied and is_tied:
        result = _tied(result, sites)
    if not (result.weights or result.inputs or result.kv):
        reasons = ", ".join(f"{count} x {why}" for why, count in Counter(result.left_alone.values()).most_common(5))
        fix = "Change it or --ignore."
        raise UserError(f"--quant_cfg {scheme.name} quantizes nothing in this model ({reasons}). {fix}")
    if shrunk:
        uses = "; ".join(f"groups of {size} where it is {width}" for width, size in sorted(shrunk.items()))
        say(f"Groups of {usual} do not divide every layer's width. Using {uses}.")
    return result


def _tied(plan: Plan, sites: dict[str, Site]) -> Plan:
    table, head = (next(name for name in sites if sites[name].kind == kind) for kind in ("embedding", "head"))
    spec, its_own = plan.weights.get(table), plan.weights.get(head)
    if head in plan.inputs or (its_own and spec and its_own != spec):
        problem = f"--quant_cfg {plan.quant_cfg} quantizes {head} otherwise than {table}, and the two are tied."
        raise UserError(f"{problem} Leave out the rule for {head}, or else `tied` and --embedding_format.")
    weights = {name: each for name, each in plan.weights.items() if name != head}
    if not spec:  # the head is the embedding, so it is left alone with it
        return replace(plan, weights=weights, left_alone=plan.left_alone | {head: "tied to the embedding"})
    return replace(
        plan, weights=weights, tied=True, left_alone={n: why for n, why in plan.left_alone.items() if n != head}
    )


def is_too_narrow(site: Site, weight: Choice) -> bool:
    """Some models mix a handful of numbers with an nn.Linear. A scheme that is given by name does not mean those."""
    rule = weight.format_rule
    spec = rule.specs.get("weight") if weight.enabled and rule and rule.built_in and rule.specs else None
    return isinstance(spec, Spec) and site.shape[-1] < min(spec.group_size or 0, SMALLER_GROUPS[-1])


def apply_rules(scheme: Scheme, sites: dict[str, Site], attention: list[str]) -> dict[str, Choice]:
    choices = {f"{name}.{which}_bmm_quantizer": Choice("kv", "kv") for name in attention for which in "kv"}
    for name, role in ((name, site.role) for name, site in sites.items()):
        for kind in ("weight",) if role == "embedding" else ("weight", "input"):
            choices[f"{name}.{kind}_quantizer"] = Choice(kind, role, why_not=SPARED_ROLES.get(role, Choice.why_not))
    for rule in scheme.rules:
        # A recipe gives thousands of exact names for a large model; looking them up keeps this linear.
        names = [rule.pattern] if rule.pattern in choices else [n for n in choices if fnmatchcase(n, rule.pattern)]
        matched = [c for c in map(choices.__getitem__, names) if rule.parent_class in (None, CLASSES[c.role])]
        if not matched and rule.may_miss and rule.enable:
            say(f"--quant_cfg {scheme.name}: the rule {rule.pattern!r} matches nothing in this model.")
        elif not (matched or rule.may_miss or may_match_nothing(rule)):
            raise UserError(
                f"--quant_cfg {scheme.name}: the rule {rule.pattern!r} matches nothing. It must match the whole of a "
                f"name that ends in weight_quantizer, input_quantizer or [kv]_bmm_quantizer, such as "
                f"{list(sites)[len(sites) // 2]}.weight_quantizer."
            )
        names_them = not rule.built_in and all(choice.role != "projection" for choice in matched)
        for choice in matched:
            choice.format_rule = rule if rule.specs else choice.format_rule
            if not rule.enable:
                choice.enabled = False
                choice.why_not = SPARED_ROLES.get(choice.role, f"disabled by rule {rule.pattern}")
            elif names_them or choice.role not in SPARED_ROLES:
                # A wide pattern such as "*self_attn*" is about the projections: only its own rule takes the cache.
                choice.enabled |= choice.kind != "kv" or rule.built_in or names_them
    return choices


def may_match_nothing(rule: Rule) -> bool:
    """Files written for ModelOpt switch off a stock list of things that few models have."""
    stock = rule.pattern in STOCK_EXCLUSIONS or rule.pattern.endswith("output_quantizer")
    has_no_quantizer = bool(CLASSES_WITHOUT_QUANTIZERS.fullmatch(rule.parent_class or ""))
    return rule.built_in or (not rule.enable and (stock or has_no_quantizer))


def chosen_spec(scheme: Scheme, choices: dict[str, Choice], quantizer: str) -> Spec | None:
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


def fitted(spec: Spec, name: str, site: Site, flexible: bool) -> Spec:
    """`spec`, with a smaller group if the layer's width needs one and the user did not choose the group."""
    *experts, rows, width = site.shape
    leave_out = f"leave it out with --ignore {name.rpartition('.')[2]}"
    if spec.per == "block" and experts and name.endswith("gate_up_proj") and rows % (2 * BLOCK):
        problem = f"{name} is stored as two halves of {rows // 2} rows, and a block of {BLOCK} would straddle them."
        raise UserError(f"{problem} Use FP8 per channel, or {leave_out}.")
    if spec.group_size is None:
        return spec
    for size in (spec.group_size, *(SMALLER_GROUPS if flexible else ())):
        if width % max(size, spec.span * spec.grid.in_gguf) == 0:
            return replace(spec, group_size=size)
    fix = "Choose a --group_size (or a rule's block_sizes) that divides it, or -1 for per channel"
    if spec.grid.in_gguf:
        fix = f"Choose a format whose blocks divide it; this one has {spec.span} weights in each"
    elif not spec.is_integer:
        fix = "Choose a format per channel, or integer weights and a --group_size"
    raise UserError(f"{name} has a width of {width}, which does not fit {spec}. {fix}; or {leave_out}.")

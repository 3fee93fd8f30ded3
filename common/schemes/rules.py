"""Reads --quant_cfg (a name, a rule file or a mapping) into ordered rules. assignment.py applies them to a model.

A rule file means what it means in ModelOpt 0.49, but for these points:

- The head, embeddings, routers and KV cache are quantized only by a rule that matches no projection. Naming a tied head
  or embedding unties the two, unless the file says `tied: true`. Keys and values must be alike.
- A quantizer that has no `cfg` is off, and not INT8.
- A rule that matches nothing is an error, and without `algorithm` ours is used. Neither holds in a published recipe.
- `symmetric`, `tied` and a format's name as a `cfg` are our additions. `INT8_GROUPS` is INT8 in groups of 128.
- `parent_class` may be `nn.Linear` or `nn.Embedding`. Other fields are accepted at their defaults, or refused by name.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..quant.formats import BLOCK, FORMATS, Spec
from ..quant.plan import LayerInfo
from ..system.errors import UserError, did_you_mean
from .gguf_mixes import MIXES, MixFacts, formats_of_mix
from .modelopt_files import is_modelopt_recipe, read_yaml_documents, rules_of_modelopt_recipe
from .presets import ACTIVATION_FORMATS, NAMED_FORMATS, NEAREST, PRESETS, STOCK_EXCLUSIONS, WEIGHT_FORMATS, Preset

GRAMMAR = re.compile(rf"({'|'.join(WEIGHT_FORMATS)})_W(?:_({'|'.join(ACTIVATION_FORMATS)})_A)?(?:_(FP8)_KV)?")
QUANTIZERS = {"weight": "weight_quantizer", "input": "input_quantizer", "kv": "_bmm_quantizer"}
ALGORITHMS = {name: name for name in ("max", "mse", "gptq", "reconstruct", "smoothquant", "awq")} | {"awq_lite": "awq"}
NUMBER_FORMATS = {  # by num_bits and scale_bits
    (
        str(grid.bits) if grid.mantissa_bits is None else f"e{grid.bits - 1 - grid.mantissa_bits}m{grid.mantissa_bits}",
        grid.scale_type if grid.is_microscaled else "None",
    ): name
    for name, grid in FORMATS.items()
    if not grid.in_gguf
}
# These of ModelOpt's attributes may have only this value here.
FIXED_FIELDS = {"fake_quant": True, "unsigned": False, "narrow_range": False, "rotate": False, "calibrator": "max"}
LIMITS = {
    "weight": "A weight's scales are stored, so it cannot be dynamic.",
    "input": "Activations are symmetric, 8-bit or FP4, and either static per tensor or dynamic per token or group.",
    "kv": "The KV cache is FP8 with a static scale per tensor.",
}
UNSUPPORTED_QUANTIZERS = re.compile(r"[\w\[\]]*(?<!weight)(?<!input)(?<![_.*][kv]_bmm)_quantizer")
OPTIONS_OF_NO_EFFECT = ("layerwise", "layerwise_checkpoint_dir", "fp8_scale_sweep")  # we always do what these ask
CLASSES_WITHOUT_QUANTIZERS = re.compile(r"nn\.(\w*Norm(\dd)?|LeakyReLU)")


@dataclass(frozen=True)
class Rule:
    """Switches on or off the quantizers whose names match a glob, and may give them a format."""

    pattern: str
    enable: bool = True
    # By kind of quantizer. A pattern may match several kinds, so a kind that the rule cannot be applied to holds the
    # reason, which is raised only if the rule wins there. None keeps what earlier rules chose.
    specs: dict[str, Spec | str] | None = None
    parent_class: str | None = None
    default_group: bool = False  # the user did not choose the group, so a smaller one may stand in
    built_in: bool = False  # from a name: it need not match, and never switches on a head, embedding or router
    may_miss: bool = False  # it is no error if it matches nothing
    is_cast: bool = False  # it casts keys and values to FP8 with a scale of 1, which is not calibrated


@dataclass(frozen=True)
class Scheme:
    """Holds all that a --quant_cfg says, before it is applied to a model."""

    name: str
    rules: tuple[Rule, ...]
    algorithm: str | None = None
    smoothing_strength: float | None = None
    tied: bool = False  # the embedding's format is the head's too, and a model that ties the two keeps them so
    fits_experts: bool = False  # experts get the nearest formats that engines run there

    @property
    def casts_kv(self) -> bool:
        return any(rule.is_cast for rule in self.rules)


def parse_quant_cfg(value: str | dict, group_size: int | None, model: MixFacts | None = None) -> Scheme:
    """Return the scheme that --quant_cfg and --group_size give. Only llama.cpp's names need the `model`."""
    scheme = _scheme_from_name(value, model) if isinstance(value, str) else scheme_from_file(value, "(rules)")
    return scheme if group_size is None else with_group_size(scheme, group_size)


def _scheme_from_name(value: str, model: MixFacts | None) -> Scheme:
    """Look up a preset of ModelOpt, a name of llama.cpp's, a name of our own, or else a rule file."""
    name = value.upper().removesuffix("_CFG")
    if name in PRESETS:
        return scheme_from_preset(name, PRESETS[name], STOCK_EXCLUSIONS)
    if model and name in MIXES:
        formats = formats_of_mix(name, model)
        rules = tuple(Rule(f"{layer}.weight_quantizer", specs={"weight": spec}) for layer, spec in formats.items())
        return Scheme(name, rules, tied=True)
    words = GRAMMAR.fullmatch(name)
    if words:
        specs = WEIGHT_FORMATS[words[1]], ACTIVATION_FORMATS.get(words[2]), NAMED_FORMATS["kv"].get(words[3])
        return replace(scheme_from_preset(name, Preset(*specs, algorithm=None), ()), fits_experts=True)
    if name in NEAREST:
        raise UserError(f"--quant_cfg {value}: this ModelOpt preset is not supported. The nearest is {NEAREST[name]}.")
    if "." in value or "/" in value:
        content, *more = read_yaml_documents(Path(value))
        if more:
            raise UserError(f"--quant_cfg {value} is a list of rules for other files to import. Give one of those.")
        return scheme_from_file(content, value)
    activations = ["", *(f"_{word}_A" for word in ACTIVATION_FORMATS)]
    names = [f"{weight}_W{rest}{kv}" for weight in WEIGHT_FORMATS for rest in activations for kv in ("", "_FP8_KV")]
    raise UserError(
        f"--quant_cfg {value!r} is not a known scheme.{did_you_mean(name, [*PRESETS, *MIXES, *names])} Give a "
        f"ModelOpt preset, a name such as Q4_K_M, a .yaml or .json rule file, or <FORMAT>_W[_<FORMAT>_A][_FP8_KV] "
        f"with weights in {', '.join(WEIGHT_FORMATS)} and activations in {', '.join(ACTIVATION_FORMATS)}."
    )


def scheme_from_preset(name: str, preset: Preset, exclusions: tuple[str, ...]) -> Scheme:
    rules = [
        Rule(layers + QUANTIZERS[kind], specs={kind: spec}, default_group=kind == "weight", built_in=True)
        for kind, spec in (("weight", preset.weight), ("input", preset.activations), ("kv", preset.kv))
        for layers in preset.layers
        if spec
    ]
    rules += [Rule(pattern, enable=False, built_in=True) for pattern in exclusions]
    return Scheme(name, tuple(rules), preset.algorithm, 1.0 if preset.algorithm == "smoothquant" else None)


def with_embedding(
    scheme: Scheme, format_name: str, group_size: int | None, layer_infos: dict[str, LayerInfo]
) -> Scheme:
    """Apply --embedding_format, which replaces whatever the scheme says of the embedding and the head."""
    spec = WEIGHT_FORMATS.get(format_name.upper())
    if not spec:
        raise UserError(f"--embedding_format {format_name} is no format. Use one of {', '.join(WEIGHT_FORMATS)}.")
    if group_size and spec.is_integer:
        spec = _in_groups_of(spec, group_size)
    quantizers = [
        f"{name}.weight_quantizer" for name, info in layer_infos.items() if info.kind in ("embedding", "head")
    ]
    rules = tuple(Rule(name, specs={"weight": spec}, default_group=not group_size) for name in quantizers)
    return replace(scheme, rules=scheme.rules + rules, tied=True)


def _in_groups_of(spec: Spec, size: int) -> Spec:
    return replace(spec, per="group" if size > 0 else "channel", group_size=size if size > 0 else None)


def with_group_size(scheme: Scheme, size: int) -> Scheme:
    """Apply --group_size to the integer weights whose format is given by name."""
    if size < 2 and size != -1:
        raise UserError(f"--group_size {size}: give a size such as 32, 64 or 128, or -1 for one scale per channel.")
    rules = list(scheme.rules)
    for index, rule in enumerate(rules):
        specs = rule.specs or {}
        spec = specs.get("weight")
        if rule.default_group and isinstance(spec, Spec) and spec.is_integer:
            rules[index] = replace(rule, specs=specs | {"weight": _in_groups_of(spec, size)}, default_group=False)
    if tuple(rules) == scheme.rules:
        why = "it applies to integer weights whose format is given by name, and other formats fix their own groups"
        raise UserError(f"--group_size {size} has no effect on --quant_cfg {scheme.name}: {why}. Leave it out.")
    return replace(scheme, rules=tuple(rules))


def checked_fields(value: Any, known: Collection[str], where: str) -> dict[str, Any]:
    """Return `value`, after checking that it is a mapping with no other fields than the known ones."""
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected a mapping with fields from {', '.join(known)}, but got {value!r}.")
    for field in value:
        if field not in known:
            hint = did_you_mean(str(field), known)
            raise UserError(f"{where}: the field {field!r} is not supported.{hint} The fields are {', '.join(known)}.")
    return value


def scheme_from_file(content: Any, name: str) -> Scheme:
    """Read a rule file's content. ModelOpt's own recipes are for many families, so their rules need not all match."""
    if not is_modelopt_recipe(content):
        return scheme_from_rules(content, name)
    content = rules_of_modelopt_recipe(content, Path(name), f"--quant_cfg {name}")
    scheme = scheme_from_rules(content, name)
    for rule in scheme.rules:
        unsupported = UNSUPPORTED_QUANTIZERS.search(rule.pattern)
        if rule.enable and unsupported and not rule.pattern.endswith("[kv]_bmm_quantizer"):
            raise UserError(
                f"--quant_cfg {name}: nanoqat has no {unsupported[0]}, which the rule {rule.pattern!r} switches on. "
                "It quantizes weights, their input activations, and keys and values. Leave that rule out."
            )
    rules = tuple(replace(rule, may_miss=True) for rule in scheme.rules)
    return replace(scheme, rules=rules, algorithm=scheme.algorithm or "max")


def scheme_from_rules(content: Any, name: str) -> Scheme:
    """Read a mapping with the rules under `quant_cfg`, and perhaps an `algorithm` and `tied`."""
    where = f"--quant_cfg {name}"
    entries = checked_fields(content, ("quant_cfg", "algorithm", "tied"), where).get("quant_cfg")
    tied = content.get("tied", False)
    if not isinstance(tied, bool):
        raise UserError(f"{where}: tied is {tied!r}. Give true or false.")
    if isinstance(entries, dict):
        entries = [{pattern: cfg} for pattern, cfg in entries.items()]
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{where}: quant_cfg is {entries!r}. Give a list of rules, each with a quantizer_name.")
    numbered = [(number, entry) for number, written in enumerate(entries, 1) for entry in _in_current_form(written)]
    rules = tuple(parse_rule(entry, f"{where}, rule {number}") for number, entry in numbered)
    if "algorithm" not in content:
        return Scheme(name, rules, tied=tied)
    algorithm = content["algorithm"] or "max"  # null is ModelOpt's "no calibration": scales from the largest values
    fields: dict[str, Any] = algorithm if isinstance(algorithm, dict) else {"method": algorithm}
    method = ALGORITHMS.get(str(fields.get("method")))
    if method is None:
        raise UserError(f"{where}: the algorithm {algorithm!r} is not supported. Use one of {', '.join(ALGORITHMS)}.")
    if method == "awq" and fields.get("alpha_step") == 0.1:  # the default, which ModelOpt's presets spell out
        fields = {field: value for field, value in fields.items() if field != "alpha_step"}
    fields = {field: value for field, value in fields.items() if field not in OPTIONS_OF_NO_EFFECT}
    checked_fields(fields, ("method", "alpha") if method == "smoothquant" else ("method",), f"{where}, algorithm")
    alpha = fields.get("alpha", 1.0)
    if type(alpha) not in (int, float) or not 0 <= alpha <= 1:
        raise UserError(f"{where}: alpha is {alpha!r}. Give a number from 0 to 1.")
    return Scheme(name, rules, method, float(alpha) if method == "smoothquant" else None, tied)


def _in_current_form(entry: Any) -> list[Any]:
    """Rewrite ModelOpt's older rules, {pattern: cfg} and {"nn.Class": {pattern: cfg}}, in today's form."""
    if not isinstance(entry, dict) or len(entry) != 1 or entry.keys() & {"quantizer_name", "cfg"}:
        return [entry]
    [(pattern, cfg)] = entry.items()
    if not isinstance(cfg, dict):
        return [{"quantizer_name": pattern, "cfg": cfg}]
    if str(pattern).startswith("nn."):
        rules = []
        for inner_pattern, inner_cfg in cfg.items():
            rules += _in_current_form({inner_pattern: inner_cfg})
        return [rule | {"parent_class": pattern} for rule in rules]
    attributes = {field: value for field, value in cfg.items() if field != "enable"}
    rule = {"quantizer_name": "*" if pattern == "default" else pattern, "cfg": attributes or None}
    if "enable" in cfg:
        rule["enable"] = cfg["enable"]
    return [rule]


def parse_rule(entry: Any, where: str) -> Rule:
    entry = checked_fields(entry, ("quantizer_name", "cfg", "enable", "parent_class"), where)
    pattern = entry.get("quantizer_name")
    cfg = entry.get("cfg")
    parent = entry.get("parent_class")
    enable = entry.get("enable", True if cfg else None)
    if not isinstance(pattern, str) or not isinstance(enable, bool):
        raise UserError(f"{where}: {entry!r} needs a quantizer_name, and a cfg or `enable: true` or `enable: false`.")
    only_disables_others = not enable and CLASSES_WITHOUT_QUANTIZERS.fullmatch(str(parent))
    if parent not in (None, "nn.Linear", "nn.Embedding") and not only_disables_others:
        raise UserError(f"{where}: parent_class {parent!r} is not supported. Use nn.Linear, nn.Embedding or a pattern.")
    if not cfg:
        return Rule(pattern, enable, parent_class=parent)
    where = f"{where} ({pattern})"
    is_cast = isinstance(cfg, dict) and cfg.get("use_constant_amax") is True and pattern.endswith(QUANTIZERS["kv"])
    cfg = _name_or_attributes(cfg, is_cast, where)
    specs = _specs_from_name(cfg, where) if isinstance(cfg, str) else specs_from_attributes(cfg, where)
    for kind, spec in specs.items():
        if enable and isinstance(spec, str) and pattern.endswith(QUANTIZERS[kind]):
            raise UserError(spec)  # certain already, so say it before the model loads
    return Rule(pattern, enable, specs, parent, default_group=isinstance(cfg, str), is_cast=is_cast)


def _name_or_attributes(cfg: Any, is_cast: bool, where: str) -> Any:
    """Reduce a rule's cfg to the name of a format, or to the attributes that describe one."""
    if isinstance(cfg, list):
        raise UserError(f"{where}: nanoqat has no quantizers that follow one another. Give one cfg.")
    if isinstance(cfg, dict) and cfg.get("backend") == "ggml":
        return str(cfg.get("num_bits"))  # the name of one of llama.cpp's types
    return {field: value for field, value in cfg.items() if field != "use_constant_amax"} if is_cast else cfg


def _specs_from_name(name: str, where: str) -> dict[str, Spec | str]:
    """Return what a format's name means for each kind of quantizer, or why it cannot apply to that kind."""
    return {
        kind: formats.get(name.upper(), f"{where}: {name!r} is no {kind} format. Use {', '.join(formats)}.")
        for kind, formats in NAMED_FORMATS.items()
    }


def specs_from_attributes(cfg: Any, where: str) -> dict[str, Spec | str]:
    """Return what ModelOpt's attributes mean for each kind of quantizer, or why they cannot apply to that kind."""
    known = ("num_bits", "axis", "block_sizes", "type", "symmetric", "effective_bits", *FIXED_FIELDS)
    cfg = checked_fields(cfg, known, where)
    written = cfg.get("block_sizes") or {}
    blocks = {str(key): size for key, size in written.items()} if isinstance(written, dict) else written
    blocks = checked_fields(blocks, ("-1", "-2", "type", "scale_bits"), f"{where}, block_sizes")
    choices = {"type": ("static", "dynamic"), "symmetric": (True, False), "axis": (None, 0)}
    for field, value in [*cfg.items(), ("type", blocks.get("type", "static"))]:
        allowed = (FIXED_FIELDS[field],) if field in FIXED_FIELDS else choices.get(field)
        if allowed and value not in allowed:
            raise UserError(f"{where}: {field} {value!r} is not supported. Use {' or '.join(map(str, allowed))}.")

    bits = _bits_as_text(cfg.get("num_bits", 8)), _bits_as_text(blocks.get("scale_bits"))
    if bits not in NUMBER_FORMATS:
        known_bits = ", ".join(" with ".join(pair).removesuffix(" with None") for pair in NUMBER_FORMATS)
        raise UserError(f"{where}: num_bits {bits[0]} with scale_bits {bits[1]} is not supported. Use {known_bits}.")
    name = NUMBER_FORMATS[bits]
    size = blocks.get("-1")
    symmetric = cfg.get("symmetric", True)
    fixed_size = FORMATS[name].is_microscaled and FORMATS[name].group_size
    if fixed_size and (size != fixed_size or "-2" in blocks):
        raise UserError(f"{where}: block_sizes is {written}, but {name} has groups of {fixed_size} along axis -1.")
    if "-2" in blocks and (name, size, blocks["-2"]) != ("FP8", BLOCK, BLOCK):
        raise UserError(f"{where}: block_sizes is {written}. The only 2-D blocks are {BLOCK} x {BLOCK}, in e4m3.")
    if size is not None and (type(size) is not int or size < 2 or cfg.get("axis") is not None):
        raise UserError(f"{where}: block_sizes is {written}. Give a whole number such as 32, 64 or 128, and no axis.")
    if not symmetric and not name.startswith("INT"):
        raise UserError(f"{where}: {name} is always symmetric. Remove `symmetric: false`, or use integers.")

    by_row = "-1" in blocks or cfg.get("axis") is not None
    if "-2" in blocks:
        per = "block"
    elif size:
        per = "group"
    else:
        per = "channel" if by_row else "tensor"
    spec = Spec(name, per, size if per == "group" else None, bool(symmetric))
    dynamic = "dynamic" in (cfg.get("type"), blocks.get("type"))
    specs: dict[str, Spec | str] = {kind: f"{where}: {cfg} is not supported. {why}" for kind, why in LIMITS.items()}
    if fixed_size or not dynamic:
        specs["weight"] = spec
    # Activations have either one static scale, or dynamic scales for each token or group.
    if name in ACTIVATION_FORMATS and symmetric and per != "block" and cfg.get("axis") is None and dynamic == by_row:
        specs["input"] = replace(spec, per="token") if per == "channel" else spec
    if spec == NAMED_FORMATS["kv"]["FP8"] and not dynamic:
        specs["kv"] = spec
    return specs


def _bits_as_text(bits: Any) -> str:
    """Spell a number of bits one way: 4 as "4", and both [4, 3] and "E4M3" as "e4m3"."""
    if isinstance(bits, list | tuple) and len(bits) == 2:
        return f"e{bits[0]}m{bits[1]}"
    return bits.lower() if isinstance(bits, str) else str(bits)

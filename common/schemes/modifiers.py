"""Turns the modifiers of one recipe stage into plain settings. Each modifier is one function, listed in MODIFIERS.

They follow llm-compressor 0.15, and its version 0.8 for the modifiers that prune and train. A stage holds each modifier
once, and only one that prunes. These meanings differ:

- A target that matches projections, such as `Linear`, spares the head, embeddings and routers.
- A modifier with no `start` is active at once, and not never.
- MagnitudePruning's masks stay after its `end`, and its `update` counts epochs.
- `kl_divergence` is for `lm_head`, and always applies the softmax.
- The loss is divided by `orig_scale` (`square_head`) or by the sum of both scales (`kl_divergence`).
- AWQ and SmoothQuant find their own mappings, and a stage with GPTQ solves all its layers by it.
- A named scheme's groups of 128 shrink to fit a layer, and an `mse` observer selects our scale search.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..system.errors import UserError, did_you_mean
from .presets import INTEGER_BITS, MICROSCALED
from .recipe_fields import Fields, ModelNames
from .rules import LIMITS, specs_from_attributes

ALWAYS = (0.0, math.inf)
STATIC_FP8 = {"num_bits": "e4m3"}
# For each of compressed-tensors' names, the cfg of a rule for the weights and of one for the activations.
NAMED_SCHEMES: dict[str, tuple[Any, Any]] = {
    **{f"W{bits}A16": (f"INT{bits}", None) for bits in INTEGER_BITS},
    "W8A16": ("INT8_GROUPS", None),
    **{f"W{bits}A8": (f"INT{bits}", "INT8") for bits in INTEGER_BITS},
    "W4A16_ASYM": ("UINT4", None),
    "W4AFP8": ("INT4", "FP8"),
    "INT8": ("INT8", "INT8"),
    "UNQUANTIZED": (None, None),
    "FP8": (STATIC_FP8, STATIC_FP8),
    "FP8_DYNAMIC": ("FP8", "FP8"),
    "FP8_BLOCK": ("FP8_BLOCK", "FP8_BLOCK"),
    **{name: (name, name) for name in MICROSCALED},
    **{f"{name}A16": (name, None) for name in MICROSCALED},
    "MXFP4XFP8": ("MXFP4", "FP8_BLOCK"),
}
_PLAIN_OBSERVERS = ("minmax", "memoryless", "memoryless_minmax", "static_minmax")
_SEARCHING_OBSERVERS = ("mse", "memoryless_mse", "imatrix_mse")


@dataclass
class StageRecipe:
    """Holds what one stage of a recipe says. The defaults stand for a run without a recipe."""

    flags: dict[str, Any] = field(default_factory=dict)  # the flags that the stage decides
    prune_layers: list[str] | None = None
    keep_zeros_layers: list[str] | None = None  # their present zeros become masks
    prune_epochs: tuple[float, float] | None = None  # of gradual pruning
    initial_sparsity: float = 0.0
    prune_every_epochs: float | None = None
    prune_power: float = 3.0  # at progress t the sparsity is final + (initial - final) * (1 - t) ** power
    hold_epochs: tuple[float, float] | None = None  # when zeros are kept; None is always
    distill_modules: list[str] | None = None  # whose outputs are compared; empty for logits, None for no distillation
    distill_epochs: tuple[float, float] | None = None  # None is always
    notices: list[str] = field(default_factory=list)

    def distils_at(self, epoch: float) -> bool:
        return self.distill_epochs is None or self.distill_epochs[0] <= epoch < self.distill_epochs[1]


def settings_from(content: Any, where: str, model: ModelNames | None) -> StageRecipe:
    """Check one stage of a recipe, and return its settings. Without a `model`, targets select nothing."""
    settings = StageRecipe()
    seen = []
    stage = Fields(content, where, model, settings.notices)
    groups = [key for key in content if str(key).endswith("_modifiers")]
    for group in groups:
        for name, values in stage.within(group, stage.take(group)).values.items():
            if name not in MODIFIERS:
                hint = did_you_mean(str(name), MODIFIERS)
                raise UserError(
                    f"{where}: nanoqat has no modifier {name!r}.{hint} The modifiers are {', '.join(MODIFIERS)}."
                )
            if name in seen:
                raise UserError(f"{where}: {name} appears twice. Put the second in a stage of its own.")
            seen.append(name)
            fields = stage.within(name, {} if values is None else values)
            MODIFIERS[name](fields, settings)
            fields.without_effect("modifiers are plain settings here", "group", "index")
            fields.take("requires_calibration_data")  # a fact about the modifier, which a saved recipe repeats
            fields.finish()
    if "AWQModifier" in seen:
        others = {"GPTQModifier", "SmoothQuantModifier"}.intersection(seen)
        if others:
            raise UserError(f"{where}: nanoqat has no AWQ together with {min(others)}. Leave one of the two out.")
        settings.flags["calib_algorithm"] = "awq"
    if not seen:
        raise UserError(f"{where} has no modifiers, only {list(content)}. They go in a group named <name>_modifiers.")
    if "quant_cfg" not in settings.flags and settings.flags.keys() & {"calib_algorithm", "smoothing_strength"}:
        raise UserError(f"{where}: {' with '.join(seen)} needs a `scheme` or `config_groups` in the same stage.")
    needs_training = settings.prune_epochs is not None or settings.distill_modules is not None
    if needs_training or "ConstantPruningModifier" in seen:
        run_type = stage.choice("run_type", "train", "oneshot")
    else:
        run_type = stage.choice("run_type", "oneshot", "train")
    if run_type == "oneshot":
        if needs_training:
            raise stage.refusal("run_type", "Gradual pruning and distillation need `run_type: train`.")
        settings.flags["do_train"] = False
    stage.finish()
    return settings


def set_flag(fields: Fields, settings: StageRecipe, flag: str, value: Any) -> None:
    """Set one of the stage's flags, and refuse a value that differs from another modifier's."""
    if settings.flags.setdefault(flag, value) != value:
        problem = f"a stage has one {flag}, and this one has both {settings.flags[flag]} and {value}."
        raise UserError(f"{fields.where}: {problem} Make them agree, or use two stages.")


def refuse_schedule(fields: Fields) -> None:
    """Check that a one-shot modifier acts once, at the start."""
    fields.choice("start", None, 0, -1)
    fields.choice("end", None, -1)
    fields.choice("update", None, -1)


def solver_options(fields: Fields, settings: StageRecipe) -> None:
    fields.without_effect("the solver sets its own", "block_size", "offload_hessians", "batched_quantization")
    if fields.take("dampening_frac") is not None:
        set_flag(fields, settings, "dampening", fields.number("dampening_frac", None, 0, 1))


def pruning(fields: Fields, settings: StageRecipe, algorithm: str, amount: str, targets: list[str] | None) -> float:
    """Read the fields that all pruning modifiers share, and return the final fraction of zeros.

    `amount` names the field that holds that fraction, and `targets` is the default for the field of that name.
    """
    structure = str(fields.take("mask_structure", "0:0"))
    pattern = re.fullmatch(r"(\d{1,4}):(\d{1,4})", structure)
    if structure in ("0:0", "unstructured"):
        fraction = fields.number(amount, None, 0.0001, 0.9999)
        sparsity = str(fraction)
    elif pattern and 0 < int(pattern[1]) < int(pattern[2]):
        pruned, group_size = int(pattern[1]), int(pattern[2])
        fraction = pruned / group_size
        sparsity = f"{group_size - pruned}:{group_size}"  # llm-compressor's N counts zeros; ours, the weights kept
        if not math.isclose(fields.number(amount, fraction, 0, 1), fraction, abs_tol=0.005):
            fields.without_effect(f"mask_structure {structure} prunes {fraction:.0%}", amount)
    else:
        raise fields.refusal("mask_structure", 'Use "0:0" for unstructured, or "N:M" such as "2:4".')
    set_flag(fields, settings, "prune_algorithm", algorithm)
    settings.flags["sparsity"] = sparsity
    layers = fields.layers(fields.names("targets", targets), fields.names("ignore", []), nested=True)
    settings.prune_layers = list(layers)
    return fraction


def one_shot_pruning(fields: Fields, settings: StageRecipe, algorithm: str) -> None:
    refuse_schedule(fields)
    for name in ("sparsity_profile", "owl_m", "owl_lmbda"):
        fields.choice(name, None)
    pruning(fields, settings, algorithm, "sparsity", ["Linear"])
    fields.without_effect("blocks are always solved one at a time", "sequential_update", "sequential_targets")
    if algorithm == "sparsegpt":
        fields.without_effect("what an earlier stage pruned always stays pruned", "preserve_sparsity_mask")
        solver_options(fields, settings)


def magnitude_pruning(fields: Fields, settings: StageRecipe) -> None:
    final = pruning(fields, settings, "magnitude", "final_sparsity", None)
    settings.initial_sparsity = fields.number("init_sparsity", None, 0, final)
    start, end = fields.epochs()
    if end == math.inf and settings.initial_sparsity < final:
        raise fields.refusal("end", "Give the epoch at which final_sparsity is reached.")
    settings.prune_epochs = start, start if end == math.inf else end
    update = fields.number("update", -1, lowest=-1)
    settings.prune_every_epochs = update if update > 0 else None
    settings.prune_power = {"cubic": 3.0, "linear": 1.0}[fields.choice("update_scheduler", "cubic", "linear")]
    fields.choice("scheduler_args", {})
    fields.choice("apply_globally", False)
    fields.without_effect("the final masks always stay", "leave_enabled")


def constant_pruning(fields: Fields, settings: StageRecipe) -> None:
    settings.keep_zeros_layers = list(fields.layers(fields.names("targets", None), [], nested=True))
    settings.hold_epochs = None if fields.epochs() == ALWAYS else fields.epochs()
    fields.without_effect("zeros are kept at every step", "update")


def distillation(fields: Fields, settings: StageRecipe) -> None:
    """Read distillation from the logits (`kl_divergence`), or from the outputs of inner modules (`square_head`)."""
    matched = [name for target in fields.names("targets", None) for name in fields.modules(target)]
    modules = list(dict.fromkeys(matched))
    label_weight = fields.number("orig_scale", 1)
    teacher_weight = fields.number("distill_scale", 1, lowest=1e-9)
    if fields.choice("comparison", "kl_divergence", "square_head") == "square_head":
        fields.choice("transforms", "identity", ["identity"])
        if not label_weight:
            raise fields.refusal("orig_scale", "square_head is added to the label loss here; give a number above 0.")
        if teacher_weight == 1:  # llm-compressor's default sums over the targets
            teacher_weight = len(modules)
        settings.flags |= {"label_loss_weight": 1.0, "block_loss_weight": teacher_weight / label_weight}
        settings.distill_modules = modules
    else:
        fields.choice("transforms", "identity", "softmax", ["identity"], ["softmax"])
        if fields.model and modules != [name for name, info in fields.model.layer_infos.items() if info.role == "head"]:
            raise fields.refusal("targets", "kl_divergence is for lm_head; for others, say `comparison: square_head`.")
        settings.flags |= {
            "label_loss_weight": label_weight / (label_weight + teacher_weight),
            "block_loss_weight": 0.0,
        }
        settings.distill_modules = []
    settings.distill_epochs = None if fields.epochs() == ALWAYS else fields.epochs()
    for name in ("projection", "projection_args", "transforms_args", "comparison_args"):
        fields.choice(name, None, {})
    fields.choice("update", None, -1)
    fields.without_effect("outputs stay on their device", "offload_layer_output")


def smoothing(fields: Fields, settings: StageRecipe) -> None:
    refuse_schedule(fields)
    settings.flags["smoothing_strength"] = fields.number("smoothing_strength", 0.5, 0, 1)
    fields.choice("ignore", [])
    fields.choice("calibration_function", None)
    fields.choice("algorithm", "smoothquant")
    fields.without_effect("the layers to smooth are found from the model itself", "mappings")
    fields.without_effect("--calib_size sets the number of samples", "num_calibration_steps")


def awq(fields: Fields, settings: StageRecipe) -> None:
    """Read an AWQModifier, which in older recipes also holds the quantization scheme."""
    fields.without_effect("the layers to smooth are found from the model itself", "mappings", "sequential_targets")
    fields.without_effect("AWQ's search has no options", "duo_scaling", "n_grid", "offload_device")
    quantization(fields, settings)


def observer(fields: Fields, name: str, kind: str, settings: StageRecipe) -> None:
    """Read the field that names an observer. One that searches for the weights' scales selects our own search."""
    allowed = _PLAIN_OBSERVERS + _SEARCHING_OBSERVERS if kind == "weight" else _PLAIN_OBSERVERS
    searches = fields.choice(name, *allowed) in _SEARCHING_OBSERVERS
    if searches and settings.flags.get("calib_algorithm") != "gptq":
        settings.flags["calib_algorithm"] = "mse"


def gptq(fields: Fields, settings: StageRecipe) -> None:
    settings.flags["calib_algorithm"] = "gptq"
    fields.without_effect("blocks are always solved one at a time", "sequential_update", "sequential_targets")
    activation_order(fields)
    solver_options(fields, settings)
    quantization(fields, settings)


def activation_order(fields: Fields) -> None:
    if fields.choice("actorder", "static", "weight", False) is False:
        fields.without_effect("GPTQ always takes the most active columns first, in fixed groups", "actorder")


def quantization(fields: Fields, settings: StageRecipe) -> None:
    """Read a modifier's quantization scheme into rules, one for each quantizer that it switches on."""
    refuse_schedule(fields)
    observer(fields, "weight_observer", "weight", settings)
    observer(fields, "input_observer", "input", settings)
    by_kind = fields.within("observer", fields.take("observer", {}))
    observer(by_kind, "weights", "weight", settings)
    observer(by_kind, "input", "input", settings)
    by_kind.finish()
    fields.choice("output_observer", None)
    if fields.take("bypass_divisibility_checks"):
        fields.without_effect("a group must divide its layer's width", "bypass_divisibility_checks")
    cfgs = schemes_by_target(fields, settings)
    rules = []
    ignore = fields.names("ignore", [])
    if cfgs:
        # As in compressed-tensors, a layer's own name beats a pattern, and a pattern beats a class.
        layer_infos, modules = fields.model or ({}, {})
        targets = sorted(cfgs, key=lambda target: (target not in modules, not target.startswith("re:"), target))
        for name, target in fields.layers(targets, ignore).items():
            for kind, cfg in zip(("weight", "input"), cfgs[target], strict=True):
                if cfg and not (kind == "input" and layer_infos[name].role == "embedding"):
                    rules.append({"quantizer_name": f"{name}.{kind}_quantizer", "cfg": cfg})
    else:
        fields.without_effect("this modifier has no scheme of its own", "targets", "ignore")
    cache = rule_cfg(fields, "kv_cache_scheme", "kv", settings)
    if cache:
        rules.append({"quantizer_name": "*[kv]_bmm_quantizer", "cfg": cache})
    if cfgs or cache:
        settings.flags.setdefault("quant_cfg", {"quant_cfg": []})["quant_cfg"] += rules
    settings.flags.setdefault("calib_algorithm", "max")


def schemes_by_target(fields: Fields, settings: StageRecipe) -> dict[str, tuple[Any, Any]]:
    """Return for each target the cfg of the rule for its weights, and that of the rule for its activations."""
    scheme = fields.take("scheme", {})
    groups = fields.within("config_groups", fields.take("config_groups", {}))
    if scheme and groups.values:
        raise fields.refusal("scheme", "Give either `scheme` or `config_groups`.")
    if isinstance(scheme, str):
        scheme = {scheme: fields.names("targets", ["Linear"])}
    elif scheme or groups.values:
        fields.without_effect("each scheme or group has its own", "targets")
    named = fields.within("scheme", scheme)
    cfgs: dict[str, tuple[Any, Any]] = {}
    for source in (named, groups):
        for name, values in source.values.items():
            if str(name).upper() in NAMED_SCHEMES and not isinstance(values, dict):
                cfgs |= dict.fromkeys(source.names(name, None), NAMED_SCHEMES[name.upper()])
            elif source is named:
                raise fields.refusal("scheme", f"Use one of {', '.join(NAMED_SCHEMES)}, or config_groups.")
            else:
                group = source.within(name, values)
                weights = rule_cfg(group, "weights", "weight", settings)
                activations = rule_cfg(group, "input_activations", "input", settings)
                cfgs |= dict.fromkeys(group.names("targets", None), (weights, activations))
                group.choice("output_activations", None)
                group.without_effect("export.py chooses how weights are packed", "format")
                group.finish()
    return cfgs


def rule_cfg(owner: Fields, name: str, kind: str, settings: StageRecipe) -> dict[str, Any] | None:
    """Translate compressed-tensors' quantization arguments, if the field `name` has any, into a rule's cfg."""
    if owner.take(name) is None:
        return None
    fields = owner.within(name, owner.take(name))
    bits = fields.choice("num_bits", *sorted(INTEGER_BITS, reverse=True))
    size = fields.take("group_size")
    if size is None:
        inferred = "tensor"
    elif size == -1:
        inferred = "channel"
    else:
        inferred = "group"
    others = (item for item in ("tensor", "channel", "token", "group", "tensor_group", "block") if item != inferred)
    strategy = fields.choice("strategy", inferred, *others)
    if strategy.endswith("group") != (inferred == "group"):
        raise fields.refusal("group_size", f"Groups need one and others take none; the strategy is {strategy}.")
    cfg: dict[str, Any] = {"num_bits": bits, "symmetric": fields.choice("symmetric", True, False)}
    if fields.choice("type", "int", "float") == "float":
        cfg["num_bits"] = {8: "e4m3", 4: "e2m1"}[fields.choice("num_bits", 8, 4)]
    if fields.choice("dynamic", False, True, "local"):
        cfg["type"] = "dynamic"
    if strategy != "tensor":
        cfg["block_sizes"] = {"-1": size if inferred == "group" else None}
    dtype = "float8_e4m3fn" if strategy == "tensor_group" else "uint8"
    scale_dtype = fields.choice("scale_dtype", None, f"torch.{dtype}", dtype)
    fields.take("zp_dtype")  # follows from the other fields
    if strategy == "block":
        cfg["block_sizes"] = {"-1": 128, "-2": 128}
    elif strategy == "tensor_group" or (strategy == "group" and (cfg["num_bits"] == "e2m1" or scale_dtype)):
        cfg["block_sizes"]["scale_bits"] = "e4m3" if strategy == "tensor_group" else "e8m0"
    structures = ([128, 128], "128x128") if strategy == "block" else (None,)
    fields.choice("block_structure", *structures)
    observer(fields, "observer", kind, settings)
    fields.without_effect("the scale search has no options", "observer_kwargs")
    activation_order(fields)
    fields.finish()
    if isinstance(specs_from_attributes(cfg, fields.where)[kind], str):
        raise owner.refusal(name, LIMITS[kind])
    return cfg


MODIFIERS: dict[str, Callable[[Fields, StageRecipe], None]] = {
    "ConstantPruningModifier": constant_pruning,
    "SparseGPTModifier": partial(one_shot_pruning, algorithm="sparsegpt"),
    "WandaPruningModifier": partial(one_shot_pruning, algorithm="wanda"),
    "MagnitudePruningModifier": magnitude_pruning,
    "OutputDistillationModifier": distillation,
    "QuantizationModifier": quantization,
    "GPTQModifier": gptq,
    "AWQModifier": awq,
    "SmoothQuantModifier": smoothing,
}

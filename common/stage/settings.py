"""From a script's flags to the settings of a run, and to those that calibration and the training loop take.

Every default that depends on something is decided here, once. A value that the user, a recipe or the script itself
chose is never replaced.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..calibration.algorithms import algorithm_named
from ..calibration.options import Calibration
from ..data.batches import TrainingSequences, shuffled
from ..data.rows import added_prefix
from ..data.selection import Data
from ..model.architecture import text_size
from ..quant.plan import Plan
from ..schemes.modifiers import StageRecipe
from ..schemes.presets import parse_sparsity
from ..schemes.rules import Scheme
from ..storage.model_folder import ModelFolder
from ..system.device import device, kind_of
from ..system.errors import UserError, require
from ..system.ranks import say, world_size
from ..training.loop import Training
from ..training.pruning import MaskSchedule
from ..training.steady_codes import scale_rate_in_cells, weight_rate_in_cells
from .flags import OWN_TEXT_SIZE, ModelFlags, Settings, documented_fields, name_of_script, output_dir_of

_TOKENS_TO_RECONSTRUCT = 8192
_OWN_TEXT_SHARE = 0.25
_ONLY_WITH = {
    "lora": ["lora_rank", "lora_alpha", "lora_target_modules"],
    "teacher_model": ["temperature", "label_loss_weight", "block_loss_weight"],
    "do_eval": ["load_best_model_at_end", "eval_steps"],
    "dataset": ["streaming", "dataset_weights", "dataset_split"],
}
_MASK_UPDATES = 20  # over the window of gradual pruning, unless a recipe says how often


def as_asked(flags: ModelFlags, recipe: StageRecipe) -> Settings:
    """With the script's defaults, once the flags are known to make sense together."""
    declared, stock = documented_fields(type(flags)), documented_fields(Settings)
    values = vars(flags) | {"script_name": name_of_script(flags), "output_dir": output_dir_of(flags)}
    facts = {fact for name, value in vars(flags).items() for fact in (f"{name}={value}", name if value else "")}
    explicit, own_defaults = set(), set()
    for name, each in declared.items():
        default = each.default_factory() if callable(each.default_factory) else each.default
        when = each.metadata["when"] or {}
        if name in flags.given or name in recipe.flags or values[name] != default:
            explicit.add(name)
        elif each is not stock.get(name):
            own_defaults.add(name)
        if name not in explicit:
            values[name] = next((value for condition, value in when.items() if condition in facts), values[name])
    values["do_train"] = "do_train" in declared and values["do_train"]
    values |= {"set_explicitly": frozenset(explicit), "chosen": frozenset(explicit | own_defaults)}
    asked = Settings(**values, taken=tuple(declared), own_text_size=OWN_TEXT_SIZE[kind_of(device())])
    _check(asked)
    return asked


def _check(flags: Settings) -> None:
    if flags.shard_size and world_size() % flags.shard_size and not flags.dry_run:
        raise UserError(f"--shard_size {flags.shard_size} does not divide the {world_size()} ranks. Choose another.")
    for name, limit in (("label_loss_weight", 1), ("adam_beta1", 1 - 1e-9), ("adam_beta2", 1 - 1e-9)):
        if getattr(flags, name) > limit:
            raise UserError(f"--{name} {getattr(flags, name)} is too large. Give a value between 0 and 1.")
    if (flags.own_text_share or 0) > 0.9:
        fix = "Give at most 0.9, or leave --dataset out to use nothing else."
        raise UserError(f"--own_text_share {flags.own_text_share} is too large. {fix}")
    for needed, names in _ONLY_WITH.items():
        for name in flags.given.intersection(names):
            if not getattr(flags, needed) and getattr(flags, name) not in (False, getattr(Settings(), name)):
                raise UserError(f"--{name} has no effect without --{needed}. Add that, or leave --{name} out.")
    if (flags.dataset_config or flags.eval_split) and not (flags.dataset or flags.eval_dataset):
        raise UserError("--dataset_config and --eval_split have no effect without --dataset. Add one.")
    if flags.keep_columns and not flags.dataset:
        fix = "Add a --dataset."
        raise UserError(f"--keep_columns {flags.keep_columns[0]}: the model's own text has no columns. {fix}")
    if flags.do_train and flags.max_steps <= 0:
        if flags.streaming:
            raise UserError("--streaming cannot tell how long the data is. Add --max_steps.")
        if not flags.num_train_epochs or not flags.max_steps:
            raise UserError("--max_steps or --num_train_epochs is 0. To calibrate only, pass --do_train false.")
    for logger in sorted(set(flags.report_to) - {"none"}):
        require(logger, f"--report_to {logger}")


def for_model(flags: Settings, model: ModelFolder) -> Settings:
    """The dtype, the length of a row, and whether blocks are recomputed."""
    is_bf16, can_recompute = model.record["dtype"] == "bfloat16", model.skeleton.supports_gradient_checkpointing
    if "bf16" in flags.given and flags.bf16 != is_bf16:
        problem = f"--bf16 {str(flags.bf16).lower()} differs from {model.name}, which is {model.record['dtype']}."
        raise UserError(f"{problem} A chain has one dtype, or its codes would change. Leave --bf16 out.")
    if flags.router_loss_weight and not hasattr(model.config.get_text_config(), "router_aux_loss_coef"):
        problem = f"--router_loss_weight {flags.router_loss_weight} has no effect: {model.name} has no balancing loss."
        raise UserError(f"{problem} Leave it out.")
    length = flags.model_max_length
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if length > limit > 0:
        say(f"--model_max_length {length} is lowered to {limit}, the most that the model takes.")
        length = limit
    if (recomputes := flags.gradient_checkpointing) is None:
        recomputes = can_recompute and text_size(model.skeleton) >= 1e9
    elif recomputes and not can_recompute:
        raise UserError(f"{model.name} cannot recompute its blocks. Pass --gradient_checkpointing false.")
    return flags.having(bf16=is_bf16, model_max_length=length, gradient_checkpointing=recomputes)


def for_compression(
    flags: Settings, model: ModelFolder, plan: Plan, scheme: Scheme | None, is_gradual: bool, data: Data
) -> Settings:
    """The algorithms, the scales' rate, and which weights the run ends on. `scheme` is None if it is not new."""
    decided: dict[str, Any] = {}
    if scheme:
        asked, on_grid = flags.calib_algorithm or scheme.algorithm, model.already_on_their_grid(plan)
        if on_grid and not (asked or flags.sparsity):
            asked = "max" if len(on_grid) == len(plan.weights) else "gptq"  # these leave published codes as they are
        decided["casts_kv"] = scheme.casts_kv
        decided["calib_algorithm"] = asked or _default_algorithm(flags, data)
        strength = algorithm_named(decided["calib_algorithm"]).smoothing_strength
        if strength is not None and flags.smoothing_strength is None:
            decided["smoothing_strength"] = strength if scheme.smoothing_strength is None else scheme.smoothing_strength
    if flags.sparsity:
        decided["prune_algorithm"] = flags.prune_algorithm or ("magnitude" if is_gradual else "sparsegpt")
    if "scale_learning_rate" not in flags.chosen and (rate := scale_rate_in_cells(plan)):
        decided["scale_learning_rate"] = rate
    if flags.do_train and flags.do_eval and not flags.dataset and "load_best_model_at_end" not in flags.chosen:
        decided["load_best_model_at_end"] = True  # a few steps on a little sampled text can as easily lose as gain
    rows = flags.per_device_train_batch_size * flags.gradient_accumulation_steps * world_size()
    if flags.is_demo and not flags.chosen & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        rows = max(flags.per_device_train_batch_size, world_size())  # or many ranks would leave it a handful of steps
    return flags.having(**decided, global_batch_size=flags.global_batch_size or rows)


def calibration_tokens(flags: Settings, data: Data) -> int:
    """Without the own text that is mixed in."""
    if flags.dataset or (flags.eval_dataset and not flags.do_train):
        lengths = data.for_calibration.lengths
        return int(lengths[shuffled(len(lengths), flags.seed)[: flags.calib_size]].sum())
    return min(flags.calib_size, flags.own_rows["train"]) * flags.own_length


def _default_algorithm(flags: Settings, data: Data) -> str:
    """Reconstruction takes longer than GPTQ alone, and someone who gives little text is trying things out."""
    if (tokens := calibration_tokens(flags, data)) >= _TOKENS_TO_RECONSTRUCT:
        return "reconstruct"
    why = f"There are {tokens:,} tokens, under {_TOKENS_TO_RECONSTRUCT:,}"
    say(f"{why}, so calibration is gptq. --calib_algorithm reconstruct is slower and more accurate.")
    return "gptq"


def with_own_text_share(flags: Settings, data: Data, calibration: Calibration | None, plan: Plan) -> Settings:
    """One data set counts as narrow. Several are a mix that the user made, and a recipe means what its tool means."""
    distils, calibrates = flags.teacher_model and flags.do_train, calibration and calibration.reads_data(plan)
    obstacles = {
        "there is no --dataset to mix it into": not flags.dataset,
        "this run neither calibrates on text nor distils": not (distils or calibrates),
        "a stream to distil on cannot be mixed": distils and flags.streaming,
        "the model's own text has no columns to keep": distils and flags.keep_columns,
    }
    obstacle = next(filter(obstacles.get, obstacles), None)
    if flags.own_text_share and obstacle:
        raise UserError(f"--own_text_share {flags.own_text_share} cannot be used: {obstacle}. Leave it out.")
    if flags.own_text_share is not None:
        return flags
    is_narrow = len(flags.dataset) == 1 and not flags.recipe and data.train.lengths.sum() >= _TOKENS_TO_RECONSTRUCT
    is_ours = plan.is_quantized and (distils or algorithm_named(flags.calib_algorithm).reconstructs)
    return flags.having(own_text_share=_OWN_TEXT_SHARE if is_narrow and is_ours and not obstacle else 0.0)


def with_rate_in_cells(
    flags: Settings, model: ModelFolder, plan: Plan, training: Training, teaches_itself: bool
) -> Settings:
    """Where training has the aim that calibration solved for, so that most codes are already right."""
    stages = [vars(flags), *(stage["flags"] for stage in model.record["stages"])]
    is_solved = plan.weights and any(algorithm_named(stage.get("calib_algorithm")).solves_codes for stage in stages)
    has_that_aim = teaches_itself and not flags.label_loss_weight
    if "learning_rate" in flags.chosen or plan.adapter or not (is_solved and has_that_aim and training.steps):
        return flags
    return flags.having(cells_a_step=weight_rate_in_cells(training.steps))


def training_rows(flags: Settings, data: Data) -> TrainingSequences:
    """Own text is mixed in only where a teacher says what to learn from it."""
    own = flags.own_rows_beside(int(data.train.lengths.sum())) if flags.teacher_model else 0
    return TrainingSequences(
        data, flags.seed, flags.row_length, flags.global_batch_size, np.full(own, flags.own_length)
    )


def calibration_for(
    flags: Settings, recipe: StageRecipe, model: ModelFolder, pruned: list[str], plan: Plan
) -> Calibration | None:
    how = Calibration(dampening=flags.dampening, opening_tokens=len(added_prefix(model.tokenizer)) + 1)
    if plan.is_quantized and not model.plan.is_quantized:
        how = replace(
            how, algorithm=flags.calib_algorithm, smoothing_strength=flags.smoothing_strength, casts_kv=flags.casts_kv
        )
    if flags.sparsity and not is_gradual(flags, recipe):
        pattern = parse_sparsity(flags.sparsity)
        how = replace(how, sparsity=pattern, prune_algorithm=flags.prune_algorithm, prune_layers=pruned)
    return how if how.algorithm or how.sparsity else None


def training_for(flags: Settings, recipe: StageRecipe, data: Data, plan: Plan, pruned: list[str]) -> Training:
    if not flags.do_train:
        return Training(steps=0)
    if flags.streaming:
        per_epoch = flags.max_steps
        if flags.recipe:
            say(f"For the recipe, the stream counts as one epoch of --max_steps {flags.max_steps}.")
    elif flags.dataset:
        per_epoch = training_rows(flags, data).steps_per_epoch
    else:
        per_epoch = math.ceil(flags.own_rows["train"] / flags.global_batch_size)
    steps = flags.max_steps if flags.max_steps > 0 else math.ceil(flags.num_train_epochs * per_epoch)

    masks = MaskSchedule()
    if flags.sparsity and is_gradual(flags, recipe):
        begin, end = [math.ceil(epoch * per_epoch) for epoch in recipe.prune_epochs or ()] or (0, flags.prune_steps)
        if end > steps:
            problem = f"Pruning would end at step {end} (--prune_steps, or the recipe's `end`)"
            raise UserError(f"{problem}, after the run's {steps}. Prune sooner, or train longer.")
        every = recipe.prune_every_epochs * per_epoch if recipe.prune_every_epochs else (end - begin) / _MASK_UPDATES
        pattern, window = parse_sparsity(flags.sparsity), (begin, end, max(round(every), 1))
        masks = MaskSchedule(pattern, pruned, *window, recipe.initial_sparsity, recipe.prune_power)
    if recipe.hold_epochs:
        held = [name for name in recipe.keep_zeros_layers or [] if name in plan.masks]
        first, last = recipe.hold_epochs
        masks = replace(masks, hold_layers=held, hold_from=math.ceil(first * per_epoch), hold_until=last * per_epoch)

    warmup = math.ceil(flags.warmup_steps * (steps if flags.warmup_steps < 1 else 1))
    stepping = per_epoch, flags.lr_scheduler_type, warmup, flags.max_grad_norm, flags.seed
    evaluate_every = flags.eval_steps or (flags.save_steps if flags.load_best_model_at_end else 0)
    intervals = flags.logging_steps, evaluate_every, flags.save_steps, flags.save_minutes
    return Training(steps, *stepping, masks, bool(flags.load_best_model_at_end), *intervals)


def is_gradual(flags: Settings, recipe: StageRecipe) -> bool:
    return bool(flags.prune_steps or recipe.prune_epochs)

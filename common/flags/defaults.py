"""Every default that depends on the model, the data or the device. A value that somebody chose is never replaced."""

from typing import Any

from ..calibration.algorithms import algorithm_named
from ..data.batches import shuffled
from ..data.own_text import USUAL_SIZE, OwnText
from ..data.selection import Data
from ..quant.plan import Plan
from ..schemes.rules import Scheme
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.machine import Machine
from ..system.ranks import say
from ..training.learning_rates import relative_rates, scale_rate_for
from .settings import BATCH_FLAGS, Settings

_TOKENS_TO_RECONSTRUCT = 8192
_OWN_TEXT_SHARE = 0.25


def for_model(flags: Settings, model: ModelFolder) -> Settings:
    """Decide the dtype, the length of a sequence, and the amount of own text."""
    config = model.config.get_text_config()
    is_bf16 = model.record["dtype"] == "bfloat16"
    if "bf16" in flags.given and flags.bf16 != is_bf16:
        problem = f"--bf16 {str(flags.bf16).lower()} differs from {model.name}, which is {model.record['dtype']}."
        raise UserError(f"{problem} A chain has one dtype, or its codes would change. Leave --bf16 out.")
    if flags.router_loss_weight and not hasattr(config, "router_aux_loss_coef"):
        problem = f"--router_loss_weight {flags.router_loss_weight} has no effect: {model.name} has no balancing loss."
        raise UserError(f"{problem} Leave it out.")

    length = flags.model_max_length
    limit = getattr(config, "max_position_embeddings", None) or 0
    if length > limit > 0:
        say(f"--model_max_length {length} is lowered to {limit}, the most that the model takes.")
        length = limit

    if flags.gradient_checkpointing and not model.skeleton.supports_gradient_checkpointing:
        raise UserError(f"{model.name} cannot recompute its blocks. Leave --gradient_checkpointing out.")

    own_text_size = flags.own_text_size or USUAL_SIZE[flags.picked(Machine).kind]
    return flags.having(bf16=is_bf16, model_max_length=length, own_text_size=own_text_size)


def for_calibration(
    flags: Settings, model: ModelFolder, plan: Plan, scheme: Scheme | None, data: Data, prunes_gradually: bool
) -> Settings:
    """Decide the algorithms. `scheme` is None unless this run applies it for the first time."""
    decided: dict[str, Any] = {}
    if flags.sparsity:
        decided["prune_algorithm"] = flags.prune_algorithm or ("magnitude" if prunes_gradually else "sparsegpt")
    if scheme:
        algorithm = flags.calib_algorithm or scheme.algorithm or _default_algorithm(flags, model, plan, data)
        decided |= {"calib_algorithm": algorithm, "casts_kv": scheme.casts_kv}
        strength = algorithm_named(algorithm).smoothing_strength
        if strength is not None and flags.smoothing_strength is None:
            decided["smoothing_strength"] = strength if scheme.smoothing_strength is None else scheme.smoothing_strength
    return flags.having(**decided)


def _default_algorithm(flags: Settings, model: ModelFolder, plan: Plan, data: Data) -> str:
    published = model.already_on_their_grid(plan)
    if published and not flags.sparsity:
        return "max" if len(published) == len(plan.weights) else "gptq"  # these leave published codes as they are
    tokens = calibration_tokens(flags, data)
    if tokens >= _TOKENS_TO_RECONSTRUCT:
        return "reconstruct"
    # Reconstruction takes longer than GPTQ alone, and someone who gives little text is trying things out.
    why = f"There are {tokens:,} tokens, under {_TOKENS_TO_RECONSTRUCT:,}"
    say(f"{why}, so calibration is gptq. --calib_algorithm reconstruct is slower and more accurate.")
    return "gptq"


def calibration_tokens(flags: Settings, data: Data) -> int:
    """Count the tokens that calibration reads, without the own text that is mixed in."""
    if flags.dataset or (flags.eval_dataset and not flags.do_train):
        lengths = data.for_calibration.lengths
        return int(lengths[shuffled(len(lengths), flags.seed)[: flags.calib_size]].sum())
    own = flags.picked(OwnText)
    return min(flags.calib_size, own.to_train) * own.length


def for_data(flags: Settings, plan: Plan, data: Data, calibrates_on_text: bool, can_sample: bool) -> Settings:
    """Decide the global batch size, the share of own text, and whether the run ends on its best weights.

    `can_sample` says whether the original fits in memory well enough to write text.
    """
    ranks = flags.picked(Machine).ranks
    batch_size = flags.per_device_train_batch_size * flags.gradient_accumulation_steps * ranks
    is_demo = not flags.dataset and flags.picked(OwnText).is_demo_sized
    if is_demo and not flags.chosen & BATCH_FLAGS:
        batch_size = max(flags.per_device_train_batch_size, ranks)  # or many ranks would leave it a few steps
    decided: dict[str, Any] = {"global_batch_size": flags.global_batch_size or batch_size}
    decided["own_text_share"] = _own_text_share(flags, plan, data, calibrates_on_text, can_sample)
    if flags.do_train and flags.do_eval and not flags.dataset and "load_best_model_at_end" not in flags.chosen:
        decided["load_best_model_at_end"] = True  # a few steps on a little sampled text can as easily lose as gain
    return flags.having(**decided)


def _own_text_share(flags: Settings, plan: Plan, data: Data, calibrates_on_text: bool, can_sample: bool) -> float:
    has_teacher = flags.teacher_model and flags.do_train
    obstacle = None
    if not flags.dataset:
        obstacle = "there is no --dataset to mix it into"
    elif not (has_teacher or calibrates_on_text):
        obstacle = "this run neither calibrates on text nor distils"
    elif has_teacher and flags.streaming:
        obstacle = "a stream to distil on cannot be mixed"
    elif has_teacher and flags.keep_columns:
        obstacle = "the model's own text has no columns to keep"
    elif not (can_sample or flags.skip_memory_check):
        obstacle = "the unquantized model does not fit in memory, so it cannot write text"
    if flags.own_text_share and obstacle:
        raise UserError(f"--own_text_share {flags.own_text_share} cannot be used: {obstacle}. Leave it out.")
    if flags.own_text_share is not None:
        return flags.own_text_share
    # One data set counts as narrow. Several are a mix that the user made.
    is_narrow = len(flags.dataset) == 1 and data.train.lengths.sum() >= _TOKENS_TO_RECONSTRUCT
    gains_from_it = plan.is_quantized and (has_teacher or algorithm_named(flags.calib_algorithm).reconstructs)
    return _OWN_TEXT_SHARE if is_narrow and gains_from_it and not obstacle else 0.0


def for_rates(flags: Settings, model: ModelFolder, plan: Plan, tokens: float, towards: str | None) -> Settings:
    """Decide the rates that follow from the formats. The run trains on this many `tokens`, `towards` its aim."""
    scale_rate = None if "scale_learning_rate" in flags.chosen else scale_rate_for(plan)
    flags = flags.having(scale_learning_rate=scale_rate or flags.scale_learning_rate)
    # A solver chose the codes to imitate the original. Where training has the same aim, most of them are already right.
    runs = [vars(flags), *(stage["flags"] for stage in model.record["stages"])]
    is_solved = plan.weights and any(algorithm_named(run.get("calib_algorithm")).solves_codes for run in runs)
    if towards == "original" and is_solved and tokens and not plan.adapter and "learning_rate" not in flags.chosen:
        rates = relative_rates(tokens, model.width)
        flags = flags.having(relative_rates=(rates if scale_rate else rates._replace(scales=None))._asdict())
    return flags

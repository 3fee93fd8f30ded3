"""The default step, epochs, rate and warm-up of a run that learns from labels, from its data and its model."""

import math
from typing import Any

from ..data.selection import Data
from ..quant.plan import Plan
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.machine import Machine
from .settings import BATCH_FLAGS, Settings

_EPOCHS_OF_ONE_ROW = 30  # this gives 7 for 300 rows, 3 for 10,000, and 1 from 160,000
_MOST_EPOCHS = 10
_FEWEST_SEQUENCES = 4
_WARM_UP = 0.05
_EVALUATIONS = 6  # in a run that could overfit
_RATE_TIMES_WIDTH = 0.04  # as in muP, Adam's best rate for a matrix falls with the number of its inputs
_LORA_RATE_TIMES_ROOT_OF_WIDTH = 0.02
_UNQUANTIZED_SHARE = 0.8
_FEWEST_STEPS_TO_DELAY = 100


def for_labels(flags: Settings, model: ModelFolder, data: Data) -> tuple[Settings, list[str]]:
    """Return the flags with the schedule filled in, and the rule behind each value. A chosen value stays."""
    decided: dict[str, Any] = {}
    rules = []
    rows = len(data.train)
    is_countable = bool(flags.dataset) and not flags.streaming

    if is_countable and not flags.global_batch_size and not flags.chosen & BATCH_FLAGS:
        rows_per_step = max(math.sqrt(rows) / 4, _FEWEST_SEQUENCES, flags.picked(Machine).ranks)
        decided |= _step_of(rows_per_step, float(data.train.lengths.mean()), flags)
        rules.append(f"rows in a step: about {rows_per_step:.0f}, from sqrt({rows:,} rows) / 4")
    if is_countable and flags.max_steps <= 0 and "num_train_epochs" not in flags.chosen:
        decided["num_train_epochs"] = float(min(max(round(_EPOCHS_OF_ONE_ROW / rows**0.25), 1), _MOST_EPOCHS))
        rules.append(f"epochs: {decided['num_train_epochs']:g}, from {_EPOCHS_OF_ONE_ROW} / rows^(1/4)")
    if "learning_rate" not in flags.chosen or flags.learning_rate is None:
        width = model.width
        if flags.lora:
            decided["learning_rate"] = _LORA_RATE_TIMES_ROOT_OF_WIDTH / math.sqrt(width)
            rule = f"{_LORA_RATE_TIMES_ROOT_OF_WIDTH} / sqrt(hidden size {width})"
        else:
            decided["learning_rate"] = _RATE_TIMES_WIDTH / width
            rule = f"{_RATE_TIMES_WIDTH} / hidden size {width}"
        rules.append(f"learning rate: {decided['learning_rate']:.3g}, from {rule}")
    return flags.having(**decided), rules


def for_length(flags: Settings, steps: int, steps_per_epoch: int) -> Settings:
    """Decide the warm-up, and let a run that sees its rows more than once end on its best weights."""
    if "warmup_steps" not in flags.chosen:
        flags = flags.having(warmup_steps=float(int(_WARM_UP * steps)))  # rounded down, since its first rate is 0
    repeats_rows = flags.dataset and steps > steps_per_epoch
    if repeats_rows and flags.do_eval and "load_best_model_at_end" not in flags.chosen:
        flags = flags.having(load_best_model_at_end=True)
    if repeats_rows and flags.load_best_model_at_end and not flags.eval_steps:
        flags = flags.having(eval_steps=math.ceil(steps / _EVALUATIONS))
    return flags


def _step_of(rows: float, mean_length: float, flags: Settings) -> dict[str, int]:
    """Return the number of sequences, the same for each rank, and the length that make a step of this many rows."""
    tokens = rows * mean_length
    needed = max(tokens / flags.model_max_length, _FEWEST_SEQUENCES) if flags.packing else round(rows)
    ranks = flags.picked(Machine).ranks
    sequences = math.ceil(needed / ranks) * ranks
    return {"global_batch_size": sequences, "packed_length": math.ceil(tokens / sequences)}


def _calibration_loses_little(plan: Plan) -> bool:
    weight_bits = (spec.grid.bits for spec in plan.weights.values())
    return all(bits >= 4 for bits in weight_bits) and all(spec.grid.bits >= 8 for spec in plan.inputs.values())


def with_delay(flags: Settings, plan: Plan, steps: int, can_delay: bool) -> Settings:
    """Turn --quantize_after into a number of steps. `can_delay` says whether the run finds new codes by calibration."""
    asked = flags.quantize_after
    if asked is None:
        # Steps through calibrated codes learn slowly, so where calibration loses little, most are better without.
        gains = (flags.lora or _calibration_loses_little(plan)) and not flags.teacher_model
        gains = gains and steps >= _FEWEST_STEPS_TO_DELAY
        asked = _UNQUANTIZED_SHARE if gains and can_delay else 0
    delay = int(asked * steps if asked < 1 else asked)
    if asked and not can_delay:
        needs = "a --quant_cfg that the model does not have yet, and no --compress"
        raise UserError(f"--quantize_after {asked:g} needs {needs}. Leave it out.")
    if asked and not 0 < delay < steps:
        problem = f"--quantize_after {asked:g} is step {delay} of {steps}, and must leave steps on both sides."
        raise UserError(f"{problem} Give another value, or more steps.")
    return flags.having(quantize_after=delay)

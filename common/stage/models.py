"""A run's models: loaded to train or to teach, made to write text, or read for export."""

from collections.abc import Sequence
from functools import partial

import torch

from ..exports import usual_format
from ..exports.coded_model import CodedModel
from ..model.language_model import LanguageModel
from ..model.sampling import Sampling, sample_tokens
from ..model.sharding import LoadOptions, TrainOptions, load_sharded
from ..storage.hub import Access, empty_model
from ..storage.model_folder import ModelFolder, open_model
from ..storage.stage_files import plan_from_json
from ..system.errors import UserError
from ..system.files import read_json
from ..system.ranks import (
    gather,
    joined,
    on_main,
    say,
    together,
)
from ..training.steady_codes import scale_rate_in_cells, with_scattered_scales
from .calibrating import starting_weights
from .flags import ModelFlags, Settings
from .run import Run


def load_model(run: Run) -> LanguageModel:
    """The calibrated model, sharded, with float32 masters for whatever will be trained."""
    flags = run.flags
    with run.working():
        file = run.start_folder / "plan.json"
        if run.calibration and not on_main(file.exists):
            raise UserError(f"{run.start_folder} holds no calibrated model. Call calibrate(run) first.")
        plan = on_main(lambda: plan_from_json(read_json(file))) if run.calibration else run.plan
        read = together(lambda: starting_weights(run, plan))
        if scale_rate_in_cells(plan):
            read = with_scattered_scales(read, plan)
        plain, how = empty_model(run.config, run.input.access), flags.picked(LoadOptions)
        trained = TrainOptions(
            flags.scale_learning_rate > 0, bool(flags.gradient_checkpointing), flags.router_loss_weight
        )
        return _with_notices(load_sharded(plain, plan, read, how, trained if flags.do_train else None), flags)


def load_teacher(run: Run) -> LanguageModel | None:
    if not run.teacher:
        return None
    with run.working():
        teacher = load_frozen(run.teacher, run.flags)
    return teacher if run.teacher is run.original else _with_notices(teacher, run.flags)


def load_frozen(source: ModelFolder, flags: Settings) -> LanguageModel:
    source.check_files_together()
    return load_sharded(empty_model(source.config, source.access), source.plan, source.read, flags.picked(LoadOptions))


def _with_notices(model: LanguageModel, flags: Settings) -> LanguageModel:
    name = type(model.model).__name__
    if not model.chunks_logits:
        say(f"{name} computes its logits in a way of its own, so they are taken whole. That needs more memory.")
    if flags.packing and not model.can_pack:
        say(f"Packed documents would see each other in {name}, so each gets a padded row. That is slower.")
    elif not (model.uses_varlen or flags.attn_implementation):
        say(f"{name} attends through a mask of its own, whose memory grows with the square of a row's length.")
    return model


@joined()
def sample(
    run: Run, model: LanguageModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, temperature: float = 1.0
) -> list[list[int]]:
    """The model's answer to each prompt, through its end-of-sequence token and within --model_max_length.

    Every rank must call this, with prompts of its own or none. In a step, the answers depend on the seed and the step.
    """
    tokenizer, longest = run.input.tokenizer, run.flags.model_max_length
    lengths = [length for part in gather(list(map(len, prompts))) for length in part]
    if wrong := [length for length in lengths if not 0 < length < longest]:
        fix = f"Give from 1 to {longest - 1}, or raise --model_max_length."
        raise UserError(f"sample() got a prompt of {wrong[0]} tokens. {fix}")
    if max_new_tokens < 1 or temperature < 0:
        fix = "Give at least 1 and 0."
        raise UserError(f"sample() got max_new_tokens={max_new_tokens} and temperature={temperature}. {fix}")
    how = Sampling(max_new_tokens, longest, temperature, run.input.stop_tokens, len(tokenizer))
    *_, answers = [], *sample_tokens(model, prompts, how, partial(torch.rand, dtype=torch.float64))
    return answers


def usual_export_format(flags: ModelFlags) -> str:
    return usual_format(open_model(flags.model_name_or_path, Settings(**vars(flags)).picked(Access)).plan)


def open_served(flags: ModelFlags) -> CodedModel:
    source = open_model(flags.model_name_or_path, Settings(**vars(flags)).picked(Access))
    source.check_files()
    return CodedModel(source)

"""A run's models: loaded to train or to teach, made to write text, or read for export."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..exports import usual_format
from ..exports.coded_model import CodedModel
from ..flags.groups import ModelFlags
from ..flags.settings import Settings
from ..model.language_model import LanguageModel
from ..model.sampling import Sampling, sample_tokens
from ..model.sharding import LoadOptions, TrainOptions, load_sharded
from ..quant.custom_rounding import Rounding, check_rounding
from ..storage.hub import Access, empty_model
from ..storage.kept_outputs import FrozenModel
from ..storage.model_folder import open_model
from ..storage.stage_files import plan_from_json
from ..system.errors import UserError
from ..system.files import read_json
from ..system.ranks import gather, joined, on_main, say, together
from ..training.learned_scales import with_dithered_scales
from ..training.learning_rates import scale_rate_for
from .calibrating import starting_weights
from .run import Run


def load_model(run: Run, rounding: Rounding | None = None) -> LanguageModel:
    """Load the calibrated model into shards, with float32 masters for whatever will be trained.

    `rounding` replaces the rounding of weights to their nearest codes, and its straight-through gradient.
    """
    flags = run.flags
    with run.working():
        plan = run.plan
        if run.calibration:
            file = run.start_folder / "plan.json"
            if not on_main(file.exists):
                raise UserError(f"{run.start_folder} holds no calibrated model. Call calibrate(run) first.")
            plan = on_main(lambda: plan_from_json(read_json(file)))
        if rounding:
            check_rounding(rounding, plan)
        read = together(lambda: starting_weights(run, plan))
        if scale_rate_for(plan):
            read = with_dithered_scales(read, plan)
        training = None
        if flags.do_train:
            training = TrainOptions(flags.scale_learning_rate > 0, flags.recomputed_blocks, flags.router_loss_weight)
        model = load_sharded(empty_model(run.config, run.input.access), plan, read, flags.picked(LoadOptions), training)
    for layer in model.layers.values():
        layer.rounding = rounding
    _report_slow_paths(model, flags.picked(LoadOptions))
    return model


def load_teacher(run: Run) -> Any:
    """Load --teacher_model, frozen and sharded, to be called as the student is. Return None if the run has none."""
    if not run.teacher:
        return None
    options = replace(run.flags.picked(LoadOptions), streams_blocks=False)  # every step may need it
    teacher = FrozenModel(partial(run.teacher.load_frozen, options))
    with run.working():
        teacher.loaded()
    if run.teacher is not run.original:  # which has the student's architecture
        _report_slow_paths(teacher.loaded(), options)
    return teacher


def _report_slow_paths(model: LanguageModel, options: LoadOptions) -> None:
    name = type(model.model).__name__
    if not model.chunks_logits:
        say(f"{name} computes its logits in a way of its own, so they are taken whole. That needs more memory.")
    if options.packing and not model.can_pack:
        say(f"Packed documents would see each other in {name}, so each gets a padded sequence. That is slower.")
    elif not (model.uses_varlen or options.attn_implementation):
        say(f"{name} attends through a mask of its own, whose memory grows with the square of a sequence's length.")


@joined()
def sample(
    run: Run, model: LanguageModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, temperature: float = 1.0
) -> list[list[int]]:
    """Return the model's answer to each prompt, through its end-of-sequence token and within --model_max_length.

    Every rank must call this, with prompts of its own or none. In a step, the answers depend on the seed and the step.
    """
    longest = run.flags.model_max_length
    lengths = [length for part in gather(list(map(len, prompts))) for length in part]
    if wrong := [length for length in lengths if not 0 < length < longest]:
        fix = f"Give from 1 to {longest - 1}, or raise --model_max_length."
        raise UserError(f"sample() got a prompt of {wrong[0]} tokens. {fix}")
    if max_new_tokens < 1 or temperature < 0:
        fix = "Give at least 1 and 0."
        raise UserError(f"sample() got max_new_tokens={max_new_tokens} and temperature={temperature}. {fix}")
    vocabulary = len(run.input.tokenizer)
    sampling = Sampling(max_new_tokens, longest, temperature, run.input.stop_tokens, vocabulary, is_interruptible=False)
    answers_so_far = list(sample_tokens(model, prompts, sampling, partial(torch.rand, dtype=torch.float64)))
    return answers_so_far[-1] if answers_so_far else []


def usual_export_format(flags: ModelFlags) -> str:
    return usual_format(open_served(flags))


def open_served(flags: ModelFlags) -> CodedModel:
    """Open --model_name_or_path as export sees it: codes and scales, under the names that they have on disk."""
    source = open_model(flags.model_name_or_path, Settings(**vars(flags)).picked(Access))
    source.check_files()
    return CodedModel(source)

"""qad.py with another gradient estimator: rounding has the gradient of a smooth staircase (Gong et al., DSQ, 2019).

    nanoqat examples/qad_soft_rounding.py --quant_cfg INT3_W --dataset my_text.jsonl

A weight near a rounding boundary gets a larger gradient than one at its code. The codes are still the nearest ones.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import common

if TYPE_CHECKING:  # importing torch here would make --help wait for it
    from torch import Tensor


@dataclass
class Flags(common.DistillationFlags, common.StageFlags):
    teacher_model: str = common.flag("self", "the model to imitate; self is the unquantized model")


def rounding(x: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a code for each x = weight / scale, [groups, group_size]. `nearest` is the stock quantizer."""
    codes = nearest(x)
    from_boundary = (0.5 - (x - codes).detach().abs()).clamp(min=0)  # in an integer grid's steps
    slope = 1.313 / (2 * from_boundary).cosh() ** 2  # of a tanh that rises by 1 from one code to the next
    return codes.detach() + slope * (codes - codes.detach())  # the same value, and the STE's gradient times `slope`


def divergence(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return one value per token, from float32 logits [tokens, vocabulary], divided by the temperature."""
    return common.forward_kl(student_logits, teacher_logits)


def loss(run: common.Run, student: common.LanguageModel, teacher: Any, batch: common.Batch) -> dict[str, Tensor]:
    """Return this batch's share of the step's loss. Both models give hidden states, and logits are made in chunks."""
    target = teacher(batch, run.watched)  # `watched`: the blocks that --block_loss_weight compares, if any
    return common.distillation_loss(student(batch, run.watched), target, batch, run.flags, divergence)


def train(run: common.Run) -> None:
    from torch.optim import AdamW

    common.calibrate(run)  # before the teacher takes any memory
    flags, student, teacher = run.flags, common.load_model(run, rounding), common.load_teacher(run)
    groups = common.parameter_groups(run, student)
    optimizer = AdamW(groups, betas=(flags.adam_beta1, flags.adam_beta2), eps=flags.adam_epsilon, fused=True)
    objective = partial(loss, run, student, teacher)
    for step in common.steps(run, student, optimizer, teacher, objective):  # resumes, evaluates, logs and saves
        for batch in step.batches:
            terms = objective(batch)
            terms["loss"].backward()
            step.record(terms)
        if step.clip_gradients():  # false on every rank if one was not finite
            optimizer.step()
        optimizer.zero_grad()
    common.save(run, student)


def main(**keywords: Any) -> None:
    flags = common.parse_flags(Flags, **keywords)
    # Towards the original alone, training has calibration's own aim, so quantized weights take small steps.
    towards = "original" if flags.teacher_model == "self" and not flags.label_loss_weight else "teacher"
    if run := common.open_run(flags, towards=towards):  # None after --dry_run, or when already finished
        train(run)


if __name__ == "__main__":
    common.launch(main)

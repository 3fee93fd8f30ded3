"""qad.py with Muon for the blocks' matrices, and AdamW for the rest. Only `train` differs.

nanoqat qad_muon.py --quant_cfg INT4_W --dataset my_text.jsonl
PYTHONPATH=path/to/the/clone torchrun --nproc_per_node 8 qad_muon.py --quant_cfg INT4_W --dataset my_text.jsonl
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import common

if TYPE_CHECKING:  # importing torch here would make --help wait for it
    from torch import Tensor


@dataclass
class Flags(common.DistillationFlags, common.StageFlags):
    teacher_model: str = common.flag("self", "the model to imitate; self is the unquantized model")


def divergence(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return one value per token, from float32 logits [tokens, vocabulary], divided by the temperature."""
    return common.forward_kl(student_logits, teacher_logits)


def loss(run: common.Run, student: common.LanguageModel, teacher: Any, batch: common.Batch) -> dict[str, Tensor]:
    """Return this batch's share of the step's loss. Both models give hidden states, and logits are made in chunks."""
    target = teacher(batch, run.watched)  # `watched`: the blocks that --block_loss_weight compares, if any
    return common.distillation_loss(student(batch, run.watched), target, batch, run.flags, divergence)


def train(run: common.Run) -> None:
    from torch.optim import AdamW, Muon

    common.calibrate(run)  # before the teacher takes any memory
    flags, student, teacher = run.flags, common.load_model(run), common.load_teacher(run)
    matrices, *groups = common.parameter_groups(run, student)
    muon = Muon([matrices], adjust_lr_fn="match_rms_adamw")  # so that --learning_rate means the same for both
    optimizer = AdamW(groups, betas=(flags.adam_beta1, flags.adam_beta2), eps=flags.adam_epsilon, fused=True)
    objective = partial(loss, run, student, teacher)
    for step in common.steps(run, student, [muon, optimizer], teacher, objective):  # resumes, evaluates, logs and saves
        for batch in step.batches:
            terms = objective(batch)
            terms["loss"].backward()
            step.record(terms)
        if step.clip_gradients():  # false on every rank if one was not finite
            muon.step()
            optimizer.step()
        muon.zero_grad()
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

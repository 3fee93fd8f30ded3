"""qad.py on the student's own answers (Agarwal et al., On-Policy Distillation of Language Models).

nanoqat qad_on_policy.py --quant_cfg INT4_W --dataset my_chats.jsonl
PYTHONPATH=path/to/the/clone torchrun --nproc_per_node 8 qad_on_policy.py --quant_cfg INT4_W --dataset my_chats.jsonl

In each step the quantized student answers the rows' prompts, and the teacher corrects it on what it wrote.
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
    packing: bool = common.flag(False, "fill each row with several documents; each is then a prompt to answer")
    max_new_tokens: int = common.flag(128, "the longest answer that the student writes", at_least=1)


def divergence(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return one value per token, from float32 logits [tokens, vocabulary], divided by the temperature."""
    return common.forward_kl(teacher_logits, student_logits)  # reversed, since the text is the student's


def loss(run: common.Run, student: common.LanguageModel, teacher: Any, batch: common.Batch) -> dict[str, Tensor]:
    """Return this batch's share of the step's loss. Both models give hidden states, and logits are made in chunks."""
    target = teacher(batch, run.watched)  # `watched`: the blocks that --block_loss_weight compares, if any
    return common.distillation_loss(student(batch, run.watched), target, batch, run.flags, divergence)


def answered(run: common.Run, student: common.LanguageModel, documents: list[common.Document]) -> list[common.Document]:
    answers = common.sample(run, student, [document.prompt for document in documents], run.flags.max_new_tokens)
    return [document.with_answer(answer) for document, answer in zip(documents, answers, strict=True)]


def train(run: common.Run) -> None:
    from torch.optim import AdamW

    common.calibrate(run)  # before the teacher takes any memory
    flags, student, teacher = run.flags, common.load_model(run), common.load_teacher(run)
    groups = common.parameter_groups(run, student)
    optimizer = AdamW(groups, betas=(flags.adam_beta1, flags.adam_beta2), eps=flags.adam_epsilon, fused=True)
    objective = partial(loss, run, student, teacher)
    for step in common.steps(run, student, optimizer, teacher, objective):  # resumes, evaluates, logs and saves
        step.replace_documents(lambda documents: answered(run, student, documents))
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

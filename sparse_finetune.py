"""Prune a model, or take a pruned one, and train it with its zeros kept.

    torchrun --nproc_per_node 8 sparse_finetune.py --sparsity 2:4 --teacher_model self --dataset my_text.jsonl
    python sparse_finetune.py --sparsity 0.7 --prune_steps 200 --max_steps 400 --dataset my_chats.jsonl
    python sparse_finetune.py --model_name_or_path my-pruned-model --dataset my_chats.jsonl
    python sparse_finetune.py --recipe my_recipe.yaml --dataset my_text.jsonl

Without --teacher_model it learns the labels of your data. With `self` it learns to imitate the unpruned model.
The pruned weights stay zero in every later run on the result.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import common

if TYPE_CHECKING:  # importing torch here would make --help wait for it
    from torch import Tensor


@dataclass
class Flags(common.SparseTrainingFlags, common.PruningFlags, common.DistillationFlags, common.StageFlags):
    # A teacher's signal bears a higher rate than labels do, and the dense model's blocks match the student's.
    learning_rate: float = common.flag(
        None,
        "the peak learning rate (default: 5e-4 with a teacher, 3e-4 with --lora too, and otherwise by the model)",
        at_least=0,
        when={"teacher_model=None": None, "lora": 3e-4, "teacher_model": 5e-4},
    )
    block_loss_weight: float = common.flag(
        0.0,
        "also make each block's output match the teacher's, with this weight in the loss",
        at_least=0,
        when={"teacher_model=self": 16.0},
    )


def loss(
    run: common.Run, student: common.LanguageModel, teacher: common.LanguageModel | None, batch: common.Batch
) -> dict[str, Tensor]:
    """Return this batch's share of the step's loss. `step_loss` and `distill_step_loss` are llm-compressor's."""
    if teacher and run.recipe.distils_at(batch.epoch):
        target = teacher(batch, run.watched)  # `watched`: the blocks that --block_loss_weight compares, if any
        terms = common.distillation_loss(student(batch, run.watched), target, batch, run.flags)
        distilled = (1 - run.flags.label_loss_weight) * terms["distill_loss"]
        distilled += run.flags.block_loss_weight * terms.get("block_loss", 0)
    else:
        output = student(batch)
        on_labels = common.label_loss(output, batch)
        terms, distilled = {"loss": on_labels + output.router_loss, "label_loss": on_labels}, on_labels.new_zeros(())
    return terms | {"step_loss": terms["label_loss"], "distill_step_loss": distilled}


def train(run: common.Run) -> None:
    from torch.optim import AdamW

    common.calibrate(run)
    flags, student, teacher = run.flags, common.load_model(run), common.load_teacher(run)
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
    given = common.parse_flags(Flags, **keywords)
    for flags, recipe in common.recipe_stages(given):
        towards = "teacher" if flags.teacher_model else "labels"
        if run := common.open_run(flags, recipe, towards=towards):  # None after --dry_run, or when already finished
            train(run)


if __name__ == "__main__":
    common.launch(main)

"""Quantization-aware training: fine-tune a model on your examples, and end with a quantized model.

    torchrun --nproc_per_node 8 qat.py --quant_cfg INT4_W_INT8_A
    python qat.py --quant_cfg INT4_W --dataset my_chats.jsonl --lora
    python qat.py --model_name_or_path out/calibrate --dataset my_chats.jsonl

Use this to teach the model a task. The batch size, the epochs and the learning rate follow from the data and the model.

To keep a model as close as possible to what it was, use qad.py. Without --dataset, this script does the same as that
one, on text that the model writes itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import common

if TYPE_CHECKING:  # importing torch here would make --help wait for it
    from torch import Tensor


@dataclass
class Flags(common.StageFlags):
    quantize_after: float | None = common.flag(
        None,
        "train unquantized for this many steps, or this share of them if below 1, and only then quantize (default: "
        "0.8. It is 0 in a run of under 100 steps, and for weights of under 4 bits)",
        at_least=0,
    )
    teacher_model: str | None = None  # no flag: `main` decides


def loss(
    model: common.LanguageModel, batch: common.Batch, teacher: common.LanguageModel | None = None
) -> dict[str, Tensor]:
    """Return this batch's share of the step's loss. The shares are added up, and any other entry is logged as well."""
    if teacher:  # only without --dataset: see `main`
        target = teacher(batch)
        return common.distillation_loss(model(batch), target, batch)
    output = model(batch)
    return {"loss": common.label_loss(output, batch) + output.router_loss}


def train(run: common.Run) -> None:
    from torch.optim import AdamW

    common.calibrate(run)
    flags, model, teacher = run.flags, common.load_model(run), common.load_teacher(run)
    groups = common.parameter_groups(run, model)
    optimizer = AdamW(groups, betas=(flags.adam_beta1, flags.adam_beta2), eps=flags.adam_epsilon, fused=True)
    objective = partial(loss, model, teacher=teacher)
    for step in common.steps(run, model, optimizer, teacher, objective):  # resumes, evaluates, logs and saves
        for batch in step.batches:
            terms = objective(batch)
            terms["loss"].backward()
            step.record(terms)
        if step.clip_gradients():  # false on every rank if one was not finite
            optimizer.step()
        optimizer.zero_grad()
    common.save(run, model)


def main(**keywords: Any) -> None:
    flags = common.parse_flags(Flags, **keywords)
    towards = "labels" if flags.dataset else "original"
    if towards == "original" and flags.do_train:
        flags.teacher_model = "self"
    if run := common.open_run(flags, towards=towards):  # None after --dry_run, or when already finished
        for phase in common.phases(run):  # just the run, unless quantization is delayed
            train(phase)


if __name__ == "__main__":
    common.launch(main)

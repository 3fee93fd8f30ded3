"""What a run says before it begins, so that a person can check it and then leave it to itself."""

from ..data.own_text import OwnText
from ..data.selection import describe_document
from .own_text import has_only_own_text
from .run import Run
from .sizing import describe_needs

_TOWARDS = {"labels": "to predict the data", "teacher": "to match the teacher", "original": "to match the original"}


def describe_work(run: Run) -> str:
    flags, own = run.flags, run.flags.picked(OwnText)
    lines = [f"Teacher: {run.teacher.name}"] if run.teacher else []
    if run.plan.is_quantized or run.plan.masks:
        lines.append(run.describe(run.plan))
    else:
        lines.append("There is no --quant_cfg and the model is not quantized, so this is a plain fine-tune.")
    if flags.target_size:
        lines.append("A new run measures each layer's sensitivity first, and then chooses again for --target_size.")
    if run.data.summary:
        lines.append(run.data.summary)
    if has_only_own_text(run):
        size = f"{own.to_train} rows of {own.length} tokens, and {own.to_evaluate} more to evaluate on"
        advice = (
            " That is demo-sized: for a real run, raise --train_size or give a --dataset." if own.is_demo_sized else ""
        )
        lines.append(f"No --dataset, so the original model writes its own text: {size}.{advice}")
    if flags.own_text_share:
        uses = " and ".join(
            use for use, is_on in (("calibration", run.calibration), ("distillation", run.teacher)) if is_on
        )
        lines.append(
            f"The model's own text is up to {flags.own_text_share:.0%} of the tokens in {uses} (--own_text_share)."
        )
    if flags.do_train:
        lines.append(_describe_training(run))
    if not flags.dry_run:
        lines.append(f"All settings are in {run.folder / 'run.json'}.")
    return "\n".join(lines)


def _describe_training(run: Run) -> str:
    flags = run.flags
    aim = f" {_TOWARDS[run.settings['towards']]}" if run.settings["towards"] else ""
    steps = f"{run.steps} steps of {flags.global_batch_size} sequences"
    lines = [f"Training{aim}: {steps}. An epoch takes {run.training.steps_per_epoch} of those steps."]
    if flags.relative_rates:
        lines.append("The learning rates follow from what calibration lost.")
    else:
        warm_up = f", reached at step {run.training.warmup_steps}" if run.training.warmup_steps else ""
        lines.append(f"The peak learning rate is {flags.learning_rate:.3g}{warm_up}.")
        if run.plan.is_quantized:
            lines[-1] += f" The quantization scales have a rate of their own, {flags.scale_learning_rate:.3g}."
    if flags.quantize_after:
        lines.append(f"The model is quantized only after step {flags.quantize_after} (--quantize_after).")
    elif "quantize_after" in flags.taken and run.calibration and not (run.teacher or run.plan.packed):
        lines.append("The model is quantized before the first step. --quantize_after would delay that.")
    if run.training.keeps_best:
        lines.append("The run ends on its best weights.")
    return "\n  ".join(lines)


def describe_dry_run(run: Run) -> str:
    lines = []
    if documents := run.data.for_calibration:
        lines.append(f"\nThe first row:\n{describe_document(documents[0], run.input.tokenizer)}\n")
    lines.append(describe_needs(run))
    return "\n".join([*lines, "That was --dry_run: no weights were loaded, and nothing was written to --output_dir."])

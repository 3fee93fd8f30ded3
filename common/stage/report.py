"""What a run tells its user: the plan, the figures, what to do next, and the stage's README."""

import json
import math
import re
import shlex
import textwrap
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..model.architecture import text_size
from ..quant.packing import bits_per_weight
from ..quant.plan import Plan
from ..storage.model_folder import ModelFolder
from ..system.device import device
from ..system.ranks import world_size
from .command_line import command_for
from .flags import Settings
from .layer_plan import untied_by
from .run import Run

_FIGURES = ("loss", "perplexity", "kl", "kl_p99", "agreement")
_COLUMN = 52


def describe_start(flags: Settings, model: ModelFolder) -> str:
    size, dtype = f"{text_size(model.skeleton) / 1e6:,.1f}M parameters", model.record["dtype"]
    set_by_user = _as_words({name: getattr(flags, name) for name in flags.taken if name in flags.given})
    return f"Model: {model.name} ({size}, {dtype}), on {world_size()} x {device().type}\nFlags: {set_by_user or 'none'}"


def describe_work(run: Run, writes_text: bool) -> str:
    """With `describe_start`, what a person checks before leaving a run to itself."""
    flags, lines = run.flags, [f"Teacher: {run.teacher.name}"] if run.teacher else []
    if run.plan.is_quantized or run.plan.masks:
        lines.append(describe_plan(run, run.plan))
    else:
        lines.append("There is no --quant_cfg and the model is not quantized, so this is a plain fine-tune.")
    lines += ["A new run weighs the layers first, and then chooses again for --target_size."] * bool(flags.target_size)
    lines += [run.data.summary] if run.data.summary else []
    if writes_text:
        rows, length = flags.own_rows, flags.own_length
        size = f"{rows['train']} rows of {length} tokens, and {rows['eval']} more to evaluate on"
        advice = " That is demo-sized: for a real run, raise --train_size or give a --dataset." * flags.is_demo
        lines.append(f"No --dataset, so the original model writes its own text: {size}.{advice}")
    if flags.own_text_share:
        uses = " and ".join(["calibration"] * bool(run.calibration) + ["distillation"] * bool(run.teacher))
        lines.append(
            f"The model's own text is up to {flags.own_text_share:.0%} of the tokens in {uses} (--own_text_share)."
        )
    if flags.do_train:
        rates = f"{flags.learning_rate:g}"
        rates += f", {flags.cells_a_step:.2g} cells for quantized weights" if flags.cells_a_step else ""
        rates += f", and {flags.scale_learning_rate:g} for the scales" * run.plan.is_quantized
        per_epoch, ending = run.training.steps_per_epoch, " It ends on its best weights."
        steps = f"{run.steps} steps of {flags.global_batch_size} rows, {per_epoch} to an epoch"
        lines.append(f"Training: {steps}. The peak rate is {rates}.{ending * run.training.keeps_best}")
    return "\n".join(lines + [f"All settings are in {run.folder / 'run.json'}."] * (not flags.dry_run))


def _as_words(flags: dict[str, Any]) -> str:
    values = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return shlex.join(word for name, each in values.items() for word in (f"--{name}", *map(str, each)))


def kinds_of_layers(names: list[str]) -> str:
    """model.layers.0.mlp.up_proj and its kin in other blocks are named once."""
    return ", ".join(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in names))


def describe_plan(run: Run, plan: Plan) -> str:
    sites, algorithm = run.input.sites, run.calibration and run.calibration.algorithm
    pruning = run.calibration if run.calibration and run.calibration.sparsity else run.training.masks
    alike: dict[str, list[str]] = defaultdict(list)
    for name in sites:
        specs = {"weights": plan.weights.get(name), "inputs": plan.inputs.get(name)}
        if parts := [f"{kind} {spec}" for kind, spec in specs.items() if spec]:
            alike[", ".join(parts)].append(name)
    for name, spec in plan.kv.items():
        alike[f"keys and values {spec}"].append(name)
    for name in plan.masks:
        how = f"pruned by {run.flags.prune_algorithm} to {pruning.sparsity}"
        alike[how if name in pruning.prune_layers else "zeros kept"].append(name)
    for name, why in plan.left_alone.items():
        alike[f"left alone ({why})"].append(name)

    lines = [f"Quantization: {plan.quant_cfg or 'none'}" + (f", calibrated by {algorithm}" if algorithm else "")]
    lines += [f"  {len(names):4} x {what}: {kinds_of_layers(names)}" for what, names in alike.items()]
    if plan.weights:
        everything, plain_bits = text_size(run.input.skeleton), run.config.dtype.itemsize * 8
        if untied := untied_by(plan, run.input):
            everything += math.prod(sites[untied].shape)
        shapes = [(sites[name].shape, spec) for name, spec in plan.weights.items()]
        count = sum(math.prod(shape) for shape, _ in shapes)
        bits = sum(math.prod(shape) * bits_per_weight(spec, shape) for shape, spec in shapes)
        overall = (bits + max(everything - count, 0) * plain_bits) / everything
        lines.append(f"  {bits / count:.2f} bits per weight in the quantized layers, {overall:.2f} in the whole model")
    return "\n".join(lines)


def layer_table(run: Run, layers: dict[str, dict[str, Any]]) -> str:
    def line(name: str, parts: list[dict[str, Any]]) -> str:
        total = sum(part["parameters"] for part in parts)
        pruned, quantized = sum(part["pruned"] for part in parts), sum(p["parameters"] for p in parts if p["format"])
        return f"{name:{width}} {total:14,} {pruned / total:9.1%} {quantized / total:10.1%}"

    width = max(map(len, layers))
    projections = [layer for name, layer in layers.items() if name in run.input.projections]
    rest = text_size(run.input.skeleton) - sum(layer["parameters"] for layer in layers.values())
    everything = [*layers.values(), {"parameters": max(rest, 0), "pruned": 0, "format": None}]
    rows = {n: [layer] for n, layer in layers.items()} | {"all projections": projections, "whole model": everything}
    header = f"\n{'layer':{width}} {'parameters':>14} {'sparsity':>9} {'quantized':>10}"
    return "\n".join([header, *map(line, rows, rows.values())])


def metrics_table(metrics: dict[str, Any]) -> str:
    def rows(moments: dict[str, Any]) -> list[str]:
        found = {name: moments[name] for name in ("original", "start", "final") if name in moments}
        return [f"{name:8}" + "".join(cell(each.get(key)) for key in _FIGURES) for name, each in found.items()]

    def cell(value: float | None) -> str:
        return f"{'' if value is None else format(value, '.4f'):>12}"

    lines = [f"{'':8}" + "".join(f"{key:>12}" for key in _FIGURES), *rows(metrics)] if "start" in metrics else []
    for name, moments in metrics["by_dataset"].items() if len(metrics.get("by_dataset", ())) > 1 else []:
        lines += [f"On {name}:", *rows(moments)]
    speed = f" at {metrics['tokens_per_second']:,.0f} tokens/s" if metrics["steps"] else ""
    cost = f"{metrics['steps']} steps{speed}; peak memory {metrics['peak_memory_gb']:.2f} GB on a rank"
    return "\n".join([*lines, f"{cost}; {metrics['sparsity']:.1%} sparse, {metrics['quantized']:.1%} quantized"])


def side_by_side(answer: dict[str, str]) -> str:
    """Quoted, so that line breaks show."""
    prompt = answer["prompt"] if len(answer["prompt"]) < 400 else "..." + answer["prompt"][-400:]
    texts = [json.dumps(text, ensure_ascii=False) for text in (prompt, answer["original"], answer["final"])]
    columns = (["Original:", *textwrap.wrap(texts[1], _COLUMN)], ["This stage:", *textwrap.wrap(texts[2], _COLUMN)])
    lines = [f"{left:{_COLUMN}} | {right}" for left, right in zip_longest(*columns, fillvalue="")]
    return "\n".join([*textwrap.wrap(f"Prompt: {texts[0]}", 2 * _COLUMN), *lines])


def _export_command(folder: Path) -> str:
    beside = folder if folder.name else folder.resolve()
    return command_for("export", ["--model_name_or_path", str(folder), "--output_dir", f"{beside}-export"], ranks=1)


def closing_words(folder: Path, metrics: dict[str, Any]) -> str:
    lines = ["", metrics_table(metrics), "", f"The stage is in {folder}. Next:", f"    {_export_command(folder)}"]
    if not metrics["steps"] and (metrics["quantized"] or metrics["sparsity"]):
        given = ["--model_name_or_path", str(folder)]
        lines += ["or, to train back what was lost:", "    " + command_for("qad", given)]
    return "\n".join([*lines, "", metrics["setback"]] if "setback" in metrics else lines)


def stage_readme(run: Run, plan: Plan, why_no_picture: str | None) -> str:
    def block(text: str) -> str:  # indented, so that nothing in a user's path can end it
        return "\n".join(f"    {line}" for line in text.splitlines())

    commands = []
    for stage in run.record()["stages"]:
        flags = stage["flags"]
        given = {name: flags["unresolved"].get(name, flags.get(name)) for name in flags["given"]}
        commands.append(f"{shlex.quote(stage['script'] + '.py')} {_as_words(given)}")
    loading = "transformers loads it as the model that was evaluated, at the original's size."
    if not plan.is_plain_model:
        loading = "Only nanoqat loads it, since an ordinary model would not compute what was evaluated."
    sections = [
        "# A nanoqat stage\n\nThis is the output of a training or calibration run, and the input of the next.",
        f"{loading} export.py gives the served model:\n\n{block(_export_command(run.folder))}",
        f"## How it was made\n\nFrom\n\n{block(run.record()['original_model'])}",
        "by\n\n" + block("\n".join(commands)),
        f"## What it is\n\n{block(describe_plan(run, plan))}",
        "## Figures\n\nKL is from the original, in nats per token: its mean, and its 99th percentile. Agreement is the "
        f"share of tokens where both models' first choice is the same.\n\n{block(metrics_table(run.metrics))}",
        *([run.metrics["setback"]] if "setback" in run.metrics else []),
        why_no_picture or "![Loss and KL over the steps, and the error of each layer](report.png)",
    ]
    if answers := run.metrics.get("answers"):
        sections += ["## Greedy answers to evaluation rows", *(block(side_by_side(each)) for each in answers)]
    return "\n\n".join(sections) + "\n"

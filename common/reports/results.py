"""Present a run's results: metrics.json, its last lines on the screen, and the stage's README.

Beside the figures in _MEANINGS, metrics.json has:

    by_dataset          the same figures for each data set, under its name as it was given
    objective           the script's own loss on the evaluation data, which decides the weights that a run ends on
    answers             both models' greedy answers to the first evaluation rows, and the expected ones
    tokens_per_second   without padding, evaluation, saving and the first step
    peak_memory_gb      the highest rank's: allocated on a GPU, and resident on a CPU
    sparsity, quantized shares of the projections' weights
"""

import json
import shlex
import statistics
import textwrap
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..system.commands import as_words, command_for
from ..system.sizes import roughly

_ON_THE_DATA = ("loss", "perplexity", "exact")
_FROM_THE_ORIGINAL = ("kl", "kl_p99", "agreement")
# The flags that say which rows a run reads, and how.
_DATA_FLAGS = ["dataset", "dataset_weights", "dataset_config", "dataset_split", "eval_dataset", "eval_split"]
_DATA_FLAGS += ["columns", "encoding", "train_size", "eval_size", "model_max_length", "streaming", "cache_dir"]
_STEPS_OF_A_STREAM = 1000
_MOMENTS = ("original", "start", "final")
_WIDTH = 108
_MEANINGS = {
    "loss": "`loss` and `perplexity` say how badly a model predicts the evaluation data. Lower is better.",
    "exact": "`exact` is the share of the evaluation rows that a model answers exactly as expected.",
    "kl": "`kl` says how far a model's predictions are from the original's, where 0 is the same.",
    "kl_p99": "`kl_p99` is the KL that the worst 1% of the tokens reach.",
    "agreement": "`agreement` is the share of tokens at which both models would choose the same next token.",
}


def add_figures(metrics: dict[str, Any], moment: str, figures: dict[str, float], datasets: Collection[str]) -> None:
    """Enter an evaluation in metrics.json's shape. The figures of a lone data set are the pooled ones."""
    by_dataset: dict[str, dict[str, float]] = {}
    for key, value in figures.items():
        dataset, _, name = key.rpartition("/")
        by_dataset.setdefault(dataset, {})[name] = value
    metrics[moment] = by_dataset[""]
    for dataset in datasets:
        if found := by_dataset.get(dataset if len(datasets) > 1 else ""):
            metrics.setdefault("by_dataset", {}).setdefault(dataset, {})[moment] = found


def describe_setback(began: float, ended: float, log: list[dict[str, Any]], learning_rate: float) -> str:
    """Say that training did not lower the loss on the evaluation data, and name the likely cause."""
    problem = (
        f"Training did not improve the model: its loss on the evaluation data went from {began:.4g} to {ended:.4g}."
    )
    losses = [line["loss"] for line in log if line.get("loss") is not None]
    if losses and statistics.median(losses[len(losses) * 3 // 4 :]) < began:
        cause = "It is lower on the training data, so that is likely too little. Give more data, or take fewer steps."
    else:
        rates = f"--learning_rate ({learning_rate:g}) or --scale_learning_rate"
        cause = f"It is no lower on the training data, so the rate is likely too high. Lower {rates}."
    return f"{problem}\n{cause}"


def metrics_table(metrics: dict[str, Any], settings: dict[str, Any]) -> str:
    """Tabulate the figures. A run that learns from labels is meant to leave the original, so its KL is left out."""
    is_fine_tune = metrics["steps"] and settings["towards"] == "labels"
    columns = [*_ON_THE_DATA, *([] if is_fine_tune else _FROM_THE_ORIGINAL)]
    columns = [name for name in columns if name != "exact" or name in metrics.get("start", ())]

    def lines_of(moments: dict[str, Any]) -> list[str]:
        return [
            f"{name:8}" + "".join(_entry(moments[name].get(key)) for key in columns)
            for name in _MOMENTS
            if name in moments
        ]

    lines = []
    if "start" in metrics:
        lines = [f"{'':8}" + "".join(f"{key:>12}" for key in columns), *lines_of(metrics)]
    if len(metrics.get("by_dataset", ())) > 1:
        for name, moments in metrics["by_dataset"].items():
            lines += [f"On {name}:", *lines_of(moments)]
    if "start" in metrics:
        lines += _legend(columns, metrics["steps"], settings)
    return "\n".join([*lines, _describe_cost(metrics)])


def _legend(columns: list[str], steps: int, settings: dict[str, Any]) -> list[str]:
    """Say how to read the table."""
    start = "the model before training" if steps else "the same, since nothing was trained"
    if settings.get("quantize_after"):
        start = f"the model as it was calibrated after {settings['quantize_after']} unquantized steps"
    lines = [f"`original` is the model that you began with, `final` is the result, and `start` is {start}."]
    return lines + [_MEANINGS[name] for name in columns if name in _MEANINGS]


def _describe_cost(metrics: dict[str, Any]) -> str:
    steps = f"{metrics['steps']} steps at {metrics['tokens_per_second']:,.0f} tokens/s. " if metrics["steps"] else ""
    memory = f"A process used at most {roughly(metrics['peak_memory_gb'] * 1e9)} of memory."
    pruned = f" and {metrics['sparsity']:.1%} pruned" if metrics["sparsity"] else ""
    return f"{steps}{memory} Of the attention and MLP weights, {metrics['quantized']:.1%} are quantized{pruned}."


def _entry(value: float | None) -> str:
    return f"{'' if value is None else format(value, '.4f'):>12}"


def closing_words(folder: Path, metrics: dict[str, Any], settings: dict[str, Any]) -> str:
    """Return the figures and the next command. `settings` are those of run.json."""
    lines = ["", metrics_table(metrics, settings), ""]
    lines += [
        f"The result is in {folder}. Export turns it into the small model that you serve. Next:",
        f"    {_export_command(folder)}",
    ]
    if not metrics["steps"] and (metrics["quantized"] or metrics["sparsity"]):
        lines += ["Or first train back some of what was lost:", f"    {_distillation_command(folder, settings)}"]
    for note in _notes(metrics):
        lines += ["", note]
    return "\n".join(lines)


def _notes(metrics: dict[str, Any]) -> list[str]:
    return [metrics[key] for key in ("dropped_steps", "setback") if key in metrics]


def _distillation_command(folder: Path, settings: dict[str, Any]) -> str:
    data = {name: settings[name] for name in _DATA_FLAGS if name in settings["given"]}
    if data.get("streaming"):
        data["max_steps"] = _STEPS_OF_A_STREAM
    return command_for("qad", ["--model_name_or_path", str(folder), *shlex.split(as_words(data))])


def _export_command(folder: Path) -> str:
    beside = folder if folder.name else folder.resolve()
    return command_for("export", ["--model_name_or_path", str(folder), "--output_dir", f"{beside}-export"], ranks=1)


def stage_readme(
    folder: Path, record: dict[str, Any], metrics: dict[str, Any], plan: str, loads: bool, why_no_picture: str | None
) -> str:
    """Write a stage's README. `plan` describes its layers, and `loads` says whether transformers can load it."""
    settings = record["stages"][-1]["flags"]
    commands = []
    for stage in record["stages"]:
        flags = stage["flags"]
        given = {name: flags["unresolved"].get(name, flags.get(name)) for name in flags["given"]}
        commands.append(f"{shlex.quote(stage['script'] + '.py')} {as_words(given)}")
    loading = "transformers can load this folder, and gets the evaluated model, but at the original's size."
    if not loads:
        loading = "Only nanoqat loads it, since an ordinary model would not compute what was evaluated."
    sections = [
        "# A nanoqat stage\n\nThis is the output of a training or calibration run, and the input of the next.",
        f"{loading} export.py gives the served model:\n\n{code_block(_export_command(folder))}",
        f"## How it was made\n\nFrom\n\n{code_block(record['original_model'])}",
        "by\n\n" + code_block("\n".join(commands)),
        f"## What it is\n\n{code_block(plan)}",
        f"## Figures\n\n{code_block(metrics_table(metrics, settings))}",
    ]
    sections += _notes(metrics)
    sections.append(why_no_picture or "![Loss and KL over the steps, and the error of each layer](report.png)")
    if answers := metrics.get("answers"):
        sections += ["## Greedy answers to evaluation rows", *(code_block(_side_by_side(each)) for each in answers)]
    return "\n\n".join(sections) + "\n"


def code_block(text: str) -> str:
    """Make a code block by indenting, so that nothing in a user's path or text can end it."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _side_by_side(answer: dict[str, str]) -> str:
    """Show the answers in columns, after the expected one. They are quoted, so that line breaks show."""
    prompt = answer["prompt"] if len(answer["prompt"]) < 400 else "..." + answer["prompt"][-400:]
    titles = {"expected": "Expected:", "original": "Original:", "final": "This stage:"}
    shown = [key for key in titles if key in answer]
    width = _WIDTH // len(shown) - 2
    columns = [[titles[key], *textwrap.wrap(json.dumps(answer[key], ensure_ascii=False), width)] for key in shown]
    lines = [" | ".join(f"{part:{width}}" for part in line).rstrip() for line in zip_longest(*columns, fillvalue="")]
    return "\n".join([*textwrap.wrap(f"Prompt: {json.dumps(prompt, ensure_ascii=False)}", _WIDTH), *lines])

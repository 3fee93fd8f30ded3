"""Present a comparison of models: its table, the paired intervals, the picture and the answers that differ."""

import json
import math
import statistics
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..system.files import write_json
from ..system.sizes import as_size
from .results import code_block

FILES = TABLE, FIGURES, PICTURE, ANSWERS = "comparison.md", "comparison.json", "comparison.png", "answers.jsonl"
_NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(0.975)


class Answer(NamedTuple):
    text: str
    ends: bool
    is_right: bool


@dataclass(frozen=True)
class Score:
    """Holds what was measured of one model. The arrays have a number for each row: a sum over its labelled tokens."""

    name: str
    size: int  # in bytes
    tokens_read: str  # a hash. Figures per token can be compared only between models with the same one
    labels: np.ndarray
    loss: np.ndarray
    kl: np.ndarray | None  # these two are against the first model
    agreement: np.ndarray | None
    answers: list[Answer]


def paired_interval(differences: np.ndarray, counts: np.ndarray, is_binary: bool = False) -> tuple[float, float]:
    """Return sum(differences) / sum(counts) over the rows, and half the width of its 95% interval.

    Rows are the independent units, and their tokens are not. For right and wrong, the variance counts one more row won
    by each side. Otherwise a few rows that all go one way would look certain.
    """
    if len(counts) < 2:
        return float(differences.sum() / counts.sum()), math.inf
    mean = differences.sum() / counts.sum()
    squares = np.square(differences - mean * counts).sum() + (2 if is_binary else 0)
    freedom = len(counts) - 1
    standard_error = math.sqrt(squares * len(counts) / freedom) / counts.sum()
    return float(mean), float(_student_quantile(freedom) * standard_error)


def _student_quantile(freedom: int) -> float:
    """Return the 97.5th percentile of Student's t. From 3 degrees of freedom, Fisher's expansion is within 1%."""
    if freedom < 3:
        return (12.706, 4.303)[freedom - 1]
    z = _NORMAL_QUANTILE
    terms = [(z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384]
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def figures_of(score: Score) -> dict[str, Any]:
    figures: dict[str, Any] = {"model": score.name, "bytes": score.size}
    for name, sums in (("loss", score.loss), ("kl", score.kl), ("agreement", score.agreement)):
        figures[name] = None if sums is None else float(sums.sum() / score.labels.sum())
    if score.answers:
        figures["right"] = statistics.fmean(answer.is_right for answer in score.answers)
        figures["never_ends"] = statistics.fmean(not answer.ends for answer in score.answers)
    return figures


def difference(score: Score, other: Score) -> dict[str, Any]:
    """Return each figure of `score` less that of `other`, with half the width of its interval."""
    found: dict[str, Any] = {"model": score.name, "against": other.name}
    if score.tokens_read == other.tokens_read:
        found["loss"] = paired_interval(score.loss - other.loss, score.labels)
        if score.kl is not None and other.kl is not None:
            found["kl"] = paired_interval(score.kl - other.kl, score.labels)
    if score.answers:
        pairs = zip(score.answers, other.answers, strict=True)
        gains = np.array([ours.is_right - theirs.is_right for ours, theirs in pairs])
        found["right"] = paired_interval(gains, np.ones(len(gains)), is_binary=True)
    return found


def table(scores: list[Score]) -> str:
    """Tabulate the models, each with its differences from the first."""
    rows = []
    for score in scores:
        figures = figures_of(score)
        from_first = {} if score is scores[0] else difference(score, scores[0])
        row = {"model": score.name, "size": as_size(score.size), "loss": _number(figures["loss"])}
        row["loss - first"] = _interval(from_first.get("loss"))
        row |= {"KL": _number(figures["kl"]), "agreement": _percent(figures["agreement"])}
        if score.answers:
            row["right"] = _percent(figures["right"])
            row["right - first"] = _interval(from_first.get("right"), in_points=True)
            row["never ends"] = _percent(figures["never_ends"])
        rows.append(row)
    return _aligned(rows)


def _table_of_pairs(differences: list[dict[str, Any]]) -> str:
    rows = []
    for each in differences:
        row = {"model": each["model"], "against": each["against"]}
        row |= {"loss": _interval(each.get("loss")), "KL": _interval(each.get("kl"))}
        rows.append(row | ({"right": _interval(each["right"], in_points=True)} if "right" in each else {}))
    return _aligned(rows)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _interval(interval: tuple[float, float] | None, in_points: bool = False) -> str:
    if interval is None:
        return ""
    mean, reach = interval
    return f"{100 * mean:+.1f} ± {100 * reach:.1f}" if in_points else f"{mean:+.4f} ± {reach:.4f}"


def _aligned(rows: list[dict[str, str]]) -> str:
    lines = [{title: title for title in rows[0]}, *rows]
    widths = {title: max(len(line[title]) for line in lines) for title in rows[0]}
    aligns = {title: "<" if title in ("model", "against") else ">" for title in widths}
    texts = ("  ".join(f"{entry:{aligns[title]}{widths[title]}}" for title, entry in line.items()) for line in lines)
    return "\n".join(text.rstrip() for text in texts)


def write_comparison(folder: Path, scores: list[Score], questions: list[dict[str, str]], draws: bool) -> None:
    """Write FILES. `questions` has the prompt and the expected text of each answer."""
    differences = [difference(later, earlier) for earlier, later in combinations(scores, 2)]
    write_json(folder / FIGURES, {"models": list(map(figures_of, scores)), "differences": differences})

    sections = ["# A comparison of models", code_block(table(scores))]
    sections += [f"![Quality against size]({PICTURE})"] if draws else []
    if differences:
        explanation = "A difference that is smaller than the number after its ± may be chance (a 95% interval)."
        sections += ["## Differences", explanation, code_block(_table_of_pairs(differences))]
    (folder / TABLE).write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    with (folder / ANSWERS).open("w", encoding="utf-8") as file:
        for index, question in enumerate(questions):
            answers = [score.answers[index] for score in scores]
            if len(set(answers)) > 1 or (len(scores) == 1 and not answers[0].is_right):
                by_model = {score.name: answer._asdict() for score, answer in zip(scores, answers, strict=True)}
                file.write(json.dumps(question | {"answers": by_model}, ensure_ascii=False) + "\n")
    if draws:
        _draw(folder / PICTURE, scores)


def _draw(file: Path, scores: list[Score]) -> None:
    """Plot the share of right answers, or else the loss, against size, with the interval of its gap from the first."""
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    key, factor, title = (
        ("right", 100, "Right answers, %") if scores[0].answers else ("loss", 1, "Loss, nats per token")
    )
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for score in scores:
        _, reach = (0, 0) if score is scores[0] else difference(score, scores[0]).get(key, (0, 0))
        point = (score.size / 1e6, factor * figures_of(score)[key])
        label = f" {score.name}"  # matplotlib leaves out a label that begins with an underscore
        axes.errorbar(*point, yerr=factor * reach if math.isfinite(reach) else 0, fmt="o", capsize=3, label=label)
    legend = figure.legend(loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="Size, MB", ylabel=title, title="Bars: 95% interval of the difference from the first model")
    figure.savefig(file, dpi=100, format="png")

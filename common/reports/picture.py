"""Draw report.png: the loss and the KL over the steps, and each layer's error."""

import re
from pathlib import Path
from typing import Any

import numpy as np

_START = {"color": "tab:orange", "linestyle": "--"}
_ORIGINAL = {"color": "black", "linestyle": ":"}


def draw_report(file: Path, log: list[dict[str, Any]], metrics: dict[str, Any], errors: dict[str, float]) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure(figsize=(11, 8 if errors else 4.5), layout="constrained")
    axes = figure.subplot_mosaic("LK;EE" if errors else "LK")
    _draw_curves(axes["L"], "loss", "Loss on the labels", log, metrics)
    _draw_curves(axes["K"], "kl", "KL from the original", log, metrics)
    if errors:
        _draw_layers(axes["E"], errors)
    figure.savefig(file, dpi=100, format="png")


def _draw_curves(axes: Any, key: str, title: str, log: list[dict[str, Any]], metrics: dict[str, Any]) -> None:
    def series(name: str) -> np.ndarray:  # JSON has null for what was not finite
        return np.array([(line["step"], line[name]) for line in log if line.get(name) is not None]).reshape(-1, 2).T

    on_labels = "label_loss" if any("label_loss" in line for line in log) else "loss"
    training = on_labels if key == "loss" else "distill_loss"
    label = "training batches" if key == "loss" else "batches, from the teacher"
    if series(training).size:
        axes.plot(*series(training), marker=".", color="tab:gray", alpha=0.6, linewidth=1, label=label)
    if series(f"eval_{key}").size:
        axes.plot(*series(f"eval_{key}"), marker="o", color="tab:blue", label="evaluation", zorder=3)
    if "start" in metrics:
        axes.axhline(metrics["start"][key], label="start, before training", **_START)
        axes.axhline(metrics["original"].get(key, 0), label="original", **_ORIGINAL)
    if axes.lines:
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)
    else:
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
    axes.set(title=title, xlabel="step", ylabel="nats per token")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)


def _draw_layers(axes: Any, errors: dict[str, float]) -> None:
    """Draw a line for each kind of layer, over the blocks. A layer outside them is drawn after the last."""
    places = {name: re.fullmatch(r".*?\.(\d+)\.(.*)", name) for name in errors}
    after_last = max((int(place[1]) + 1 for place in places.values() if place), default=0)
    kinds: dict[str, list[tuple[int, float]]] = {}
    for name, place in places.items():
        block, kind = (int(place[1]), place[2]) if place else (after_last, name)
        kinds.setdefault(kind, []).append((block, 100 * errors[name]))
    for kind, points in kinds.items():
        axes.plot(*zip(*sorted(points), strict=True), marker=".", label=kind)
    axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(title="Error of each layer's output when it was calibrated", xlabel="block", ylabel="% of the output")
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)

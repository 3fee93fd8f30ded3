"""The calibration algorithms, which are the choices of --calib_algorithm. Another is one function and one table row.

An algorithm is called for each group of layers that share an input, such as q, k and v. It gets a `LayerProblem`
(layers.py), and must set the scales of `problem.layers`. It may also change their weights: a layer's codes are whatever
its weight then rounds to. A scale that it computes by itself must pass through `formats.round_scale`.

--help reads the table and should not wait for torch, so a function that needs torch imports it in its body.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .layers import LayerProblem


def min_max(problem: LayerProblem) -> None:
    """Take the scales that clip nothing, and round to nearest (RTN)."""
    problem.choose_scales(importance=None)


def mse_search(problem: LayerProblem) -> None:
    """Search for the scales with the least squared error, weighted by the size of each input. Round to nearest."""
    problem.choose_scales(problem.statistics.importance())


def gptq(problem: LayerProblem) -> None:
    """Search for scales, and then let each column make up for the rounding errors of those before it."""
    problem.choose_scales(problem.gptq_importance())
    problem.solve_codes()


def gptq_with_descent(problem: LayerProblem) -> None:
    """Do what `gptq` does, with scales of either sign, and then improve the codes by coordinate descent."""
    problem.choose_scales(problem.gptq_importance(), signed=True)
    problem.solve_codes(descend=True)


class Algorithm(NamedTuple):
    """Holds an algorithm's function, and all that the rest of the code needs to know about it."""

    quantize: Callable[[LayerProblem], None]
    # Whether it looks at the activations. If not, calibration may need no text.
    reads_activations: bool = True
    # Whether it chooses a layer's codes together. It then gets `problem.statistics.hessian`, each block's inputs come
    # through the quantized blocks before it, and distillation takes small steps that keep most of its codes.
    solves_codes: bool = False
    # Whether each block is also fitted to the unquantized model (reconstruction.py), after its outliers are smoothed
    # (smoothing.py), and its rows make up for each other's errors (output_hessian.py). This needs `solves_codes`.
    reconstructs: bool = False
    # SmoothQuant's alpha, if SmoothQuant comes first even without --smoothing_strength.
    smoothing_strength: float | None = None
    # Whether AWQ's rescaling of the columns comes first.
    applies_awq: bool = False


ALGORITHMS = {
    "max": Algorithm(min_max, reads_activations=False),
    "mse": Algorithm(mse_search),
    "gptq": Algorithm(gptq, solves_codes=True),
    "reconstruct": Algorithm(gptq_with_descent, solves_codes=True, reconstructs=True),
    "smoothquant": Algorithm(min_max, smoothing_strength=0.5),
    "awq": Algorithm(mse_search, applies_awq=True),
}
_NO_ALGORITHM = Algorithm(lambda problem: None, reads_activations=False)


def algorithm_named(name: str | None) -> Algorithm:
    """Return the row of this name, or else a row that does nothing.

    The name is None where nothing new is quantized. An earlier stage may name an algorithm that its own script added.
    """
    return ALGORITHMS.get(name or "", _NO_ALGORITHM)

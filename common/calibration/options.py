"""What a calibration is asked to do, and what follows from that."""

from collections.abc import Container
from dataclasses import dataclass

from ..quant.masks import Sparsity
from ..quant.plan import Plan
from .algorithms import Algorithm, algorithm_named


@dataclass(frozen=True)
class Calibration:
    algorithm: str | None = None  # a key of ALGORITHMS; None when nothing new is quantized
    smoothing_strength: float | None = None  # SmoothQuant's alpha
    sparsity: Sparsity | None = None
    prune_algorithm: str | None = None  # "sparsegpt", "wanda" or "magnitude"
    prune_layers: Container[str] = ()
    dampening: float = 0.01  # the share of its mean diagonal that is added to a Hessian
    casts_kv: bool = False  # keys and values keep a scale of 1
    opening_tokens: int = 1  # the first tokens of a document, in which its attention sink forms

    @property
    def method(self) -> Algorithm:
        """The algorithm's row in the table."""
        return algorithm_named(self.algorithm)

    @property
    def solves_codes(self) -> bool:
        return self.method.solves_codes

    @property
    def needs_hessian(self) -> bool:
        return self.solves_codes or self.prune_algorithm == "sparsegpt"

    @property
    def is_sequential(self) -> bool:
        """Whether a block's inputs come through the compressed blocks before it, and not through the original ones."""
        return self.solves_codes or self.sparsity is not None

    @property
    def smooths_outliers(self) -> bool:
        """Whether reconstruction begins by smoothing outliers.

        Smoothing resizes rows and columns, which misleads any pruning that compares rows or ignores the activations.
        """
        if not self.method.reconstructs or self.smoothing_strength is not None:
            return False
        return not self.sparsity or bool(self.sparsity.group_size and self.prune_algorithm != "magnitude")

    @property
    def moves_only_codes(self) -> bool:
        """Whether a layer may keep its codes while others are calibrated: nothing is rescaled, fitted or pruned."""
        rescales = self.smoothing_strength is not None or self.method.applies_awq
        return self.algorithm is not None and not (rescales or self.method.reconstructs or self.sparsity)

    def reads_data(self, plan: Plan) -> bool:
        """Return whether the result depends on any calibration text."""
        if self.prune_algorithm in ("sparsegpt", "wanda"):
            return True
        if self.algorithm is None:
            return False
        has_static_scales = bool(plan.kv) or any(spec.has_static_scale for spec in plan.inputs.values())
        return self.method.reads_activations or self.smoothing_strength is not None or has_static_scales

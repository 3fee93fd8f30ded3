"""The plan: which layers are quantized, masked or adapted, and how. It is saved with every stage."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .formats import Shape, Spec

# From a tensor's name, such as `model.layers.0.mlp.up_proj.scale`, to the whole tensor. A model is only ever moved one
# tensor at a time, from a reader to a shard or a file, so no rank holds all of it.
Reader = Callable[[str], Tensor]


class Site(NamedTuple):
    """A matrix in the model that can be quantized."""

    kind: str  # "linear", "conv1d", "expert", "head", "embedding" or "router"
    shape: Shape
    parameter: str  # transformers' name for it
    transposed: bool = False  # transformers keeps it as [..., K, N]
    is_bare: bool = False  # experts that the model multiplies itself, and not through transformers' interface

    @property
    def role(self) -> str:
        return "projection" if self.kind in ("linear", "conv1d", "expert") else self.kind


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    layers: list[str]

    @property
    def scaling(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Plan:
    """Layers go by their names in memory; `kv` by the names of attention modules."""

    quant_cfg: str | None = None
    weights: dict[str, Spec] = field(default_factory=dict)
    inputs: dict[str, Spec] = field(default_factory=dict)
    kv: dict[str, Spec] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)  # and why
    same_input: list[list[str]] = field(default_factory=list)  # engines fuse these, so they share per-tensor scales
    masks: list[str] = field(default_factory=list)
    masks_from_zeros: list[str] = field(default_factory=list)  # those of them that came as zeros, without a mask
    packed: bool = False
    adapter: Adapter | None = None
    tied: bool = False  # the embedding is quantized, and is also the head

    @property
    def is_quantized(self) -> bool:
        return bool(self.weights or self.inputs or self.kv)

    @property
    def is_plain_model(self) -> bool:
        """Whether an ordinary model with the fake-quantized weights computes the same."""
        return not (self.inputs or self.kv or self.packed)

    @property
    def has_gguf_types(self) -> bool:
        return any(spec.grid.in_gguf for spec in self.weights.values())

    def has_adapter(self, layer: str) -> bool:
        return self.adapter is not None and layer in self.adapter.layers

    def adapter_size(self, sites: dict[str, Site]) -> int:
        """Count the adapter's parameters."""
        shapes = [sites[layer].shape for layer in self.adapter.layers] if self.adapter else []
        per_rank = sum(math.prod(shape[:-2]) * (shape[-2] + shape[-1]) for shape in shapes)
        return per_rank * self.adapter.rank if self.adapter else 0

    def changes(self, layer: str) -> bool:
        return layer in self.weights or layer in self.inputs or layer in self.masks or self.has_adapter(layer)

"""The plan: which layers are quantized, masked or adapted, and how. It is saved with every stage."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .formats import Shape, Spec

# A reader takes a tensor's name, such as `model.layers.0.mlp.up_proj.scale`, and returns the whole tensor. A model is
# only ever moved one tensor at a time, from a reader to a shard or a file, so no rank holds all of it.
Reader = Callable[[str], Tensor]


class LayerInfo(NamedTuple):
    """Describes a layer of the transformers model whose weight matrix can be quantized."""

    kind: str  # "linear", "conv1d", "expert", "head", "embedding" or "router"
    shape: Shape  # [..., N, K]
    parameter: str  # transformers' name for the weight
    transposed: bool = False  # transformers keeps it as [..., K, N]
    is_bare: bool = False  # experts that the model hands to torch.bmm, and not to transformers' experts interface

    @property
    def role(self) -> str:
        """The kind, with all the ordinary layers inside the blocks counted as "projection"."""
        return "projection" if self.kind in ("linear", "conv1d", "expert") else self.kind


@dataclass(frozen=True)
class Adapter:
    """Describes a LoRA adapter."""

    rank: int
    alpha: float
    layers: list[str]

    @property
    def scaling(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Plan:
    """Says what is done to each layer. Layers go by their names in memory, which may differ from those on disk."""

    quant_cfg: str | None = None
    weights: dict[str, Spec] = field(default_factory=dict)
    inputs: dict[str, Spec] = field(default_factory=dict)  # how each layer's input activations are quantized
    kv: dict[str, Spec] = field(default_factory=dict)  # the same for each attention module's keys and values
    left_alone: dict[str, str] = field(default_factory=dict)  # layers that are not quantized, and why
    same_input: list[list[str]] = field(default_factory=list)  # engines fuse these, so they share per-tensor scales
    masks: list[str] = field(default_factory=list)  # the layers that are pruned
    masks_from_zeros: list[str] = field(default_factory=list)  # those of them that came as zeros, without a mask
    packed: bool = False  # quantized weights are stored as packed codes, which training cannot change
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

    def adapter_size(self, infos: dict[str, LayerInfo]) -> int:
        """Count the adapter's parameters."""
        shapes = [infos[layer].shape for layer in self.adapter.layers] if self.adapter else []
        per_rank = sum(math.prod(shape[:-2]) * (shape[-2] + shape[-1]) for shape in shapes)
        return per_rank * self.adapter.rank if self.adapter else 0

    def changes(self, layer: str) -> bool:
        """Return whether this layer is quantized, masked or adapted."""
        return layer in self.weights or layer in self.inputs or layer in self.masks or self.has_adapter(layer)

"""The plan: which layers are quantized, masked or adapted, and how. It is saved with every stage."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from .formats import Spec


class LayerSpecs(NamedTuple):
    shape: tuple[int, ...]
    weight: Spec | None
    input: Spec | None
    kind: str


@dataclass
class Adapter:
    rank: int
    alpha: float
    layers: list[str]

    @property
    def scaling(self) -> float:
        return self.alpha / self.rank


@dataclass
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

    @property
    def is_quantized(self) -> bool:
        return bool(self.weights or self.inputs or self.kv)

    def is_packed(self, layer: str) -> bool:
        return self.packed and layer in self.weights

    def has_adapter(self, layer: str) -> bool:
        return self.adapter is not None and layer in self.adapter.layers

    def changes(self, layer: str) -> bool:
        return layer in self.weights or layer in self.inputs or layer in self.masks or self.has_adapter(layer)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Plan":
        specs = {key: {name: Spec(**spec) for name, spec in saved[key].items()} for key in ("weights", "inputs", "kv")}
        fields: dict[str, Any] = saved | specs | {"adapter": saved["adapter"] and Adapter(**saved["adapter"])}
        return Plan(**fields)

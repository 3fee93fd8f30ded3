"""A frozen model that is too large for its devices: each block is read from disk when a forward pass reaches it.

Every pass reads the whole model, so it should be given few, large batches. The ranks do not depend on each other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..quant.plan import Plan, Reader
from ..system.device import device
from ..system.ranks import together
from ..system.shards import fill, move_buffers
from .architecture import find_blocks, unique_tensors
from .language_model import LanguageModel
from .prepare import prepare_model
from .probes import choose_fast_paths
from .projection import Projection


class _Slot(NamedTuple):
    """The place of one parameter in its module."""

    module: Any
    key: str
    name: str  # the first of its names, if it is tied


class StreamedModel(LanguageModel):
    """Holds the embedding, the head and one block at a time. Its `tensors` stay on the meta device."""

    def __init__(self, model: Any, layers: dict[str, Projection], plan: Plan, max_length: int, source: Reader) -> None:
        super().__init__(model, layers, plan, max_length, router_weight=0)
        self.source = source
        self.tensors, self.aliases = unique_tensors(model)
        self._filled: dict[str, list[_Slot]] = {"outside": [], "block": []}
        for layer in layers.values():
            layer.keeps_weight_for_backward = True  # for a moment only, since its block is recomputed

        stack, blocks = find_blocks(model)
        for index, block in enumerate(blocks):
            block.forward = partial(self._call_block, block.forward, self._slots_of(block, f"{stack}.{index}"))
        in_blocks = set(blocks.modules())
        outside = [slot for slot in self._slots_of(model, "") if slot.module not in in_blocks]
        model.register_forward_pre_hook(lambda *_: self._fill("outside", outside))

    def read(self, name: str) -> Tensor:
        name = self.aliases[name]
        return torch.empty_like(self.tensors[name], device=device()).copy_(self.source(name))

    def reshard(self) -> None:
        for part in self._filled:
            self._fill(part, [])

    def _slots_of(self, root: nn.Module, prefix: str) -> list[_Slot]:
        slots = []
        for name, _ in root.named_parameters(remove_duplicate=False):
            owner, _, key = name.rpartition(".")
            slots.append(_Slot(root.get_submodule(owner), key, self.aliases[f"{prefix}.{name}".lstrip(".")]))
        return slots

    def _fill(self, part: str, slots: list[_Slot]) -> None:
        """Free what this part of the model holds, and read these parameters in its place."""
        for slot in self._filled[part]:
            slot.module._parameters[slot.key] = self.tensors[slot.name]
        values = {name: self.read(name) for name in dict.fromkeys(slot.name for slot in slots)}
        for slot in slots:
            slot.module._parameters[slot.key] = values[slot.name]
        self._filled[part] = slots

    def _call_block(self, forward: Callable, slots: list[_Slot], *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            self._fill("block", slots)
            return forward(*args, **kwargs)

        # A backward pass reads the block again. Otherwise autograd would keep every block's weights.
        return checkpoint(call, use_reentrant=False) if torch.is_grad_enabled() else call()


def load_streamed(
    empty_model: Any, plan: Plan, read: Reader, max_length: int, packing: bool, attn_implementation: str | None
) -> StreamedModel:
    """Apply `plan` to a transformers model on the meta device, whose weights then come from `read`."""
    layers = prepare_model(empty_model, plan)
    empty_model.requires_grad_(False)
    move_buffers(empty_model)
    model = StreamedModel(empty_model, layers, plan, max_length, reading_like_blocks(empty_model, read))
    together(lambda: fill({name: buffer for name, buffer in model.tensors.items() if not buffer.is_meta}, read))
    choose_fast_paths(model.eval(), packing, attn_implementation)
    model.source = read
    return model


def reading_like_blocks(model: Any, read: Reader) -> Reader:
    """Give each block the weights of the first one that is like it. Checks of a model's structure then read little."""
    stack, blocks = find_blocks(model)
    first_of_its_kind: dict[tuple, str] = {}
    stand_ins: dict[str, str] = {}
    for index, block in enumerate(blocks):
        shapes = tuple((key, tensor.shape) for key, tensor in block.state_dict().items())
        first = first_of_its_kind.setdefault(shapes, f"{stack}.{index}")
        stand_ins |= {f"{stack}.{index}.{key}": f"{first}.{key}" for key, _ in shapes}
    return lambda name: read(stand_ins.get(name, name))

"""Run a model one block at a time, with only that block's weights in memory.

The model's own forward pass still does the driving, so masks, rotary tables and whatever else a block is given are
right for any architecture. Earlier blocks are replaced by a stand-in that replays the last one's saved output, and
the pass is cut short after the block in hand.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .architecture import find_blocks
from .process import device, stop_alone_if_requested
from .weights import Reader


class _BlockDone(Exception):
    pass


class _StandIn(nn.Module):
    def __init__(self, block: nn.Module, replayed: list[Any]) -> None:
        super().__init__()
        self.__dict__.update(block=block, replayed=replayed)  # not registered as a child

    def forward(self, *_args: Any, **_kwargs: Any) -> Any:
        return self.replayed[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["block"], name)  # models ask their blocks what kind they are


class Sweep:
    def __init__(self, model: Any, batches: list[Tensor]) -> None:
        self.model, self.batches = model, batches
        self.running = 0  # the batch
        self.stack, self.blocks = find_blocks(model)
        self.index = 0
        self.saved: list[Any] = [None] * len(batches)  # in host memory: there may be many
        self.originals = self.saved.copy()  # the same through unquantized blocks, for reconstruction
        self.replayed: list[Any] = [None]

    def run(self, batch: int, inputs: list[Any] | None = None) -> Any:
        """The present block's output for one batch. After the last block, this runs the rest of the model."""
        stop_alone_if_requested()
        self.running, given = batch, (inputs or self.saved)[batch]
        self.replayed[0] = tree_map_only(Tensor, lambda tensor: tensor.to(device(), copy=True), given)
        outputs = []

        def stop(_module: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.append(output)
            raise _BlockDone

        last = self.blocks[self.index] if self.index < len(self.blocks) else self.model.get_output_embeddings()
        with last.register_forward_hook(stop), suppress(_BlockDone):
            self.model(input_ids=self.batches[batch].to(device()), use_cache=False)
        return outputs[0] if outputs else None

    def run_all(self) -> None:
        for batch in range(len(self.batches)):
            self.run(batch)

    def run_all_until(self, hook_points: list[Callable]) -> None:
        """Cuts each pass short once it has reached all of these, which are modules' methods that register a hook."""
        waiting: set[int] = set()

        def reach(point: int, *_: Any) -> None:
            waiting.discard(point)
            if not waiting:
                raise _BlockDone

        with ExitStack() as hooks:
            for point, register in enumerate(hook_points):
                hooks.enter_context(register(partial(reach, point)))
            for batch in range(len(self.batches)):
                waiting.update(range(len(hook_points)))
                self.run(batch)

    def advance_originals(self) -> None:
        """For a block that is not yet compressed. Its outputs are its own targets, and the next block's inputs."""
        for batch in range(len(self.batches)):
            self.originals[batch] = tree_map_only(Tensor, Tensor.cpu, self.run(batch, self.originals))

    def advance(self) -> None:
        """Save the block's outputs as the next one's inputs, and let go of its weights."""
        for batch in range(len(self.batches)):
            self.saved[batch] = tree_map_only(Tensor, Tensor.cpu, self.run(batch))
        block = self.blocks[self.index].to("meta")
        self.blocks[self.index] = _StandIn(block, self.replayed)
        self.index += 1


def materialize(tensors: dict[str, Tensor], read: Reader) -> None:
    """Give meta parameters their values. Each stays the same object, so tied ones stay tied."""
    for name, tensor in tensors.items():
        value = torch.empty_like(tensor, device=device()).copy_(read(name))
        torch.utils.swap_tensors(tensor, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value)

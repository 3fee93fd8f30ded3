"""Compute a model's forward pass one block at a time, with only that block's weights in memory.

The model's own forward method still drives every pass, so the masks, rotary embeddings and whatever else a block is
given are right for any architecture. Each block that is done is replaced by a stand-in, which returns the saved output
of the last finished block. An exception then ends the pass after the current block.

A block may also leave things for later blocks, such as its keys and values, in a dict or list that it is given. We call
those its side outputs, and they are saved and replayed with its output.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..model.architecture import find_blocks, find_head, first_tensor, unique_tensors
from ..quant.plan import Reader
from ..system.device import device
from ..system.ranks import stop_alone_if_requested
from ..system.shards import move_buffers


class _StopForward(Exception):
    pass


class BlockRunner:
    def __init__(self, model: Any, batches: list[Tensor]) -> None:
        self.model = model
        self.batches = batches  # token ids [documents, length]
        self.stack, self.blocks = find_blocks(model)
        self.head = find_head(model)
        self.index = 0  # of the current block
        self.batch_index = 0  # of the latest pass
        self.side_outputs: dict[Any, Any] = {}  # of the current block, in the latest pass
        # For each batch, the previous block's output and side outputs. They are in host memory, as there may be many.
        self.inputs: list[Any] = [None] * len(batches)
        self.original_inputs: list[Any] = [None] * len(batches)  # the same from the unquantized model, if asked for
        self._replayed: list[Any] = [None]  # holds what the stand-ins return in this pass

    def forward(self, batch_index: int, inputs: list[Any] | None = None, to_the_head: bool = False) -> Any:
        """Return the current block's output for one batch, or with `to_the_head` the head's input.

        After the last block, the head counts as the current block. `inputs` replaces `self.inputs`.
        """
        stop_alone_if_requested()
        self.batch_index = batch_index
        saved = (inputs or self.inputs)[batch_index]
        self._replayed[0] = tree_map_only(Tensor, lambda tensor: tensor.to(device(), copy=True), saved)
        outputs = []

        def stop(_module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None) -> None:
            containers = _containers(args, kwargs).items()
            self.side_outputs = {key: list(each) if isinstance(each, list) else dict(each) for key, each in containers}
            outputs.append(args[0] if to_the_head else output)
            raise _StopForward

        current = self.blocks[self.index] if self.index < len(self.blocks) else self.head
        register = self.head.register_forward_pre_hook if to_the_head else current.register_forward_hook
        with register(stop, with_kwargs=True), suppress(_StopForward):
            self.model(input_ids=self.batches[batch_index].to(device()), use_cache=False)
        return outputs[0] if outputs else None

    def forward_all(self, until: Sequence[Callable] = ()) -> None:
        """Pass every batch through the current block, for the sake of the caller's hooks.

        `until` holds methods that register a hook, such as `layer.register_forward_pre_hook`. A pass ends early once
        it has reached all of those points.
        """
        waiting: set[int] = set()

        def reach(point: int, *_: Any) -> None:
            waiting.discard(point)
            if not waiting:
                raise _StopForward

        with ExitStack() as hooks:
            for point, register in enumerate(until):
                hooks.enter_context(register(partial(reach, point)))
            for batch_index in range(len(self.batches)):
                waiting.update(range(len(until)))
                self.forward(batch_index)

    def record_calls(self, modules: Mapping[Any, nn.Module]) -> dict[Any, list[tuple[tuple, Tensor]]]:
        """Return the arguments and output of each call of these modules on the first batch, in calling order."""
        calls: dict[Any, list[tuple[tuple, Tensor]]] = {}

        def record(key: Any, _module: nn.Module, args: tuple, output: Any) -> None:
            calls.setdefault(key, []).append((args, first_tensor(output).clone()))

        with ExitStack() as hooks:
            for key, module in modules.items():
                hooks.enter_context(module.register_forward_hook(partial(record, key)))
            self.forward(0)
        return calls

    def advance_original(self) -> None:
        """Move `original_inputs` on through the current block, which must not be compressed yet."""
        for batch_index in range(len(self.batches)):
            self.original_inputs[batch_index] = self._outputs_on_host(batch_index, self.original_inputs)

    def advance(self) -> None:
        """Save the current block's outputs as the next one's inputs, free its weights, and move on."""
        for batch_index in range(len(self.batches)):
            self.inputs[batch_index] = self._outputs_on_host(batch_index, self.inputs)
        self.side_outputs = {}
        self.blocks[self.index] = _StandIn(self.blocks[self.index].to("meta"), self._replayed)
        self.index += 1

    def _outputs_on_host(self, batch_index: int, inputs: list[Any]) -> Any:
        output = self.forward(batch_index, inputs)
        return tree_map_only(Tensor, Tensor.cpu, (output, self.side_outputs))


class _StandIn(nn.Module):
    """Takes the place of a block that is done, and returns saved outputs."""

    def __init__(self, block: nn.Module, replayed: list[Any]) -> None:
        super().__init__()
        self.__dict__.update(block=block, replayed=replayed)  # so that the block is not registered as a child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output, side_outputs = self.replayed[0]
        for key, container in _containers(args, kwargs).items():
            if isinstance(container, list):
                container[:] = side_outputs.get(key, container)
            else:
                container.update(side_outputs.get(key, ()))
        return output

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["block"], name)  # models ask their blocks what kind they are


def _containers(args: tuple, kwargs: dict[str, Any]) -> dict[Any, Any]:
    """Return the dicts and lists among a block's arguments, by position or keyword."""
    return {key: each for key, each in (*enumerate(args), *kwargs.items()) if isinstance(each, MutableMapping | list)}


def materialize(tensors: dict[str, Tensor], read: Reader) -> None:
    """Give meta tensors memory and values. Each stays the same object, so tied ones stay tied."""
    for name, tensor in tensors.items():
        value = torch.empty_like(tensor, device=device()).copy_(read(name))
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        torch.utils.swap_tensors(tensor, value)


def load_outside_blocks(runner: BlockRunner, read: Reader) -> dict[str, Tensor]:
    """Load and return the tensors that are in no block, such as the embedding. They stay in memory throughout."""
    move_buffers(runner.model)
    tensors, _ = unique_tensors(runner.model)
    outside = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{runner.stack}.")}
    materialize(outside, read)
    return outside

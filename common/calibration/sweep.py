"""Run a model one block at a time, with only that block's weights in memory, and observe its layers' inputs.

The model's own forward pass still does the driving, so masks, rotary tables and whatever else a block is given are
right for any architecture. Earlier blocks are replaced by a stand-in that replays the last one's saved output, and
the pass is cut short after the block in hand. What a block leaves for later ones in a dict or list that it is given,
such as its keys and values, is saved and replayed with its output.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..model.architecture import find_blocks, find_head, first_tensor, unique_tensors
from ..model.projection import Projection
from ..quant.plan import Reader
from ..system.device import device
from ..system.ranks import stop_alone_if_requested, together

Group = dict[str, Projection]  # layers that share an input, and so a Hessian


class _BlockDone(Exception):
    pass


class _StandIn(nn.Module):
    def __init__(self, block: nn.Module, replayed: list[Any]) -> None:
        super().__init__()
        self.__dict__.update(block=block, replayed=replayed)  # not registered as a child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output, left = self.replayed[0]
        for key, container in _containers(args, kwargs).items():
            if isinstance(container, list):
                container[:] = left.get(key, container)
            else:
                container.update(left.get(key, ()))
        return output

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["block"], name)  # models ask their blocks what kind they are


def _containers(args: tuple, kwargs: dict[str, Any]) -> dict[Any, Any]:
    return {key: each for key, each in (*enumerate(args), *kwargs.items()) if isinstance(each, MutableMapping | list)}


class Sweep:
    def __init__(self, model: Any, batches: list[Tensor]) -> None:
        self.model, self.batches = model, batches
        self.running = 0  # the batch
        self.stack, self.blocks = find_blocks(model)
        self.index, self.head = 0, find_head(model)
        self.left: dict[Any, Any] = {}  # by the block in its containers, in the latest pass
        self.saved: list[Any] = [None] * len(batches)  # in host memory: there may be many
        self.originals = self.saved.copy()  # the same through unquantized blocks, for reconstruction
        self.replayed: list[Any] = [None]

    def run(self, batch: int, inputs: list[Any] | None = None, to_the_head: bool = False) -> Any:
        """The present block's output for one batch, or the head's input. After the last block, the head's output."""
        stop_alone_if_requested()
        self.running, given = batch, (inputs or self.saved)[batch]
        self.replayed[0] = tree_map_only(Tensor, lambda tensor: tensor.to(device(), copy=True), given)
        outputs = []

        def stop(_module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None) -> None:
            containers = _containers(args, kwargs).items()
            self.left = {key: list(each) if isinstance(each, list) else dict(each) for key, each in containers}
            outputs.append(args[0] if to_the_head else output)
            raise _BlockDone

        last = self.blocks[self.index] if self.index < len(self.blocks) else self.head
        register = self.head.register_forward_pre_hook if to_the_head else last.register_forward_hook
        with register(stop, with_kwargs=True), suppress(_BlockDone):
            self.model(input_ids=self.batches[batch].to(device()), use_cache=False)
        return outputs[0] if outputs else None

    def calls(self, modules: Mapping[Any, nn.Module]) -> dict[Any, list[tuple[tuple, Tensor]]]:
        """What each of these is given and gives on the first batch. Those that are called come in that order."""
        calls: dict[Any, list[tuple[tuple, Tensor]]] = {}

        def keep(key: Any, _module: nn.Module, given: tuple, output: Any) -> None:
            calls.setdefault(key, []).append((given, first_tensor(output).clone()))

        with ExitStack() as hooks:
            for key, module in modules.items():
                hooks.enter_context(module.register_forward_hook(partial(keep, key)))
            self.run(0)
        return calls

    def run_all(self, until: Sequence[Callable] = ()) -> None:
        """A pass is cut short once it has reached all of `until`, which are modules' methods that register a hook."""
        waiting: set[int] = set()

        def reach(point: int, *_: Any) -> None:
            waiting.discard(point)
            if not waiting:
                raise _BlockDone

        with ExitStack() as hooks:
            for point, register in enumerate(until):
                hooks.enter_context(register(partial(reach, point)))
            for batch in range(len(self.batches)):
                waiting.update(range(len(until)))
                self.run(batch)

    def advance_originals(self) -> None:
        """For a block that is not yet compressed. Its outputs are its own targets, and the next block's inputs."""
        for batch in range(len(self.batches)):
            self.originals[batch] = tree_map_only(Tensor, Tensor.cpu, (self.run(batch, self.originals), self.left))

    def advance(self) -> None:
        """Save the block's outputs as the next one's inputs, and let go of its weights."""
        for batch in range(len(self.batches)):
            self.saved[batch] = tree_map_only(Tensor, Tensor.cpu, (self.run(batch), self.left))
        block, self.left = self.blocks[self.index].to("meta"), {}
        self.blocks[self.index] = _StandIn(block, self.replayed)
        self.index += 1


def materialize(tensors: dict[str, Tensor], read: Reader) -> None:
    """Give meta parameters their values. Each stays the same object, so tied ones stay tied."""
    for name, tensor in tensors.items():
        value = torch.empty_like(tensor, device=device()).copy_(read(name))
        torch.utils.swap_tensors(tensor, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value)


def load_outside(sweep: Sweep, read: Reader) -> dict[str, Tensor]:
    """All that is not in a block, and so stays for the whole sweep."""
    for buffer in sweep.model.buffers():
        torch.utils.swap_tensors(buffer, buffer.to(device(), copy=True))
    tensors = {name: t for name, t in unique_tensors(sweep.model)[0].items() if not name.startswith(f"{sweep.stack}.")}
    materialize(tensors, read)
    return tensors


class InputStatistics:
    """Per expert, where a layer has experts.

    Sums are float64, so that their order, and with it the number of ranks, does not show in the float32 result.
    """

    def __init__(self, weight_shape: tuple[int, ...], with_hessian: bool) -> None:
        *experts, _, width = weight_shape

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(*experts, *shape, dtype=torch.float64, device=device())

        self.count, self.largest, self.magnitudes, self.squares = zeros(1), zeros(width), zeros(width), zeros(width)
        self.hessian = zeros(width, width) if with_hessian else None

    def add(self, x: Tensor, ends: Tensor | None = None) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        for expert, part in [(..., rows)] if ends is None else enumerate(rows.tensor_split(ends[:-1].tolist())):
            if len(part):
                magnitude = part.abs()
                self.count[expert] += len(part)
                self.largest[expert] = torch.maximum(self.largest[expert], magnitude.amax(0))
                self.magnitudes[expert] += magnitude.sum(0)
                self.squares[expert] += part.square().sum(0)
                if self.hessian is not None:
                    self.hessian[expert] += _gram(part, x.dtype)

    def combine_ranks(self) -> None:
        for name, total in vars(self).items():
            if total is not None:
                dist.all_reduce(total, dist.ReduceOp.MAX if name == "largest" else dist.ReduceOp.SUM)
                setattr(self, name, total.float())

    def importance(self) -> Tensor:
        """The Hessian's diagonal, relative to its mean. A dead input keeps a little, as damping would give it."""
        mean = self.squares.mean(-1, keepdim=True)
        return self.squares / mean.where(mean > 0, 1) + 0.01


def _gram(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """rows.T @ rows. Numbers that came from bfloat16 lose nothing in the faster kinds of float32 product."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium" if dtype == torch.bfloat16 else before)
    try:
        return rows.T @ rows
    finally:
        torch.set_float32_matmul_precision(before)


def group_by_input(sweep: Sweep, layers: dict[str, Projection]) -> list[list[str]]:
    """Layers that are handed the very same tensor, as q, k and v are, in the order of their calls."""
    inputs = {name: calls[-1][0][0] for name, calls in sweep.calls(layers).items()}
    groups: dict[int, list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault(id(inputs.get(name, layer)), []).append(name)
    turn = {name: index for index, name in enumerate(inputs)}
    return sorted(groups.values(), key=lambda names: turn.get(names[0], len(turn)))


def observe(
    sweep: Sweep, groups: list[Group], with_hessian: bool, attention: list[str], make_passes: Callable | None = None
) -> tuple[list[InputStatistics], Tensor]:
    """Each group's input, and the largest key and value [modules, 2] of these attention modules.

    The passes are those of `make_passes`, or else one through the block for each batch.
    """
    leaders = [next(iter(group.values())) for group in groups]
    statistics = [InputStatistics(layer.shape, with_hessian) for layer in leaders]
    largest = torch.zeros(len(attention), 2, device=device())

    def watch_input(seen: InputStatistics, _layer: nn.Module, given: tuple) -> None:
        if given[0].is_floating_point():  # an embedding is given ids
            seen.add(*given)

    def watch_kv(index: int, _module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        largest[index] = torch.maximum(largest[index], torch.stack([key.abs().max(), value.abs().max()]))
        return key, value

    with ExitStack() as hooks:
        for layer, seen in zip(leaders, statistics, strict=True):
            hooks.enter_context(layer.register_forward_pre_hook(partial(watch_input, seen)))
        for index, name in enumerate(attention):
            module: Any = sweep.model.get_submodule(name)
            hooks.callback(setattr, module, "quantize_kv", module.quantize_kv)
            module.quantize_kv = partial(watch_kv, index)
        if groups or attention or make_passes:
            together(make_passes or sweep.run_all)
    for seen in statistics:
        seen.combine_ranks()
    if attention:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    return statistics, largest

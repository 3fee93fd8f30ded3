"""Compile whole blocks, and the functions that touch every weight or logit, so that they give eager mode's codes.

Where the compiler fails, the call runs eagerly. At their next `agree_on_compiling`, all ranks stop compiling.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_leaves

from .device import device
from .errors import first_line
from .ranks import gather, sum_over_ranks, warn

# By default Inductor skips roundings between fused operations and divides approximately on GPUs. Both change codes.
_OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "compile_threads": 1,  # a pool of workers on every rank would cost more memory than these kernels save time
}
_VARYING_DIMENSIONS = {1: (0,), 4: (0, 2, 3)}  # of a block's other inputs: the documents' bounds, and a mask
_enabled = False
_failure: str | None = None
_blocks: list[nn.Module] = []


def set_compiling(wanted: bool) -> None:
    """Turn compilation on or off, and forget any failure."""
    global _enabled, _failure
    _enabled = wanted
    _failure = None


def is_compiling_on() -> bool:
    return _enabled


def agree_on_compiling() -> None:
    """Stop compiling on all ranks if the compiler has failed on any.

    Every rank must call this at the same point, and no backward pass may be pending.
    """
    if _enabled and sum_over_ranks(_failure is not None)[0]:
        first = next(filter(None, gather(_failure)))
        warn(f"torch.compile failed ({first}). Running eagerly: the same codes, more slowly.")
        set_compiling(False)


@cache
def _compile(function: Callable, dynamic: bool | None) -> Callable:
    torch._dynamo.config.recompile_limit = 64  # one kernel per format and width
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # a router's hook keeps its logits
    torch._functorch.config.force_non_lazy_backward_lowering = True  # or a failure would come out of backward()
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True  # or every start would compile
    warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")  # on purpose: a scale must be exact in both
    return torch.compile(function, dynamic=dynamic, options=_OPTIONS)


def _call(compiled: Callable, *arguments: Any, **keywords: Any) -> Any:
    """Call a compiled function. After a failure of the compiler, whatever is not yet compiled runs eagerly."""
    global _failure
    if _failure is None:
        try:
            return compiled(*arguments, **keywords)
        except TorchDynamoException as error:
            _failure = first_line(error)
    # Graphs that did compile stay in use, since a recomputed block must save the tensors that its first pass saved.
    with torch.compiler.set_stance("eager_on_recompile"):
        return compiled(*arguments, **keywords)


def run_fused(function: Callable, *arguments: Any) -> Any:
    """Call `function`, compiled if compilation is on. One kernel serves any size of its tensors' first dimension."""
    if torch.compiler.is_compiling() or not _enabled or len(arguments[0]) < 2 or arguments[0].device != device():
        return function(*arguments)
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.shape[:1] == arguments[0].shape[:1]:
            torch._dynamo.maybe_mark_dynamic(argument, 0)
    return _call(_compile(function, False), *arguments)


def _call_block(compiled: Callable, block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """Call a compiled block, with the numbers of sequences, tokens and documents marked as dynamic.

    Otherwise the first batch of another shape would compile again, in the middle of training.
    """
    tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
    for tensor in tensors:
        is_per_token = tensor.shape[:2] == tensors[0].shape[:2]
        for dimension in (0, 1) if is_per_token else _VARYING_DIMENSIONS.get(tensor.ndim, ()):
            torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return _call(compiled, block, *arguments, **keywords)


@contextmanager
def compiled_blocks(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Compile these blocks, and no others, for the duration of the context.

    Blocks that are alike share one graph, which quantizes an activation once however many layers read it. Hooks on
    the blocks, FSDP2's among them, stay outside the graph.
    """

    def choose(chosen: list[nn.Module]) -> None:
        for block in _blocks:
            del block.forward
        for block in chosen:
            block.forward = partial(_call_block, _compile(type(block).forward, None), block)
        _blocks[:] = chosen

    before = _blocks.copy()
    choose(list(blocks) if _enabled else [])
    try:
        yield
    finally:
        choose(before)

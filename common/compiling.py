"""torch.compile with eager's exact codes, for the functions that touch every weight or logit, and for blocks."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from .process import device, gather, warn

# By default Inductor skips roundings between fused operations and divides approximately on GPUs. Both change codes.
_OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "compile_threads": 1,  # a pool of workers on every rank would cost more memory than these kernels save time
}
_enabled = False


def set_compiling(wanted: bool) -> None:
    """Turn compilation on if it is wanted and works on every rank."""
    global _enabled
    failures = [failure for failure in gather(_compiler_failure()) if failure] if wanted else []
    if failures:
        warn(f"torch.compile does not work here ({failures[0]}). Running eagerly: the same codes, more slowly.")
    _enabled = wanted and not failures


def _compiler_failure() -> str | None:
    try:
        _compile(_double)(torch.ones(16, device=device()))
    except Exception as error:
        return str(error).strip().splitlines()[0]
    return None


def _double(x: torch.Tensor) -> torch.Tensor:
    return x + x


@cache
def _compile(function: Callable, dynamic: bool | None = False) -> Callable:
    torch._dynamo.config.recompile_limit = 64  # one kernel per format and width
    warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")  # on purpose: a scale must be exact in both
    return torch.compile(function, dynamic=dynamic, options=_OPTIONS)


def run_fused(function: Callable, *arguments: Any) -> Any:
    """Call a function of tensors that have rows. It is compiled once, for any number of rows."""
    if torch.compiler.is_compiling() or not _enabled or len(arguments[0]) < 2 or arguments[0].device != device():
        return function(*arguments)
    for argument in arguments:
        if isinstance(argument, torch.Tensor) and argument.shape[:1] == arguments[0].shape[:1]:
            torch._dynamo.maybe_mark_dynamic(argument, 0)
    return _compile(function)(*arguments)


@contextmanager
def compiled_blocks(blocks: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Alike blocks share one compiled graph, which quantizes an input once however many layers read it.

    Hooks on the blocks, FSDP2's among them, stay outside the graph.
    """
    chosen = list(blocks) if _enabled else []
    for block in chosen:
        block.forward = partial(_compile(type(block).forward, dynamic=None), block)
    try:
        yield
    finally:
        for block in chosen:
            del block.forward

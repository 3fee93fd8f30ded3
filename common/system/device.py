"""The device that this rank computes on, and all that differs between devices: memory, products and attention.

A CPU without bfloat16 instructions multiplies bfloat16 matrices 10 to 50 times more slowly than float32 ones. There the
factors are widened and the result is rounded, which is the arithmetic of the instructions that it lacks.
"""

import ctypes
import inspect
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from .errors import UserError

LOGITS_PER_CHUNK = {"cpu": 15 << 20, "accelerator": 256 << 20}
QUERIES_PER_PIECE = {"cpu": 64, "accelerator": 1024}
_LACKS_BF16 = not any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
# torch 2.11 lets query heads share keys without being asked.
_SHARES_KEYS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@cache
def _accelerator() -> str | None:
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and found.type != "mps" else None  # which has neither float64 nor collectives


def device() -> torch.device:
    return (
        torch.device(kind, torch.accelerator.current_device_index())
        if (kind := _accelerator())
        else torch.device("cpu")
    )


def kind_of(where: torch.device) -> str:
    return "cpu" if where.type == "cpu" else "accelerator"


def take_device() -> str:
    """Returns the back ends of a process group on it."""
    if not (kind := _accelerator()):
        reuse_freed_memory()
        return "gloo"
    torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    return f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"


def check_enough_devices() -> None:
    if _accelerator() and (have := torch.accelerator.device_count()) < (ranks := int(os.getenv("LOCAL_WORLD_SIZE", 1))):
        raise UserError(f"--nproc_per_node {ranks} is more than the {have} GPUs here. Lower it.")


@contextmanager
def deterministic() -> Iterator[None]:
    """Use only kernels that repeat bit for bit."""
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, so it stays
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def upload(values: Any) -> Tensor:
    """A plain copy would wait for all that the device has queued."""
    return torch.as_tensor(values).to(device(), non_blocking=True)


def peak_bytes() -> int:
    if _accelerator():
        return torch.get_device_module(device()).max_memory_allocated()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Not getrusage, which on Linux starts from the peak of the process that launched this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and a step then spends its time on page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, most_mappings = -1, -4
        mallopt(trim_threshold, 2**31 - 1)  # the most that it takes
        mallopt(most_mappings, 0)


def is_widened(tensor: Tensor) -> bool:
    return _LACKS_BF16 and tensor.is_cpu


def widened(tensor: Tensor) -> Tensor:
    """The same numbers, in the dtype to multiply them in."""
    return tensor.float() if is_widened(tensor) else tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
    """For a stack of experts, `x` is sorted by expert and `ends` says where each one's rows end."""
    if ends is None:
        return F.linear(widened(x), widened(weight), None if bias is None else widened(bias)).to(x.dtype)
    rows, columns = weight.shape[1:]
    if rows % 8 or columns % 8:  # the kernel wants every row aligned to 16 bytes
        x, weight = F.pad(x, (0, -columns % 8)), F.pad(weight, (0, -columns % 8, 0, -rows % 8))
    return _grouped_product(widened(x).contiguous(), widened(weight).contiguous().mT, ends)[:, :rows].to(x.dtype)


@torch.library.custom_op("nanoqat::grouped_product", mutates_args=())
def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """torch's own operator compiles only for bfloat16."""
    return F.grouped_mm(left, right, offs=ends)


def _grouped_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, ends), (of_x, of_weight, _), grad = ctx.saved_tensors, ctx.needs_input_grad, grad.contiguous()
    x_grad = _grouped_product(grad, weight.mT, ends) if of_x else None
    return x_grad, _grouped_product(grad.T, x, ends).mT if of_weight else None, None


@_grouped_product.register_fake
def _shape_of_grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(*ends.shape[: right.ndim == 2], left.shape[0], right.shape[-1])


_grouped_product.register_autograd(
    _grouped_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def widen_head(model: Any) -> None:
    """Of a transformers model, whose own forward does not go through `linear`."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and _LACKS_BF16 and not _accelerator() and model.config.dtype == torch.bfloat16:
        replacement = _WidenedHead(head.in_features, head.out_features, device="meta")
        replacement.weight, replacement.bias = head.weight, head.bias
        model.set_output_embeddings(replacement)


class _WidenedHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        is_few = x.shape[:-1].numel() < 16  # widening the weight would take longer than the product
        return super().forward(x) if is_few else linear(x, self.weight, self.bias)


def attend_by_kernel(query: Tensor, key: Tensor, value: Tensor, bounds: Any, scale: float, window: Any) -> Any:
    """Causal attention within documents, for tensors [tokens, heads, width]. None where the device has no kernel."""
    if query.shape[-1] != value.shape[-1]:
        return None
    if query.is_cpu and not window:
        return _attend_on_cpu(widened(query), widened(key), widened(value), bounds.on_host, scale)[0].to(query.dtype)
    if not (query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] in range(8, 257, 8)):
        return None
    sizes, reach = (bounds.on_device, bounds.on_device, bounds.longest, bounds.longest), window - 1 if window else -1
    return varlen_attn(query, key, value, *sizes, scale=scale, window_size=(reach, 0), **_SHARES_KEYS)


def _documents(bounds: Tensor, *tensors: Tensor) -> list[list[Tensor]]:
    """Each one's part of these, as views [1, heads, tokens, ...]."""
    return [[each[None, start:end].transpose(1, 2) for each in tensors] for start, end in pairwise(bounds.tolist())]


def _in_one_row(documents: list[tuple]) -> list[Tensor]:
    return [
        torch.cat([part[0].transpose(0, 1) for part in parts]).contiguous() for parts in zip(*documents, strict=True)
    ]


@torch.library.custom_op("nanoqat::attend_on_cpu", mutates_args=())
def _attend_on_cpu(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> list[Tensor]:
    """An operator, so that the compiler does not look at the loop. It also gives each softmax's logarithmic sum."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return _in_one_row([kernel(*each, 0.0, True, scale=scale) for each in _documents(bounds, query, key, value)])


@torch.library.custom_op("nanoqat::attend_on_cpu_backward", mutates_args=())
def _attend_on_cpu_backward(tensors: list[Tensor], bounds: Tensor, scale: float) -> list[Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return _in_one_row([kernel(*each, 0.0, True, scale=scale) for each in _documents(bounds, *tensors)])


def _keep_attention(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    *tensors, bounds, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output, bounds)


def _attention_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *tensors, bounds = ctx.saved_tensors
    return *_attend_on_cpu_backward([grads[0], *tensors], bounds, ctx.scale), None, None


_attend_on_cpu.register_autograd(_attention_gradients, setup_context=_keep_attention)
_attend_on_cpu.register_fake(lambda q, *_: [q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)])
_attend_on_cpu_backward.register_fake(lambda tensors, *_: [each.new_empty(each.shape) for each in tensors[1:4]])

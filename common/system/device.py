"""The device that this rank computes on, and all that is done otherwise on a CPU: its allocator and its products.

A CPU without bfloat16 instructions multiplies bfloat16 matrices 10 to 50 times more slowly than float32 ones. There the
factors are widened and the result is rounded, which is the arithmetic of the instructions that it lacks.
"""

import copy
import ctypes
import os
import resource
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

LOGITS_PER_CHUNK = {"cpu": 15 << 20, "cuda": 256 << 20}
_LACKS_BF16 = not any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
_WIDENED_SDPA = "nanoqat_widened_sdpa"


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def peak_bytes() -> int:
    if device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Not getrusage, which on Linux starts from the peak of the process that launched this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and a step then spends its time on page faults.

    Huge pages fault cheaply, though, and torch aligns its blocks from 2 MiB on to them, which riddles a heap with gaps.
    """
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    is_offered = setting.exists() and "[never]" not in setting.read_text()
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, (2 if is_offered and os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else 32) << 20)


def is_widened(tensor: Tensor) -> bool:
    return _LACKS_BF16 and tensor.is_cpu


def widened(tensor: Tensor) -> Tensor:
    """The same numbers, in the dtype to multiply them in."""
    return tensor.float() if is_widened(tensor) else tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(widened(x), widened(weight), None if bias is None else widened(bias)).to(x.dtype)


def widen_other_products(model: Any, attention_modules: list[Any]) -> None:
    """Those of a transformers model that do not go through `linear`: attention's, and the head's."""
    if not (_LACKS_BF16 and device().type == "cpu" and model.config.dtype == torch.bfloat16):
        return
    for attention in attention_modules:
        if model._supports_attention_backend and attention.config._attn_implementation == "sdpa":
            attention.config = copy.copy(attention.config)  # the model itself still builds the mask that sdpa wants
            attention.config._attn_implementation_internal = _WIDENED_SDPA
    if type(head := model.get_output_embeddings()) is nn.Linear:
        replacement = _WidenedHead(head.in_features, head.out_features, device="meta")
        replacement.weight, replacement.bias = head.weight, head.bias
        model.set_output_embeddings(replacement)


class _WidenedHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        is_few = x.shape[:-1].numel() < 16  # widening the weight would take longer than the product
        return super().forward(x) if is_few else linear(x, self.weight, self.bias)


def _widened_sdpa(attention: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    output, _ = sdpa_attention_forward(attention, query.float(), key.float(), value.float(), mask, **kwargs)
    return output.to(query.dtype), None


AttentionInterface.register(_WIDENED_SDPA, _widened_sdpa)

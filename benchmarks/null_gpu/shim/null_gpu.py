"""The Python side of the null GPU: answers to reads, rank 0 alone, files that take no disk, and the report.

A script may `import null_gpu` and call `null_gpu.mark("label")` for a line of its own in the report.
"""

import atexit
import ctypes
import hashlib
import io
import json
import linecache
import os
import re
import sys
import sysconfig
import threading
from collections import defaultdict
from functools import cache, wraps
from itertools import groupby
from pathlib import Path

import torch
from answers import RULES
from sparse_files import LARGEST_REAL_TENSOR, SparseWriter, digest_without_holes, sha256_of_little, write_sparse

COUNTED = ("launches", "syncs", "after_sync", "collectives", "megaflops")
_NOT_THE_CALLER = (*map(os.path.dirname, (torch.__file__, __file__)), os.environ["TORCHINDUCTOR_CACHE_DIR"], "<")
_IS_ALONE = int(os.environ["NULL_GPU_COUNT"]) > 1 and "TORCHELASTIC_RUN_ID" not in os.environ
_LIBRARIES = (*_NOT_THE_CALLER, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


class Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in (*COUNTED, "reads", "held", "peak")]


library = ctypes.CDLL("libcuda.so.1")
counters = Counters.in_dll(library, "null_gpu")
events, sync_sites, out_of_memory = [], defaultdict(lambda: {"syncs": 0}), []
_at_last_event, _pid = dict.fromkeys(COUNTED, 0), os.getpid()


def _callers(skipped=_NOT_THE_CALLER):
    """The innermost first. A backward pass has a thread of its own, so the main thread's frames follow."""
    # Not this function's own frame: that would be a reference cycle, and keep every caller's tensors.
    starts, main = [sys._getframe(1)], threading.main_thread().ident
    for frame in starts if threading.get_ident() == main else [*starts, sys._current_frames().get(main)]:
        while frame:
            if not frame.f_code.co_filename.startswith(skipped):
                yield frame
            frame = frame.f_back


@cache
def _site(file, line, function):
    """Where it is, and "function: source line"."""
    short = file.rpartition("site-packages/")[2].removeprefix(os.getcwd() + "/")
    return f"{short}:{line}", f"{function}: {linecache.getline(file, line or 0).strip()}"


def _site_of(frame):
    return _site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else ("torch", "")


@cache
def _rule_for(text):
    return next((answer for pattern, answer in RULES if re.search(pattern, text)), None)


def _filled(value, answer):
    if isinstance(value, list):
        return [_filled(each, answer) for each in value]
    return type(value)(isinstance(value, float) if answer is None else answer)


def _answering(read):
    """The real read comes first, so that it is counted. If nothing came from the device, its value stands."""

    @wraps(read)
    def answered(*arguments, **keywords):
        before, value = counters.reads, read(*arguments, **keywords)
        if counters.reads == before or not any(getattr(each, "is_cuda", False) for each in arguments):
            return value
        site = _site_of(frame := next(_callers(), None))
        rule = _rule_for(site[1])
        value = rule(frame.f_locals) if callable(rule) else _filled(value, rule)
        sync_sites[site]["answer"] = repr(value)[:60]
        return value

    return answered


@ctypes.CFUNCTYPE(None)
def _note_sync():
    sync_sites[_site_of(next(_callers(), None))]["syncs"] += 1


def _note_out_of_memory(_device, wanted, *_):
    stack = [" ".join(_site_of(frame)) for frame in _callers(_LIBRARIES)]
    out_of_memory.append({"wanted": wanted, "held": counters.held, "stack": stack[::-1]})


def _on_cuda_start():
    torch._C._cuda_attach_out_of_memory_observer(_note_out_of_memory)
    ctypes.c_void_p.in_dll(library, "null_gpu_on_sync").value = ctypes.cast(_note_sync, ctypes.c_void_p).value


def mark(label):
    """Notes what was counted since the last mark, and the allocator's peak so far."""
    if torch.cuda.is_initialized():
        now = {name: getattr(counters, name) for name in COUNTED}
        since = {name: now[name] - _at_last_event[name] for name in COUNTED}
        memory = {"allocated": torch.cuda.memory_allocated(), "peak": torch.cuda.max_memory_allocated()}
        events.append({"until": label, **since, **memory})
        _at_last_event.update(now)


def report():
    if os.getpid() != _pid or not torch.cuda.is_initialized() or not counters.peak:
        return
    ctypes.c_void_p.in_dll(library, "null_gpu_on_sync").value = None
    mark("exit")
    rank, peak = int(os.environ.get("RANK", 0)), max(event["peak"] for event in events)
    sites = [{"at": at, "code": code, **seen} for (at, code), seen in sync_sites.items()]
    sites.sort(key=lambda site: -site["syncs"])
    lines = [
        f"null-gpu, rank {rank} of {os.environ.get('WORLD_SIZE', 1)}: peak {peak / 1e9:.2f} GB allocated and "
        f"{counters.peak / 1e9:.2f} reserved, of {int(os.environ['NULL_GPU_BYTES']) / 1e9:g}; "
        f"{counters.launches:,} launches, {counters.syncs:,} syncs, {counters.collectives:,} collectives"
    ]
    if rank == 0:
        lines.append(
            f"  {'until':32}{'launches':>12}{'syncs':>8}{'after a sync':>14}{'TFLOP':>8}{'GB now':>8}{'peak':>8}"
        )
        row = "  {until:32.32}{launches:12,}{syncs:8,}{after_sync:14,}{2:8.1f}{0:8.2f}{1:8.2f}"
        for _, alike in groupby(events, key=lambda event: re.sub(r"\d", "", event["until"])):
            rows = [
                row.format(event["allocated"] / 1e9, event["peak"] / 1e9, event["megaflops"] / 1e6, **event)
                for event in alike
            ]
            lines += rows if len(rows) <= 4 else [*rows[:2], f"  ({len(rows) - 3} more)", rows[-1]]
        lines += [f"  {site['syncs']:,} syncs at {site['at']} {site['code']}"[:160] for site in sites[:4]]
    for failure in out_of_memory[-1:]:
        lines.append(f"  OUT OF MEMORY: {failure['wanted'] / 1e9:.2f} GB more than {failure['held'] / 1e9:.2f}, in")
        lines += [f"    {each}"[:160] for each in failure["stack"]]
    print("\n" + "\n".join(lines), file=sys.stderr, flush=True)
    if folder := os.environ.get("NULL_GPU_REPORT"):
        totals = {"peak_allocated": peak, "peak_reserved": counters.peak} | _at_last_event
        everything = totals | {"out_of_memory": out_of_memory, "events": events, "sync_sites": sites}
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"rank-{rank}.json").write_text(json.dumps(everything, indent=1))


def _be_rank_zero_alone():
    """NCCL's process group stays real. gloo's becomes torch's fake, in which the others send what rank 0 does."""
    import torch.distributed as dist
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the back end)

    c10d, size = dist.distributed_c10d, int(os.environ["WORLD_SIZE"])
    start, make_group = c10d.init_process_group, c10d._new_process_group_helper

    def start_alone(backend=None, **keywords):
        alone = {"init_method": None, "store": dist.HashStore(), "rank": 0, "world_size": size}
        return start(backend or "cpu:gloo,cuda:nccl", **keywords | alone)

    def make_without_gloo(group_size, group_rank, ranks, backend, *more, **keywords):
        return make_group(group_size, group_rank, ranks, backend.replace("gloo", "fake"), *more, **keywords)

    dist.init_process_group = c10d.init_process_group = start_alone
    c10d._new_process_group_helper = make_without_gloo


def _comparing_briefly(equal):
    """Weights on the host are all zeros. Reading every one would take minutes."""

    @wraps(equal)
    def brief(one, other):
        is_weight = all(type(each) is torch.Tensor and each.is_cpu and each.ndim > 1 for each in (one, other))
        return (
            equal(one[0], other[0])
            if is_weight and one.shape == other.shape and one.numel() > 1 << 20
            else equal(one, other)
        )

    return brief


def _joining_lazily(join):
    """Stacking a layer's experts on the host would copy gigabytes of zeros. New pages are zeros already."""

    @wraps(join)
    def lazy(tensors, *arguments, **keywords):
        if torch.compiler.is_compiling():
            return join(tensors, *arguments, **keywords)
        is_weight = all(type(each) is torch.Tensor and each.is_cpu and each.dtype == torch.bfloat16 for each in tensors)
        if not is_weight or sum(each.nbytes for each in tensors) < 64 << 20:
            return join(tensors, *arguments, **keywords)
        return torch.empty_like(join([each.to("meta") for each in tensors], *arguments, **keywords), device="cpu")

    return lazy


def patch_torch(_module):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    for name in ("item", "tolist", "equal", "allclose", "__bool__", "__float__", "__int__"):
        setattr(torch.Tensor, name, _answering(getattr(torch.Tensor, name)))
    torch.equal, torch.allclose = _answering(_comparing_briefly(torch.equal)), _answering(torch.allclose)
    torch.stack, torch.cat = _joining_lazily(torch.stack), _joining_lazily(torch.cat)
    hashlib.file_digest, hashlib.sha256 = digest_without_holes, sha256_of_little
    torch.backends.cudnn.enabled = False  # it plans on the device. Attention takes torch's flash kernels instead.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._lazy_call(_on_cuda_start)
    register_optimizer_step_post_hook(lambda optimizer, *_: mark(f"{type(optimizer).__name__}.step"))
    if _IS_ALONE:
        _be_rank_zero_alone()
    atexit.register(report)
    leave = os._exit
    os._exit = lambda status: (report(), leave(status))


def patch_safetensors(module):
    """Large tensors hold nothing worth a disk, so they are saved as holes."""

    def save_file(tensors, filename, metadata=None):
        names = {dtype: name for name, dtype in module._TYPES.items()}
        entries = {name: (names[each.dtype], each.shape, each.nbytes) for name, each in tensors.items()}
        small = {name: each for name, each in tensors.items() if 0 < each.nbytes <= LARGEST_REAL_TENSOR}
        contents = {name: each.detach().cpu().flatten().view(torch.uint8).numpy().data for name, each in small.items()}
        write_sparse(filename, entries, metadata, contents)
        mark(f"{Path(filename).parent.name}/{Path(filename).name.partition('.')[0]}")

    module.save_file = save_file


def patch_checkpoints(module):
    """These are holes too. Rank 0 alone writes its own shards, from which nothing can resume."""
    files, save = module.filesystem.FileSystem, module.save
    opened = files.create_stream
    files.create_stream = lambda self, path, mode: (
        SparseWriter(io.FileIO(path, "w")) if mode == "wb" else opened(self, path, mode)
    )
    if _IS_ALONE:
        module.default_planner._validate_global_plan = lambda *_: []
        module.save = lambda *arguments, **keywords: save(*arguments, **keywords | {"no_dist": True})

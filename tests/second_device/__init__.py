"""Gives a process an accelerator that computes on the CPU. torch cannot drop one again, so each test forks a run."""

import ctypes
import subprocess
import types
from pathlib import Path

import torch
import torch.distributed as dist

NAME = "second"


def build(folder):
    root, library = Path(torch.__file__).parent, folder / "backend.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_name("backend.cpp"), "-o", library]
    subprocess.run([*command, f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"], check=True)
    return library


def attach(library):
    """Returns the counter of the host's waits."""
    from torch.testing._internal.distributed.fake_pg import _create_fake_pg

    torch.utils.rename_privateuse1_backend(NAME)
    loaded = ctypes.CDLL(str(library))
    module = types.ModuleType(NAME)
    vars(module).update({name: getattr(torch.cpu, name) for name in torch.cpu.__all__})  # its streams and events
    vars(module).update(current_device=lambda: 0, is_initialized=lambda: True)
    vars(module).update(max_memory_allocated=lambda: ctypes.c_long.in_dll(loaded, "peak_bytes").value)
    vars(module).update(_is_in_bad_fork=lambda: False, manual_seed_all=lambda _: None)
    vars(module).update(get_rng_state=lambda *_: torch.get_rng_state(), set_rng_state=lambda *_: None)
    vars(module).update(get_device_properties=lambda _: types.SimpleNamespace(total_memory=80 * 10**9))
    vars(module).update(get_amp_supported_dtype=lambda: [torch.bfloat16])
    stream = type("Stream", (torch.cpu.Stream,), {"synchronize": lambda _: None})()
    vars(module).update(current_stream=lambda *_: stream)
    torch._register_device_module(NAME, module)
    dist.Backend.register_backend("alone", _create_fake_pg, extended_api=True, devices=[NAME])  # a single rank
    # GPUs also count integers.
    torch.library.impl("aten::histc", "PrivateUse1", lambda x, *rest: torch.histc(x.float(), *rest, out=x.float()))
    return ctypes.c_long.in_dll(loaded, "waits")

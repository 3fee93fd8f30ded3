#!/usr/bin/env python3
"""Run a command on H100s that compute nothing, and report each rank's memory, launches and syncs.

run VENV/bin/python qad.py ...                                  one GPU
run --gpus 8 VENV/bin/python qad.py ...                         rank 0 of 8, alone in one process
run --gpus 2 VENV/bin/torchrun --nproc_per_node 2 qad.py ...    every rank
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "null-gpu"
REPLACED = r"(__)?cuda[A-Z]\w*|cu[A-Z]\w*|(cublas|cusolver|cusparse|cufft|curand|nccl|nvml)[A-Z]\w*"
LEFT_REAL = r".*(Version|GetProperty|Error(String|Name)|StatusString)|ncclGetLastError"  # these need no device


def output(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def packages_of(program):
    """The folder with the torch of the Python that is `program` or lies beside it, or else of the one on the PATH."""
    if not (found := shutil.which(program)):
        sys.exit(f"null-gpu: {program} was not found.")
    beside = [found] if Path(found).name.startswith("python") else [Path(found).with_name("python")]
    python = next(filter(shutil.which, [*beside, "python", "python3"]))
    torch = output(
        python, "-c", "import importlib.util as u; print(getattr(u.find_spec('torch'), 'origin', ''))"
    ).strip()
    if not (Path(torch).parent / "lib/libtorch_cuda.so").exists():
        sys.exit(
            f"null-gpu: {python} lacks the CUDA build of torch. Install PyPI's in a venv, and run that one's python."
        )
    return Path(torch).parents[1]


def build(packages):
    """null_gpu.c, and a function that returns success for every other entry point that torch or Triton may ask for."""
    source, libraries = HERE / "null_gpu.c", sorted((packages / "torch/lib").glob("*.so"))
    stamp = str([(each, each.stat().st_size) for each in libraries]).encode()
    folder = CACHE / hashlib.sha256(source.read_bytes() + Path(__file__).read_bytes() + stamp).hexdigest()[:12]
    if folder.exists():
        return folder
    headers = next(packages.glob("nvidia/*/include/driver_types.h")).parent
    names = set(re.findall(r" U (\w+)", output("nm", "-D", "--undefined-only", *libraries)))
    names |= set(re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text()))
    names |= {"nvmlInit", *re.findall(r"\bnvml[A-Z]\w+", (packages / "torch/lib/libc10_cuda.so").read_text("latin-1"))}
    names = sorted(name for name in names if re.fullmatch(REPLACED, name) and not re.fullmatch(LEFT_REAL, name))
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
        (draft := Path(temporary, "draft")).mkdir()
        (draft / "rest.c").write_text(
            "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
        )
        includes = [f"-I{headers}", f"-I{packages}/triton/backends/nvidia/include"]  # only Triton's has crt/
        flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", draft / "libcuda.so.1"]
        output(os.environ.get("CC", "cc"), *includes, *flags, source, draft / "rest.c", "-ldl", "-lpthread", "-lm")
        for name in ("libcuda.so", "libnvidia-ml.so.1"):
            (draft / name).symlink_to("libcuda.so.1")
        if not folder.exists():
            draft.rename(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--memory_gb", type=float, default=80, help="that torch can take of each, in 10^9 bytes (80)")
    parser.add_argument("--report", metavar="FOLDER", help="also write everything that was counted, as rank-N.json")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    if not flags.command or flags.gpus < 1:
        parser.error("give a command, and at least one GPU")
    folder = build(packages_of(flags.command[0]))
    for name, first in dict(
        LD_PRELOAD=folder / "libcuda.so.1", LD_LIBRARY_PATH=folder, PYTHONPATH=HERE / "shim"
    ).items():
        os.environ[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    settings = {
        "NULL_GPU_COUNT": flags.gpus,
        "NULL_GPU_BYTES": int(flags.memory_gb * 1e9),
        "NULL_GPU_REPORT": os.path.abspath(flags.report) if flags.report else "",
        "TRITON_LIBCUDA_PATH": folder,
        "TRITON_CACHE_DIR": CACHE / "triton",  # apart, so that no real GPU gets what was tuned here
        "TORCHINDUCTOR_CACHE_DIR": CACHE / "inductor",
        "PYTORCH_KERNEL_CACHE_PATH": CACHE,
        "PYTHONPYCACHEPREFIX": CACHE / "bytecode",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if flags.gpus > 1:  # torchrun gives its workers their own
        on_a_node = min(flags.gpus, 8)  # the ranks that share the host's memory
        settings |= dict(
            RANK=0, LOCAL_RANK=0, WORLD_SIZE=flags.gpus, LOCAL_WORLD_SIZE=on_a_node, MASTER_ADDR="127.0.0.1"
        )
    os.environ |= {name: str(value) for name, value in settings.items()}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execvp(flags.command[0], flags.command)


if __name__ == "__main__":
    main()

"""Run the real scripts. Importing torch and transformers takes seconds, so most runs fork from a process that has."""

import contextlib
import itertools
import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])  # the fork server ignores sys.path
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["warm"])


# Below the ports that the kernel hands out by itself, and apart for each test process, so that none is taken meanwhile.
_first_port = 10000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10)
_ports = itertools.cycle(range(_first_port, _first_port + 1000))


def free_port():
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def too_few_gpus(ranks):
    """Ranks cannot share a GPU, so those runs take the CPU."""
    return {"CUDA_VISIBLE_DEVICES": ""} if ranks > torch.cuda.device_count() else {}


def _be_rank(script, arguments, environment, logs, folder):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


class Job:
    """One process for each rank, with the environment that torchrun would give it."""

    def __init__(self, script, *arguments, ranks=1, env=None, cwd=ROOT):
        self.logs = tempfile.TemporaryDirectory()
        self.ranks, port = [], free_port()
        for rank in range(ranks):
            group = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": ranks,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
            }
            environment = {**os.environ, **(group if ranks > 1 else {}), **(env or {})}
            environment |= too_few_gpus(ranks)
            environment = {name: str(value) for name, value in environment.items()}
            words = [str(argument) for argument in arguments]
            self.ranks.append(
                _context.Process(target=_be_rank, args=(str(ROOT / script), words, environment, self.logs.name, cwd))
            )
            self.ranks[-1].start()

    def output(self, name):
        path = Path(self.logs.name, name)
        return path.read_text() if path.exists() else ""

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.is_running() or condition(), self.output("stderr")
            assert time.monotonic() < deadline, self.output("stderr")
            time.sleep(0.005)

    def is_running(self):
        return any(process.is_alive() for process in self.ranks)

    def kill(self):
        for process in self.ranks:
            process.kill()
        return self.wait()

    def wait(self, seconds=400):
        deadline = time.monotonic() + seconds
        for process in self.ranks:
            process.join(max(deadline - time.monotonic(), 0))
        if self.is_running():
            raise AssertionError(f"It hangs:\n{self.kill().stderr}")
        result = subprocess.CompletedProcess([], 0, self.output("stdout"), self.output("stderr"))
        result.returncodes = [process.exitcode for process in self.ranks]
        result.returncode = max(result.returncodes, key=abs)
        return result


def run(script, *arguments, ranks=1, ok=True, **options):
    result = Job(script, *arguments, ranks=ranks, **options).wait()
    assert result.returncode == 0 or not ok, result.stdout + result.stderr
    return result


def torchrun_command(script, *arguments, ranks, options=()):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", ranks, "--master_port", free_port()]
    settings = [f"{name}={value}" for name, value in too_few_gpus(ranks).items()]
    return [str(word) for word in ("env", *settings, *launcher, *options, ROOT / script, *arguments)]


def torchrun(script, *arguments, ranks, ok=True):
    result = subprocess.run(
        torchrun_command(script, *arguments, ranks=ranks), capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0 or not ok, result.stdout + result.stderr
    return result


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def log(folder, key="loss"):
    """The lines of log.jsonl that have this key."""
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]

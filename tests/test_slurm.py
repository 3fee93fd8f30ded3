"""The shipped job scripts, on a real Slurm with two nodes that are both this machine."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from running import ROOT, free_port, log, too_few_gpus
from stages import QUICK, differing, stage


def wait_for(condition, seconds, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)


@pytest.fixture
def slurm():
    """A function that runs a command against the cluster."""
    if not os.environ.get("CI") and (os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged")))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmUser": "root",
            "AuthInfo": f"socket={home}/munge,cred_expire=5",  # a requeued job waits for its credential to expire
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "StateSaveLocation": home,
            "SlurmdSpoolDir": home / "%n",
            "SlurmctldPidFile": home / "controller.pid",
            "SlurmdPidFile": home / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "SlurmdParameters": "config_overrides",
            "ReturnToService": 2,
            "MpiDefault": "none",
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        for node in ("a", "b"):
            (home / node).mkdir()
            lines.append(f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=1")
        (home / "slurm.conf").write_text("\n".join([*lines, "PartitionName=both Nodes=a,b State=UP\n"]))
        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {**os.environ, "SLURM_CONF": str(home / "slurm.conf"), "PATH": path, "OMP_NUM_THREADS": "1"}
        environment |= too_few_gpus(2)

        def call(*command, cwd=None, **more):
            env = environment | {key: str(value) for key, value in more.items()}
            return subprocess.run(list(map(str, command)), env=env, cwd=cwd, text=True, stdout=subprocess.PIPE).stdout

        files = [
            f"--{option}={home}/{file}"
            for option, file in (
                ("key-file", "key"),
                ("socket", "munge"),
                ("pid-file", "munge.pid"),
                ("seed-file", "seed"),
            )
        ]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
        try:
            wait_for((home / "munge").exists, 20)
            for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "a"], ["slurmd", "-D", "-N", "b"]):
                daemons.append(subprocess.Popen(command, env=environment))
            wait_for(lambda: call("sinfo", "-h", "-t", "idle", "-o", "%D").strip() == "2", 90)
            yield call
            call("scancel", "--partition", "both")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(60)


def test_a_pipeline_that_is_requeued_in_mid_training_ends_on_the_same_weights(slurm, llama, text, tmp_path):
    flags = ("--max_steps", 30, "--per_device_train_batch_size", 1)
    settings = {"PARTITION": "both", "MODEL": llama, "RANKS_PER_NODE": 1}
    submitted = slurm(ROOT / "examples/slurm/pipeline.sh", "--dataset", text, *QUICK, *flags, cwd=tmp_path, **settings)
    jobs, out = dict(line.split() for line in submitted.splitlines()), tmp_path / "out/pipeline"

    def output():
        return "\n".join(path.read_text() for path in sorted(tmp_path.glob("slurm-*.out")))

    wait_for(
        lambda: (out / "distill/log.jsonl").exists() and "grad_norm" in (out / "distill/log.jsonl").read_text(),
        400,
        output,
    )
    slurm("scancel", "--batch", "--signal=USR1", jobs["distill"])  # what --signal sends before the time limit
    wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", jobs["distill"]), 200, output)
    assert not (out / "distill/nanoqat.json").exists() and not (out / "export").exists()
    wait_for(lambda: not slurm("squeue", "-h").strip(), 400, output)
    assert "Resuming from" in output() and (out / "export/model.safetensors").exists(), output()

    stage("calibrate", llama, text, tmp_path / "prune", "--sparsity", "2:4", ranks=2)
    stage(
        "qad",
        tmp_path / "prune",
        text,
        tmp_path / "distill",
        "--quant_cfg",
        "INT4_W",
        "--learning_rate",
        1e-4,
        *flags,
        ranks=2,
    )
    assert not differing(out / "distill", tmp_path / "distill")
    assert [line["step"] for line in log(out / "distill")] == list(range(1, 31))

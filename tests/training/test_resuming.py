import os
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest
import tiny
from running import ROOT, log, metrics, run, torchrun_command
from stages import arguments, assert_refused, differing, export, stage, start, tensors

# 5 steps to an epoch on two ranks, so the run crosses two boundaries.
FLAGS = ("--quant_cfg", "INT4_W_INT8_A", "--max_steps", 12, "--save_steps", 2, "--learning_rate", 1e-3)
FLAGS += ("--calib_size", 8, "--per_device_train_batch_size", 4)
KILLS = int(os.environ.get("NANOQAT_TEST_KILLS", 5))


def lines(folder):
    return [(line["step"], line.get("loss"), line.get("eval_loss")) for line in log(folder, "step")]


def has_logged(folder, step):
    return lambda: (folder / "log.jsonl").exists() and f'"step": {step},' in (folder / "log.jsonl").read_text()


@pytest.fixture(scope="module")
def dropping(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("dropping"), attention_dropout=0.2)


@pytest.fixture(scope="module")
def unstopped(dropping, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("unstopped")
    stage("qat", dropping, text, out, *FLAGS, ranks=2)
    return out


def unfinished_copy(finished, out, newest):
    """What a kill just after that checkpoint leaves, but for the calibrated start."""
    shutil.copytree(finished, out)
    (out / "nanoqat.json").unlink()
    for path in out.glob("checkpoint-*"):
        if int(path.name.partition("-")[2]) > newest:
            shutil.rmtree(path)
    return out


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_killed_run_ends_on_the_same_weights(seed, dropping, text, unstopped, tmp_path):
    out, rng = tmp_path / "out", random.Random(seed)
    moments = [
        lambda: any(out.glob("start/block-0000.*")),  # calibrating
        lambda: any(out.glob(".nanoqat-draft/checkpoint-*")) and any(out.glob("checkpoint-*")),
        has_logged(out, rng.randint(5, 9)),
        lambda: any(out.glob(".nanoqat-draft/[qw]*")) or has_logged(out, 12)(),  # the final save
        (out / "run.json").exists,
    ]
    job = start("qat", dropping, text, out, *FLAGS, ranks=2)
    job.wait_until(moments[seed % 5])
    time.sleep(rng.uniform(0, 0.02))
    assert job.kill().returncode == -signal.SIGKILL
    calibrated = (out / "start/plan.json").exists() and not (out / "nanoqat.json").exists()
    result = stage("qat", dropping, text, out, *FLAGS, ranks=2)
    assert ("Calibration is already done" in result.stdout) == calibrated
    assert not differing(out, unstopped) and lines(out) == lines(unstopped)
    assert metrics(out)["final"] == metrics(unstopped)["final"]
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-10", "checkpoint-12"]


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGTERM, "training"), (signal.SIGUSR1, "calibration")])
def test_a_signal_to_one_rank_stops_all_and_loses_nothing(number, moment, dropping, text, unstopped, tmp_path):
    out, marker = tmp_path / "out", tmp_path / "requeue"
    job = start("qat", dropping, text, out, *FLAGS, "--save_steps", 0, ranks=2, env={"NANOQAT_REQUEUE_FILE": marker})
    job.wait_until(has_logged(out, 3) if moment == "training" else (out / "run.json").exists)
    os.kill(job.ranks[1].pid, number)
    assert job.wait().returncodes == [75, 75] and marker.exists() and not (out / "nanoqat.json").exists()
    if moment == "training":
        assert [path.name for path in out.glob("checkpoint-*")] == [f"checkpoint-{log(out)[-1]['step']}"]
    else:
        assert not (out / "log.jsonl").exists()
    assert_refused(stage("qad", out, text, tmp_path / "next", ok=False), "unfinished")
    stage("qat", dropping, text, out, *FLAGS, ranks=2)
    assert not differing(out, unstopped) and lines(out) == lines(unstopped)


def test_a_save_that_takes_over_30_seconds_completes_after_sigterm(llama, text, tmp_path):
    """With the options that the job script gives torchrun. A stopped rank stands for a slow disk."""
    options = ["--signals-to-handle", "SIGTERM,SIGINT,SIGUSR1", "--shutdown-timeout", "3600"]
    assert " ".join(options) in (ROOT / "examples/slurm/stage.sbatch").read_text()
    out = tmp_path / "out"
    command = torchrun_command("qat.py", *arguments(llama, text, out, "--max_steps", 2000), ranks=2, options=options)
    launcher = subprocess.Popen(command)
    try:
        while not has_logged(out, 2)():
            assert launcher.poll() is None
            time.sleep(0.05)
        worker = psutil.Process(launcher.pid).children()[0]
        launcher.terminate()
        while not (any(out.glob(".nanoqat-draft/checkpoint-*")) or any(out.glob("checkpoint-*"))):
            assert launcher.poll() is None
        worker.suspend()
        time.sleep(32)
        assert not any(out.glob("checkpoint-*"))
        worker.resume()
        assert launcher.wait(60) != 0
    finally:
        launcher.kill()
    export(out / f"checkpoint-{log(out)[-1]['step']}", tmp_path / "export", "--format", "bf16")


def test_when_one_rank_dies_the_others_exit(llama, text, tmp_path):
    job = start("qat", llama, text, tmp_path / "out", "--max_steps", 2000, ranks=3)
    job.wait_until(has_logged(tmp_path / "out", 2))
    job.ranks[2].kill()
    assert_refused(job.wait(60), "another rank")


def test_a_second_job_on_the_directory_is_refused(llama, text, tmp_path):
    job = start("qat", llama, text, tmp_path / "out", "--max_steps", 100000, "--save_minutes", 0.001)
    job.wait_until(lambda: any((tmp_path / "out").glob("checkpoint-*")))  # by the clock
    try:
        assert_refused(stage("qat", llama, text, tmp_path / "out", "--max_steps", 100000, ok=False), "Another job")
        assert job.is_running()
    finally:
        job.kill()


def test_a_resume_on_other_ranks_has_the_same_rows_and_optimizer_state(llama, text, tmp_path):
    flags = ("--bf16", "false", "--max_steps", 8, "--save_steps", 4, "--learning_rate", 1e-3, "--do_eval", "false")
    stage("qat", llama, text, tmp_path / "two", *flags, "--per_device_train_batch_size", 3, ranks=2)
    for ranks, batch in ((3, 2), (1, 3)):  # the second keeps the flags, and takes the run's global batch
        out = unfinished_copy(tmp_path / "two", tmp_path / str(ranks), newest=4)
        stage("qat", llama, text, out, *flags, "--per_device_train_batch_size", batch, ranks=ranks)
        assert [line["loss"] for line in log(out)] == pytest.approx(
            [line["loss"] for line in log(tmp_path / "two")], rel=1e-5
        )


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(dropping, text, unstopped, tmp_path):
    out = unfinished_copy(unstopped, tmp_path / "out", newest=12)
    file = sorted((out / "checkpoint-12/state").glob("rank-*/*.safetensors"))[-1]
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)
    assert_refused(
        run("export.py", "--model_name_or_path", out / "checkpoint-12", "--output_dir", tmp_path / "x", ok=False), file
    )
    (out / "checkpoint-12/notes.txt").write_text("mine")
    result = stage("qat", dropping, text, out, *FLAGS, ranks=2)
    assert "checkpoint-12 is damaged" in result.stderr and "at step 10" in result.stdout
    assert (out / "checkpoint-12/notes.txt").read_text() == "mine"
    assert not differing(out, unstopped)


def test_a_disk_that_fills_during_a_save_loses_nothing(dropping, text, unstopped, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    size = sum(path.stat().st_size for path in (unstopped / "checkpoint-12").rglob("*"))
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={int(size * 1.7)}", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        result = stage("qat", dropping, text, disk / "out", *FLAGS, ranks=2, ok=False)
        assert "B free" in result.stderr
        assert_refused(result, "disk is full", "--save_total_limit")
        assert [path.name for path in (disk / "out").glob("checkpoint-*")] == ["checkpoint-2"]
        subprocess.run(["mount", "-o", f"remount,size={size * 10}", disk], check=True)
        assert "at step 2" in stage("qat", dropping, text, disk / "out", *FLAGS, ranks=2).stdout
        assert not differing(disk / "out", unstopped)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_finished_run_is_left_alone_and_other_flags_are_refused(dropping, text, unstopped, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in unstopped.rglob("*")}
    assert "already finished" in stage("qat", dropping, text, unstopped, *FLAGS).stdout
    assert_refused(stage("qat", dropping, text, unstopped, *FLAGS, "--seed", 7, ok=False), "--seed is 7 but was 42")
    assert before == {path: path.stat().st_mtime_ns for path in unstopped.rglob("*")}

    out = unfinished_copy(unstopped, tmp_path / "out", newest=10)
    assert_refused(
        stage("qat", dropping, text, out, *FLAGS, "--per_device_train_batch_size", 3, ok=False), "global batch is 8"
    )
    stage("qat", dropping, text, out, "--max_steps", 1, "--overwrite_output_dir")
    assert (
        metrics(out)["quantized"] == 0
        and not any(out.glob("checkpoint-*"))
        and not any(out.glob("quantization/*.safetensors"))
    )


def test_changed_data_is_noticed_on_resume(llama, text, tmp_path):
    data = shutil.copy(text, tmp_path / "data.jsonl")
    stage("qat", llama, data, tmp_path / "out", "--max_steps", 2, "--save_steps", 1)
    (tmp_path / "out/nanoqat.json").unlink()
    data.write_text(data.read_text().replace("cat", "dog"))
    assert_refused(stage("qat", llama, data, tmp_path / "out", "--max_steps", 2, ok=False), "--dataset", "changed")


def test_a_named_checkpoint_resumes_into_another_directory(dropping, text, unstopped, tmp_path):
    stage(
        "qat",
        dropping,
        text,
        tmp_path / "out",
        *FLAGS,
        "--resume_from_checkpoint",
        unstopped / "checkpoint-10",
        ranks=2,
    )
    assert not differing(tmp_path / "out", unstopped) and lines(tmp_path / "out") == lines(unstopped)


def test_a_checkpoint_is_a_stage_like_any_other(text, unstopped, tmp_path):
    of_stage, of_checkpoint = export(unstopped, tmp_path / "a"), export(unstopped / "checkpoint-12", tmp_path / "b")
    assert not differing(of_stage, of_checkpoint) and any("weight_packed" in name for name in tensors(of_stage))
    stage("qad", unstopped / "checkpoint-12", text, tmp_path / "next", "--do_train", "false", ranks=3)
    assert not differing(tmp_path / "next", unstopped)


@pytest.mark.parametrize("data", ["stream", "own text"])
def test_other_sources_resume_exactly(data, llama, text, tmp_path):
    flags = ("--max_steps", 14, "--save_steps", 5, "--learning_rate", 1e-3)
    source, flags = (text, (*flags, "--streaming")) if data == "stream" else (None, (*flags, "--train_size", 70))
    stage("qat", llama, source, tmp_path / "whole", *flags, ranks=2)
    out = unfinished_copy(tmp_path / "whole", tmp_path / "out", newest=5)
    assert "at step 5" in stage("qat", llama, source, out, *flags, ranks=2).stdout
    assert not differing(out, tmp_path / "whole")

"""The changed copies of qad.py in examples/."""

import difflib
import random
import shutil
import signal

import pytest
import tiny
from running import ROOT, Job, log, metrics, run
from stages import arguments, differing, stage

FLAGS = ("--quant_cfg", "INT3_W", "--calib_algorithm", "max", "--learning_rate", 1e-3)
OWN_FLAGS = {"on_policy": ("--max_new_tokens", 8)}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rng = random.Random(0)
    rows = [{"prompt": tiny.sentence(rng, rng.randint(2, 9)), "completion": tiny.sentence(rng, 9)} for _ in range(99)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("qad_*.py")), ids=lambda path: path.stem)
def test_it_is_a_short_diff_from_qad(example):
    ours, changed = (path.read_text().split('"""', 2)[2].splitlines() for path in (ROOT / "qad.py", example))
    marks = [line[0] for line in difflib.ndiff(ours, changed) if line[1:].strip()]
    assert 0 < marks.count("+") <= 8 and marks.count("-") <= 3


@pytest.mark.parametrize("name", ["muon", "on_policy", "soft_rounding", "symmetric_kl"])
def test_it_learns_in_another_folder_and_otherwise_than_qad(name, llama, chats, tmp_path):
    script = shutil.copy(ROOT / f"examples/qad_{name}.py", tmp_path)
    run(script, *arguments(llama, chats, "mine", *FLAGS, "--max_steps", 12, *OWN_FLAGS.get(name, ())), cwd=tmp_path)
    assert metrics(tmp_path / "mine")["final"]["kl"] < 0.9 * metrics(tmp_path / "mine")["start"]["kl"]
    stage("qad", llama, chats, tmp_path / "stock", *FLAGS, "--max_steps", 12, "--packing", name != "on_policy")
    mine, stock = ([line["loss"] for line in log(tmp_path / out)] for out in ("mine", "stock"))
    assert (mine[0] == stock[0]) == (name in ("muon", "soft_rounding"))
    assert mine[2] != stock[2]  # the first step of Adam goes by the signs of the gradient alone


@pytest.mark.parametrize("name", ["muon", "on_policy"])
def test_it_resumes_exactly_after_a_kill_on_two_ranks(name, llama, chats, tmp_path):
    script, flags = f"examples/qad_{name}.py", (*FLAGS, *OWN_FLAGS.get(name, ()), "--max_steps", 6, "--save_steps", 2)
    whole, killed = (
        arguments(llama, chats, tmp_path / out, *flags, "--do_eval", "false") for out in ("whole", "killed")
    )
    run(script, *whole, ranks=2)
    job = Job(script, *killed, ranks=2)
    job.wait_until((tmp_path / "killed/checkpoint-2").exists)
    assert job.kill().returncode == -signal.SIGKILL
    assert "Resuming" in run(script, *killed, ranks=2).stdout
    assert not differing(tmp_path / "whole", tmp_path / "killed")

"""A teacher computes each document once."""

import re

import pytest
import tiny
from running import log, run
from stages import arguments, copy_of, differing

FLAGS = ("--quant_cfg", "INT3_W", "--calib_algorithm", "max", "--bf16", "false")
UPDATE = "        optimizer.zero_grad()\n"
SAYING = (UPDATE, UPDATE + "        common.say(f'loaded: {teacher.is_loaded}')\n")
LIVE = ("teacher(batch, run.watched)", "teacher.loaded()(batch)")


def loaded_in_steps(result):
    return set(re.findall(r"loaded: (\w+)", result.stdout))


@pytest.mark.parametrize(("source", "family"), [("own", "llama"), ("epochs", "llama"), ("own", "lfm2")])
def test_the_teacher_is_freed_and_its_kept_outputs_are_its_own(source, family, text, tmp_path):
    layers = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    model = tiny.make_model(tmp_path / "model", family, **layers)
    data, more = (None, ("--train_size", 22)) if source == "own" else (text, ("--train_size", 9, "--max_steps", 4))
    kept = run(copy_of("qad.py", tmp_path, SAYING), *arguments(model, data, tmp_path / "kept", *FLAGS, *more), ranks=2)
    assert loaded_in_steps(kept) == {"False"} and not (tmp_path / "kept/kept").exists()
    run(copy_of("qad.py", tmp_path, LIVE), *arguments(model, data, tmp_path / "live", *FLAGS, *more), ranks=2)
    for one, other in zip(log(tmp_path / "kept"), log(tmp_path / "live"), strict=True):
        assert one["loss"] == pytest.approx(other["loss"], rel=1e-3)


def test_one_pass_over_the_users_data_keeps_nothing(llama, text, tmp_path):
    result = run(copy_of("qad.py", tmp_path, SAYING), *arguments(llama, text, tmp_path / "out", *FLAGS))
    assert loaded_in_steps(result) == {"True"}


def test_text_that_the_teacher_wrote_does_not_pass_through_it_again(llama, tmp_path):
    watch = """import sys
def note(frame, what, _):
    if what == "call" and frame.f_code.co_qualname == "LanguageModel.forward" and frame.f_locals["self"].is_frozen:
        print("teacher read", len(frame.f_locals["batch"].tokens))
sys.setprofile(note)
"""
    mine = copy_of("qad.py", tmp_path, ("\nimport common\n", "\nimport common\n" + watch))
    said = run(mine, *arguments(llama, None, tmp_path / "out", *FLAGS, "--train_size", 40, "--do_eval", "false")).stdout
    assert 0 < sum(map(int, re.findall(r"teacher read (\d+)", said))) < 40 * 64 / 4  # probes, and one checked row


def test_a_resume_has_the_same_outputs_without_the_cache(llama, tmp_path):
    flags = (*FLAGS[:4], "--train_size", 32, "--save_steps", 1)
    dying = "        if step.number == int(os.getenv('LAST_STEP', 0)):\n            os._exit(9)\n"
    mine = copy_of("qad.py", tmp_path, ("\nimport common\n", "\nimport os, common\n"), (UPDATE, UPDATE + dying))
    run(mine, *arguments(llama, None, tmp_path / "whole", *flags))
    run(mine, *arguments(llama, None, tmp_path / "killed", *flags), env={"LAST_STEP": 3}, ok=False)
    assert any((tmp_path / "killed/kept/teacher").iterdir())
    run(mine, *arguments(llama, None, tmp_path / "killed", *flags, "--cache_dir", tmp_path / "empty"))
    assert not differing(tmp_path / "whole", tmp_path / "killed")

"""Both promises: what a release stored opens and resumes, and what was written against it runs. See make.py."""

import json
import tarfile

import pytest
from make import HERE, PLACEHOLDER, RUNS
from running import ROOT, log, metrics, run
from stages import differing, export

import common


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(HERE / "version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace(PLACEHOLDER, str(tmp_path)))
    return tmp_path


def repeat(stored, name, scripts, out):
    """The command that made a stored run, with the scripts of this folder."""
    command = json.loads((stored / "commands.json").read_text())[name]
    flags = (*command["flags"], "--output_dir", out)
    return run(scripts / command["script"], *flags, ranks=command["ranks"], cwd=stored).stdout


def assert_ends_as_released(stored, name, out):
    """Other hardware rounds otherwise. That shows most in bfloat16, and where a new run chooses its codes and zeros."""
    is_close = "--bf16 false" in RUNS[name][2] and out.name == name
    released, tolerance = stored / "finished" / name, 1e-3 if is_close else 5e-2
    ours, theirs = ([line["loss"] for line in log(folder)] for folder in (out, released))
    assert ours == pytest.approx(theirs, rel=tolerance)
    then = metrics(released)["final"]
    assert {name: metrics(out)["final"][name] for name in then} == pytest.approx(then, rel=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_what_was_stored_exports_the_same_and_an_unfinished_run_goes_on(name, stored):
    trains = RUNS[name][0] != "calibrate"
    for source in (f"finished/{name}", f"unfinished/{name}/checkpoint-3")[: 1 + trains]:
        assert not differing(export(stored / source, stored / "again" / source), stored / "exports" / source)
    assert "already finished" in repeat(stored, name, ROOT, f"finished/{name}")
    assert ("at step 3 of 5" if trains else "already done") in repeat(stored, name, ROOT, f"unfinished/{name}")
    assert_ends_as_released(stored, name, stored / "unfinished" / name)


@pytest.mark.parametrize("name", ["calibrated", "labels", "distilled", "sparse"])
def test_the_released_scripts_run_on_todays_common(name, stored):
    repeat(stored, name, stored / "scripts", "new")
    if name == "distilled":  # a new run starts nearer its cells' centres, so other codes change
        (start, final), (start_then, final_then) = (
            [metrics(folder)[moment]["kl"] for moment in ("start", "final")]
            for folder in (stored / "new", stored / "finished" / name)
        )
        assert start == pytest.approx(start_then, rel=5e-2) and start != final < 1.5 * final_then
    else:
        assert_ends_as_released(stored, name, stored / "new")
    run(stored / "scripts/export.py", "--model_name_or_path", "new", "--output_dir", "new-export", cwd=stored)
    assert not differing(stored / "new-export", export(stored / "new", stored / "expected"))


def test_a_released_example_keeps_the_rate_that_its_help_promises_and_every_name_is_there(stored):
    flags = ("--model_name_or_path", "finished/packed", "--dataset", "text.jsonl", "--lora", "--max_steps", 1)
    run(stored / "scripts/qad_symmetric_kl.py", *flags, "--torch_compile", "false", "--output_dir", "new", cwd=stored)
    assert log(stored / "new")[0]["learning_rate"] == 3e-4
    names = """parse_flags flag UserError launch on_main say warn ModelFlags DataFlags QuantizationFlags RunFlags
        StageFlags DistillationFlags PruningFlags SparseTrainingFlags open_run recipe_stages Run calibrate load_model
        load_teacher train save open_served Batch LanguageModel Output label_loss distillation_loss forward_kl"""
    assert set(names.split()) <= set(common.__all__)

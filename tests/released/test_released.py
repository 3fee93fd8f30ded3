"""Both promises: what a release stored opens and resumes, and what was written against it runs. See make.py."""

import json
import os
import pickle
import tarfile
import zlib

import pytest
import torch
from make import HERE, PLACEHOLDER, RUNS
from running import ROOT, log, metrics, run
from safetensors.torch import load_file, save_file
from stages import assert_refused, differing, export

import common


@pytest.fixture(params=["eb1cc77", "9a7eb1b"])
def stored(request, tmp_path):
    with tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace(PLACEHOLDER, str(tmp_path)))
    return tmp_path


def repeat(stored, name, scripts, out, *more, ok=True):
    """The command that made a stored run, with the scripts of this folder."""
    command = json.loads((stored / "commands.json").read_text())[name]
    flags = (*command["flags"], "--output_dir", out, *more)
    return run(scripts / command["script"], *flags, ranks=command["ranks"], cwd=stored, ok=ok)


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
    files = lambda: {path: path.read_bytes() for path in stored.glob(f"*finished/{name}/**/*") if path.is_file()}  # noqa: E731
    before = files()
    for source in (f"finished/{name}", f"unfinished/{name}/checkpoint-3")[: 1 + trains]:
        assert not differing(export(stored / source, stored / "again" / source), stored / "exports" / source)
    assert "already finished" in repeat(stored, name, ROOT, f"finished/{name}").stdout
    assert files() == before
    assert ("at step 3 of 5" if trains else "already done") in repeat(stored, name, ROOT, f"unfinished/{name}").stdout
    assert_ends_as_released(stored, name, stored / "unfinished" / name)


@pytest.mark.parametrize("stored", ["9a7eb1b"], indirect=True)
@pytest.mark.parametrize("name", ["calibrated", "labels", "distilled", "sparse"])
def test_the_released_scripts_run_on_todays_common(name, stored):
    repeat(stored, name, stored / "scripts", "new", "--load_best_model_at_end", "false")
    assert_ends_as_released(stored, name, stored / "new")
    run(stored / "scripts/export.py", "--model_name_or_path", "new", "--output_dir", "new-export", cwd=stored)
    assert not differing(stored / "new-export", export(stored / "new", stored / "expected"))


def test_an_old_runs_files_are_replaced_and_a_users_are_not(stored):
    out, served = stored / "finished/adapter", stored / "exports/finished/packed"
    mine = [out / "model.gguf", out / "checkpoint-3/notes.txt", served / "model.gguf"]
    for path in mine:
        path.write_text("mine")
    export(stored / "finished/packed", served)  # the same export, so it needs no flag
    export(stored / "finished/labels", out, "--overwrite_output_dir")
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert {path.relative_to(out).as_posix() for path in out.glob("*/*")} == {"checkpoint-3/notes.txt"}


def test_other_rows_are_said_once_where_the_reader_has_changed_and_else_refused(stored):
    out = stored / "unfinished/distilled"
    has_old_reader = "reads_as_released" not in (out / "run.json").read_text()
    (stored / "text.jsonl").write_text((stored / "text.jsonl").read_text().replace("cat", "dog"))
    result = repeat(stored, "distilled", ROOT, out, ok=False)
    if not has_old_reader:
        return assert_refused(result, "--dataset", "have changed")
    assert result.stderr.count("goes on with today's rows") == 1 and "at step 3 of 5" in result.stdout
    (out / "nanoqat.json").unlink()
    assert "today's rows" not in repeat(stored, "distilled", ROOT, out).stderr


def test_a_run_that_stopped_while_calibrating_ends_the_same(stored):
    (stored / "unfinished/calibrated/start/plan.json").unlink()
    assert "calibration starts again" in repeat(stored, "calibrated", ROOT, "unfinished/calibrated").stdout
    assert_ends_as_released(stored, "calibrated", stored / "unfinished/calibrated")


def test_a_changed_input_is_still_noticed(stored):
    weights = load_file(stored / "model/model.safetensors")
    save_file({name: -tensor for name, tensor in weights.items()}, stored / "model/model.safetensors")
    assert_refused(repeat(stored, "sparse", ROOT, "unfinished/sparse", ok=False), "--model_name_or_path have changed")


@pytest.mark.parametrize("stored", ["9a7eb1b"], indirect=True)
@pytest.mark.parametrize("file", [".metadata", "rank-0.pt"])
def test_a_pickle_in_an_old_checkpoint_is_not_run(file, stored):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(stored / "ran"),)

    checkpoint = stored / "unfinished/sparse/checkpoint-3"
    path = checkpoint / "state" / file
    path.write_bytes(pickle.dumps(Marker())) if file == ".metadata" else torch.save(Marker(), path)
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    manifest["checksums"][f"state/{file}"] = zlib.crc32(path.read_bytes())
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))
    flags = ("--model_name_or_path", checkpoint, "--output_dir", stored / "out", "--dry_run")
    assert_refused(run("export.py", *flags, ok=False), file, "Nothing in it was run")
    assert not (stored / "ran").exists()


def test_every_released_name_is_there():
    names = """parse_flags flag UserError launch on_main say warn ModelFlags DataFlags QuantizationFlags RunFlags
        StageFlags DistillationFlags PruningFlags SparseTrainingFlags open_run recipe_stages Run calibrate load_model
        load_teacher train save open_served Batch LanguageModel Output label_loss distillation_loss forward_kl
        usual_export_format parameter_groups steps Step sample Document"""
    assert set(names.split()) <= set(common.__all__)

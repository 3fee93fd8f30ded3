"""A run knows what it was made from, and removes only what a run wrote."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
from running import ROOT, run
from stages import assert_refused, export, stage

ROUND = ("--quant_cfg", "INT8_W", "--calib_algorithm", "max", "--do_eval", "false")
AGAIN = (*ROUND, "--overwrite_output_dir")
ADAPTER = ("--lora", "--max_steps", 2, "--save_steps", 2, "--own_text_share", 0, "--do_eval", "false")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("other"), seed=1)


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"mine": 1}')
    return [folder / name for name in names]


def test_what_was_replaced_is_refused_wherever_it_is_relied_on(llama, other, text, tmp_path):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    stage("calibrate", llama, text, base, *ROUND)
    stage("qad", base, text, tuned, *ADAPTER)
    assert_refused(
        stage("qad", base, text, tmp_path / "x", "--original_model", other, ok=False), other, "weights differ"
    )
    stage("calibrate", other, text, base, *AGAIN)
    flags = ("--model_name_or_path", tuned / "checkpoint-2", "--output_dir", tmp_path / "export")
    assert_refused(run("export.py", *flags, ok=False), base, "not those that it was trained on")
    assert_refused(stage("qad", base, text, tuned, *ADAPTER, ok=False), "--model_name_or_path have changed")


def test_a_copy_is_the_same_and_a_changed_one_is_not(llama, other, text, tmp_path):
    teacher, rows = shutil.copytree(other, tmp_path / "teacher"), shutil.copy(text, tmp_path / "rows.jsonl")
    out, flags = tmp_path / "out", (*ROUND, "--max_steps", 2, "--save_steps", 1, "--own_text_share", 0)
    stage("qad", llama, text, out, *flags, "--teacher_model", other)
    copies = (shutil.copytree(llama, tmp_path / "model"), rows, out, *flags, "--teacher_model", teacher)
    assert "already finished" in stage("qad", *copies).stdout
    (out / "nanoqat.json").unlink()
    stage("qad", *copies)
    shutil.copy(llama / "model.safetensors", teacher)
    assert_refused(stage("qad", *copies, ok=False), "--teacher_model have changed")
    shutil.copy(other / "model.safetensors", teacher)
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[1:]))
    assert_refused(stage("qad", *copies, ok=False), "--dataset", "have changed")


def test_overwriting_removes_all_of_ours_and_nothing_else(llama, text, tmp_path):
    first, out = shutil.copytree(llama, tmp_path / "first"), tmp_path / "out"
    plant(first, "preprocessor_config.json")
    stage("qat", first, text, out, *ROUND, "--max_steps", 1, "--save_steps", 1)
    mine = plant(
        out,
        "checkpoint-notes.txt",
        "model_v1.safetensors",
        "quantization/photo.png",
        "film.partial",
        "checkpoint-1/notes",
    )
    stage("calibrate", llama, text, out, *AGAIN)
    assert all(path.exists() for path in mine)
    assert not (out / "preprocessor_config.json").exists()
    assert os.listdir(out / "checkpoint-1") == ["notes"]


@pytest.mark.parametrize(
    "name", ["README.md", "model.safetensors", "chat_template.json", "export.json", "masks/photo.png"]
)
def test_a_users_file_in_the_way_is_named_and_kept(name, llama, text, tmp_path):
    [path] = plant(tmp_path / "out", name)
    assert_refused(stage("calibrate", llama, text, tmp_path / "out", *AGAIN, ok=False), name.partition("/")[0])
    result = run("export.py", "--model_name_or_path", llama, "--output_dir", tmp_path / "out", ok=False)
    assert_refused(result, name.partition("/")[0])
    assert path.read_text() == '{"mine": 1}'


def test_a_link_is_not_written_through(llama, text, tmp_path):
    [mine], out = plant(tmp_path, "mine.txt"), export(llama, tmp_path / "export")
    (out / "README.md").unlink()
    (out / "README.md").symlink_to(mine)
    assert_refused(run("export.py", "--model_name_or_path", llama, "--output_dir", out, ok=False), "symbolic link")
    assert mine.read_text() == '{"mine": 1}'


def test_large_seeds_a_tilde_in_a_config_and_an_ascii_locale(llama, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "café 世界"}] * 8)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"dataset": "~/rows.jsonl", "output_dir": "~/out", "seed": 2**40}))
    ascii_only = {"HOME": str(tmp_path), "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    flags = ("calibrate.py", "--model_name_or_path", llama, "--config", config, *ROUND)
    for more in (("--dry_run",), ("--torch_compile", "false")):
        done = subprocess.run(
            [sys.executable, *map(str, (*flags, *more))], cwd=ROOT, env=os.environ | ascii_only, capture_output=True
        )
        assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out/run.json").read_text())["seed"] == 2**40
    assert_refused(run(*flags, "--seed", 2**70, ok=False), "--seed", "too large")

"""A run knows what it was made from, and removes only what a run wrote."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
from running import ROOT, run
from stages import arguments, assert_refused, copy_of, export, stage

from common.storage.identity import file_digests
from common.storage.output_folder import RECORD, OutputFolder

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
        stage("qad", base, text, tmp_path / "x", "--original_model", other, ok=False),
        other,
        "differs in model.safetensors",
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
    "name", ["README.md", "model.safetensors", "chat_template.json", "export.json", "masks/a.safetensors"]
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


def test_a_file_is_ours_only_if_we_wrote_these_very_bytes(llama, text, tmp_path):
    out = export(llama, tmp_path / "export", "--format", "bf16")
    [converted] = plant(out, "model.gguf")
    export(llama, out, "--format", "bf16")
    stage("calibrate", llama, text, out, *AGAIN)
    assert converted.read_text() == '{"mine": 1}' and not (out / "export.json").exists()
    (out / "README.md").write_text("My own card.")
    assert_refused(stage("calibrate", llama, text, out, *AGAIN, ok=False), "README.md", "not as nanoqat wrote it")


def test_a_file_that_comes_during_a_run_is_set_aside_and_a_record_cannot_reach_outside(tmp_path):
    output, [outside] = OutputFolder(tmp_path / "out"), plant(tmp_path, "outside.txt")
    output.write_text("log.jsonl", "")
    plant(output.path, "README.md")
    output.write_text("README.md", "ours")
    (output.path / "link").symlink_to(tmp_path)
    record = json.loads((output.path / RECORD).read_text())
    record["sha256"] |= dict.fromkeys(["../outside.txt", str(outside), "link/outside.txt"])
    (output.path / RECORD).write_text(json.dumps(record))
    output.remove("*")
    assert outside.exists() and sorted(os.listdir(output.path)) == ["README.md.~1~", "link"]


def edit(file, old, new):
    content = file.read_bytes()
    assert old in content
    file.write_bytes(content.replace(old, new, 1))


def test_every_byte_that_a_run_was_made_from_is_checked_whether_or_not_it_has_finished(llama, text, tmp_path):
    model, out = tiny.make_model(tmp_path / "model", intermediate_size=1024), tmp_path / "out"
    (rules := tmp_path / "rules.yaml").write_text(f"imports: {{all: {tmp_path}/all}}\nquant_cfg: [{{$import: all}}]")
    (tmp_path / "all.yaml").write_text("{quantizer_name: '*weight_quantizer', cfg: INT8}")
    (tmp_path / "rows.jsonl").write_text(text.read_text() + '{"text": "the last row"}\n')
    (tmp_path / "notes").write_text("one")
    script = copy_of(
        "qat.py", tmp_path, ("    teacher_model:", '    notes: str = common.flag("", "a file")\n    teacher_model:')
    )
    flags = ("--quant_cfg", rules, "--notes", tmp_path / "notes", "--max_steps", 1, "--save_steps", 1, "--streaming")
    command = (script, *arguments(model, tmp_path / "row*.jsonl", out, *flags, "--do_eval", "false"))
    run(*command)
    weights = (model / "model.safetensors").read_bytes()
    some = weights[len(weights) * 3 // 7 :][:8]
    edits = {
        "model.safetensors": (model / "model.safetensors", some, some[::-1]),
        "config.json": (model / "config.json", b"1e-06", b"1e-02"),
        "chat_template.jinja": (model / "chat_template.jinja", b"assistant", b"Assistant"),
        "--quant_cfg": (tmp_path / "all.yaml", b"INT8", b"INT4"),
        "--notes": (tmp_path / "notes", b"one", b"two"),
        "--dataset": (tmp_path / "rows.jsonl", b"the last row", b"the lost row"),
    }
    for _ in ("finished", "unfinished"):
        for named, (file, old, new) in edits.items():
            edit(file, old, new)
            assert_refused(run(*command, "--dry_run", ok=False), named, "have changed")
            edit(file, new, old)
        (out / "nanoqat.json").unlink(missing_ok=True)
    rules.unlink()  # a resume has its plan
    assert "at step 1 of 1" in run(*command).stdout


def test_a_finished_recipe_chain_checks_its_first_input(llama, other, text, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    recipe = {"a_stage": {"a_modifiers": {"WandaPruningModifier": {"sparsity": 0.5}}}}
    recipe |= {"b_stage": {"b_modifiers": {"QuantizationModifier": {"scheme": "W8A16"}}}}
    command = ("sparse_finetune", model, text, tmp_path / "out", "--recipe", json.dumps(recipe), "--do_eval", "false")
    stage(*command)
    assert not (tmp_path / "out/stages").exists() and "already finished" in stage(*command).stdout
    shutil.copy(other / "model.safetensors", model)
    assert_refused(stage(*command, ok=False), "--model_name_or_path have changed")


def test_a_large_file_is_hashed_once_until_it_changes_and_the_hubs_never(tmp_path, monkeypatch):
    reads, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: reads.append(file) or file_digest(file, name))
    for content in (bytes(17 << 20), b"1" + bytes((17 << 20) - 1)):
        (tmp_path / "weights").write_bytes(content)
        for _ in range(2):
            assert file_digests([tmp_path / "weights"], tmp_path) == [hashlib.sha256(content).hexdigest()]
    (tmp_path / "link").symlink_to("../../blobs/" + "a" * 64)
    assert file_digests([tmp_path / "link"], tmp_path) == ["a" * 64] and len(reads) == 2


def test_a_finished_run_says_that_its_script_has_changed(llama, text, tmp_path):
    script = copy_of("calibrate.py", tmp_path)
    flags = arguments(llama, text, tmp_path / "out", "--quant_cfg", "INT4_W", "--calib_algorithm", "max")
    run(script, *flags)
    assert "has changed" not in run(script, *flags).stderr
    script.write_text(script.read_text() + "\n")
    assert "mine.py has changed" in run(script, *flags).stderr

"""The comparison with the peers, and the check of a new machine. Of the peers, only the plain fine-tune is here."""

import json
import os
import subprocess
import sys

import pytest
from running import ROOT, metrics, run
from stages import export, stage

from benchmarks.peers import equally_long
from benchmarks.tables import tables


def test_the_scorer_agrees_with_the_stage_whose_export_it_scores(llama, text, scored, scored_rows, tmp_path):
    stage(
        "calibrate", llama, text, tmp_path / "out", "--quant_cfg", "INT3_W", "--eval_dataset", scored, "--bf16", "false"
    )
    (tmp_path / "rows.json").write_text(json.dumps([{"input_ids": row, "labels": row} for row in scored_rows]))
    said = run(
        "benchmarks/score.py", llama, tmp_path / "rows.json", export(tmp_path / "out", tmp_path / "export"), llama
    )
    exported, original = map(json.loads, said.stdout.splitlines())
    for key in ("loss", "kl"):
        assert exported[key] == pytest.approx(metrics(tmp_path / "out")["final"][key], rel=1e-4)
    assert original["kl"] == 0 and original["loss"] == pytest.approx(metrics(tmp_path / "out")["original"]["loss"])


def test_a_comparison_keeps_finished_runs_and_refuses_other_settings(llama, text, tmp_path):
    def compare(*more):
        flags = ("--folder", tmp_path, "--model", llama, "--dataset", text, "--eval_dataset", text, "--length", 64)
        flags += ("--vocabulary", 5000, "--timed_steps", 2)
        command = [sys.executable, ROOT / "benchmarks/compare.py", "--peers_python", sys.executable, *flags, *more]
        return subprocess.run([*map(str, command), "speed/qat-plain-eager"], capture_output=True, text=True)

    first = compare()
    assert first.returncode == 0 and "Running" in first.stdout and "| QAT | transformers" in first.stdout, first.stderr
    assert len(json.loads((tmp_path / "speed/qat-plain-eager/result.json").read_text())["each_step"]) == 2
    assert compare().stdout == (tmp_path / "tables.md").read_text() + "\n"
    assert json.loads((tmp_path / "padded-model/config.json").read_text())["vocab_size"] == 5000
    assert "--bits 3 differs" in compare("--bits", 3).stderr


def test_a_peers_setting_is_chosen_on_the_tuning_rows():
    runs = {1e-4: (0.2, 0.1), 3e-4: (0.1, 0.3)}
    results = {
        f"accuracy/modelopt-{rate}": {"kl": kl, "tuning_kl": tuning, "seconds": 5, "machine": "a CPU"}
        | {"job": {"method": "modelopt", "calibration": "max", "rate": rate}}
        for rate, (kl, tuning) in runs.items()
    }
    assert "| ModelOpt, calibration max, rate 0.0001 (best of 2) | 0.200 | 5 |\n\n" in tables(results)


def test_autorounds_rows_keep_their_beginnings_and_need_no_padding():
    assert equally_long([[1], [2, 3, 4], [5, 6]]) == [[1, 2, 3], [2, 3, 4], [5, 6, 1]]
    assert equally_long([[1, 2], [3, 4]]) == [[1, 2], [3, 4]]


def test_the_check_of_a_new_machine_passes_with_only_the_training_packages(tmp_path):
    """A module that is None in sys.modules cannot be imported, here or in the runs that the check starts."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(datasets=None, gguf=None, matplotlib=None)"
    )
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--untimed", "--log", tmp_path / "log.txt"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stdout + result.stderr + (tmp_path / "log.txt").read_text()[-5000:]
    assert "export as gguf: gguf is not installed" in result.stdout
    assert sum(line.startswith("ok") for line in result.stdout.splitlines()) == 19

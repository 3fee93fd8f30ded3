"""Another calibration algorithm is one function and one row of the table."""

import subprocess
import sys

import torch
from running import ROOT
from stages import keywords, tensors

import calibrate
from common.calibration.algorithms import ALGORITHMS, Algorithm

LAYER = "model.layers.1.self_attn.k_proj"


def halved_range(problem):
    """Clips every weight to half of its group's largest magnitude."""
    problem.choose_scales(importance=None)
    for layer in problem.layers.values():
        layer.scale.div_(2)


def test_a_new_algorithm_calibrates_and_combines_with_pruning(llama, text, tmp_path, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "halved", Algorithm(halved_range, reads_activations=False))
    for name in ("max", "halved"):
        flags = {"quant_cfg": "INT4_W", "calib_algorithm": name, "sparsity": "2:4", "do_eval": False}
        calibrate.main(**keywords(llama, text, tmp_path / name, **flags))
    usual, halved = tensors(tmp_path / "max"), tensors(tmp_path / "halved")
    torch.testing.assert_close(halved[f"{LAYER}.scale"], usual[f"{LAYER}.scale"] / 2, rtol=0, atol=0)
    assert (halved[f"{LAYER}.mask"].view(-1, 4).sum(-1) == 2).all()


def test_help_lists_the_table_without_importing_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "calibrate.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "{" + ",".join(ALGORITHMS) + "}" in result.stdout
    assert not any(line.endswith(" torch") for line in result.stderr.splitlines())

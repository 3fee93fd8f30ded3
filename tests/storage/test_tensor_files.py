"""Reading and writing folders of safetensors files."""

import resource

import psutil
import pytest
import tiny
import torch
from stages import keywords, stage

import calibrate
import export
from common.storage import tensor_files
from common.system.errors import UserError


def test_the_headers_that_are_parsed_do_not_grow_with_the_experts(text, tmp_path, monkeypatch):
    opened, safe_open = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda *given: opened.append(given) or safe_open(*given))
    counts = []
    for experts in (2, 16):
        model, out = (
            tiny.make_model(tmp_path / f"{experts}", "qwen3_moe", num_experts=experts),
            tmp_path / f"{experts}-out",
        )
        stage("calibrate", model, text, out, "--quant_cfg", "INT4_W", "--calib_algorithm", "max", "--do_eval", "false")
        opened.clear()
        export.main(model_name_or_path=out, output_dir=tmp_path / f"{experts}-export")
        packed = keywords(tmp_path / f"{experts}-export", text, tmp_path / f"{experts}-next", do_eval=False)
        calibrate.main(**packed, quant_cfg="INT8_W", calib_algorithm="max")
        counts.append(len(opened))
    assert 0 < counts[0] == counts[1]


def test_a_file_that_cannot_be_mapped_is_not_called_damaged(tmp_path):
    tensor_files.write_file(tmp_path / "model.safetensors", {"weight": torch.zeros(32 << 20)})
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (32 << 20), limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot be mapped into memory.*ulimit"):
            tensor_files.TensorFiles(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)

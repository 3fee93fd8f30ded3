"""Reading and writing folders of safetensors files."""

import tiny
from stages import stage

import export
from common.storage import tensor_files


def test_the_headers_that_an_export_parses_do_not_grow_with_the_experts(text, tmp_path, monkeypatch):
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
        counts.append(len(opened))
    assert 0 < counts[0] == counts[1]

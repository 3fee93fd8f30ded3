"""What a newcomer does: install, ask for help, follow the README, look at the report, and copy a script."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import tiny
from running import ROOT, free_port, metrics, run, too_few_gpus
from stages import arguments, stage

import common
from common.reports.picture import draw_report
from common.system.errors import EXTRAS

STAGES = ["calibrate", "qat", "qad", "sparse_finetune", "export", "compare"]


def call(*command, cwd, ok=True, **env):
    """With nothing of the checkout on the path, unless `env` puts it there."""
    env = {**os.environ, "PYTHONPATH": "", **too_few_gpus(2), **{name: str(value) for name, value in env.items()}}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 or not ok, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder into which the wheel is installed, and the wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "out", "build", "*.egg-info"))
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    call(*pip, "wheel", *offline, "./source", cwd=folder)
    call(*pip, "install", *offline, "--target", "info", wheel := next(folder.glob("*.whl")), cwd=folder)
    return folder / "info", wheel


def test_the_wheel_has_one_name_and_runs_the_main_job_on_two_ranks_anywhere(installed, llama, text, tmp_path):
    info, wheel = installed
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    sources = [*ROOT.glob("*.py"), *(ROOT / "common").rglob("*.py"), *(ROOT / "common").rglob("*.json")]
    assert sorted(names) == sorted(f"nanoqat/{path.relative_to(ROOT)}" for path in sources)

    (tmp_path / "common.py").write_text("raise SystemExit('the working directory has a module of this name too')")
    ranks = (sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port())
    job = ("qat", *arguments(llama, text, "out", "--quant_cfg", "INT4_W_INT8_A", "--max_steps", 3))
    said = call(*ranks, "-m", "nanoqat", *job, cwd=tmp_path, PYTHONPATH=info).stdout
    next_command = shlex.split(said.partition("Next:\n")[2].splitlines()[0])
    assert next_command[:2] == ["nanoqat", "export"]
    call(info / "bin/nanoqat", *next_command[1:], cwd=tmp_path, PYTHONPATH=info)
    assert (tmp_path / "out-export/config.json").exists()

    assert (tmp_path / "out/report.png").read_bytes().startswith(b"\x89PNG")
    assert "](report.png)" in (tmp_path / "out/README.md").read_text()

    refused = call(info / "bin/nanoqat", "qta", cwd=tmp_path, ok=False, PYTHONPATH=info)
    assert refused.returncode and "'qta'" in refused.stderr and "sparse_finetune" in refused.stderr
    shutil.copy(ROOT / "examples/qad_symmetric_kl.py", tmp_path / "mine.py")
    assert "reverse KL" in call(info / "bin/nanoqat", "mine.py", "-h", cwd=tmp_path, PYTHONPATH=info).stdout


@pytest.mark.parametrize("script", STAGES)
def test_help_does_not_wait_for_torch(script, tmp_path):
    result = call(sys.executable, "-X", "importtime", ROOT / f"{script}.py", "--help", cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "common.flags.groups" in imported and not imported & {"torch", "transformers", "numpy"}
    assert "\nModel:\n" in result.stdout and "(default: true)" in result.stdout


def test_every_public_name_exists_and_no_module_hides_one():
    assert all(callable(getattr(common, name)) for name in common.__all__)
    assert not {path.stem for path in (ROOT / "common").iterdir()} & set(common.__all__)


def test_messages_name_the_extras_that_there_are():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(EXTRAS.values()) == {(extra, needed) for extra in declared for needed in declared[extra]}


def test_the_readmes_commands_run(llama, task, tmp_path):
    """As they stand, but on 2 ranks and a tiny model, which is put where the default model's name points."""
    lines = (ROOT / "README.md").read_text().splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if re.match(r"    (torchrun|python) ", line)]
    assert len(commands) >= 3
    shutil.copytree(llama, tmp_path / common.ModelFlags.model_name_or_path)
    tiny.write_jsonl(tmp_path / "my_text.jsonl", [{"text": "the cat sat on the mat. " * 9 + str(n)} for n in range(60)])
    for file in task:
        (tmp_path / file.name).write_text("".join(file.read_text().splitlines(True)[:8]))
    for command in commands:
        script = next(index for index, word in enumerate(command) if word.endswith(".py"))
        eager = ("--torch_compile", "false") * (command[script] != "export.py")
        run(*command[script:], *eager, ranks=2 if command[0] == "torchrun" else 1, cwd=tmp_path)
    assert (tmp_path / "out/export/config.json").exists() and metrics(tmp_path / "out/qad")["steps"]


def test_the_flag_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs/write_flags.py"))["page"]() == (ROOT / "docs/flags.md").read_text()


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else []
            anchors = [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not heading or heading in anchors, f"{page.name}: {file}#{heading}"


def test_layer_errors_show_the_coarse_layers_and_pass_down_the_chain(llama, text, tmp_path):
    rules = [
        {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": 8, "axis": 0}},
        {"quantizer_name": "*layers.1.mlp.up_proj.weight_quantizer", "cfg": {"num_bits": 2, "axis": 0}},
    ]
    result = stage("calibrate", llama, text, tmp_path / "start", "--quant_cfg", json.dumps({"quant_cfg": rules}))
    assert "pip install 'matplotlib" in result.stdout and "](" not in (tmp_path / "start/README.md").read_text()
    stage("qat", tmp_path / "start", text, tmp_path / "out", "--max_steps", 1)
    for folder in ("start", "out"):
        layers = json.loads((tmp_path / folder / "quantization/layers.json").read_text())
        errors = {name: layer["output_error"] for name, layer in layers.items() if layer["format"]}
        assert errors.pop("model.layers.1.mlp.up_proj") > 0.2 and len(errors) == 13
        assert all(0 < error < 0.02 for error in errors.values())


@pytest.mark.parametrize("evaluated", [False, True])
def test_the_picture_is_drawn_from_whatever_there_is(evaluated, tmp_path):
    figures = {"original": {"loss": 1.0}, "start": {"loss": float("inf"), "kl": 0.1}} if evaluated else {}
    lines = [{"step": 0, "eval_loss": None, "eval_kl": 0.1}, {"step": 1, "loss": None}] * evaluated
    draw_report(tmp_path / "report.png", lines, figures, {"lm_head": 0.1, "h.0.mlp": 0.0} if evaluated else {})
    assert (tmp_path / "report.png").stat().st_size > 5000

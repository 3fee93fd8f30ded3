"""The commands of docs/tutorial.md as they stand, on a tiny model that lies where they look for the real one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import engines
import tiny
from running import ROOT, metrics

from common.flags.groups import ModelFlags

PAGE = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def test_the_tutorials_commands_lead_to_an_answer_from_llama_cpp(tmp_path):
    engines.program("llama-completion")
    for name in ("qat.py", "compare.py", "export.py", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    tiny.make_model(tmp_path / ModelFlags.model_name_or_path, max_position_embeddings=2048)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    printed = []
    for commands in blocks("sh"):
        done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, commands + done.stdout + done.stderr
        printed.append(done.stdout)
    assert printed[-1].strip()

    # The figures and the tokens are those of another model. The words around them are the same.
    words = set(re.findall("[a-z]{2,}", "".join(printed)))
    for shown in blocks("text"):
        assert set(re.findall("[a-z]{2,}", shown.replace("<|im_end|>", ""))) <= words, shown
    figures = metrics(tmp_path / "out/orders")
    assert figures["final"]["loss"] < figures["original"]["loss"]

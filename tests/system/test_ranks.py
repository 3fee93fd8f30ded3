"""How a job of several ranks ends. These need torchrun, since a forked rank leaves without Python's shutdown."""

import re

import pytest
from running import ROOT, torchrun
from stages import arguments

SCRIPT = """
import atexit, os, sys
from pathlib import Path

sys.path.insert(0, {root!r})
import common, qad

def count_groups():
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    os.write(1, f"gloo groups: {{names.count('gloo_tcp_loop')}}\\n".encode())

atexit.register(count_groups)  # registered first, so it runs last
{call}
"""


@pytest.mark.parametrize("call", ["common.launch(qad.main)", "qad.main()"])
def test_no_thread_of_the_last_exchange_is_left_to_abort_the_shutdown(call, llama, text, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(SCRIPT.format(root=str(ROOT), call=call))
    flags = ("--quant_cfg", "INT4_W", "--max_steps", 2, "--save_steps", 1)
    result = torchrun(script, *arguments(llama, text, tmp_path / "out", *flags), ranks=2)
    # torch's caches keep the mesh's group, whose last exchange is over before the stage is saved.
    assert re.findall(r"gloo groups: (\d+)", result.stdout) == ["1", "1"]

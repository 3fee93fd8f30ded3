"""How a job of several ranks ends. These need torchrun, since a forked rank leaves without Python's shutdown."""

import re

import pytest
from running import torchrun
from stages import arguments, copy_of

COUNT_AT_EXIT = """
import atexit, os
from pathlib import Path

def count_groups():
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    os.write(1, f"gloo groups: {names.count('gloo_tcp_loop')}\\n".encode())

atexit.register(count_groups)  # registered first, so it runs last
"""


@pytest.mark.parametrize("call", ["common.launch(main)", "main()"])
def test_no_thread_of_the_last_exchange_is_left_to_abort_the_shutdown(call, llama, text, tmp_path):
    counting = ("\nimport common\n", "\nimport common\n" + COUNT_AT_EXIT)
    script = copy_of("qad.py", tmp_path, counting, ("common.launch(main)", call))
    flags = ("--quant_cfg", "INT4_W", "--max_steps", 2, "--save_steps", 1)
    result = torchrun(script, *arguments(llama, text, tmp_path / "out", *flags), ranks=2)
    # torch's caches keep the mesh's group, whose last exchange is over before the stage is saved.
    assert re.findall(r"gloo groups: (\d+)", result.stdout) == ["1", "1"]

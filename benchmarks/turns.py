"""Let several training runs take one step each in turn. A shared machine's speed drifts, and so it does for all."""

import contextlib
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

END_OF_A_STEP = re.compile(r"(step \d+: )?loss ")


def _next_step(process, log):
    for line in process.stdout:
        log.write(line)
        if END_OF_A_STEP.match(line):
            process.send_signal(signal.SIGSTOP)
            return True
    return False


def take_turns(commands, logs, steps):
    """The seconds of each command's later steps, or None if it failed. The first steps compile, all at once."""
    with contextlib.ExitStack() as opened:
        files = [opened.enter_context(log.open("a", buffering=1)) for log in logs]
        runs = []
        for command, file, log in zip(commands, files, logs, strict=True):
            words = list(map(str, command))
            process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=file, text=True, cwd=log.parent)
            opened.enter_context(process)
            opened.callback(process.kill)
            runs.append((process, file, []))
        with ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(lambda run: _next_step(*run[:2]), runs))
        for _ in range(steps - 1):
            for process, file, seconds in runs:
                began = time.monotonic()
                process.send_signal(signal.SIGCONT)
                if _next_step(process, file):
                    seconds.append(time.monotonic() - began)
        for process, file, _ in runs:
            process.send_signal(signal.SIGCONT)
            file.write(process.stdout.read())
        return [None if process.wait() else seconds for process, _, seconds in runs]

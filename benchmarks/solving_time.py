"""calibrate.py, which also prints how long each rank computed on scales and codes. compare.py calls this.

On a CPU that is processor time, so ranks may share cores.
"""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import common  # isort: skip

import torch

import calibrate
from common.calibration import distributing
from common.system.device import device
from common.system.ranks import gather

compress_layers, seconds = distributing.compress_layers, []


def now():
    if device().type == "cpu":
        return time.thread_time()
    torch.accelerator.synchronize()
    return time.monotonic()


def timed(*arguments):
    began = now()
    compress_layers(*arguments)
    seconds.append(now() - began)


def main():
    distributing.compress_layers = timed
    calibrate.main()
    common.say(f"Seconds of solving: {gather(sum(seconds))}")


if __name__ == "__main__":
    common.launch(main)

"""Time and peak memory of distillation, for a small model of random weights and with each size ten times as large.

    python benchmarks/training_scaling.py out/training_scaling

Each run is a process of its own. Nothing is compiled, since that fixed cost would flatter the ratios.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from training_memory import make_model

sys.path.insert(0, str(Path(__file__).parents[1]))

import common
import qad

SMALL = {"blocks": 2, "calib_size": 16, "max_steps": 10}
FLAGS = "--quant_cfg INT4_W --calib_algorithm reconstruct --model_max_length 512 --per_device_train_batch_size 2"


def timed_stage():
    """qad.py, with a clock around calibration and around training."""
    flags = common.parse_flags(qad.Flags)
    run = common.open_run(flags, towards="original")
    began = time.monotonic()
    common.calibrate(run)
    calibration = time.monotonic() - began
    student, teacher = common.load_model(run), common.load_teacher(run)

    def loss(batch):
        target = teacher(batch)
        return common.distillation_loss(student(batch), target, batch, flags)

    began = time.monotonic()
    common.train(run, student, loss, teacher)
    run.metrics["seconds"] = [calibration, time.monotonic() - began]
    common.save(run, student)


def measure(folder, blocks, **sizes):
    paths = {"model_name_or_path": make_model(folder / f"{blocks}-blocks", 256, blocks), "output_dir": folder / "out"}
    settings = sizes | paths | {"dataset": folder / "rows.jsonl", "own_text_share": 0}
    settings |= {"do_eval": False, "torch_compile": False}
    command = [sys.executable, __file__, *FLAGS.split(), *(f"--{name}={value}" for name, value in settings.items())]
    subprocess.run([*command, "--overwrite_output_dir"], check=True, stdout=subprocess.DEVNULL)
    metrics = json.loads((folder / "out" / "metrics.json").read_text())
    return [*metrics["seconds"], metrics["peak_memory_gb"]]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = np.random.RandomState(0).randint(4096, size=(200, 512)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    print("| Blocks | Calibration rows | Steps | Calibration, s | Training, s | Peak GB |\n|---|---|---|---|---|---|")
    for sizes in (SMALL, *(SMALL | {name: 10 * size} for name, size in SMALL.items())):
        cells = [*sizes.values(), *(f"{figure:.2f}" for figure in measure(folder, **sizes))]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    if "--output_dir" in " ".join(sys.argv):
        common.launch(timed_stage)
    elif len(sys.argv) == 2 and not sys.argv[1].startswith("-"):
        main(Path(sys.argv[1]))
    else:
        sys.exit(__doc__)

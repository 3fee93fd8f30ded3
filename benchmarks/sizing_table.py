"""Print the memory table of docs/clusters.md: what --dry_run expects, beside the peak on the mock GPU.

    python benchmarks/sizing_table.py CUDA_VENV/bin/python out/sizing
    python benchmarks/sizing_table.py CUDA_VENV/bin/python out/sizing 8b 70b

The models are zeros at full size (null_gpu/README.md). A finished cell is not measured again.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from common.system.sizes import parse_size  # noqa: E402

MOCK = ROOT / "benchmarks/null_gpu"
GPUS = {"1b": 1, "8b": 8, "30b": 16, "70b": 64}
COMMANDS = ["calibrate.py", "qat.py", "qad.py", "qad.py --lora", "qad.py --lora --compress"]
FLAGS = "--quant_cfg INT4_W --own_text_share 0 --eval_answers 0"
# Calibration's peak is in the first column, so the other runs take the quickest algorithm.
TO_TRAIN = "--calib_algorithm max --max_steps 2 --per_device_train_batch_size 4"


def measure(python: str, folder: Path, model: str, gpus: int, command: str) -> dict[str, float]:
    """Return the estimate and the peak, in bytes."""
    result = folder / f"{model}-{gpus}-{re.sub(r'[^a-zA-Z0-9]+', '-', command)}.json"
    if result.exists():
        return json.loads(result.read_text())
    if not (folder / model).exists():
        subprocess.run([sys.executable, MOCK / "make_model.py", model, folder / model, "--rows", "1024"], check=True)
    script, *own_flags = command.split()
    words = [ROOT / script, *FLAGS.split(), "--model_name_or_path", folder / model, "--output_dir", folder / "out"]
    words += ["--dataset", folder / model / "data/rows.jsonl", "--eval_size", str(4 * gpus)]
    words += ["--calib_size", str(8 * gpus)] if script == "calibrate.py" else TO_TRAIN.split()
    words += own_flags

    shutil.rmtree(folder / "out", ignore_errors=True)
    said = subprocess.check_output([sys.executable, *words, "--dry_run", "--num_gpus", str(gpus)], text=True)
    on_the_mock = [sys.executable, MOCK / "run.py", "--gpus", str(gpus), "--report", folder, python]
    with result.with_suffix(".log").open("w") as log:
        subprocess.run([*on_the_mock, *words], check=True, stdout=log, stderr=log)
    sizes = {"estimate": parse_size(re.search(r"tensors: about ([\d.]+ .B)", said)[1])}
    sizes["peak"] = json.loads((folder / "rank-0.json").read_text())["peak_allocated"]
    result.write_text(json.dumps(sizes))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="one that has the CUDA build of torch")
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(GPUS))
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | GPUs | " + " | ".join(f"`{command}`" for command in COMMANDS) + " |")
    print("|---" * (len(COMMANDS) + 2) + "|")
    for model in flags.models:
        cells = [measure(flags.python, flags.folder, model, GPUS[model], command) for command in COMMANDS]
        texts = [f"{cell['estimate'] / 1e9:.1f} ({cell['peak'] / 1e9:.1f})" for cell in cells]
        print(f"| {model.upper()} | {GPUS[model]} | {' | '.join(texts)} |", flush=True)


if __name__ == "__main__":
    main()

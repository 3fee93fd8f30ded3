"""Teach one model a task in four ways, in equal steps on the same rows, and let compare.py score the results.

    python benchmarks/task_table.py --peers_python peers/bin/python --dataset train.jsonl --eval_dataset test.jsonl

The ways are qat.py; a fine-tune and then calibrate.py; that fine-tune and then llm-compressor's GPTQ; and torchao's
QAT. Every finished model is kept in --folder, so the same command goes on where it stopped.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=os.path.abspath, default="out/task")
    parser.add_argument("--peers_python", type=os.path.abspath, required=True, help="with requirements-peers.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dataset", type=os.path.abspath, required=True)
    parser.add_argument("--eval_dataset", type=os.path.abspath, required=True)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 2], help="(default: 4 2)")
    for name, default in {"group_size": 64, "steps": 200, "eval_size": 750}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    return parser.parse_args()


def script(name, *models, **flags):
    return [sys.executable, ROOT / f"{name}.py", *models, *(f"--{flag}={value}" for flag, value in flags.items())]


def make(flags, name, *commands):
    """Run the commands in --folder, unless they have finished before. Their seconds go to a file."""
    seconds = Path(flags.folder, f"{name}.seconds")
    if not seconds.exists():
        print(f"Making {name}", flush=True)
        began = time.monotonic()
        with seconds.with_suffix(".log").open("w") as log:
            for command in commands:
                subprocess.run(list(map(str, command)), stdout=log, stderr=log, check=True, cwd=flags.folder)
        seconds.write_text(f"{time.monotonic() - began:.0f}\n")
    return name


def write_tokens(flags, run):
    """Write the rows of each step of the fine-tune, and those that calibration draws, for the peers."""
    from transformers import AutoTokenizer

    from common.data.batches import TrainingSequences, calibration_samples
    from common.data.selection import DataSettings, prepare_data

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    data = prepare_data(
        DataSettings(dataset=[flags.dataset], eval_dataset=[flags.eval_dataset]), tokenizer, len(tokenizer)
    )
    order = TrainingSequences(data, run["seed"], run["packed_length"], run["global_batch_size"])(0)
    steps = [[row for sequence in next(order)[1] for row in sequence] for _ in range(flags.steps)]
    tokens = {
        "calibration": [row.tolist() for row in calibration_samples(data.train, run["calib_size"], run["seed"])],
        "steps": [[{"input_ids": row.ids.tolist(), "labels": row.labels.tolist()} for row in step] for step in steps],
    }
    Path(flags.folder, "tokens.json").write_text(json.dumps(tokens))


def main():
    flags = parse()
    os.makedirs(flags.folder, exist_ok=True)
    data = {"dataset": flags.dataset, "eval_dataset": flags.eval_dataset, "do_eval": False}
    training = data | {"model_name_or_path": flags.model, "max_steps": flags.steps}
    models = [make(flags, "fine-tune", script("qat", **training, output_dir="fine-tune"))]
    run = json.loads(Path(flags.folder, "fine-tune", "run.json").read_text())
    write_tokens(flags, run)

    def ours(name, script_name, **settings):
        exporting = script("export", model_name_or_path=f"stages/{name}", output_dir=name)
        return make(flags, name, script(script_name, **settings, output_dir=f"stages/{name}"), exporting)

    def peer(method, bits, model):
        name = f"{method}-int{bits}"
        job = {"method": method, "model": model, "bits": bits, "group_size": flags.group_size, "steps": flags.steps}
        job |= {"rate": run["learning_rate"], "warmup_steps": run["warmup_steps"], "tokens": "tokens.json"}
        job |= {"output": name, "save": True, "int8_inputs": False, "distil": False, "compile": False}
        return make(flags, name, [flags.peers_python, ROOT / "benchmarks/peers.py", json.dumps(job)])

    for bits in flags.bits:
        scheme = {"quant_cfg": f"INT{bits}_W", "group_size": flags.group_size}
        models.append(ours(f"qat-int{bits}", "qat", **training, **scheme))
        if bits >= 4:  # below that, this is the default
            models.append(ours(f"qat-int{bits}-no-delay", "qat", **training, **scheme, quantize_after=0))
        models.append(ours(f"calibrate-int{bits}", "calibrate", model_name_or_path="fine-tune", **data, **scheme))
        models.append(peer("gptq", bits, "fine-tune"))
        models.append(peer("torchao", bits, flags.model))
    scoring = {"dataset": flags.eval_dataset, "eval_size": flags.eval_size, "output_dir": "comparison"}
    make(flags, "comparison", script("compare", *models, **scoring))
    print(Path(flags.folder, "comparison.log").read_text())


if __name__ == "__main__":
    main()

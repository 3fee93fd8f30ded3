"""Run nanoqat and its peers in turn on the same tokens, and write the tables of docs/results.md.

    python benchmarks/compare.py --peers_python peers/bin/python --dataset valid.txt --eval_dataset test.txt
    python benchmarks/compare.py ... 'speed/*' accuracy/autoround    # only these runs

Every finished run is kept in --folder, so the same command goes on where it stopped. The speed/ runs of one
kind are in memory together, and take their steps in turn.
"""

import argparse
import json
import os
import platform
import random
import shutil
import statistics
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent / "tests")]

from tables import SWEEPS, best_run, swept_setting, tables  # noqa: E402
from turns import take_turns  # noqa: E402

TUNING_ROWS = 8  # the evaluation rows after the scored ones choose among learning rates
WARM_UP_STEPS = 2  # these compile, and allocate the optimizer's state
EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256, "num_hidden_layers": 4}
EXPERTS |= {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 64, "initializer_range": 0.02}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", default=["*"], help="patterns of the runs to make (default: all)")
    parser.add_argument("--folder", type=Path, default=Path("out/peers"))
    parser.add_argument("--peers_python", required=True, help="in an environment with requirements-peers.txt")
    parser.add_argument("--rates_from", type=Path, help="an earlier --folder, whose best settings replace the sweep")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--vocabulary", type=int, help="pad the model's vocabulary to this size, for the speed/ runs")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--eval_dataset", required=True)
    sizes = {"bits": 4, "group_size": 64, "length": 512, "batch_size": 2, "calib_size": 128, "eval_size": 32}
    for name, default in (sizes | {"steps": 64, "timed_steps": 10, "autoround_steps": 200}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    return parser.parse_args()


def all_runs(flags):
    """Each run's name, and what it does."""
    runs = {}
    timed = {"steps": WARM_UP_STEPS + flags.timed_steps, "int8_inputs": True, "calibration": "max", "save": False}
    peers = {"qat": ("plain", "modelopt", "torchao"), "distillation": ("modelopt", "torchao"), "experts": ("plain",)}
    for kind in peers:
        runs[f"speed/{kind}-nanoqat"] = timed | {"method": "nanoqat", "distil": kind == "distillation"}
        for peer in peers[kind]:
            for mode in ("eager", "compiled"):
                how = {"method": peer, "distil": kind == "distillation", "compile": mode == "compiled", "rate": 1e-5}
                runs[f"speed/{kind}-{peer}-{mode}"] = timed | how
    for ranks in (1, 4):
        runs[f"solving/{ranks}-ranks"] = {"method": "solving", "ranks": ranks, "save": False}

    scored = {"steps": flags.steps, "int8_inputs": False, "distil": True, "compile": False, "save": True}
    for method in ("nanoqat_calibrate", "nanoqat", "autoround", "autoround_best", "gptq"):
        runs[f"accuracy/{method}"] = scored | {"method": method, "calibration": None}
    for method, settings in SWEEPS.items():
        if flags.rates_from:
            best = best_run(read_results(flags.rates_from), method)
            if not best:
                sys.exit(f"--rates_from {flags.rates_from} has no accuracy/{method} run. Finish those first.")
            settings = [swept_setting(best)]
        for setting in settings:
            name = "-".join(map(str, [method, *setting.values()]))
            runs[f"accuracy/{name}"] = scored | {"method": method, "compile": method == "torchao"} | setting
    return runs


def write_tokens(flags):
    """The very rows that nanoqat's scripts choose, for the peers and the scorer."""
    from transformers import AutoTokenizer

    from common.data.batches import TrainingSequences, calibration_samples
    from common.data.selection import DataSettings, prepare_data

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    ours = DataSettings(dataset=[flags.dataset], eval_dataset=[flags.eval_dataset], model_max_length=flags.length)
    data = prepare_data(ours, tokenizer, len(tokenizer))
    if len(data.eval) < flags.eval_size + TUNING_ROWS:
        sys.exit(f"{flags.eval_dataset} has {len(data.eval)} rows. Lower --eval_size to {TUNING_ROWS} fewer than that.")

    def as_json(documents):
        return [{"input_ids": document.ids.tolist(), "labels": document.labels.tolist()} for document in documents]

    steps = TrainingSequences(data, ours.seed, flags.length, flags.batch_size)(0)
    count = max(flags.steps, WARM_UP_STEPS + flags.timed_steps)
    files = {
        "scored": as_json(data.eval[index] for index in range(flags.eval_size)),
        "tuning": as_json(data.eval[flags.eval_size + index] for index in range(TUNING_ROWS)),
        "tokens": {
            "calibration": [row.tolist() for row in calibration_samples(data.train, flags.calib_size, ours.seed)],
            "steps": [as_json(document for row in next(steps)[1] for document in row) for _ in range(count)],
        },
    }
    for name, content in files.items():
        (flags.folder / f"{name}.json").write_text(json.dumps(content))


def with_vocabulary(flags):
    """A copy of the model whose logits are as large as those of a model with that many tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = flags.folder / "padded-model"
    if not folder.exists():
        model, draft = AutoModelForCausalLM.from_pretrained(flags.model), folder.with_suffix(".partial")
        if flags.vocabulary < (size := len(model.get_input_embeddings().weight)):
            sys.exit(f"--vocabulary {flags.vocabulary} is below the model's {size}. Give a larger one.")
        model.resize_token_embeddings(flags.vocabulary, mean_resizing=False)
        model.save_pretrained(draft)
        AutoTokenizer.from_pretrained(flags.model).save_pretrained(draft)
        draft.rename(folder)
    return str(folder)


def with_experts(flags):
    """The same flags for a Qwen3-MoE of random weights, on random tokens. Its head is too small to count."""
    import tiny

    folder, rng = flags.folder / "experts", random.Random(0)
    tiny.make_model(folder / "model", "qwen3_moe", max_position_embeddings=flags.length, **EXPERTS)
    rows = [{"input_ids": rng.choices(range(3, 300), k=flags.length)} for _ in range(64)]
    data = str(tiny.write_jsonl(folder / "rows.jsonl", rows))
    changed = {"folder": folder, "model": str(folder / "model"), "dataset": data, "eval_dataset": data, "eval_size": 1}
    write_tokens(flags := argparse.Namespace(**vars(flags) | changed))
    return flags


def call(command, log):
    with log.open("a") as file:
        # Some peers leave files in the working directory, so paths are absolute and that is the run's own folder.
        subprocess.run([str(word) for word in command], stdout=file, stderr=file, check=True, cwd=log.parent)


def nanoqat_command(flags, job, output):
    scheme = f"INT{flags.bits}_W{'_INT8_A' if job['int8_inputs'] else ''}"
    settings = {
        **{"model_name_or_path": flags.model, "dataset": flags.dataset, "eval_dataset": flags.eval_dataset},
        **{"quant_cfg": scheme, "group_size": flags.group_size, "calib_size": flags.calib_size},
        **{"model_max_length": flags.length, "do_eval": False, "output_dir": output / "stage"},
        # A timed run stands for a long one, which compiles its blocks. A scored one has nothing but defaults.
        **({} if job["save"] else {"calib_algorithm": job["calibration"], "torch_compile": True}),
        **({} if job["save"] else {"own_text_share": 0}),  # the same tokens as the peers
    }
    script = HERE.parent / "calibrate.py"
    if job["method"] == "nanoqat":
        script = HERE.parent / ("qad.py" if job["distil"] else "qat.py")
        settings |= {"max_steps": job["steps"], "per_device_train_batch_size": flags.batch_size, "logging_steps": 1}
    return [sys.executable, script, *(f"--{name}={value}" for name, value in settings.items())]


def peer_command(flags, job, output):
    shared = {name: getattr(flags, name) for name in ("model", "bits", "group_size", "batch_size", "autoround_steps")}
    files = {"tokens": str(flags.folder / "tokens.json"), "output": str(output / "model")}
    (output / "model").mkdir()
    return [flags.peers_python, HERE / "peers.py", json.dumps(job | shared | files)]


def solving_command(flags, job, output):
    asked = job | {"method": "nanoqat_calibrate", "int8_inputs": False, "save": True}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", job["ranks"]]
    few_rows = ["--calib_algorithm=gptq", "--calib_size=4", "--torch_compile=false"]  # solving does not grow with them
    return [*launcher, HERE / "solving_time.py", *nanoqat_command(flags, asked, output)[2:], *few_rows]


def prepare(flags, job, output):
    shutil.rmtree(output, ignore_errors=True)  # half a run has no meaningful time
    output.mkdir(parents=True)
    ours = {"nanoqat": nanoqat_command, "nanoqat_calibrate": nanoqat_command, "solving": solving_command}
    return ours.get(job["method"], peer_command)(flags, job, output)


def keep_result(job, output, figures):
    """No figures stand for a failure."""
    if figures is None:
        print(f"{output.name} failed, and will be tried again next time: see {output / 'log.txt'}", file=sys.stderr)
        return False
    if job["method"] == "solving":
        figures["solving"] = json.loads((output / "log.txt").read_text().partition("of solving: ")[2].splitlines()[0])
    elif job["method"].startswith("nanoqat"):
        figures["peak_gb"] = json.loads((output / "stage" / "metrics.json").read_text())["peak_memory_gb"]
    else:
        figures["peak_gb"] = json.loads((output / "model" / "figures.json").read_text())["peak_gb"]
    (output / "result.json").write_text(json.dumps(figures | {"machine": machine(), "job": job}, indent=2))
    return True


def measure(flags, name, job):
    output = flags.folder / name
    command, began = prepare(flags, job, output), time.monotonic()
    try:
        call(command, output / "log.txt")
        if job["save"] and job["method"].startswith("nanoqat"):
            folders = ["--model_name_or_path", output / "stage", "--output_dir", output / "model"]
            call([sys.executable, HERE.parent / "export.py", *folders], output / "log.txt")
    except subprocess.CalledProcessError:
        return keep_result(job, output, None)
    return keep_result(job, output, {"seconds": time.monotonic() - began})


def measure_in_turns(flags, jobs):
    """`jobs` go by their output folders."""
    commands = [prepare(flags, job, output) for output, job in jobs.items()]
    times = take_turns(commands, [output / "log.txt" for output in jobs], WARM_UP_STEPS + flags.timed_steps)
    steps = json.loads((flags.folder / "tokens.json").read_text())["steps"]
    tokens = [sum(len(document["input_ids"]) for document in step) for step in steps]

    def figures(seconds):
        speeds = [count / each for count, each in zip(tokens[1:], seconds, strict=False)][WARM_UP_STEPS - 1 :]
        return {"tokens_per_second": statistics.median(speeds), "each_step": speeds}

    return [keep_result(jobs[out], out, each and figures(each)) for out, each in zip(jobs, times, strict=True)]


def score(flags, results):
    """All unscored models at once, since they share the original's forward pass."""
    for rows, key in (("scored", "kl"), ("tuning", "tuning_kl")):
        wanted = {name: result for name, result in results.items() if result["job"]["save"] and key not in result}
        names = [name for name in wanted if rows == "scored" or "rate" in wanted[name]["job"]]
        for few in (names[start : start + 4] for start in range(0, len(names), 4)):
            models = [flags.folder / name / "model" for name in few]
            command = [sys.executable, HERE / "score.py", flags.model, flags.folder / f"{rows}.json", *models]
            lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
            for name, line in zip(few, lines[-len(few) :], strict=True):
                results[name][key] = json.loads(line)["kl"]
                (flags.folder / name / "result.json").write_text(json.dumps(results[name], indent=2))


def machine():
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def read_results(folder):
    files = sorted(folder.glob("*/*/result.json"))
    return {file.parent.relative_to(folder).as_posix(): json.loads(file.read_text()) for file in files}


def main():
    flags = parse()
    flags.folder = flags.folder.resolve()
    for name in ("model", "dataset", "eval_dataset", "peers_python"):
        if Path(getattr(flags, name)).exists():
            setattr(flags, name, os.path.abspath(getattr(flags, name)))
    runs = all_runs(flags)
    for pattern in flags.runs:
        if not any(fnmatch(name, pattern) for name in runs):
            sys.exit(f"No run matches {pattern!r}. They are: {', '.join(runs)}.")

    free = ("runs", "folder", "peers_python", "rates_from")
    setting, file = (
        {name: value for name, value in vars(flags).items() if name not in free},
        flags.folder / "flags.json",
    )
    if not file.exists():
        flags.folder.mkdir(parents=True, exist_ok=True)
        write_tokens(flags)
        file.write_text(json.dumps(setting, indent=2))
    for name, value in ({"vocabulary": None} | json.loads(file.read_text())).items():
        if setting[name] != value:
            sys.exit(f"--{name} {setting[name]} differs from the {value} of the runs in {flags.folder}. Use another.")

    if flags.vocabulary:
        flags.model = with_vocabulary(flags)
    wanted = [name for name in runs if any(fnmatch(name, pattern) for pattern in flags.runs)]
    succeeded, left = [], [name for name in wanted if not (flags.folder / name / "result.json").exists()]
    for kind in ("qat", "distillation", "experts"):
        if names := [name for name in left if name.startswith(f"speed/{kind}-")]:
            print(f"Running {', '.join(names)}", flush=True)
            jobs = {flags.folder / name: runs[name] for name in names}
            succeeded += measure_in_turns(with_experts(flags) if kind == "experts" else flags, jobs)
    for name in (name for name in left if not name.startswith("speed/")):
        print(f"Running {name}", flush=True)
        succeeded.append(measure(flags, name, runs[name]))
    results = read_results(flags.folder)
    score(flags, results)
    (flags.folder / "tables.md").write_text(tables(results))
    print(tables(results))
    sys.exit(0 if all(succeeded) else 1)


if __name__ == "__main__":
    main()

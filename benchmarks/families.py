"""Take a tiny model of every decoder-only architecture in transformers through calibration, a step, export and reload.

    python benchmarks/families.py [--folder out/families] [MODEL_TYPE ...]

Each ends as one of these. The last two make the exit status 1.

    works       the export's loss in transformers is the stage's, and what was not compressed is as it came
    refused     one message, before any block was calibrated
    not built   transformers cannot build, save, load and run the tiny config, so nanoqat was not tried
    wrong       the export differs, or a refusal came late
    crashed     a traceback, or no end
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import traceback
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

import shrunk  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402
import warm  # noqa: E402, F401

import common  # noqa: E402
import export  # noqa: E402
import qad  # noqa: E402
from common.model.architecture import text_modules  # noqa: E402

ROWS = torch.randint(3, 320, (6, 24), generator=torch.Generator().manual_seed(0))
SETTINGS = {"quant_cfg": "INT4_W", "group_size": 16, "max_steps": 1, "per_device_train_batch_size": 2}
SETTINGS |= {"model_max_length": 48, "calib_size": 4, "own_text_share": 0, "torch_compile": False, "eval_answers": 0}
SETTINGS |= {"load_best_model_at_end": False, "calib_algorithm": "reconstruct"}
SECONDS = 300


@torch.no_grad()
def log_probabilities(model):
    logits = torch.cat([model(input_ids=row[None], use_cache=False).logits for row in ROWS])
    return logits[:, :-1].float().log_softmax(-1)


def loss(predicted):
    return -float(predicted.gather(-1, ROWS[:, 1:, None]).mean())


def one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def try_family(kind, folder):
    model, stage, served = folder / "model", folder / "stage", folder / "export"
    try:
        model_class = shrunk.make_model(model, kind)
        original = model_class.from_pretrained(model)
        before = log_probabilities(original)
        assert before.isfinite().all(), "its logits are not finite"
    except Exception as error:
        traceback.print_exc()
        return "not built", one_line(error)
    rows = tiny.write_jsonl(folder / "rows.jsonl", [{"input_ids": row} for row in ROWS.tolist()])
    try:
        qad.main(model_name_or_path=model, output_dir=stage, dataset=rows, eval_dataset=rows, **SETTINGS)
    except common.UserError as error:
        return "wrong" if any(stage.glob("start/*")) else "refused", str(error).replace(str(model), "The folder")

    remark = ""
    try:
        export.main(model_name_or_path=stage, output_dir=served)
    except common.UserError as refusal:
        remark = f", scored as bf16: {str(refusal).partition('transformers: ')[2].partition('. Give')[0]}"
        export.main(model_name_or_path=stage, output_dir=served, format="bf16")
    loaded, report = model_class.from_pretrained(served, output_loading_info=True)
    if missing := [*report["missing_keys"], *report["mismatched_keys"]]:
        return "wrong", f"the export lacks {missing[0]}"
    after, figures = log_probabilities(loaded), json.loads((stage / "metrics.json").read_text())
    kl = float((before.exp() * (before - after)).sum(-1).mean())
    found = {("original", "loss"): loss(before), ("final", "loss"): loss(after), ("final", "kl"): kl}
    for (moment, name), value in found.items():
        if not abs(value - figures[moment][name]) < 0.01 + 0.1 * kl:
            return "wrong", f"the {moment} {name} is {value:.4f} in transformers, and {figures[moment][name]:.4f} here"
    trained = {parameter for module in text_modules(original) for parameter in module.parameters(recurse=False)}
    for name, parameter in original.named_parameters():
        if parameter not in trained and not torch.equal(parameter, loaded.get_parameter(name)):
            return "wrong", f"{name} has changed"
    return "works", f"{figures['quantized']:.0%} quantized" + remark


def in_own_process(kind, folder):
    with (folder / "log.txt").open("w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        outcome = try_family(kind, folder)
    except Exception as error:
        traceback.print_exc()
        outcome = "crashed", one_line(error)
    (folder / "outcome.json").write_text(json.dumps(outcome))


def outcome_of(kind, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    process = multiprocessing.get_context("fork").Process(target=in_own_process, args=(kind, folder))
    process.start()
    process.join(SECONDS)
    process.kill()
    file = folder / "outcome.json"
    return json.loads(file.read_text()) if file.exists() else ("crashed", f"it did not end; see {folder}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--folder", type=Path, default=Path("out/families"), help="for the models and the logs")
    asked, known, counts = parser.parse_args(), shrunk.decoder_only(), Counter()
    if unknown := [kind for kind in asked.kinds if kind not in known]:
        parser.error(f"{unknown[0]} is no decoder-only model type of this transformers.")
    for kind in asked.kinds or known:
        outcome, detail = outcome_of(kind, asked.folder.resolve() / kind)
        counts[outcome] += 1
        print(f"{kind:28} {outcome:10} {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()

"""The table of formats in docs/results.md: bits per weight, and KL after rounding, calibration and distillation.

    python -m benchmarks.formats_table --dataset wikitext2-valid.txt --eval_dataset wikitext2-test.txt INT4_W MXFP4_W

The stages are scored here, as they would score themselves, so that the original runs once and not once for each.
Finished stages and their scores are kept in --folder.
"""

import argparse
import json
import math
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch

import common
from common.data.batches import evaluation_batches
from common.data.selection import DataSettings, prepare_data
from common.flags.settings import Settings
from common.model.language_model import Head
from common.model.losses import sum_over_tokens
from common.model.sharding import LoadOptions
from common.quant.packing import bits_per_weight
from common.storage.hub import Access
from common.storage.model_folder import open_model
from common.system.compiling import set_compiling

ROOT = Path(__file__).resolve().parent.parent
LENGTH, ROWS, GROUP = 512, 32, 64


def make_stages(asked, scheme):
    """Yields each stage's folder once it is finished."""
    data = ["--dataset", asked.dataset, "--model_max_length", LENGTH, "--do_eval", "false"]
    start = ["--model_name_or_path", asked.model, "--quant_cfg", scheme, "--calib_size", ROWS]
    start += ["--group_size", GROUP] if scheme.startswith(("INT2", "INT3", "INT4")) else []
    training = ["--max_steps", asked.steps, "--per_device_train_batch_size", 2]
    for name, script, flags in (
        ("rounded", "calibrate.py", [*start, "--calib_algorithm", "max"]),
        ("calibrated", "calibrate.py", [*start, "--calib_algorithm", asked.calib_algorithm]),
        (
            f"distilled-{asked.steps}",
            "qad.py",
            ["--model_name_or_path", asked.folder / scheme / "calibrated", *training],
        ),
    ):
        folder = asked.folder / scheme / name
        if not (folder / "nanoqat.json").exists():
            command = [sys.executable, ROOT / script, *data, *flags, "--output_dir", folder]
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        yield folder


def kl_sums(logits, original, _targets):
    return common.forward_kl(logits, original).sum()[None]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--eval_dataset", required=True)
    parser.add_argument("--calib_algorithm", default="reconstruct")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--folder", type=Path, default=Path("out/formats"))
    asked = parser.parse_args()
    flags = Settings(eval_dataset=[asked.eval_dataset], eval_size=ROWS, model_max_length=LENGTH, do_train=False)
    set_compiling(True)

    @cache
    def targets():
        stored = open_model(asked.model, Access())
        data = prepare_data(flags.picked(DataSettings), stored.tokenizer, stored.config.vocab_size)
        original = stored.load_frozen(flags.picked(LoadOptions))
        pairs = [(batch, original(batch)) for batch in evaluation_batches(data.eval, LENGTH, 2)]
        weight, bias = (None if t is None else t.clone() for t in (pairs[0][1].head.weight, pairs[0][1].head.bias))
        return [(batch, common.Output(out.hidden, Head(weight, bias, out.head.transform), [])) for batch, out in pairs]

    def kl(folder):
        file = folder.with_name(f"{folder.name}.kl.json")
        if not file.exists():
            model = open_model(str(folder), Access()).load_frozen(flags.picked(LoadOptions))
            sums = [sum_over_tokens(kl_sums, [0], b.labelled, b, model(b), out)[1].item() for b, out in targets()]
            file.write_text(json.dumps(sum(sums) / sum(len(batch.labelled) for batch, _ in targets())))
        return json.loads(file.read_text())

    print("| `--quant_cfg` | Bits per weight | Rounded | Calibrated | Distilled |\n|---|---|---|---|---|")
    for scheme in asked.schemes:
        figures = [f"{kl(folder):#.3g}" for folder in make_stages(asked, scheme)]
        stored = open_model(str(asked.folder / scheme / "rounded"), Access())
        shapes = [(stored.layer_infos[name].shape, spec) for name, spec in stored.plan.weights.items()]
        bits = sum(math.prod(shape) * bits_per_weight(spec, shape) for shape, spec in shapes)
        bits /= sum(math.prod(shape) for shape, _ in shapes)
        print(f"| `{scheme}` | {bits:.2f} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    common.launch(main)

"""Score models against their original, in float32, with transformers alone. It imports nothing of nanoqat.

    python benchmarks/score.py HuggingFaceTB/SmolLM2-135M rows.json out/export [more folders]

`rows.json` is a list of {"input_ids": [...], "labels": [...]}. Prints a JSON line for each folder: the means over all
predicted tokens of its loss, and of its KL from the original in nats.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def widen(model, _):
    """The first call unpacks NVFP4 to bfloat16, whatever the model's dtype."""
    for part in model.children():
        part.float()


def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    model.register_forward_pre_hook(widen)
    if Path(name, "adapter_model").exists():
        from peft import PeftModel

        model(torch.zeros(1, 1, dtype=torch.long, device=DEVICE))  # the first call unpacks the weights
        model = PeftModel.from_pretrained(model, Path(name, "adapter_model"))
    return model


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("rows", type=Path)
    parser.add_argument("folders", nargs="+")
    flags = parser.parse_args()

    original, models = load(flags.original), [load(folder) for folder in flags.folders]
    sums, tokens = torch.zeros(len(models), 2, dtype=torch.float64), 0
    for row in json.loads(flags.rows.read_text()):
        ids, targets = torch.tensor([row["input_ids"]], device=DEVICE), torch.tensor(row["labels"][1:], device=DEVICE)
        predicted = targets != -100
        wanted = original(ids).logits[0, :-1][predicted].log_softmax(-1)
        for index, model in enumerate(models):
            given = model(ids).logits[0, :-1][predicted].log_softmax(-1)
            sums[index, 0] += F.nll_loss(given, targets[predicted], reduction="sum").item()
            sums[index, 1] += F.kl_div(given, wanted, log_target=True, reduction="sum").item()
        tokens += int(predicted.sum())
    for folder, (loss, kl) in zip(flags.folders, (sums / tokens).tolist(), strict=True):
        print(json.dumps({"folder": folder, "loss": loss, "kl": kl}))


if __name__ == "__main__":
    main()

"""Score an export with transformers and peft alone, on the first rows of a text file, as a stage evaluates itself.

python benchmarks/score_export.py out/export wikitext2-test.txt --rows 32 --length 512
"""

import argparse
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    flags = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(flags.export)(flags.text.read_text(encoding="utf-8")).input_ids
    rows = torch.tensor(ids[: flags.rows * flags.length]).view(flags.rows, 1, flags.length)
    model = AutoModelForCausalLM.from_pretrained(flags.export)
    if (flags.export / "adapter_model").exists():
        model(rows[0, :, :1])  # the first call unpacks the weights
        model = PeftModel.from_pretrained(model, flags.export / "adapter_model")
    print(f"loss {sum(model(row, labels=row).loss.item() for row in rows) / flags.rows:.4f}")


if __name__ == "__main__":
    main()

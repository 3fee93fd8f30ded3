"""GSM8K as running text, for --eval_dataset: a kind of text that a model calibrated on WikiText has not seen.

python benchmarks/gsm8k_rows.py test.jsonl > gsm8k-rows.jsonl
"""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

ROWS, LENGTH = 8, 512

if __name__ == "__main__":
    problems = map(json.loads, Path(sys.argv[1]).read_text(encoding="utf-8").splitlines())
    text = "".join(f"{problem['question']}\n{problem['answer']}\n\n" for problem in problems)
    ids = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")(text, verbose=False).input_ids
    for start in range(0, ROWS * (LENGTH - 1), LENGTH - 1):
        print(json.dumps({"input_ids": [0, *ids[start : start + LENGTH - 1]]}))

"""Compare models on your data: their size, their loss, how far they are from the first, and how often they are right.

    python compare.py HuggingFaceTB/SmolLM2-135M-Instruct out/calibrate out/qat --dataset my_test.jsonl
    torchrun --nproc_per_node 8 compare.py out/finetune out/export model-Q4_K_M.gguf --dataset my_test.jsonl

A model is a hub name, a folder, a stage, a checkpoint, an export, or a GGUF file, which llama.cpp runs. Each difference
from the first comes with its 95% interval. With no --dataset, the first model writes the text. To say what a right
answer is, copy this file and change `is_right`. docs/comparing.md has the details.
"""

import json
from dataclasses import dataclass
from typing import Any

import common


@dataclass
class Flags(common.ComparisonFlags):
    pass


def is_right(answer: str, expected: str) -> bool:
    """Judge one answer, without its stop token. The texts must be the same, or else be JSON of the same value."""
    if answer.strip() == expected.strip():
        return True
    try:
        return as_canonical_json(answer) == as_canonical_json(expected)
    except (ValueError, RecursionError):
        return False


def as_canonical_json(text: str) -> str:
    """Write JSON in one way for each value. Python's own equality would take `true` for 1."""

    def number(digits: str) -> float:
        return int(float(digits)) if float(digits).is_integer() else float(digits)

    return json.dumps(json.loads(text, parse_float=number), sort_keys=True)


def main(**keywords: Any) -> None:
    flags = common.parse_flags(Flags, **keywords)
    if comparison := common.open_comparison(flags):  # None after --dry_run
        scores = common.score_models(comparison, is_right)
        common.report_comparison(comparison, scores)


if __name__ == "__main__":
    common.launch(main)

"""The kinds of tokenizer that llama.cpp has: byte-level BPE with a named splitting rule, and SentencePiece's BPE."""

import json
from typing import Any

from ..system.errors import UserError

# llama.cpp does not read a tokenizer's splitting patterns. It has its own, by name, and any other gives other tokens.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_ENDINGS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTING_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_ENDINGS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_ENDINGS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_CASED + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "tekken",
    (_CASED.replace("|", f"{_CONTRACTIONS}?|") + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "gpt-4o",
    (_CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES,): "qwen35",
}


def splitting_rule(description: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for how a byte-level BPE splits text, or None for a SentencePiece-style tokenizer."""
    model, normalizer = description["model"], description["normalizer"] or {}
    changes = {step["type"] for step in normalizer.get("normalizers", [normalizer]) if step}
    if model["type"] == "BPE" and model["byte_fallback"] and changes <= {"Replace", "Prepend"}:
        return None
    splitter, steps = description["pre_tokenizer"] or {}, []
    for step in filter(None, splitter.get("pretokenizers", [splitter])):
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            steps.append(json.dumps(step))  # options that none of llama.cpp's rules has
        elif step.get("use_regex", True):
            steps.append(step.get("pattern", {}).get("Regex", step["type"]))
    if model["type"] == "BPE" and changes <= {"NFC"} and tuple(steps) in SPLITTING_RULES:
        return SPLITTING_RULES[tuple(steps)]
    kind = f"{model['type']}, normalized by {sorted(changes)}, split by {steps}"
    raise UserError(f"--format gguf cannot hold this tokenizer ({kind}).")


def describe(tokenizer: Any) -> dict[str, Any]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"--format gguf needs a tokenizer.json, and {type(tokenizer).__name__} has none.")
    return json.loads(tokenizer.backend_tokenizer.to_str())


def merges_of(description: dict[str, Any]) -> list[list[str]]:
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in description["model"]["merges"]]

"""A tokenizer as llama.cpp describes one: byte-level BPE with a named splitting rule, or SentencePiece scores."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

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


def add_tokenizer(writer: GGUFWriter, tokenizer: Any, rows: int, stop_tokens: list[int], template: Any) -> None:
    """Write the tokenizer's keys. llama.cpp wants exactly one token for each of the embedding's rows."""
    description = describe(tokenizer)
    rule = splitting_rule(description)
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    added = {token["id"]: token for token in description["added_tokens"]}
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in description["model"]["merges"]]

    def kind(index: int) -> TokenType:
        if index not in by_id:
            return TokenType.UNUSED
        if rule is None and re.fullmatch(r"<0x[0-9A-F]{2}>", by_id[index]):
            return TokenType.BYTE
        if index in added and added[index]["special"]:
            return TokenType.UNKNOWN if rule is None and index == tokenizer.unk_token_id else TokenType.CONTROL
        # llama.cpp prints a user-defined token as it is, which would show Gemma's runs of spaces as underscores.
        return TokenType.USER_DEFINED if index in added and by_id[index].strip("▁") else TokenType.NORMAL

    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind(index)) for index in range(rows)])
    if rule:
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        # SentencePiece joins the neighbours whose union scores highest, so an earlier merge gets a higher score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))

    for role in ("bos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None and index < rows:
            getattr(writer, f"add_{role}_token_id")(index)
    for role, index in zip(("eos", "eot", "eom"), stop_tokens, strict=False):
        getattr(writer, f"add_{role}_token_id")(index)
    ids = tokenizer("a")["input_ids"]
    writer.add_add_bos_token(ids[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(ids[-1] == tokenizer.eos_token_id)
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)

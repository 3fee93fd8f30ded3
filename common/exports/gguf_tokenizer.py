"""A tokenizer as llama.cpp describes one: byte-level BPE with a named splitting rule, or SentencePiece scores."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer, normalizers

from ..data.rows import added_prefix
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
_IGNORING_MERGES = ("llama-bpe", "tekken")  # these take a word that is a token whole
_PHI3 = re.compile("phi-?3", re.IGNORECASE)
_OF_PHI3 = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # llama.cpp strips only with these, and not after three of them
_SAMPLES = ["The cat's  mat, 12345 and héllo 世界!\n\nUp a bit.", " after a space", "\nafter a line   "]
_ROLES = ("system", "user", "assistant", "user")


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


@dataclass(frozen=True)
class Reading:
    """Holds the few ways in which llama.cpp can be told to read text, and the chat template that goes with them."""

    rule: str | None
    adds_bos: bool
    adds_space: bool  # at the start, and after every special token
    strips_after_special: bool
    template: Any
    warnings: tuple[str, ...] = ()

    def name_for(self, name: str) -> str:
        """Return the file's `general.name`. GGUF has no key for stripping: llama.cpp strips if the name has Phi-3's."""
        if self.strips_after_special:
            return name if _PHI3.search(name) else f"{name} (with Phi-3's special tokens)"
        return _PHI3.sub("Phi 3", name)


def reading_of(tokenizer: Any, template: Any) -> Reading:
    """Choose the reading that gives the tokenizer's own tokens. Where none does for both, chats win over plain text."""
    return _reading_of(tokenizer, json.dumps(template))


@lru_cache(maxsize=1)  # it builds tokenizers, which takes seconds for a large vocabulary
def _reading_of(tokenizer: Any, template_as_json: str) -> Reading:
    description, template = describe(tokenizer), json.loads(template_as_json)
    rule, prefix = splitting_rule(description), added_prefix(tokenizer)
    chats = _sample_chats(tokenizer, template, str)
    # Training adds nothing to what a template writes, and engines add the first token to every prompt or to none.
    adds_bos = prefix == [tokenizer.bos_token_id] and all(chat.startswith(tokenizer.bos_token) for chat in chats)
    others = [*_SAMPLES, *_sample_chats(tokenizer, template, " {}\n".format), *_whole_words(description, rule)]
    expected = dict(zip(texts := chats + others, tokenizer(texts, add_special_tokens=False)["input_ids"], strict=True))

    can_strip = (
        any(token["rstrip"] for token in description["added_tokens"]) and tokenizer.get_vocab().keys() >= _OF_PHI3
    )
    differences = {}
    for strips, adds_space in product({False, can_strip}, {False, rule is None}):
        theirs = _as_llama_cpp_reads(description, rule, strips, adds_space)
        for opening in (
            ("", " ") if isinstance(template, str) else ("",)
        ):  # a space can stand in for the one at the start
            given = {text: opening * (text in chats) + text for text in texts}
            wrong = [
                text for text in texts if theirs.encode(given[text], add_special_tokens=False).ids != expected[text]
            ]
            if not set(wrong) & set(chats or _SAMPLES[:1]):
                differences[Reading(rule, adds_bos, adds_space, strips, opening)] = wrong
    if not differences:
        sample = (chats or _SAMPLES)[0]
        raise UserError(f"--format gguf cannot hold this tokenizer: llama.cpp would give {sample!r} other tokens.")

    best, wrong = min(differences.items(), key=lambda item: len(item[1]))
    warnings = []
    if wrong or (prefix and not adds_bos):
        usual = "chats" if chats else "ordinary text"
        warnings = [
            f"llama.cpp gives {usual} the right tokens, but not all text: {(wrong or others)[0]!r:.60} gets others."
        ]
    return replace(best, template=f'{{{{ " " }}}}{template}' if best.template else template, warnings=tuple(warnings))


def _sample_chats(tokenizer: Any, template: Any, written: Callable[[str], str]) -> list[str]:
    """Render those of a few conversations that the template takes."""
    turns = [{"role": role, "content": written(text)} for role, text in zip(_ROLES, _SAMPLES[:1] * 4, strict=True)]
    chats = []
    for messages in (turns[1:2], turns[1:], turns) if template else ():
        with suppress(Exception):  # a template is a program, and can raise anything
            source = template["default"] if isinstance(template, dict) else template
            chats.append(tokenizer.apply_chat_template(messages, None, None, source, True, tokenize=False))
    return chats


def _whole_words(description: dict[str, Any], rule: str | None) -> list[str]:
    """Return words that are tokens, though no merge makes them. `ignore_merges` decides whether they are used."""
    model = description["model"]
    if rule is None or model["ignore_merges"] == (rule in _IGNORING_MERGES):
        return []
    made = {"".join(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]}
    return [token for token in model["vocab"] if len(token) > 1 and token.isascii() and token not in made][:100]


def _as_llama_cpp_reads(description: dict[str, Any], rule: str | None, strips: bool, adds_space: bool) -> Tokenizer:
    """Build a tokenizer that does as llama.cpp does. That knows none of the options of added tokens."""
    plain = {"lstrip": False, "single_word": False, "normalized": False}
    added = [
        token | plain | {"rstrip": strips and token["content"] not in _OF_PHI3 - {"</s>"}}
        for token in description["added_tokens"]
        if token["content"].strip("▁")
    ]
    model = description["model"] | {"ignore_merges": rule in _IGNORING_MERGES, "dropout": None}
    changes = {"added_tokens": added, "model": model, "normalizer": None, "truncation": None, "padding": None}
    tokenizer = Tokenizer.from_str(json.dumps(description | changes | ({} if rule else {"pre_tokenizer": None})))
    if rule is None:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
        )
    return tokenizer


def add_tokenizer(writer: GGUFWriter, tokenizer: Any, rows: int, stop_tokens: list[int], reading: Reading) -> None:
    """Write the tokenizer's keys. llama.cpp wants exactly one token for each of the embedding's rows."""
    description, rule, template = describe(tokenizer), reading.rule, reading.template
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
        writer.add_add_space_prefix(reading.adds_space)

    for role in ("bos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None and index < rows:
            getattr(writer, f"add_{role}_token_id")(index)
    for role, index in zip(("eos", "eot", "eom"), stop_tokens, strict=False):
        getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(reading.adds_bos)
    writer.add_add_eos_token(False)  # no prompt was trained with one, whatever the tokenizer adds
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)

"""Choose how llama.cpp is to read text, by trying its few settings against the real tokenizer.

llama.cpp knows none of the options of added tokens, and can add SentencePiece's space only everywhere or nowhere. So
some tokenizers have no setting that suits all text. A model with a chat template then gets the one that suits chats.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from tokenizers import Tokenizer, normalizers

from ..data.rows import added_prefix
from ..system.errors import UserError
from .gguf_splitting import describe, merges_of, splitting_rule

_IGNORING_MERGES = ("llama-bpe", "tekken")  # under these rules, a word that is a token is taken whole
_PHI3 = re.compile("phi-?3", re.IGNORECASE)
_NEVER_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}
_NEEDED_TO_STRIP = _NEVER_STRIPPING | {"</s>"}
_USUAL_TEXT = "The cat's  mat, 12345 and héllo 世界!\n\nUp a bit."
_ODD_TEXTS = [" after a space", "\nafter a line   "]
_MOST_WHOLE_WORDS = 100


@dataclass(frozen=True)
class Reading:
    rule: str | None  # see `splitting_rule`
    adds_bos: bool
    adds_space: bool  # at the start, and after every special token
    strips_after_special: bool
    template: Any  # the chat template that goes with these
    warnings: tuple[str, ...] = ()

    def name_for(self, name: str) -> str:
        """Return the file's `general.name`. GGUF has no key for stripping: llama.cpp strips if the name has Phi-3's."""
        if self.strips_after_special:
            return name if _PHI3.search(name) else f"{name} (with Phi-3's special tokens)"
        return _PHI3.sub("Phi 3", name)


def reading_of(tokenizer: Any, template: Any) -> Reading:
    """Return the reading that gets the most texts right, or refuse a tokenizer whose chats none gets right."""
    return _reading_of(tokenizer, json.dumps(template))


@lru_cache(maxsize=1)  # it builds tokenizers, which takes seconds for a large vocabulary
def _reading_of(tokenizer: Any, template_as_json: str) -> Reading:
    description, template = describe(tokenizer), json.loads(template_as_json)
    chats = _sample_chats(tokenizer, template, _USUAL_TEXT)
    all_chats = chats + _sample_chats(tokenizer, template, f" {_USUAL_TEXT}\n")
    texts = [*all_chats, _USUAL_TEXT, *_ODD_TEXTS, *_whole_words(description)]
    expected = dict(zip(texts, tokenizer(texts, add_special_tokens=False)["input_ids"], strict=True))
    required = chats or [_USUAL_TEXT]

    # Training adds nothing to what a template writes, and engines add the first token to every prompt or to none.
    prefix = added_prefix(tokenizer)
    adds_bos = prefix == [tokenizer.bos_token_id] and all(chat.startswith(tokenizer.bos_token) for chat in chats)

    usable = []
    for reading, opening, theirs in _candidates(description, template, adds_bos):
        given = {text: opening + text if text in all_chats else text for text in texts}
        wrong = [text for text in texts if theirs.encode(given[text], add_special_tokens=False).ids != expected[text]]
        if not set(wrong) & set(required):
            usable.append((reading, wrong))
    if not usable:
        raise UserError(f"--format gguf cannot hold this tokenizer: llama.cpp would give {required[0]!r} other tokens.")

    reading, wrong = min(usable, key=lambda each: len(each[1]))
    if prefix and not adds_bos:
        wrong = [_USUAL_TEXT]
    if not wrong:
        return reading
    right = f"llama.cpp gives {'chats' if chats else 'ordinary text'} the right tokens"
    return replace(reading, warnings=(f"{right}, but not all text: {wrong[-1][:50]!r} gets others.",))


def _candidates(description: dict[str, Any], template: Any, adds_bos: bool) -> Iterator[tuple[Reading, str, Tokenizer]]:
    """Yield each reading, what its template writes before the model's own, and a tokenizer that acts it out."""
    rule, added = splitting_rule(description), description["added_tokens"]
    can_strip = any(token["rstrip"] for token in added) and {token["content"] for token in added} >= _NEEDED_TO_STRIP
    for strips, adds_space in product({False, can_strip}, {False, rule is None}):
        reading = Reading(rule, adds_bos, adds_space, strips, template)
        theirs = _as_llama_cpp_reads(description, reading)
        yield reading, "", theirs
        if isinstance(template, str):  # it can write the space that some tokenizers add at the start alone
            yield replace(reading, template='{{ " " }}' + template), " ", theirs


def _sample_chats(tokenizer: Any, template: Any, content: str) -> list[str]:
    """Render those of a few conversations that the template takes."""
    turns = [{"role": role, "content": content} for role in ("system", "user", "assistant", "user")]
    source = template.get("default") if isinstance(template, dict) else template
    options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
    chats = []
    for messages in (turns[1:2], turns[1:], turns) if source else ():
        with suppress(Exception):  # a template is a program, and can raise anything
            chats.append(tokenizer.apply_chat_template(messages, **options))
    return chats


def _whole_words(description: dict[str, Any]) -> list[str]:
    """Return words that are tokens though no merge makes them, if llama.cpp has another `ignore_merges`."""
    model, rule = description["model"], splitting_rule(description)
    if rule is None or model["ignore_merges"] == (rule in _IGNORING_MERGES):
        return []
    made = set(map("".join, merges_of(description)))
    return [token for token in model["vocab"] if token[1:] and token.isascii() and token not in made][
        :_MOST_WHOLE_WORDS
    ]


def _as_llama_cpp_reads(description: dict[str, Any], reading: Reading) -> Tokenizer:
    added = []
    for token in description["added_tokens"]:
        if token["content"].strip("▁"):  # runs of spaces are written as ordinary tokens
            strips = reading.strips_after_special and token["content"] not in _NEVER_STRIPPING
            added.append(token | {"rstrip": strips, "lstrip": False, "single_word": False, "normalized": False})
    model = description["model"] | {"ignore_merges": reading.rule in _IGNORING_MERGES, "dropout": None}
    changes = {"added_tokens": added, "model": model, "normalizer": None, "truncation": None, "padding": None}
    if reading.rule:
        return Tokenizer.from_str(json.dumps(description | changes))
    tokenizer = Tokenizer.from_str(json.dumps(description | changes | {"pre_tokenizer": None}))
    space = [normalizers.Prepend("▁")] if reading.adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*space, normalizers.Replace(" ", "▁")])
    return tokenizer

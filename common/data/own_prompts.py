"""Beginnings for the text that a model writes for itself, across what models are used for."""

import random
from functools import cache
from typing import Any

from ..model.batch import IGNORED
from ..system.errors import UserError
from ..system.ranks import warn
from .chat import ChatTemplate
from .rows import Conversation, added_prefix

# Each is filled with a word of the vocabulary and with numbers, so that thousands of rows still differ.
_LANGUAGES = (
    "Seit {a} Jahren gilt in Deutschland|Wer mehr über {word} wissen möchte,|Depuis {a} ans, la ville de|"
    "Pour bien comprendre {word}, il faut|Hace {a} años, en un pueblo|A história de {word} começou|"
    "Negli ultimi {a} anni il|За последние {a} лет в|在过去的{a}年里|{word}是什么|この{a}年間で|"  # noqa: RUF001
    "지난 {a}년 동안|पिछले {a} वर्षों में|خلال السنوات {a} الماضية|Selama {a} tahun terakhir,"
)
_CODE = (
    "def {word}(|import os\n\n\nclass {Word}|# Test {word}.\nimport|#include <stdio.h>\n\nint {word}(|function {word}(|"
    'public class {Word} {{\n|pub fn {word}(|SELECT {word},|{{\n  "{word}": [|#!/bin/sh\n'
)
_ARITHMETIC = (
    "A shop sells {a} boxes a day at ${b} each.|{Word} has {a} coins, and spends|Solve for x: {b}x + {a} =|"
    "Question: A tank holds {a} litres, and|Problem {b}. A class of {a} pupils|To find {b}% of {a},|"
    "Example: {Word} works {b} hours a|Q: What is {a} * {b} - {b}?\nA: First,|Let $f(x) = {b}x^2 + {a}$. Then"
)
_REQUESTS = (
    "What does the word {word} mean?|Write a short story called {Word}.|Give me {b} tips about {word}.|"
    "Write a Python function named {word}.|I had {a} eggs and used {b}. How many are left? Show your steps.|"
    "Draft a polite email about {word}.|Translate into French: I like {word}.|Compare {word} with its opposite."
)
_TASKS = "search:Look up {word} for me.|weather:Will it rain in {Word}?|calculate:What is {a} / {b}?"
# By the length of their prompts, so that a batch has little padding. None is prose, from one random token.
_KINDS = [None, None, _LANGUAGES, _CODE, _ARITHMETIC, _ARITHMETIC, _REQUESTS, _REQUESTS, _TASKS]


class Prompts:
    """For rows of `length` tokens, of which the model writes at least a quarter."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        self.prefix = added_prefix(tokenizer)[: length - 2]
        self.ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder))
        self.template = cache(self._template)

    def __call__(self, place: float, token: int) -> list[int]:
        """`place` runs from 0 towards 1 over the rows. `token` is a random one of `ordinary`."""
        kind, draw = _KINDS[int(place * len(_KINDS))], random.Random(f"{place} {token}")
        if kind is None:
            return [*self.prefix, token]
        words = (self.tokenizer.decode(each).strip() for each in draw.choices(self.ordinary, k=64))
        word = next((word for word in words if word.isalpha() and len(word) > 3), "garden")
        slots = {"word": word, "Word": word.capitalize(), "a": draw.randint(12, 99), "b": draw.randint(2, 11)}
        text = draw.choice(kind.split("|")).format(**slots)
        tool, text = text.split(":") if kind == _TASKS else ("", text)
        if kind in (_REQUESTS, _TASKS) and (template := self.template(bool(tool))):
            text = template.prompt(_conversation(text, tool))
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        ids = ids[len(self.prefix) :] if ids[: len(self.prefix)] == self.prefix else ids
        return self.prefix + ids[-max(self.length * 3 // 4 - len(self.prefix), 1) :]

    def row(self, prompt: list[int], answer: list[int]) -> dict[str, list[int]]:
        """Our words are not the model's to learn."""
        labels = {"labels": [IGNORED] * len(prompt) + answer} if len(prompt) > len(self.prefix) + 1 else {}
        return {"input_ids": prompt + answer, **labels}

    def _template(self, with_tools: bool) -> ChatTemplate | None:
        try:
            template = ChatTemplate(self.tokenizer, with_tools)
            template.prompt(_conversation("?", "search" * with_tools))
        except UserError:
            missing = "tool calls" if with_tools else "conversations"
            warn(f"the model's own text has no {missing}, since its chat template fails.")
            return None
        return template


def _conversation(request: str, tool: str) -> Conversation:
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "What to ask."}}}
    function = {"name": tool, "description": f"The {tool} service.", "parameters": parameters}
    tools = [{"type": "function", "function": function}] if tool else None
    return Conversation([{"role": "user", "content": request}], tools)

"""Makes the prompts from which a model writes its own text: prose, other languages, code, sums, chat and tool calls."""

import random
from functools import cache
from typing import Any

from ..model.batch import IGNORED
from ..system.errors import UserError
from ..system.ranks import warn
from .chat import ChatTemplate
from .rows import Conversation, added_prefix, check_token_id

# Each is filled with a word of the vocabulary and with numbers, so that thousands of prompts still differ.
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
    """Makes prompts for documents of `length` tokens, of which the model writes at least a quarter."""

    def __init__(self, tokenizer: Any, vocab_size: int, length: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.length = length
        self.prefix = added_prefix(tokenizer)[: length - 2]
        self.ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder))  # no special tokens
        check_token_id(max(self.prefix + self.ordinary), vocab_size)
        self.template = cache(self._template)

    def __call__(self, fraction: float, token: int) -> list[int]:
        """Return the ids of one prompt.

        `fraction` goes from 0 towards 1 over all the prompts, and picks the kind. `token` is drawn from `ordinary`.
        """
        kind = _KINDS[int(fraction * len(_KINDS))]
        if kind is None:
            return [*self.prefix, token]
        generator = random.Random(f"{fraction} {token}")
        words = (self.tokenizer.decode(each).strip() for each in generator.choices(self.ordinary, k=64))
        word = next((word for word in words if word.isalpha() and len(word) > 3), "garden")
        slots = {"word": word, "Word": word.capitalize(), "a": generator.randint(12, 99), "b": generator.randint(2, 11)}
        text = generator.choice(kind.split("|")).format(**slots)
        tool = ""
        if kind == _TASKS:
            tool, text = text.split(":")
        template = self.template(bool(tool)) if kind in (_REQUESTS, _TASKS) else None
        if template:
            text = template.prompt(_conversation(text, tool))
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        check_token_id(max(ids), self.vocab_size)  # a chat template has added tokens
        if ids[: len(self.prefix)] == self.prefix:
            ids = ids[len(self.prefix) :]
        most_tokens = max(self.length * 3 // 4 - len(self.prefix), 1)
        return self.prefix + ids[-most_tokens:]

    def row(self, prompt: list[int], answer: list[int]) -> dict[str, list[int]]:
        """Return a prompt and its answer as a row of a data file. A prompt in our words gets no labels."""
        row = {"input_ids": prompt + answer}
        if len(prompt) > len(self.prefix) + 1:
            row["labels"] = [IGNORED] * len(prompt) + answer
        return row

    def _template(self, with_tools: bool) -> ChatTemplate | None:
        """Return the model's chat template, or warn and return None if it cannot render a prompt."""
        try:
            template = ChatTemplate(self.tokenizer, with_tools)
            template.prompt(_conversation("?", "search" if with_tools else ""))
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

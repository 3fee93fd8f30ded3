"""Find out how a chat template writes a prompt, so that Ollama's template can write the same.

Ollama does not run Jinja. But nearly every chat template comes down to this: the texts of the messages in their order,
with a fixed joint between each two. A joint depends on what stands on either side of it, and on a few facts about the
conversation. So the template renders conversations of marked texts, and what lies between the marks fills a table. If
one cell of the table gets two different joints, the template does something else, and Ollama cannot be made to follow.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from ..data.chat import REASONING_KEYS, STRFTIME

# A letter for each turn: user, assistant, system, a tool's result, an assistant who reasons, one who calls a tool,
# one who reasons and calls, and one who reasons, speaks and calls two.
_CHATS = ("U", "UAU", "UAUAU", "URU", "URUAU")
_WITH_TOOLS = (
    *_CHATS,
    "UCT",
    "UCTCT",
    "UCTAU",
    "UCTAUCT",
    "UAUCT",
    "UDTT",
    "UDTTDTT",
    "UDTTRU",
    "UCTU",
    "UET",
    "UETETAU",
)
_IF_POSSIBLE = ("AU", "AUAU", "UASU", "UASUAU", "UAUS")
_ROLES = {"U": "user", "S": "system", "T": "tool"}
_PADDING = "\t \t"
VARIABLE = re.compile(r"mark(\w+?)kram")  # in a joint: the system prompt, the tools, or a part of the date


def _mark(name: str) -> str:
    return f"mark{name}kram"


class Cell(NamedTuple):
    """Says where a joint stands. A text's kind is its role, or "thinking", or a call's "name" or "arguments"."""

    before: str  # a kind, or "start"
    after: str  # a kind, or "end"
    has_system: bool
    has_tools: bool
    no_thinking: bool  # the request has turned reasoning off
    is_latest: bool  # the text after it is the user's last message, or follows that


class CannotFollow(Exception):
    """Ollama cannot be made to do what the model was trained with."""


@dataclass
class Prompts:
    joints: dict[Cell, str] = field(default_factory=dict)
    trimmed: set[str] = field(default_factory=lambda: {"thinking"})  # kinds that lose the white space around them
    shows_thinking: dict[bool, bool] = field(default_factory=dict)  # by `is_latest`
    between_tools: str | None = None
    default_system: str | None = None  # where it takes the very place of a given one

    def has(self, **facts: Any) -> bool:
        return any(cell._asdict().items() >= facts.items() for cell in self.joints)

    def joined(self, other: "Prompts") -> "Prompts":
        if _disagree(self.joints, other.joints) or _disagree(self.shows_thinking, other.shows_thinking):
            raise CannotFollow(
                "what the chat template writes between two messages depends on the rest of the conversation"
            )
        between_tools = self.between_tools if other.between_tools is None else other.between_tools
        shows_thinking = self.shows_thinking | other.shows_thinking
        return Prompts(self.joints | other.joints, self.trimmed, shows_thinking, between_tools)


def _disagree(one: dict, other: dict) -> bool:
    return any(one.get(key, value) != value for key, value in other.items())


def find_prompts(tokenizer: Any, template: Any) -> Prompts:
    """Describe the template's prompts, or raise CannotFollow. Tools are left out if only they cannot be described."""
    render = _Renderer(tokenizer, template)
    found = _with_chats(Prompts(), render, _CHATS, has_tools=False)
    for chat in _IF_POSSIBLE:
        with suppress(CannotFollow):
            found = _with_chats(found, render, (chat,), has_tools=False)
    with suppress(CannotFollow):
        found = _with_chats(found, render, _WITH_TOOLS, has_tools=True)
    found.trimmed = found.trimmed | set(_trimmed_kinds(render, found))
    _take_out_default_system(found)
    return found


class _Renderer:
    def __init__(self, tokenizer: Any, template: Any) -> None:
        self.tokenizer = tokenizer
        named = template if isinstance(template, dict) else {"default": template}
        self.sources = {name: STRFTIME.sub(_marked_date, source) for name, source in named.items()}
        self.wants_parts = False  # it takes a message's content as a list of typed parts
        self.wants_parts = _mark("user") not in self._try([{"role": "user", "content": _mark("user")}])
        self.takes_system = bool(self._try(_messages("SU")[0]))

    def _try(self, messages: list[dict[str, Any]]) -> str:
        with suppress(CannotFollow):
            return self(messages, None, False)
        return ""

    def __call__(self, messages: list[dict[str, Any]], tools: Any, no_thinking: bool) -> str:
        if self.wants_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        options = {"enable_thinking": False, "thinking": False} if no_thinking else {}
        try:
            source = self.sources["tool_use" if tools and "tool_use" in self.sources else "default"]
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise CannotFollow(f"the chat template refuses an ordinary conversation ({error!s:.100})") from None


def _marked_date(call: re.Match[str]) -> str:
    return repr(re.sub(r"%(\w)", _mark(r"date\1"), call[2]))


def _messages(chat: str, padding: str = "") -> tuple[list[dict[str, Any]], list[tuple[str, str, bool]]]:
    """Return a conversation, and each text in it with its kind and `is_latest`."""
    messages: list[dict[str, Any]] = []
    texts: list[tuple[str, str, bool]] = []

    def text(kind: str) -> str:
        words = f'{kind}{len(texts)}x "é" x{len(texts)}{kind}' if kind != "name" else f"name{len(texts)}x"
        texts.append((kind, words, len(messages) >= chat.rindex("U")))
        return padding + words + padding

    def call() -> dict[str, Any]:
        name, arguments = text("name"), {"city": f"arguments{len(texts)}x", "days": [1, 2]}
        texts.append(("arguments", json.dumps(arguments), texts[-1][2]))
        return {"id": f"{len(texts):09}", "type": "function", "function": {"name": name, "arguments": arguments}}

    for letter in chat:
        turn: dict[str, Any] = {"role": _ROLES.get(letter, "assistant")}
        if letter in "RDE":
            turn |= dict.fromkeys(REASONING_KEYS, text("thinking"))
        turn["content"] = "" if letter in "CE" else text(turn["role"])
        if letter in "CDE":
            turn["tool_calls"] = [call() for _ in range(2 if letter == "D" else 1)]
        if letter == "T":
            turn["tool_call_id"] = f"{len(texts):09}"
        messages.append(turn)
    return messages, texts


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "description": "?", "parameters": parameters}}


def _with_chats(found: Prompts, render: _Renderer, chats: tuple[str, ...], has_tools: bool) -> Prompts:
    for chat, has_system, no_thinking in product(chats, {False, render.takes_system}, (False, True)):
        for one in _read_prompt(render, chat, has_system, has_tools, no_thinking):
            found = found.joined(one)
    return found


def _read_prompt(
    render: _Renderer, chat: str, has_system: bool, has_tools: bool, no_thinking: bool
) -> Iterator[Prompts]:
    """Yield each thing that one conversation shows."""
    messages, texts = _messages(chat)
    system = [{"role": "system", "content": _mark("system")}] * has_system
    tools = [_tool("first"), _tool("second")] if has_tools else None
    rest = render(system + messages, tools, no_thinking)
    if tools:
        if not (listed := re.search("(.*?)".join(re.escape(json.dumps(tool)) for tool in tools), rest, re.DOTALL)):
            raise CannotFollow("the chat template does not list tools as JSON")
        rest = rest.replace(listed[0], _mark("tools"))
        yield Prompts(between_tools=listed[1])

    before = "start"
    for kind, text, is_latest in texts:
        if kind == "thinking":
            yield Prompts(shows_thinking={is_latest: text in rest})
            if text not in rest:
                continue
        if rest.count(text) != 1:
            raise CannotFollow(f"the chat template drops, repeats, moves or rewrites the text of the {kind}")
        joint, _, rest = rest.partition(text)
        yield Prompts({Cell(before, kind, has_system, has_tools, no_thinking, is_latest): joint})
        before = kind
    yield Prompts({Cell(before, "end", has_system, has_tools, no_thinking, True): rest})


def _trimmed_kinds(render: _Renderer, found: Prompts) -> Iterator[str]:
    has_tools = found.has(has_tools=True)
    messages, texts = _messages("S" * render.takes_system + ("UAUCT" if has_tools else "UAU"), _PADDING)
    prompt = render(messages, [_tool("first")] if has_tools else None, False)
    return (kind for kind, text, _ in texts if _PADDING + text + _PADDING not in prompt and kind != "arguments")


def _take_out_default_system(found: Prompts) -> None:
    """Where a conversation without a system prompt just gets a default one, keep only the joints that have one."""
    first = Cell("start", "user", False, False, False, True)
    opening, mark, closing = found.joints.get(first._replace(has_system=True), "").partition(_mark("system"))
    default = found.joints[first].removeprefix(opening).removesuffix(closing)
    without = {cell: joint for cell, joint in found.joints.items() if not cell.has_system}
    # A Modelfile has no escapes, so it cannot quote every text.
    if not mark or not default.replace("\n", "").isprintable() or re.search(f'^$|"""|"$|{VARIABLE.pattern}', default):
        return
    if all(found.joints[cell._replace(has_system=True)].replace(mark, default) == without[cell] for cell in without):
        found.joints = {cell: joint for cell, joint in found.joints.items() if cell.has_system}
        found.default_system = default

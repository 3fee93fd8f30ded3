"""A conversation's text under the model's chat template, and where in it the assistant speaks.

Few templates mark the assistant's turns, and many rewrite earlier turns as the conversation grows, so neither markers
nor prefixes can be relied on. Instead the conversation is rendered again with one answer replaced by a mark. What
stands before and after the mark is the template's and the other turns'; the rest is that answer.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from ..system.errors import UserError
from .rows import Conversation, Message, is_learned

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MARK = "mark5d1c9e7a"
_QUESTION, _MARKED_ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"value": _MARK}}}
_MARKED_CALL = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_MARKED_RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": _MARK}
_PARAMETERS = {"type": "object", "properties": {"value": {"type": "string", "description": "?"}}, "required": ["value"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "?", "parameters": _PARAMETERS}}
_MARKED_TOOL = {"type": "function", "function": {"name": _MARK, "description": "?", "parameters": _PARAMETERS}}
_REASONING = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_MOST_CLOSING_WORDS = 12
_TODAY = datetime(2025, 1, 1)  # for templates that print the date, which would change the tokens overnight


class ChatTemplate:
    def __init__(self, tokenizer: Any, with_tools: bool, stops: Sequence[str] = ()) -> None:
        """`stops` are the tokens at which an engine stops."""
        self.tokenizer, self.stops = tokenizer, stops
        self.is_plain = not tokenizer.chat_template
        try:
            source = PLAIN_TEMPLATE if self.is_plain else tokenizer.get_chat_template(tools=[] if with_tools else None)
        except ValueError as error:
            raise UserError(str(error)) from None
        self.source = re.sub(r"strftime_now\((['\"])(.*?)\1\)", lambda call: repr(_TODAY.strftime(call[2])), source)
        tokens = sorted(filter(str.strip, {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}), key=len)
        # There can be thousands, so the pattern looks at the first character before it tries them, longest first.
        initials = "".join({re.escape(token[0]) for token in tokens})
        special = f"(?=[{initials}])(?:{'|'.join(map(re.escape, reversed(tokens)))})" if tokens else "(?!)"
        self.symbol = re.compile(f"{special}|.", re.DOTALL)
        self.end_of_turn = re.compile(rf"\s*({special})?")
        self.wants_parts = self.wants_json_text = False
        tools = [_TOOL] if with_tools else None
        if not self._shows([_QUESTION, _MARKED_ANSWER], tools, 1):
            self.wants_parts = True  # content as a list of typed parts
            self.wants_parts = self._shows([_QUESTION, _MARKED_ANSWER], tools, 1)
        prompt = self.render([_QUESTION], tools, add_generation_prompt=True)
        self.header = prompt[len(self._shared_start(prompt, self.render([_QUESTION], tools))) :]
        self.closing = self._around_mark([_QUESTION, _MARKED_ANSWER], tools)[1]
        if len(self.closing.split()) > _MOST_CLOSING_WORDS:
            problem = (
                f"the model's chat template puts an answer inside a text of its own ({self.closing.strip()!r:.80})."
            )
            raise UserError(f"{problem} Give the row as text or input_ids.")
        self.knows_tools = self._shows([_QUESTION], [_MARKED_TOOL], 1)
        used_tool: list[Any] = [_QUESTION, _MARKED_CALL, _MARKED_RESULT]
        self.knows_calls = self._shows(used_tool, tools, 2)
        if not self.knows_calls or f"{{'value': '{_MARK}'}}" in self.render(used_tool, tools):
            self.wants_json_text = True  # a call's arguments
            self.knows_calls = self.wants_json_text = self._shows(used_tool, tools, 2)

    def _shows(self, messages: list[Message], tools: Any, marks: int) -> bool:
        with suppress(UserError):
            return self.render(messages, tools).count(_MARK) >= marks
        return False

    def _in_its_form(self, message: Message) -> Message:
        if self.wants_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.wants_json_text and "tool_calls" in message:
            functions = (call["function"] for call in message["tool_calls"])
            functions = (f | {"arguments": as_json_text(f["arguments"])} for f in functions)
            message = message | {
                "tool_calls": [c | {"function": f} for c, f in zip(message["tool_calls"], functions, strict=True)]
            }
        if reasoning := reasoning_of(message):
            message = message | dict.fromkeys(_REASONING, reasoning)
        return message

    def spell_out_tools(self, conversation: Conversation) -> Conversation:
        """Write tools, calls and results as the turns' text, where the template would drop or refuse them."""
        messages, tools = conversation
        if tools and not self.knows_tools:
            listed = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
            messages, tools = [messages[0] | {"content": f"{listed}\n{messages[0]['content']}"}, *messages[1:]], None
        return Conversation(messages if self.knows_calls else _calls_as_text(messages), tools)

    def text(self, conversation: Conversation) -> str:
        return self.render(*conversation) + self._missing_end(conversation)

    def prompt(self, conversation: Conversation) -> str:
        """What the model is given to write the next turn."""
        return self.render(*self.spell_out_tools(conversation), add_generation_prompt=True)

    def answers(self, conversation: Conversation, text: str) -> Iterator[tuple[int, int]]:
        """The start and end in `text` of each turn to learn: from the generation prompt through the end of turn."""
        messages, tools = conversation
        length, end = len(text) - len(self._missing_end(conversation)), 0
        for index in (index for index, message in enumerate(messages) if is_learned(message)):
            earlier, turn, later = messages[:index], messages[index], messages[index + 1 :]
            if "tool_calls" in turn:
                # Templates check that results follow calls: the start is found with neither, the end with both.
                asks_again = next((at for at, message in enumerate(later) if message["role"] == "user"), len(later))
                before, _ = self._around_mark([*earlier, _MARKED_ANSWER, *later[asks_again:]], tools)
                *calls, last = turn["tool_calls"]
                marked = last | {"function": last["function"] | {"arguments": {"value": _MARK}}}
                so_far = [*earlier, turn | {"tool_calls": [*calls, marked]}]
                after, closing = self._around_mark(so_far + later, tools)[1], self._around_mark(so_far, tools)[1]
            else:
                before, after = self._around_mark([*earlier, _MARKED_ANSWER, *later], tools)
                closing = self.closing
            start = len(before) if text.startswith(before) else len(self._shared_start(before, text))
            # What a template puts between its generation prompt and the answer, such as <think>, the model must write.
            if self.header and (at := text.rfind(self.header, end, start)) >= 0:
                start = at + len(self.header)
            # The turn ends with what follows it whether or not the conversation goes on; else with the next token.
            ending = self._shared_start(closing, after).rstrip() or self.end_of_turn.match(after)[0]  # type: ignore[index]
            if self.tokenizer.eos_token:  # some templates always go on to open another turn
                ending = "".join(ending.partition(self.tokenizer.eos_token)[:2])
            end = length - len(after) + len(ending) if later or length == len(text) else len(text)
            yield start, end

    def _missing_end(self, conversation: Conversation) -> str:
        """A model must learn to stop, even if its template ends the last answer with nothing."""
        is_missing = not self.closing.strip() and conversation.messages[-1]["role"] == "assistant"
        return (self.tokenizer.eos_token or "") if is_missing else ""

    def _shared_start(self, short: str, other: str) -> str:
        """The common prefix, never ending inside a special token."""
        differing = (each for each in self.symbol.finditer(short) if not other.startswith(each[0], each.start()))
        return next((short[: symbol.start()] for symbol in differing), short)

    def _around_mark(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        before, mark, after = self.render(messages, tools).partition(_MARK)
        if not mark:
            raise UserError("the model's chat template drops an assistant's turn. Give the row as text or input_ids.")
        return before, after

    def render(self, messages: list[Message], tools: Any, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(map(self._in_its_form, messages)),
                tools=tools,
                chat_template=self.source,
                tokenize=False,
                **options,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(
                f"the model's chat template refuses these turns ({', '.join(turn['role'] for turn in messages[:8])}): "
                f"{str(error).rstrip('.'):.300}. Change the row to suit it, or give it as text or input_ids."
            ) from None


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in _REASONING if isinstance(message.get(key), str)), "")


def as_json_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _calls_as_text(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for index, message in enumerate(messages):
        turn = dict(message)
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls", [])]
        tagged = [f"<tool_call>{call}</tool_call>" for call in calls]
        turn["content"] = "\n".join(filter(None, [turn["content"], *tagged]))
        if turn["role"] == "tool":
            # The results of several calls share a turn, since many templates insist that speakers alternate.
            earlier = turns.pop()["content"] + "\n" if index and messages[index - 1]["role"] == "tool" else ""
            turn = {"role": "user", "content": f"{earlier}<tool_response>{turn['content']}</tool_response>"}
        turns.append(turn)
    return turns

"""Renders a conversation with the model's chat template, and finds where in the text the assistant speaks.

Few templates mark the assistant's turns, and many rewrite earlier turns as the conversation grows, so neither markers
nor prefixes can be relied on. Instead the conversation is rendered again with one answer replaced by a mark. What
stands before and after the mark is the template's and the other turns'; the rest is that answer.

A template's date is always 1 January 2025, so that the tokens never change.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from ..system.errors import UserError
from .rows import Conversation, Message, added_prefix, is_learned

_PLAIN_TURNS = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MARK = "mark5d1c9e7a"
_QUESTION = {"role": "user", "content": "?"}
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"value": _MARK}}}
_MARKED_CALL = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_MARKED_RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": _MARK}
_PARAMETERS = {"type": "object", "properties": {"value": {"type": "string", "description": "?"}}, "required": ["value"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "?", "parameters": _PARAMETERS}}
_MARKED_TOOL = {"type": "function", "function": {"name": _MARK, "description": "?", "parameters": _PARAMETERS}}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_MOST_CLOSING_WORDS = 12
STRFTIME = re.compile(r"strftime_now\((['\"])(.*?)\1\)")
_TODAY = datetime(2025, 1, 1)  # for templates that print the date, which would change the tokens overnight


def plain_template(tokenizer: Any) -> str:
    """Return the template of a model that has none. Its text has the tokens that the same words have as plain text."""
    prefix, words = added_prefix(tokenizer), "User: a"
    if not prefix:
        return _PLAIN_TURNS
    opening = "".join(tokenizer.convert_ids_to_tokens(prefix))
    wanted, found = tokenizer([words, opening + words], add_special_tokens=False)["input_ids"]
    # Some tokenizers add a space at the start, and not after a special token.
    space = "" if found == prefix + wanted else " "
    return f"{{{{ {json.dumps(opening + space)} }}}}{_PLAIN_TURNS}"


class ChatTemplate:
    """Wraps a tokenizer's chat template, and learns its habits by rendering a few marked conversations."""

    def __init__(self, tokenizer: Any, with_tools: bool, stops: Sequence[str] = ()) -> None:
        """Prepare the tokenizer's chat template. `stops` are the tokens at which an engine stops."""
        self.tokenizer = tokenizer
        self.stops = stops
        self.is_plain = not tokenizer.chat_template
        try:
            source = (
                plain_template(tokenizer)
                if self.is_plain
                else tokenizer.get_chat_template(tools=[] if with_tools else None)
            )
        except ValueError as error:
            raise UserError(str(error)) from None
        self.source = STRFTIME.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        special = _special_token_pattern(tokenizer)
        self.symbol = re.compile(f"{special}|.", re.DOTALL)  # a whole special token, or else one character
        self.end_of_turn = re.compile(rf"\s*({special})?")
        self.wants_parts = False  # it takes a turn's content as a list of typed parts
        self.wants_json_text = False  # it takes a call's arguments as JSON text

        tools = [_TOOL] if with_tools else None
        if not self._keeps_marks([_QUESTION, _MARKED_ANSWER], tools, 1):
            self.wants_parts = True  # try the other form, and keep it if that works
            self.wants_parts = self._keeps_marks([_QUESTION, _MARKED_ANSWER], tools, 1)

        # The header is the generation prompt, and the closing is what follows the last answer.
        prompt = self.render([_QUESTION], tools, add_generation_prompt=True)
        question = self._common_prefix(prompt, self.render([_QUESTION], tools))
        self.header = prompt[len(question) :]
        _, self.closing = self._around_mark([_QUESTION, _MARKED_ANSWER], tools)
        if len(self.closing.split()) > _MOST_CLOSING_WORDS:
            raise UserError(
                f"the model's chat template puts an answer inside a text of its own ({self.closing.strip()!r:.80}). "
                "Give the row as text or input_ids."
            )

        self.knows_tools = self._keeps_marks([_QUESTION], [_MARKED_TOOL], 1)
        used_tool: list[Any] = [_QUESTION, _MARKED_CALL, _MARKED_RESULT]
        self.knows_calls = self._keeps_marks(used_tool, tools, 2)
        as_python_dict = f"{{'value': '{_MARK}'}}"
        if not self.knows_calls or as_python_dict in self.render(used_tool, tools):
            self.wants_json_text = True  # as above
            self.knows_calls = self._keeps_marks(used_tool, tools, 2)
            self.wants_json_text = self.knows_calls

    def _keeps_marks(self, messages: list[Message], tools: Any, marks: int) -> bool:
        """Say whether the template renders these messages with all their marks."""
        with suppress(UserError):
            return self.render(messages, tools).count(_MARK) >= marks
        return False

    def _adapt_message(self, message: Message) -> Message:
        """Return a message in the form that this template reads."""
        if self.wants_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.wants_json_text and "tool_calls" in message:
            calls = [
                _with_arguments(call, as_json_text(call["function"]["arguments"])) for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
        reasoning = reasoning_of(message)
        if reasoning:
            message = message | dict.fromkeys(REASONING_KEYS, reasoning)
        return message

    def spell_out_tools(self, conversation: Conversation) -> Conversation:
        """Write tools, calls and results as the turns' text, where the template would drop or refuse them."""
        messages, tools = conversation
        if tools and not self.knows_tools:
            listed = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
            first, *others = messages
            messages = [first | {"content": f"{listed}\n{first['content']}"}, *others]
            tools = None
        return Conversation(messages if self.knows_calls else _calls_as_text(messages), tools)

    def text(self, conversation: Conversation) -> str:
        """Render a finished conversation."""
        return self.render(*conversation) + self._missing_end(conversation)

    def prompt(self, conversation: Conversation) -> str:
        """Render what the model is given when it has to write the next turn."""
        return self.render(*self.spell_out_tools(conversation), add_generation_prompt=True)

    def answers(self, conversation: Conversation, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end in `text` of each learned turn: after the generation prompt, to the end of turn."""
        messages, tools = conversation
        rendered_length = len(text) - len(self._missing_end(conversation))
        end = 0
        for index, turn in enumerate(messages):
            if not is_learned(turn):
                continue
            earlier, later = messages[:index], messages[index + 1 :]
            if "tool_calls" in turn:
                before, after, closing = self._around_calls(earlier, turn, later, tools)
            else:
                before, after = self._around_mark([*earlier, _MARKED_ANSWER, *later], tools)
                closing = self.closing
            start = len(before) if text.startswith(before) else len(self._common_prefix(before, text))
            # What a template puts between its generation prompt and the answer, such as <think>, the model must write.
            header_start = text.rfind(self.header, end, start)
            if self.header and header_start >= 0:
                start = header_start + len(self.header)
            # The turn ends with what follows it whether or not the conversation goes on; else with the next token.
            ending = self._common_prefix(closing, after).rstrip()
            if not ending:
                ending = self.end_of_turn.match(after)[0]  # type: ignore[index]
            if self.tokenizer.eos_token:  # some templates always go on to open another turn
                before_eos, eos, _ = ending.partition(self.tokenizer.eos_token)
                ending = before_eos + eos
            has_added_end = not later and rendered_length < len(text)
            end = len(text) if has_added_end else rendered_length - len(after) + len(ending)
            yield start, end

    def _around_calls(
        self, earlier: list[Message], turn: Message, later: list[Message], tools: Any
    ) -> tuple[str, str, str]:
        """Return the text before a turn that calls tools, the text after it, and what would follow it as the last turn.

        Templates check that results follow calls. So the start is found with neither of them, and the end with both.
        """
        next_question = next((at for at, message in enumerate(later) if message["role"] == "user"), len(later))
        before, _ = self._around_mark([*earlier, _MARKED_ANSWER, *later[next_question:]], tools)
        *calls, last_call = turn["tool_calls"]
        marked_turn = turn | {"tool_calls": [*calls, _with_arguments(last_call, {"value": _MARK})]}
        _, after = self._around_mark([*earlier, marked_turn, *later], tools)
        _, closing = self._around_mark([*earlier, marked_turn], tools)
        return before, after, closing

    def _missing_end(self, conversation: Conversation) -> str:
        """Return the end-of-sequence token if the template ends the last answer with nothing. A model must stop."""
        is_missing = not self.closing.strip() and conversation.messages[-1]["role"] == "assistant"
        return (self.tokenizer.eos_token or "") if is_missing else ""

    def _common_prefix(self, text: str, other: str) -> str:
        """Return the longest start that two texts share and that does not end inside a special token."""
        for symbol in self.symbol.finditer(text):
            if not other.startswith(symbol[0], symbol.start()):
                return text[: symbol.start()]
        return text

    def _around_mark(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """Render the messages, and return the text before the mark and the text after it."""
        before, mark, after = self.render(messages, tools).partition(_MARK)
        if not mark:
            raise UserError("the model's chat template drops an assistant's turn. Give the row as text or input_ids.")
        return before, after

    def render(self, messages: list[Message], tools: Any, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(map(self._adapt_message, messages)),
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


def _special_token_pattern(tokenizer: Any) -> str:
    """Return a regular expression for any one of the tokenizer's special or added tokens."""
    tokens = [token for token in {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()} if token.strip()]
    if not tokens:
        return "(?!)"  # this never matches
    # There can be thousands, so the pattern looks at the first character before it tries them, longest first.
    initials = "".join({re.escape(token[0]) for token in tokens})
    alternatives = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return f"(?=[{initials}])(?:{alternatives})"


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), "")


def as_json_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """Rewrite tool calls and their results as tagged text, in the assistant's and the user's turns."""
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

"""What a row of a data set means: a text, a conversation, or tokens."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..model.batch import IGNORED, Document
from ..system.errors import UserError, did_you_mean

MAX_TURNS = 10_000

# Each field, and the columns that can hold it; the first that a row has is taken. --columns names others.
FIELDS = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "completion_mask": ("completion_mask",),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
    "loss_mask": ("loss_mask", "loss_masks", "label_mask"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "input"),
    "completion": ("completion", "response", "output", "solution", "answer"),
    "context": ("input", "context"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "text": ("text",),
}
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # a token is learned where all are 1
# The fields that a row needs, and those it may have. Best first: Alpaca also has a `text`, and many chats a `prompt`.
FORMS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("input_ids",): ("labels", "attention_mask", *_MASKS),
    ("messages",): ("system", "tools"),
    ("prompt", "completion"): ("context", "history", "system", "tools"),
    ("text",): (),
}
_TURN_MARKS = ("weight", "loss", "loss_scale", "train", "training", "masked")
_VERDICTS = ("label", "kto_tag")  # of KTO's rows
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}

Columns = tuple[tuple[str, str], ...]  # (field, column) pairs from --columns
Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None


class Passage(NamedTuple):
    """A stretch of a running text, with some of the text around it. `after` is empty at the end of the file."""

    before: str
    text: str
    after: str


class LeftOut(NamedTuple):
    reason: str
    is_broken: bool = False  # that stops a run, unless it comes up in a stream. The reason then names its place


class Remark(NamedTuple):
    """About a source, among its rows."""

    text: str


_EMPTY = LeftOut("for being empty")


def parse_columns(pairs: Sequence[str]) -> Columns:
    fields = {name: field for field, names in FIELDS.items() for name in names} | {field: field for field in FIELDS}
    columns: dict[str, str] = {}
    for pair in pairs:
        name, _, column = pair.partition("=")
        field = fields.get(folded(name))
        if not field or not column.strip() or field in columns:
            hint = f"The fields are {', '.join(FIELDS)}.{'' if field else did_you_mean(name, FIELDS)}"
            raise UserError(f"--columns {pair!r}: write FIELD=COLUMN, as in prompt=Frage, with each field once. {hint}")
        columns[field] = folded(column)
    return tuple(columns.items())


def folded(name: object) -> str:
    return "_".join(str(name).replace("\ufeff", "").casefold().split())


@functools.lru_cache(maxsize=256)
def match_columns(names: tuple[str, ...], columns: Columns) -> tuple[tuple[str, ...], dict[str, str]]:
    """The form of a row with these column names, empty if there is none, and the column of each field."""
    present = {folded(name): name for name in names}
    named = {field: present[column] for field, column in columns if column in present}
    found = dict(named)
    for field, candidates in FIELDS.items():
        for name in candidates:
            if name in present and field not in found and present[name] not in found.values():
                found[field] = present[name]
    forms = [form for form in FORMS if named.keys() & form] or list(FORMS)
    form = next((form for form in forms if found.keys() >= set(form)), ())
    for field in form:
        if len(twins := [name for name in names if folded(name) == folded(found[field])]) > 1:
            raise UserError(f"the columns {twins} have the same name. Rename all but one.")
    return form, found


def unknown_columns(names: tuple[str, ...]) -> UserError:
    return UserError(
        f"cannot tell what to learn from the columns {str(list(names))[:300]}. Expected text, messages, "
        "conversations, prompt and completion, question and answer, instruction and output, or input_ids. "
        "Name yours, as in --columns text=body or --columns prompt=Frage completion=Antwort."
    )


def parse_row(record: dict[str, Any], columns: Columns, vocab_size: int) -> tuple[Any, tuple[str, ...]]:
    """A str, Conversation, Document or LeftOut, and the columns that it was made from."""
    # An empty cell is no column, since tables that mix forms have every column in every row; unless it was asked for.
    filled = [name for name, value in record.items() if value not in (None, "")]
    named = [name for name in record if name not in filled and any(folded(name) == each for _, each in columns)]
    form, found = match_columns((*filled, *named), columns)
    if not form and filled and not match_columns(tuple(record), columns)[0]:
        raise unknown_columns(tuple(record))
    if not form or any(found[field] in named for field in form):
        return _EMPTY, ()
    fields = [field for field in (*form, *FORMS[form]) if found.get(field) in filled]
    values, source = {field: record[found[field]] for field in fields}, tuple(found[field] for field in fields)
    if form == ("input_ids",):
        return _tokens(values, vocab_size), source
    if form == ("text",):
        text = _text(values["text"], found["text"])
        return text if text.strip() else _EMPTY, source
    if any(folded(value) == "false" for name, value in record.items() if folded(name) in _VERDICTS):
        return LeftOut("as an answer that is labelled false"), source
    if form == ("messages",):
        turns = _list(values["messages"], found["messages"])
    else:
        turns = []
        for pair in _list(values.get("history", []), "history"):  # Alpaca's earlier [prompt, completion] pairs
            is_pair = isinstance(pair, list) and len(pair) == 2
            turns += _turns(pair[0], "user") + _turns(pair[1], "assistant") if is_pair else [pair]
        prompt = values["prompt"]
        if context := _text(values.get("context", ""), found.get("context", "")).strip():
            prompt = f"{_text(prompt, found['prompt'])}\n\n{context}"
        # As in TRL, the answers within a prompt are not learned.
        turns += [turn | {"weight": 0} for turn in _turns(_chat_in_a_cell(prompt), "user")]
        turns += _turns(_chat_in_a_cell(values["completion"]), "assistant")
    if len(turns) > MAX_TURNS:
        raise UserError(f"the conversation has {len(turns):,} turns, and the limit is {MAX_TURNS:,}. Split it.")
    messages = [_with_its_marks(_message(turn)) for turn in turns]
    system = _message({"role": "system", "content": values.get("system")})
    if system not in messages[:1]:
        messages.insert(0, system)
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    if not any(map(is_learned, messages)):
        return LeftOut("without an assistant's answer"), source
    return Conversation(messages, _list(values.get("tools", []), "tools") or None), source


def is_learned(message: Message) -> bool:
    has_answer = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_answer and message.get("weight") != 0


def _with_its_marks(message: Message) -> Message:
    """Other tools' ways to say that a turn is not learned, as "weight": 0."""
    marks = {key: message.pop(key) for key in _TURN_MARKS if key in message}
    if message["role"] != "assistant":
        return message
    if partial := [key for key in ("train_detail", "train_details") if key in message]:
        raise UserError(
            f"a turn has {partial[0]}, and a turn is learned whole or not at all. Give input_ids and labels."
        )
    for key, value in marks.items():
        if not (_is_false(value) or folded(value) in ("1", "1.0", "true")):
            raise UserError(
                f"a turn has {key}={value!r:.60}, and turns are not weighted. Give 0 or 1, or true or false."
            )
    is_learned = all(_is_false(value) == (key == "masked") for key, value in marks.items())
    return message if is_learned else message | {"weight": 0}


def _is_false(value: Any) -> bool:
    return folded(value) in ("0", "0.0", "false")


def _chat_in_a_cell(value: Any) -> Any:
    turns = _decoded(value) if isinstance(value, str) and value.startswith("[") else None
    is_chat = isinstance(turns, list) and all(isinstance(t, dict) and t.keys() >= {"role", "content"} for t in turns)
    return turns if turns and is_chat else value


def _turns(value: Any, role: str) -> list[Any]:
    is_chat = isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)
    return value if is_chat else [{"role": role, "content": value}]


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"a turn must be an object with role and content, not {turn!r:.60}.")
    # Parquet gives every turn every key, and templates test for keys.
    message = {folded(key): value for key, value in turn.items() if value not in (None, [])}
    speaker = message.pop("role", None) or message.pop("from", None)
    if not {"content", "value", "tool_calls", "function_call"} & set(map(folded, turn)):
        raise UserError(f"a turn has the keys {list(turn)}. It needs role and content, or from and value.")
    content = message.pop("content", message.pop("value", ""))
    if folded(speaker) == "function_call":  # ShareGPT's way to call a tool
        speaker, content, message["tool_calls"] = "assistant", "", content
    if folded(speaker) not in _ROLES:
        raise UserError(f"a turn has the role {speaker!r:.60}. Use system, user, assistant or tool.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), "a turn") for part in content)
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = _decoded(calls)
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"role": _ROLES[folded(speaker)], "content": _text(content, "a turn")}


def _tool_call(call: Any) -> dict[str, Any]:
    """The form that chat templates expect, with the arguments as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"a tool call must be an object with name and arguments, not {call!r:.60}.")
    function = {"name": function["name"], "arguments": _decoded(function.get("arguments") or {})}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _text(value: Any, name: str) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    raise UserError(f"{name} holds {value!r:.60}, which is not text. Correct it, or name another with --columns.")


def _decoded(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(items := _decoded(value), list):
        raise UserError(f"{name} holds {value!r:.60}. Make it a JSON list, or name another column with --columns.")
    return items


def _tokens(values: dict[str, Any], vocab_size: int) -> Document:
    ids = _list(values["input_ids"], "input_ids")
    arrays = []
    for name in ("input_ids", "labels", "attention_mask", *(mask for mask in _MASKS if mask in values)):
        numbers = _list(values.get(name, ids if name == "labels" else [1] * len(ids)), name)
        if name not in ("input_ids", "labels"):
            numbers = [int(number) if number in (0, 1) else number for number in numbers]  # true and 1.0 will do
        if len(numbers) != len(ids):
            raise UserError(f"there are {len(ids)} input_ids but {len(numbers)} {name}. Give one for each token.")
        if not set(map(type, numbers)) <= {int}:
            wrong = next(number for number in numbers if type(number) is not int)
            raise UserError(f"{name} holds {wrong!r:.60}. It must be a flat list of whole numbers.")
        distinct = set(numbers) - ({IGNORED} if name == "labels" else set())
        if distinct and (min(distinct) < 0 or max(distinct) >= vocab_size):
            raise UserError(
                f"{name} holds {min(distinct) if min(distinct) < 0 else max(distinct)}, outside the model's vocabulary "
                f"(0 to {vocab_size - 1}). Tokenize with this model's tokenizer, or give the text."
            )
        arrays.append(np.array(numbers, dtype=np.int64))
    real = arrays[2] != 0
    labels = np.where(np.all(arrays[2:], axis=0), arrays[1], IGNORED)
    return Document(arrays[0][real], labels[real])


def added_prefix(tokenizer: Any) -> list[int]:
    """The tokens that the tokenizer puts before every text: a beginning-of-text token, or none."""
    usual, bare = tokenizer("a")["input_ids"], tokenizer("a", add_special_tokens=False)["input_ids"]
    return usual[: usual.index(bare[0])] if bare else []


def kept_columns(record: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """What --keep_columns asks of a row, under the names that it gives."""
    present = {folded(name): value for name, value in record.items()} if isinstance(record, dict) else {}
    for name in names:
        if folded(name) not in present:
            raise UserError(f"the row has no column {name!r}, only {list(present)}. Add it, or change --keep_columns.")
        try:
            json.dumps(present[folded(name)])
        except (TypeError, ValueError):
            value = present[folded(name)]
            raise UserError(f"{name} holds {value!r:.60}. --keep_columns takes what JSON can hold.") from None
    return {name: present[folded(name)] for name in names}

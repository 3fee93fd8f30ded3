"""Works out what a row of a data set holds: a text, a conversation, or tokens.

FIELDS and FORMS list the columns. Within a conversation:

- A turn is not learned if its `weight`, `loss`, `loss_scale`, `train` or `training` is 0 or false, if it is `masked`,
  or if it is inside a `prompt`. Other weights are refused. A conversation whose `label` is false is left out.
- Reasoning is `<think>...</think>` in the content, or a turn's `reasoning_content`, `reasoning` or `thinking`.
  Templates often drop that of earlier answers, and the run says so.
- Tool calls are learned, and their results are not. Where the template cannot render tools, they become tagged text.
"""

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
_TURN_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train", "training", "masked")
_KTO_LABELS = ("label", "kto_tag")  # in a preference data set for KTO, these say whether an answer is good
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}

Columns = tuple[tuple[str, str], ...]  # (field, column) pairs from --columns
Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None


class Passage(NamedTuple):
    """Holds a stretch of a running text, with some of the text around it. `after` is empty at the end of the file."""

    before: str
    text: str
    after: str


class LeftOut(NamedTuple):
    """Stands in for a row that is not used, and says why."""

    reason: str  # goes on from "left out ...". For a broken row it is a whole message, with the file and line
    is_broken: bool = False  # a broken row stops the run, unless it comes up in a stream


class Remark(NamedTuple):
    """Carries a note about a whole file, such as its encoding, among the file's rows."""

    text: str


_EMPTY = LeftOut("for being empty")


def parse_columns(pairs: Sequence[str]) -> Columns:
    """Parse the FIELD=COLUMN pairs of --columns. A field may go by any of its usual column names."""
    fields = {name: field for field, names in FIELDS.items() for name in names}
    fields |= {field: field for field in FIELDS}
    columns: dict[str, str] = {}
    for pair in pairs:
        name, _, column = pair.partition("=")
        field = fields.get(normalize_name(name))
        if not field or not column.strip() or field in columns:
            hint = f"The fields are {', '.join(FIELDS)}.{'' if field else did_you_mean(name, FIELDS)}"
            raise UserError(f"--columns {pair!r}: write FIELD=COLUMN, as in prompt=Frage, with each field once. {hint}")
        columns[field] = normalize_name(column)
    return tuple(columns.items())


def normalize_name(name: object) -> str:
    """Return a name in lower case, with underscores for spaces, so that " System Prompt" matches system_prompt."""
    return "_".join(str(name).replace("\ufeff", "").casefold().split())


@functools.lru_cache(maxsize=256)
def match_columns(names: tuple[str, ...], columns: Columns) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the form of a row with these column names (empty if none fits), and the column that holds each field."""
    present = {normalize_name(name): name for name in names}
    named = {field: present[column] for field, column in columns if column in present}
    found = dict(named)
    for field, candidates in FIELDS.items():
        for name in candidates:
            if name in present and field not in found and present[name] not in found.values():
                found[field] = present[name]
    # If --columns names a field that some form needs, only those forms are tried.
    forms = [form for form in FORMS if named.keys() & form] or list(FORMS)
    form = next((form for form in forms if found.keys() >= set(form)), ())
    for field in form:
        twins = [name for name in names if normalize_name(name) == normalize_name(found[field])]
        if len(twins) > 1:
            raise UserError(f"the columns {twins} have the same name. Rename all but one.")
    return form, found


def unknown_columns(names: tuple[str, ...]) -> UserError:
    return UserError(
        f"cannot tell what to learn from the columns {str(list(names))[:300]}. Expected text, messages, "
        "conversations, prompt and completion, question and answer, instruction and output, or input_ids. "
        "Name yours, as in --columns text=body or --columns prompt=Frage completion=Antwort."
    )


def parse_row(record: dict[str, Any], columns: Columns, vocab_size: int) -> tuple[Any, tuple[str, ...]]:
    """Return what a row holds, as a str, Conversation, Document or LeftOut, and the columns that it was made from."""
    # A table that mixes forms has every column in every row, so an empty cell does not count unless --columns names it.
    filled = [name for name, value in record.items() if value not in (None, "")]
    asked_for = {column for _, column in columns}
    empty_but_named = [name for name in record if name not in filled and normalize_name(name) in asked_for]
    form, found = match_columns((*filled, *empty_but_named), columns)
    if not form and filled and not match_columns(tuple(record), columns)[0]:
        raise unknown_columns(tuple(record))
    if not form or any(found[field] in empty_but_named for field in form):
        return _EMPTY, ()
    fields = [field for field in (*form, *FORMS[form]) if found.get(field) in filled]
    values = {field: record[found[field]] for field in fields}
    origin = tuple(found[field] for field in fields)
    if form == ("input_ids",):
        return _tokens(values, vocab_size), origin
    if form == ("text",):
        text = _text(values["text"], found["text"])
        return text if text.strip() else _EMPTY, origin
    verdicts = [normalize_name(value) for name, value in record.items() if normalize_name(name) in _KTO_LABELS]
    if "false" in verdicts:
        return LeftOut("as an answer that is labelled false"), origin
    if form == ("messages",):
        turns = _list(values["messages"], found["messages"])
    else:
        turns = _prompt_and_completion_turns(values, found)
    return _conversation(turns, values), origin


def _prompt_and_completion_turns(values: dict[str, Any], column_of: dict[str, str]) -> list[Any]:
    """Return the turns of a row that has a prompt and a completion, and perhaps a history and a context."""
    turns = []
    for entry in _list(values.get("history", []), "history"):
        if isinstance(entry, list) and len(entry) == 2:  # Alpaca's earlier [prompt, completion] pairs
            turns += _turns(entry[0], "user") + _turns(entry[1], "assistant")
        else:
            turns.append(entry)
    prompt = values["prompt"]
    context = _text(values.get("context", ""), column_of.get("context", "")).strip()
    if context:
        prompt = f"{_text(prompt, column_of['prompt'])}\n\n{context}"
    # As in TRL, the answers within a prompt are not learned.
    turns += [turn | {"weight": 0} for turn in _turns(_decode_chat(prompt), "user")]
    return turns + _turns(_decode_chat(values["completion"]), "assistant")


def _conversation(turns: list[Any], values: dict[str, Any]) -> Conversation | LeftOut:
    """Make a conversation of the turns, with the system prompt and the tools from the row's other columns."""
    if len(turns) > MAX_TURNS:
        raise UserError(f"the conversation has {len(turns):,} turns, and the limit is {MAX_TURNS:,}. Split it.")
    messages = [_with_turn_weight(_message(turn)) for turn in turns]
    system = _message({"role": "system", "content": values.get("system")})
    if system not in messages[:1]:
        messages.insert(0, system)
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    if not any(map(is_learned, messages)):
        return LeftOut("without an assistant's answer")
    return Conversation(messages, _list(values.get("tools", []), "tools") or None)


def is_learned(message: Message) -> bool:
    """Say whether a turn's tokens get labels, and so count in the loss."""
    has_answer = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_answer and message.get("weight") != 0


def _with_turn_weight(message: Message) -> Message:
    """Replace the keys by which other tools say that a turn is not learned with one: "weight": 0."""
    marks = {key: message.pop(key) for key in _TURN_WEIGHT_KEYS if key in message}
    if message["role"] != "assistant":
        return message
    for key in ("train_detail", "train_details"):
        if key in message:
            raise UserError(f"a turn has {key}, and a turn is learned whole or not at all. Give input_ids and labels.")
    for key, value in marks.items():
        is_true = normalize_name(value) in ("1", "1.0", "true")
        if not is_true and normalize_name(value) not in ("0", "0.0", "false"):
            fix = "Give 0 or 1, or true or false."
            raise UserError(f"a turn has {key}={value!r:.60}, and turns are not weighted. {fix}")
        is_left_out = is_true if key == "masked" else not is_true
        if is_left_out:
            message = message | {"weight": 0}
    return message


def _decode_chat(value: Any) -> Any:
    """Return the turns that a table's cell holds as JSON text. Any other value comes back as it is."""
    turns = _decode_json(value) if isinstance(value, str) and value.startswith("[") else None
    if not turns or not isinstance(turns, list):
        return value
    is_chat = all(isinstance(turn, dict) and turn.keys() >= {"role", "content"} for turn in turns)
    return turns if is_chat else value


def _turns(value: Any, role: str) -> list[Any]:
    """Return `value` if it is a list of turns, and otherwise make it one turn of this role."""
    is_chat = isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)
    return value if is_chat else [{"role": role, "content": value}]


def _message(turn: Any) -> Message:
    """Convert a turn in OpenAI's or ShareGPT's form to the one that chat templates expect."""
    if not isinstance(turn, dict):
        raise UserError(f"a turn must be an object with role and content, not {turn!r:.60}.")
    # Parquet gives every turn every key, and templates test for keys.
    message = {normalize_name(key): value for key, value in turn.items() if value not in (None, [])}
    speaker = message.pop("role", None) or message.pop("from", None)
    if not {"content", "value", "tool_calls", "function_call"} & set(map(normalize_name, turn)):
        raise UserError(f"a turn has the keys {list(turn)}. It needs role and content, or from and value.")
    content = message.pop("content", message.pop("value", ""))
    if normalize_name(speaker) == "function_call":  # ShareGPT's way to call a tool
        message["tool_calls"] = content
        speaker, content = "assistant", ""
    if normalize_name(speaker) not in _ROLES:
        raise UserError(f"a turn has the role {speaker!r:.60}. Use system, user, assistant or tool.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), "a turn") for part in content)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls:
        calls = _decode_json(calls)
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"role": _ROLES[normalize_name(speaker)], "content": _text(content, "a turn")}


def _tool_call(call: Any) -> dict[str, Any]:
    """Convert a tool call to the form that chat templates expect, with the arguments as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"a tool call must be an object with name and arguments, not {call!r:.60}.")
    function = {"name": function["name"], "arguments": _decode_json(function.get("arguments") or {})}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _text(value: Any, name: str) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    raise UserError(f"{name} holds {value!r:.60}, which is not text. Correct it, or name another with --columns.")


def _decode_json(value: Any) -> Any:
    """Decode a value if it is JSON text, which is how a table's cell holds a list or an object."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _list(value: Any, name: str) -> list[Any]:
    items = _decode_json(value)
    if not isinstance(items, list):
        raise UserError(f"{name} holds {value!r:.60}. Make it a JSON list, or name another column with --columns.")
    return items


def _tokens(values: dict[str, Any], vocab_size: int) -> Document:
    """Make a document of a row that is already tokenized. Padding is dropped, and the masks decide the labels."""
    length = len(_list(values["input_ids"], "input_ids"))

    def column(name: str, default: Any) -> np.ndarray:
        numbers = _list(values.get(name, default), name)
        if name not in ("input_ids", "labels"):
            numbers = [int(number) if number in (0, 1) else number for number in numbers]  # true and 1.0 will do
        if len(numbers) != length:
            raise UserError(f"there are {length} input_ids but {len(numbers)} {name}. Give one for each token.")
        if not set(map(type, numbers)) <= {int}:
            wrong = next(number for number in numbers if type(number) is not int)
            raise UserError(f"{name} holds {wrong!r:.60}. It must be a flat list of whole numbers.")
        distinct = set(numbers) - ({IGNORED} if name == "labels" else set())
        if distinct and (min(distinct) < 0 or max(distinct) >= vocab_size):
            raise UserError(
                f"{name} holds {min(distinct) if min(distinct) < 0 else max(distinct)}, outside the model's vocabulary "
                f"(0 to {vocab_size - 1}). Tokenize with this model's tokenizer, or give the text."
            )
        return np.array(numbers, dtype=np.int64)

    ids = column("input_ids", None)
    labels = column("labels", values["input_ids"])
    is_real = column("attention_mask", [1] * length) != 0
    for mask in _MASKS:
        if mask in values:
            labels[column(mask, None) == 0] = IGNORED
    return Document(ids[is_real], labels[is_real])


def check_token_id(token: int, vocab_size: int) -> None:
    """Refuse a token of the tokenizer's that the model has no embedding for."""
    if token >= vocab_size:
        raise UserError(
            f"the tokenizer gives the id {token}, outside the model's vocabulary (0 to {vocab_size - 1}). "
            "Resize the model's embeddings, or use the tokenizer that belongs to it."
        )


def added_prefix(tokenizer: Any) -> list[int]:
    """Return the tokens that the tokenizer puts before every text: a beginning-of-text token, or none."""
    usual = tokenizer("a")["input_ids"]
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    return usual[: usual.index(bare[0])] if bare else []


def kept_columns(record: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the columns of a row that --keep_columns asks for, under the names that the flag gives them."""
    present = {normalize_name(name): value for name, value in record.items()} if isinstance(record, dict) else {}
    kept = {}
    for name in names:
        if normalize_name(name) not in present:
            raise UserError(f"the row has no column {name!r}, only {list(present)}. Add it, or change --keep_columns.")
        kept[name] = present[normalize_name(name)]
        try:
            json.dumps(kept[name])
        except (TypeError, ValueError):
            raise UserError(f"{name} holds {kept[name]!r:.60}. --keep_columns takes what JSON can hold.") from None
    return kept

"""Check a conversation's text against what happens at serving time, and mend it or say where the two differ.

An engine gives the model the generation prompt, and the model writes until a stop token. A template does not always
render a finished conversation that way: it may leave out how the prompt ends, the reasoning, or the stop token.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from ..system.errors import UserError
from .chat import ChatTemplate, reasoning_of
from .rows import Conversation, Message, is_learned

# A user who wants answers with reasoning, or without, serves the model with one of these.
_MODES: list[dict[str, Any]] = [{}, *({"enable_thinking": on, "thinking": on} for on in (False, True))]
_MANY_TURNS = 32
_EMPTY_THOUGHT = re.compile(r"(?<=<think>)(\s*)</think>\s*$")
_OPEN_THOUGHT = re.compile(r"<([\w:]*think\w*)>\s*$")


class Written(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where in it the turns to learn start and end
    notices: tuple[str, ...]


def as_served(template: ChatTemplate, conversation: Conversation, most_tokens: int) -> Written:
    spelled = template.spell_out_tools(conversation)
    text, notices = template.text(spelled), []
    reach = len(text)
    if len(spelled.messages) > _MANY_TURNS:  # finding an answer takes a rendering, so skip those that will be cut off
        ids = template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        reach = len(template.tokenizer.decode(ids[: 2 * most_tokens])) if len(ids) > 2 * most_tokens else reach
    answers = list(takewhile(lambda answer: answer[0] <= reach, template.answers(spelled, text)))
    if template.is_plain:
        notices.append("the model has no chat template, so turns are written as 'User: ...' and 'Assistant: ...'")
    elif spelled != conversation:
        notices.append("the chat template has no place for tools, so they are written as text")
    if len(answers) < sum(map(is_learned, spelled.messages)):
        return Written(text, answers, tuple(notices))
    if is_learned(spelled.messages[-1]):
        text, answers = _with_last_turn_as_generated(template, spelled, text, answers)
    for index, (start, end) in enumerate(answers):  # a turn may be ended by the token that opens the next
        following = template.end_of_turn.match(text, end)
        if following and following[1] in template.stops and not text[start:end].endswith(tuple(template.stops)):
            answers[index] = start, following.end()
    notices += _differences(template, spelled, text, answers)
    return Written(text, answers, tuple(dict.fromkeys(notices)))


def _with_last_turn_as_generated(
    template: ChatTemplate, conversation: Conversation, text: str, answers: list[tuple[int, int]]
) -> tuple[str, list[tuple[int, int]]]:
    (*earlier, turn), (start, end) = conversation.messages, answers[-1]
    if not earlier:
        return text, answers
    prompts = (template.render(earlier, conversation.tools, add_generation_prompt=True, **mode) for mode in _MODES)
    usual, thought = next(prompts), _thought_of(turn)
    is_whole = thought in text[start:] or not thought
    prompt = usual if text.startswith(usual) else next(filter(text.startswith, prompts), None)
    if prompt is not None and is_whole and len(prompt) >= (answers[-2][1] if len(answers) > 1 else 0):
        generated = text[len(prompt) : end]
    else:
        prompt = _for_a_thought(template, earlier, conversation.tools, usual) if thought else usual
        generated = _after(prompt, text[start:end], turn, is_whole)
    # Earlier answers move if the prompt says more before them, such as a system turn that only a prompt has.
    found, at = list[tuple[int, int]](), 0
    for answer in (text[slice(*span)] for span in answers[:-1]):
        at = answers[len(found)][0] if prompt.startswith(text[: answers[len(found)][1]]) else prompt.find(answer, at)
        if at < 0:
            return text, answers
        found.append((at, at := at + len(answer)))
    generated = _through_its_stop(template, conversation, generated)
    rest = text[end:] if text[:end] == prompt + generated else ""
    return prompt + generated + rest, [*found, (len(prompt), len(prompt) + len(generated))]


def _for_a_thought(template: ChatTemplate, earlier: list[Message], tools: Any, usual: str) -> str:
    """Some prompts shut reasoning off with an empty thought, unless they are asked for it."""
    if not _EMPTY_THOUGHT.search(usual):
        return usual
    return _EMPTY_THOUGHT.sub(r"\1", template.render(earlier, tools, add_generation_prompt=True, **_MODES[-1]))


def _thought_of(turn: Message) -> str:
    inline = re.match(r"\s*(?:<think>)?(.*?)</think>", turn["content"], re.DOTALL)
    return (reasoning_of(turn) or (inline[1] if inline else "")).strip()


def _after(prompt: str, answer: str, turn: Message, has_its_thought: bool) -> str:
    """What the model has to write after this prompt, given the answer as the template renders it."""
    if opened := _OPEN_THOUGHT.search(prompt):
        end, thought = f"</{opened[1]}>", _thought_of(turn)
        if thought and has_its_thought:
            return answer[answer.index(thought) :]
        if inline := re.match(r"\s*(?:<think>)?\s*(.*?</think>\s*)", turn["content"], re.DOTALL):
            return inline[1] + answer.rpartition(end)[2].lstrip()
        return thought + end + answer.rpartition(end)[2]
    is_inline = not has_its_thought and "</think>" in turn["content"]
    return (
        "".join(turn["content"].partition("</think>")[:2]) + answer.rpartition("</think>")[2] if is_inline else answer
    )


def _through_its_stop(template: ChatTemplate, conversation: Conversation, generated: str) -> str:
    """Some models have no token that ends a turn, and are stopped at the one that opens the next."""
    eos = template.tokenizer.eos_token
    if template.closing.strip() or not (eos and generated.endswith(eos)):
        return generated
    messages, tools = conversation
    calls = messages[-1].get("tool_calls", [])
    results = [{"role": "tool", "content": "?", "tool_call_id": call.get("id", "")} for call in calls]
    with suppress(UserError):
        longer = template.render([*messages, *(results or [{"role": "user", "content": "?"}])], tools)
        following = longer.rpartition(generated.removesuffix(eos)[-16:])[2]
        if (opening := template.end_of_turn.match(following)) and opening[1] in template.stops:
            return generated.removesuffix(eos) + opening[0]
    return generated


def _differences(
    template: ChatTemplate, conversation: Conversation, text: str, answers: list[tuple[int, int]]
) -> Iterator[str]:
    learned, last = iter(text[slice(*span)] for span in answers), conversation.messages[-1]
    for turn in conversation.messages:
        where, whose = (next(learned), "answers") if is_learned(turn) else (text, f"{turn['role']} turns")
        content = turn["content"].rpartition("</think>")[2]
        if not _is_in(_thought_of(turn), where) and is_learned(turn):
            fix = "" if turn is last else ". To learn it, give each answer a row that ends with it"
            yield f"the chat template drops the reasoning of some {'' if turn is last else 'earlier '}answers{fix}"
        if not _is_in(content, where):
            yield f"the chat template drops or rewrites the text of some {whose}"
        if not all(call["function"]["name"] in where for call in turn.get("tool_calls", ())):
            yield "the chat template drops some tool calls"
    endings = [text[slice(*span)].rstrip() for span in answers]
    stops = tuple(template.stops)
    if endings[-1].endswith(stops) and not all(ending.endswith(stops) for ending in endings):
        yield "the chat template ends some earlier answers without a stop token, and they are learned as it has them"


def _is_in(part: str, text: str) -> bool:
    """Templates trim what they are given, and some quote it as JSON. Its words must still be there."""
    return part.strip() in text or all(word in text for word in re.findall(r"[A-Za-z0-9]+", part))

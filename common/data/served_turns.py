"""Checks a conversation's text against what happens at serving time, and mends it or says where the two differ.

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
PLAIN_TURNS = "the model has no chat template, so turns are written as 'User: ...' and 'Assistant: ...'"
_MANY_TURNS = 32
_EMPTY_REASONING = re.compile(r"(?<=<think>)(\s*)</think>\s*$")
_OPEN_REASONING = re.compile(r"<([\w:]*think\w*)>\s*$")


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where in it the turns to learn start and end
    notices: tuple[str, ...]


def render_as_served(template: ChatTemplate, conversation: Conversation, most_tokens: int) -> Rendered:
    """Render a conversation so that its last answer is what the served model has to write, and find its answers."""
    spelled_out = template.spell_out_tools(conversation)
    text = template.text(spelled_out)
    kept_characters = len(text)
    if len(spelled_out.messages) > _MANY_TURNS:  # each answer takes a rendering, so skip those that will be cut off
        ids = template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) > 2 * most_tokens:
            kept_characters = len(template.tokenizer.decode(ids[: 2 * most_tokens]))
    answers = list(takewhile(lambda answer: answer[0] <= kept_characters, template.answers(spelled_out, text)))

    notices = []
    if template.is_plain:
        notices.append(PLAIN_TURNS)
    elif spelled_out != conversation:
        notices.append("the chat template has no place for tools, so they are written as text")
    if len(answers) < sum(map(is_learned, spelled_out.messages)):  # the last answer will be cut off
        return Rendered(text, answers, tuple(notices))

    if is_learned(spelled_out.messages[-1]):
        text, answers = _with_last_turn_as_generated(template, spelled_out, text, answers)
    for index, (start, end) in enumerate(answers):  # a turn may be ended by the token that opens the next
        following = template.end_of_turn.match(text, end)
        if following and following[1] in template.stops and not text[start:end].endswith(tuple(template.stops)):
            answers[index] = start, following.end()
    notices += _differences(template, spelled_out, text, answers)
    return Rendered(text, answers, tuple(dict.fromkeys(notices)))


def _with_last_turn_as_generated(
    template: ChatTemplate, conversation: Conversation, text: str, answers: list[tuple[int, int]]
) -> tuple[str, list[tuple[int, int]]]:
    """Rebuild the text as an engine's prompt and what the model generates after it. Return it, and its answers."""
    *earlier, turn = conversation.messages
    *earlier_answers, (start, end) = answers
    if not earlier:
        return text, answers
    prompts = (template.render(earlier, conversation.tools, add_generation_prompt=True, **mode) for mode in _MODES)
    usual_prompt = next(prompts)
    prompt = usual_prompt if text.startswith(usual_prompt) else next(filter(text.startswith, prompts), None)
    reasoning = _reasoning_text(turn)
    kept_reasoning = not reasoning or reasoning in text[start:]
    previous_end = earlier_answers[-1][1] if earlier_answers else 0
    if prompt is not None and kept_reasoning and len(prompt) >= previous_end:
        generated = text[len(prompt) : end]
    else:
        prompt = usual_prompt
        if reasoning:
            prompt = _prompt_for_reasoning(template, earlier, conversation.tools, usual_prompt)
        generated = _continuation(prompt, text[start:end], turn, kept_reasoning)

    # Earlier answers move if the prompt says more before them, such as a system turn that only a prompt has.
    moved = []
    new_end = 0
    for old_start, old_end in earlier_answers:
        answer = text[old_start:old_end]
        new_start = old_start if prompt.startswith(text[:old_end]) else prompt.find(answer, new_end)
        if new_start < 0:
            return text, answers
        new_end = new_start + len(answer)
        moved.append((new_start, new_end))
    generated = _with_stop_token(template, conversation, generated)
    rest = text[end:] if text[:end] == prompt + generated else ""
    return prompt + generated + rest, [*moved, (len(prompt), len(prompt) + len(generated))]


def _prompt_for_reasoning(template: ChatTemplate, earlier: list[Message], tools: Any, usual: str) -> str:
    """Return a prompt after which the model may reason. Some usual ones prevent that with an empty <think></think>."""
    if not _EMPTY_REASONING.search(usual):
        return usual
    return _EMPTY_REASONING.sub(r"\1", template.render(earlier, tools, add_generation_prompt=True, **_MODES[-1]))


def _reasoning_text(turn: Message) -> str:
    """Return a turn's reasoning, whether it has a key of its own or stands in the content before </think>."""
    inline = re.match(r"\s*(?:<think>)?(.*?)</think>", turn["content"], re.DOTALL)
    return (reasoning_of(turn) or (inline[1] if inline else "")).strip()


def _continuation(prompt: str, answer: str, turn: Message, kept_reasoning: bool) -> str:
    """Return what the model has to write after this prompt, given the answer as the template renders it."""
    opened = _OPEN_REASONING.search(prompt)
    if opened:
        reasoning = _reasoning_text(turn)
        if reasoning and kept_reasoning:
            return answer[answer.index(reasoning) :]
        closing_tag = f"</{opened[1]}>"
        after_reasoning = answer.rpartition(closing_tag)[2]
        inline = re.match(r"\s*(?:<think>)?\s*(.*?</think>\s*)", turn["content"], re.DOTALL)
        if inline:
            return inline[1] + after_reasoning.lstrip()
        return reasoning + closing_tag + after_reasoning
    reasoning, closing_tag, _ = turn["content"].partition("</think>")
    if closing_tag and not kept_reasoning:  # the template cut it out of the content
        return reasoning + closing_tag + answer.rpartition(closing_tag)[2]
    return answer


def _with_stop_token(template: ChatTemplate, conversation: Conversation, generated: str) -> str:
    """End the generated text with the token at which an engine would stop it.

    Some models have no token that ends a turn, and are stopped at the one that opens the next.
    """
    eos = template.tokenizer.eos_token
    if template.closing.strip() or not (eos and generated.endswith(eos)):
        return generated
    messages, tools = conversation
    calls = messages[-1].get("tool_calls", [])
    results = [{"role": "tool", "content": "?", "tool_call_id": call.get("id", "")} for call in calls]
    with suppress(UserError):
        longer = template.render([*messages, *(results or [{"role": "user", "content": "?"}])], tools)
        following = longer.rpartition(generated.removesuffix(eos)[-16:])[2]
        opening = template.end_of_turn.match(following)
        if opening and opening[1] in template.stops:
            return generated.removesuffix(eos) + opening[0]
    return generated


def _differences(
    template: ChatTemplate, conversation: Conversation, text: str, answers: list[tuple[int, int]]
) -> Iterator[str]:
    """Yield a notice for each kind of thing that the conversation has and the text lacks."""
    answer_texts = [text[start:end] for start, end in answers]
    remaining = iter(answer_texts)
    for turn in conversation.messages:
        if is_learned(turn):
            where, whose = next(remaining), "answers"
        else:
            where, whose = text, f"{turn['role']} turns"
        if is_learned(turn) and not _survives_in(_reasoning_text(turn), where):
            if turn is conversation.messages[-1]:
                yield "the chat template drops the reasoning of some answers"
            else:
                fix = "To learn it, give each answer a row that ends with it"
                yield f"the chat template drops the reasoning of some earlier answers. {fix}"
        content = turn["content"].rpartition("</think>")[2]
        if not _survives_in(content, where):
            yield f"the chat template drops or rewrites the text of some {whose}"
        if not all(call["function"]["name"] in where for call in turn.get("tool_calls", ())):
            yield "the chat template drops some tool calls"
    endings = [answer.rstrip() for answer in answer_texts]
    stops = tuple(template.stops)
    if endings[-1].endswith(stops) and not all(ending.endswith(stops) for ending in endings):
        yield "the chat template ends some earlier answers without a stop token, and they are learned as it has them"


def _survives_in(part: str, text: str) -> bool:
    """Say whether all the words of `part` are in `text`. Templates trim their input, and some quote it as JSON."""
    return part.strip() in text or all(word in text for word in re.findall(r"[A-Za-z0-9]+", part))

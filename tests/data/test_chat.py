"""Only the assistant's turns carry labels, under templates with the habits of real ones."""

import random
import re

import pytest
from test_data import from_rows, shown, with_leading_token
from tiny import CHAT_TEMPLATE, make_tokenizer, sentence

from common.system.errors import UserError

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"


def each_turn(body, then=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}" + then


def chatml(content, then=PROMPT):
    return each_turn("<|im_start|>{{ m.role }}\n" + content + "{{ '\\n' }}", then)


MARKERS = chatml(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>"
)
ALWAYS_PROMPTS = chatml("{{ m.content }}<|im_end|>", then="<|im_start|>assistant\n")
THINKS_LAST = chatml("{{ '<think></think>' if loop.last and m.role == 'assistant' else '' }}{{ m.content }}<|im_end|>")
ENDS_DIFFERENTLY = chatml("{{ m.content }}{{ '<|endoftext|>' if loop.last else '<|im_end|>' }}")
NO_END_OF_TURN = each_turn("{{ '<|endoftext|>' if m.role == 'user' else '<|im_start|>' }}{{ m.content }}", "")
MOVES_SYSTEM = each_turn(
    "{% if m.role == 'user' %}[INST] {{ 'Be brief. ' if loop.revindex < 3 else '' }}{{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}<|im_end|>{% endif %}",
    "",
)
ENDS_IN_WORDS = each_turn(
    "<turn>{{ m.role }}:{{ m.content }}</turn>\n", "{{ '<turn>assistant:' * add_generation_prompt }}"
)
ALTERNATES = chatml(
    "{{ raise_exception('Roles must alternate') if (m.role == 'user') != (loop.index is odd) else '' }}"
    "{{ m.content }}<|im_end|>"
)
KNOWS_TOOLS = "{{ tools | tojson }}" + chatml(
    "{{ raise_exception('No call') if m.role == 'tool' and loop.previtem.role != 'tool' "
    "and not loop.previtem.tool_calls else '' }}{{ m.content }}"
    + CALLS
    + "{{ '<|endoftext|>' if m.tool_calls else '<|im_end|>' }}"
)


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def learned(data):
    return [re.findall("⟦(.*?)⟧", row, re.DOTALL) for row in shown(data.train)]


@pytest.mark.parametrize(
    ("template", "earlier", "last"),
    [
        (CHAT_TEMPLATE, "{}<|im_end|>", "{}<|im_end|>"),
        (MARKERS, "{}<|im_end|>", "{}<|im_end|>"),
        (ALWAYS_PROMPTS, "{}<|im_end|>", "\n{}<|im_end|>"),  # Jinja drops the prompt's last line end
        (THINKS_LAST, "{}<|im_end|>", "<think></think>{}<|im_end|>"),
        (ENDS_DIFFERENTLY, "{}<|im_end|>", "{}<|endoftext|>"),
        (NO_END_OF_TURN, "{}<|endoftext|>", "<|im_start|>{}<|im_end|>"),  # it has no generation prompt
        (MOVES_SYSTEM, "{}<|im_end|>", "{}<|im_end|>"),
        (ENDS_IN_WORDS, "{}</turn>", "{}</turn>"),
        (None, "{}<|im_end|>", "{}<|im_end|>"),
    ],
    ids=range(9),
)
def test_random_conversations(tmp_path, template, earlier, last):
    rng = random.Random(0)
    # Answers that repeat the question or look like the template would fool a search for their text.
    texts = ["assistant", "user", "a", "<|im_start|>assistant\nthe", "é😀", *(sentence(rng, 4) for _ in range(3))]
    chats = [rng.choices(texts, k=2 * rng.randint(1, 4)) for _ in range(30)]
    data = from_rows(tmp_path, [{"messages": turns(*chat)} for chat in chats], tokenizer=make_tokenizer(template))
    expected = [[*map(earlier.format, chat[1:-1:2]), last.format(chat[-1])] for chat in chats]
    assert [[span.lstrip(" ") for span in row] for row in learned(data)] == expected


def test_without_a_template_a_plain_one_is_used(tmp_path):
    tokenizer = with_leading_token()
    tokenizer.chat_template = None
    data = from_rows(tmp_path, [{"system": "be", "prompt": "a", "completion": "the cat"}], tokenizer=tokenizer)
    assert shown(data.train) == ["<|im_start|>System: be\n\nUser: a\n\nAssistant:⟦ the cat<|im_end|>⟧\n\n"]
    assert "no chat template" in data.summary


def test_turns_of_no_weight_and_turns_cut_off_are_not_learned(tmp_path):
    messages = turns("a", "cat", "a", "dog", "a", "bird " * 50, "a", "mat")
    messages[1]["weight"] = 0
    ((dog, birds),) = learned(from_rows(tmp_path, [{"messages": messages}], model_max_length=90))
    assert dog == "dog<|im_end|>"
    assert birds.startswith("bird bird") and ("bird " * 50).startswith(birds)


def tool_rows():
    call = {"name": "f", "arguments": {"x": 1}}
    openai = {"role": "assistant", "content": None, "tool_calls": [{"function": call | {"arguments": '{"x": 1}'}}] * 2}
    result = {"role": "tool", "content": "7"}
    sharegpt = [("human", "a"), *[("function_call", [call] * 2), ("observation", "7"), ("observation", "7")] * 2]
    return [
        {"tools": [{"name": "f"}], "messages": [*turns("a"), *[openai, result, result] * 2, turns("", "cat")[1]]},
        {
            "tools": '[{"name": "f"}]',
            "conversations": [{"from": r, "value": v} for r, v in [*sharegpt, ("gpt", "cat")]],
        },
    ]


def test_tool_calls_are_learned_and_results_are_not(tmp_path):
    data = from_rows(tmp_path, tool_rows(), tokenizer=make_tokenizer(KNOWS_TOOLS))
    assert learned(data)[0] == ['f{"x": 1}f{"x": 1}<|endoftext|>'] * 2 + ["cat<|im_end|>"]
    assert shown(data.train)[0] == shown(data.train)[1]
    assert shown(data.train)[0].startswith('[{"name": "f"}]')
    assert "Note" not in data.summary


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, ALTERNATES])
def test_tools_are_written_out_where_the_template_has_none(tmp_path, template):
    data = from_rows(tmp_path, tool_rows(), tokenizer=make_tokenizer(template), model_max_length=999)
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    assert learned(data) == [[f"{call}\n{call}<|im_end|>"] * 2 + ["cat<|im_end|>"]] * 2
    assert shown(data.train)[0].startswith('<|im_start|>user\n<tools>\n{"name": "f"}\n</tools>\na<|im_end|>')
    assert "user\n<tool_response>7</tool_response>\n<tool_response>7</tool_response><|im_end|>" in shown(data.train)[0]
    assert "no place for tools" in data.summary


def test_a_template_that_refuses_a_row_names_it(tmp_path):
    rows = [{"system": system, "messages": turns("a", "b")} for system in ("", "be")]
    with pytest.raises(UserError, match=r"line 2: .* refuses .*\(system, user, assistant\): Roles must alternate"):
        from_rows(tmp_path, rows, tokenizer=make_tokenizer(ALTERNATES))


def test_tokens_do_not_depend_on_the_day(tmp_path):
    tokenizer = make_tokenizer('{{ strftime_now("%d %b %Y") }}' + CHAT_TEMPLATE)
    assert (
        shown(from_rows(tmp_path, [{"messages": turns("a", "b")}], tokenizer=tokenizer).train)[0][:11] == "01 Jan 2025"
    )

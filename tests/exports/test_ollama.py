"""Ollama's prompts are the chat template's. The templates are written here, each with the habits of a known family."""

import json
import random

import engines
import pytest
from running import run
from stages import export
from tiny import make_model, make_tokenizer
from transformers import GenerationConfig

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
FIRST_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
UNLESS_GIVEN = "{% if messages[0].role != 'system' %}<|im_start|>system\nTEXT<|im_end|>\n{% endif %}" + CHATML
TEMPLATES = {
    "a default system prompt": UNLESS_GIVEN.replace("TEXT", 'I "sort".\n\nOK'),
    "a default that no Modelfile can quote": UNLESS_GIVEN.replace("TEXT", '{{ \'"""\n{{ .X }}\t\u200b\nFROM x "\' }}'),
    "the system prompt in the first turn, trimmed": FIRST_SYSTEM + "{% for m in messages if m.role != 'system' %}"
    "<{{ 'model' if m.role == 'assistant' else 'user' }}>{{ system + '\n\n' if loop.first and system }}"
    "{{ m.content | trim }}<|im_end|>{% endfor %}<model>",
    "the system prompt in the last turn": FIRST_SYSTEM + "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{{ system + '\n\n' if loop.last and system }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}: {{ m.content }}<|im_end|>{% endif %}{% endfor %}",
    "the date": "Today: {{ strftime_now('%d %b %Y') }}, {{ strftime_now('%B, %Y-%m') }}\n" + CHATML,
    "typed parts": CHATML.replace("m.content", "m.content[0].text"),
}
AGENT = FIRST_SYSTEM + (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}"
    "{% if tools or system %}<|im_start|>system\n{{ system }}{% if tools %}<tools>"
    "{% for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}</tools>{% endif %}<|im_end|>{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
    "<result>{{ m.content }}</result>{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>{% endif %}"
    "{% elif m.role != 'system' or not loop.first %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning_content and loop.index > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ '\n' if m.content or not loop.first }}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endif %}{% endfor %}"
    "<|im_start|>assistant:{% if enable_thinking is false %}<think></think>{% endif %}"
)
TEXTS = ["Where?", " padded \n", "two\n\nlines", 'a "quote", a \\ and {{ .Prompt }}', "héllo: 世界 <b> & 🙂"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with engines.ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def exported(template, folder):
    tokenizer = make_tokenizer(template)
    model = make_model(folder / "model", tokenizer=tokenizer, max_position_embeddings=2048)
    flags = ("--model_name_or_path", model, "--output_dir", folder / "gguf", "--format", "gguf")
    return tokenizer, run("export.py", *flags)


def prompt_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


@pytest.mark.parametrize("habit", TEMPLATES)
def test_random_chats_get_the_templates_prompts(habit, ollama, tmp_path):
    tokenizer, rng = exported(TEMPLATES[habit], tmp_path)[0], random.Random(0)
    name = ollama.create(tmp_path / "gguf")
    for _ in range(12):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randrange(4) + ["user"]
        chat = [{"role": role, "content": rng.choice(TEXTS)} for role in roles]
        in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
        assert ollama.prompt(name, chat) == prompt_of(tokenizer, in_parts if habit == "typed parts" else chat)
    assert ("\nSYSTEM " in (tmp_path / "gguf/Modelfile").read_text()) == (habit == "a default system prompt")


def test_tools_calls_and_reasoning_get_the_templates_prompts(ollama, tmp_path):
    tokenizer, said = exported(AGENT, tmp_path)
    name, rng = ollama.create(tmp_path / "gguf"), random.Random(0)
    assert "warning" not in said.stderr
    assert ollama.post("/api/show", model=name)["capabilities"] == ["completion", "tools", "thinking"]

    def tool(name):
        properties = {"a": {"type": "string", "description": rng.choice(TEXTS)}, "b": {"type": "integer"}}
        parameters = {"type": "object", "properties": properties} | ({"required": ["a"]} if name == "f" else {})
        return {
            "type": "function",
            "function": {"name": name, "description": rng.choice(TEXTS), "parameters": parameters},
        }

    def using_tools():
        calls = [
            {"function": {"name": "f", "arguments": {"a": rng.choice(TEXTS), "b": [1, {"c": None}]}}}
        ] * rng.randint(1, 2)
        thought = dict.fromkeys(("thinking", "reasoning_content"), rng.choice(["", "Hm."]))
        turn = {"role": "assistant", "content": rng.choice(["", "Wait."]), "tool_calls": calls} | thought
        return [turn] + [{"role": "tool", "content": rng.choice(TEXTS)} for _ in calls]

    for _ in range(30):
        chat = [{"role": "system", "content": "Be brief."}] * rng.randrange(2)
        for is_last in [False] * rng.randrange(3) + [True]:
            chat += [{"role": "user", "content": rng.choice(TEXTS)}]
            chat += [turn for _ in range(rng.randrange(3)) for turn in using_tools()]
            chat += (
                []
                if is_last
                else [{"role": "assistant", "content": "So.", "thinking": "Hm.", "reasoning_content": "Hm."}]
            )
        tools, thinks = [tool(name) for name in "fg"[: rng.randint(1, 2)]], rng.choice([None, True, False])
        expected = prompt_of(tokenizer, chat, tools=tools, enable_thinking=thinks)
        assert ollama.prompt(name, chat, tools=tools, think=thinks, truncate=False) == expected


def test_a_long_chat_loses_its_oldest_turns_and_still_has_a_prompt(ollama, tmp_path):
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('A user begins.') }}{% endif %}" + CHATML
    tokenizer, _ = exported(strict, tmp_path)
    name = ollama.create(tmp_path / "gguf")
    chat = [
        {"role": role, "content": text} for role, text in (("user", "x" * 3000), ("assistant", "So."), ("user", "Hm"))
    ]
    assert ollama.prompt(name, chat) == prompt_of(tokenizer, chat[2:])
    with pytest.raises(AssertionError, match="takes no system prompt"):
        ollama.prompt(name, [{"role": "system", "content": "Be brief."}, chat[2]])


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
        CHATML.replace("m.content", "m.content | upper"),
        CHATML.replace("m.content", "m.content | tojson"),
        CHATML.replace("in messages", "in messages[-1:]"),
        "{{ strftime_now('%H') }}" + CHATML,
    ],
)
def test_ollama_is_not_offered_where_its_prompts_would_differ(template, tmp_path):
    _, said = exported(template, tmp_path)
    assert "Ollama cannot run this model as it was trained" in said.stderr
    assert "ollama create" not in said.stdout + (tmp_path / "gguf/README.md").read_text()
    assert not (tmp_path / "gguf/Modelfile").exists()


def test_tools_that_would_be_written_otherwise_are_left_out(ollama, tmp_path):
    _, said = exported(AGENT.replace("tool | tojson", "tool | tojson(indent=4)"), tmp_path)
    assert "Ollama is given no tools" in said.stderr
    assert "tools" not in ollama.post("/api/show", model=ollama.create(tmp_path / "gguf"))["capabilities"]


def test_each_export_has_its_own_name_and_its_models_sampling(ollama, tmp_path):
    models = [make_model(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    GenerationConfig(do_sample=True, temperature=0.25, top_p=0.5, repetition_penalty=1.05).save_pretrained(models[1])
    names = [ollama.create(export(model, tmp_path / f"{model.name}-gguf", "--format", "gguf")) for model in models]
    assert len(set(names)) == 2
    shown = [ollama.post("/api/show", model=name)["parameters"].splitlines() for name in names]
    greedy, sampled = ({key: json.loads(value) for key, value in map(str.split, lines)} for lines in shown)
    assert greedy.items() >= {"temperature": 0, "repeat_penalty": 1, "stop": "<|im_end|>"}.items()
    assert sampled.items() >= {"temperature": 0.25, "top_k": 50, "top_p": 0.5, "repeat_penalty": 1.05}.items()

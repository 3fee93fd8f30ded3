"""What is learned of a conversation is what the model has to write when it is served."""

import json

import pytest
import tiny

from common.data.selection import DataSettings, describe_document, prepare_data
from common.system.errors import UserError

TURNS = (
    "{% for m in messages %}<{{ m.role }}>BODY{% endfor %}{% if add_generation_prompt %}<assistant>OPENING{% endif %}"
)
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}ARGUMENTS{% endfor %}"
ASK, ANSWER = {"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}
THINKING = ANSWER | {"content": "<think>Hm.</think>Yes."}
CALLING = ANSWER | {"content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"city": "Köln"}}}]}
RESULT, TOOLS = {"role": "tool", "content": "Rain."}, [{"type": "function", "function": {"name": "f"}}]
STRIPPED = "{{ m.content.split('</think>') | last }}<end>"


def template(body="{{ m.content }}<end>", opening=""):
    return TURNS.replace("BODY", body).replace("OPENING", opening)


def read(tmp_path, source, row, stops=("<end>",), **settings):
    tokenizer = tiny.make_tokenizer(source)
    tokenizer.add_tokens(["<end>", "<user>", "<tool>", "<assistant>", "<call>", "<done>"], special_tokens=True)
    how = DataSettings([str(tiny.write_jsonl(tmp_path / "rows.jsonl", [row]))], do_eval=False, **settings)
    data = prepare_data(how, tokenizer, len(tokenizer), tokenizer.convert_tokens_to_ids(list(stops)))
    return describe_document(data.train[0], tokenizer), data.summary


@pytest.mark.parametrize(
    ("source", "last", "expected"),
    [
        (template(STRIPPED, "<think>"), THINKING, "<think>⟦Hm.</think>Yes.<end>⟧"),
        (template(STRIPPED, "<think>"), ANSWER | {"reasoning": "Hm."}, "<think>⟦Hm.</think>Yes.<end>⟧"),
        (template(STRIPPED, "<think>"), ANSWER, "<think>⟦</think>Yes.<end>⟧"),
        (template(STRIPPED, "<think></think>"), THINKING, "<think>⟦Hm.</think>Yes.<end>⟧"),
        (template(STRIPPED, "<think></think>"), ANSWER, "<think></think>⟦Yes.<end>⟧"),
        (template(STRIPPED), THINKING, "⟦<think>Hm.</think>Yes.<end>⟧"),
        (template("{{ m.thinking }}{{ m.content }}<end>"), ANSWER | {"reasoning_content": "Hm."}, "⟦Hm.Yes.<end>⟧"),
        (template("{{ m.content[0].text }}<end>"), ANSWER, "⟦Yes.<end>⟧"),
    ],
)
def test_the_last_answer_follows_the_generation_prompt(source, last, expected, tmp_path):
    shown, summary = read(tmp_path, source, {"messages": [ASK, last]})
    assert shown == f"<user>Well?<end><assistant>{expected}"
    assert "Note" not in summary


@pytest.mark.parametrize(
    ("source", "messages", "notice"),
    [
        (template(STRIPPED), [ASK, THINKING, ASK, ANSWER], "drops the reasoning of some earlier answers"),
        (template(), [ASK, ANSWER | {"reasoning_content": "Hm."}], "drops the reasoning of some answers"),
        (
            template("{{ m.content if m.role != 'system' }}<end>"),
            [ASK | {"role": "system", "content": "Shh"}, ASK, ANSWER],
            "system turns",
        ),
        (
            template("{{ m.content }}{{ '<end>' if loop.last else '<done>' }}"),
            [ASK, ANSWER] * 2,
            "without a stop token",
        ),
    ],
)
def test_what_a_template_drops_is_reported(source, messages, notice, tmp_path):
    assert notice in read(tmp_path, source, {"messages": messages})[1]


@pytest.mark.parametrize(
    "arguments",
    ["{{ '' + c.function.arguments }}", "{{ c.function.arguments }}", "{{ c.function.arguments | tojson }}"],
)
def test_arguments_are_json_however_the_template_takes_them(arguments, tmp_path):
    source = template("{{ m.content }}" + CALLS.replace("ARGUMENTS", arguments) + "<end>")
    assert '⟦<call>f{"city": "Köln"}<end>⟧' in read(tmp_path, source, {"messages": [ASK, CALLING]})[0]


def test_a_template_for_tools_is_never_tried_without_them(tmp_path):
    sources = {"default": template(), "tool_use": "{% for t in tools %}{{ t.function.name }};{% endfor %}" + template()}
    assert read(tmp_path, sources, {"messages": [ASK, ANSWER], "tools": TOOLS})[0].startswith("f;<user>")


def test_the_token_that_opens_the_next_turn_is_learned_where_it_stops_the_model(tmp_path):
    source = template("{{ m.content }}" + CALLS.replace("ARGUMENTS", "({{ c.function.arguments | tojson }})"))
    shown, _ = read(tmp_path, source, {"messages": [ASK, CALLING, RESULT, ANSWER]}, ("<user>", "<tool>"))
    assert shown == '<user>Well?<assistant>⟦<call>f({"city": "Köln"})<tool>⟧Rain.<assistant>⟦Yes.<user>⟧'


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": False}, {"masked": True}, {"weight": 0.0}, {"loss_scale": 0}]
)
def test_other_tools_marks_on_a_turn(mark, tmp_path):
    row = {"messages": [ASK, ANSWER | mark | {"content": "No."}, ASK, ANSWER]}
    assert read(tmp_path, template(), row)[0].partition("⟦")[2] == "Yes.<end>⟧"


@pytest.mark.parametrize("in_a_cell", [list, json.dumps])
def test_answers_inside_a_prompt_are_not_learned(in_a_cell, tmp_path):
    row = {"prompt": in_a_cell([ASK, ANSWER | {"content": "No."}, ASK]), "completion": in_a_cell([ANSWER])}
    assert (
        read(tmp_path, template(), row)[0]
        == "<user>Well?<end><assistant>No.<end><user>Well?<end><assistant>⟦Yes.<end>⟧"
    )


def test_masks_beside_tokens_all_count(tmp_path):
    ids = tiny.make_tokenizer().convert_tokens_to_ids(list("abcde"))
    row = {"input_ids": ids, "completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [True] * 4 + [False]}
    assert read(tmp_path, template(), row)[0] == "ab⟦cd⟧e"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "line 1: a turn has weight=0.5"),
        ({"prompt": "Well?", "completion": "No.", "label": False}, "labelled false"),
    ],
)
def test_marks_that_leave_nothing_to_learn_or_cannot_be_honoured(row, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(tmp_path, template(), row)


def test_parquet_gives_the_tokens_of_json(tmp_path):
    import pyarrow.parquet

    other = CALLING | {"tool_calls": [{"function": {"name": "g", "arguments": {"days": 2}}}]}
    rows, tokenizer = [{"messages": [ASK, CALLING]}, {"messages": [ASK, other]}], tiny.make_tokenizer(template())
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    files = tmp_path / "rows.parquet", tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    found = [prepare_data(DataSettings([str(file)], do_eval=False), tokenizer, len(tokenizer)) for file in files]
    assert found[0].fingerprint == found[1].fingerprint


@pytest.mark.parametrize("held", ["test.jsonl", "val-0.jsonl", "train_test_split/test.jsonl"])
def test_a_folders_test_file_is_not_trained_on(held, tmp_path):
    (tmp_path / "rows" / held).parent.mkdir(parents=True)
    tiny.write_jsonl(tmp_path / "rows/data.jsonl", [{"text": "to learn"}] * 4)
    tiny.write_jsonl(tmp_path / "rows" / held, [{"text": "to score"}] * 3)
    how, tokenizer = DataSettings([str(tmp_path / "rows")], do_eval=False), tiny.make_tokenizer()
    assert len(prepare_data(how, tokenizer, len(tokenizer)).train) == 4
    (tmp_path / "rows/data.jsonl").unlink()
    with pytest.raises(UserError, match="named for validation or testing"):
        prepare_data(how, tokenizer, len(tokenizer))


@pytest.mark.parametrize("bad", ['{"text": "cut', "7", '{"body": "x"}', '{"input_ids": [99999, 1]}'])
def test_a_stream_goes_on_after_a_broken_row(bad, tmp_path, capsys):
    lines = [json.dumps({"text": f"row {number}"}) for number in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join([*lines[:4], bad, *lines[4:]]))
    how, tokenizer = (
        DataSettings([str(tmp_path / "rows.jsonl")], streaming=True, calib_size=2, do_eval=False),
        tiny.make_tokenizer(),
    )
    stream = prepare_data(how, tokenizer, len(tokenizer)).stream
    rows = [row for row, _ in zip(stream(0), range(6), strict=False)]
    assert [tokenizer.decode(row.ids, True) for _, row in rows] == [f"row {number}" for number in range(6)]
    assert "rows.jsonl, line 5" in capsys.readouterr().err
    assert next(stream(rows[4][0]))[1].ids.tolist() == rows[5][1].ids.tolist()


def test_a_code_page_is_named_with_a_line_that_depends_on_it(tmp_path):
    lines = ["plain words"] * 30_000 + ["Dzień dobry, proszę o mąkę i świeży chleb."]
    (tmp_path / "rows.txt").write_bytes("\n".join(lines).encode("cp1250"))
    tokenizer = tiny.make_tokenizer()
    summary = prepare_data(DataSettings([str(tmp_path / "rows.txt")], do_eval=False), tokenizer, len(tokenizer)).summary
    assert all(words in summary for words in ("line 30001", "dobry", "--encoding"))

"""Rows, labels, selection, the cache and the stream. Files and the hub are in test_data_sources.py."""

import os
import random
import threading
from itertools import islice

import pytest
from tiny import CHAT_TEMPLATE, VOCABULARY, make_tokenizer, sentence, write_jsonl
from tokenizers import Tokenizer, models, normalizers, processors, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from common.data import tokenizing
from common.data.selection import DataSettings, describe_document, prepare_data
from common.system import ranks
from common.system.errors import Interrupted, UserError
from common.system.files import cache_folder

TOKENIZER = make_tokenizer()
DEFAULTS = {"model_max_length": 512, "calib_size": 4, "seed": 0}


def prepare(folder, *dataset, tokenizer=TOKENIZER, vocabulary=VOCABULARY, evaluating=False, **flags):
    flags = DEFAULTS | {"dataset": list(map(str, dataset)), "cache_dir": str(folder), "do_eval": evaluating} | flags
    flags["eval_dataset"] = list(map(str, flags.get("eval_dataset", ())))
    return prepare_data(DataSettings(**flags), tokenizer, vocabulary)


def from_rows(folder, rows, **flags):
    return prepare(folder, write_jsonl(folder / "rows.jsonl", rows), **flags)


def shown(documents, tokenizer=TOKENIZER):
    return [describe_document(document, tokenizer) for document in documents]


def numbered(path, size, kind=5):
    """Rows that tell their source and their number."""
    return write_jsonl(path, [{"input_ids": [kind, number // 300, number % 300]} for number in range(size)])


def numbers(documents, kind=5):
    return [int(ids[1] * 300 + ids[2]) for ids, _ in documents if ids[0] == kind]


def with_leading_token():
    tokenizer = make_tokenizer()
    processor = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


def test_every_form_of_a_conversation_gives_the_same_row(tmp_path):
    system, user, answer = (
        {"role": role, "content": content}
        for role, content in [("system", "be"), ("user", "a cat\n\nsat"), ("assistant", "18")]
    )
    forms = [
        {"messages": [user, answer], "prompt": "unused", "text": "unused"},
        {
            "messages": [
                system | {"content": " "},
                user | {"content": [{"type": "text", "text": "a cat\n\nsat"}]},
                answer,
            ]
        },
        {"conversations": [{"from": "human", "value": "a cat\n\nsat"}, {"from": "gpt", "value": "18"}]},
        {
            "system": "",
            "mask": "User",
            "conversations": [
                {"from": "User", "value": "a cat\n\nsat", "label": None},
                {"from": "Assistant", "value": "18", "label": "helpfulness:4"},
            ],
        },
        {"prompt": "a cat\n\nsat", "completion": "18", "messages": None},
        {"prompt": [user], "completion": [answer]},
        {" Question ": "a cat\n\nsat", "ANSWER": 18},
        {"instruction": "a cat", "input": "sat", "output": "18", "text": "unused"},
        {"instruction": "a cat\n\nsat", "input": "", "output": "18"},
        {"Frage": "a cat\n\nsat", "Antwort": "18", "prompt": "unused"},
    ]
    expected = "<|im_start|>user\na cat\n\nsat<|im_end|>\n<|im_start|>assistant\n⟦18<|im_end|>⟧\n"
    data = from_rows(tmp_path, forms, columns=["prompt=frage", "answer=Antwort"])
    assert shown(data.train) == [expected] * len(forms)
    assert {tuple(row.ids) for row in data.train} == {tuple(TOKENIZER.apply_chat_template([user, answer])["input_ids"])}

    forms = [
        {"messages": [system, user, answer, user, answer]},
        {"system": "be", "messages": [system, user, answer, user, answer]},
        {"system": "be", "history": [["a cat\n\nsat", "18"]], "instruction": "a cat\n\nsat", "output": "18"},
    ]
    assert shown(from_rows(tmp_path, forms).train) == ["<|im_start|>system\nbe<|im_end|>\n" + expected * 2] * 3


def test_a_text_has_one_first_and_one_last_token(tmp_path):
    tokenizer = with_leading_token()
    rows = [{"text": "the cat"}, {"text": "<|im_start|>the cat<|im_end|>"}]
    assert shown(from_rows(tmp_path, rows, tokenizer=tokenizer).train) == ["<|im_start|>⟦the cat<|im_end|>⟧"] * 2
    chat = from_rows(tmp_path, [{"prompt": "a", "completion": "b"}], tokenizer=tokenizer)
    assert shown(chat.train)[0].startswith("<|im_start|>user")


def test_tokens_are_taken_as_they_are(tmp_path):
    rows = [
        {"input_ids": [7, 8, 9]},
        {"input_ids": [7, 8, 2], "labels": [7, -100, 330]},
        {"input_ids": [2, 7, 8, 2, 2], "attention_mask": [0, 1, 1, 1, 0]},
    ]
    train = from_rows(tmp_path, rows).train
    assert [row.ids.tolist() for row in train] == [[7, 8, 9], [7, 8, 2], [7, 8, 2]]
    assert [row.labels.tolist() for row in train] == [[-100, 8, 9], [-100, -100, 330], [-100, 8, 2]]


def test_the_summary_counts_what_is_cut_and_left_out(tmp_path):
    rows = [
        {"input_ids": [3] * 9},
        {"input_ids": [3] * 4, "labels": [3, -100, 3, 3]},
        {"input_ids": [3]},
        {"text": ""},
        {"text": None},
        {"prompt": "the cat sat " * 9, "completion": "a"},
        {"messages": [{"role": "user", "content": "a"}]},
        {"text": "the cat " * 1000},
    ]
    data = from_rows(tmp_path, rows, model_max_length=8, train_size=5)
    assert data.train.lengths.tolist() == [8, 4, 8]
    assert TOKENIZER.eos_token_id not in data.train[-1].ids
    assert data.summary.replace(f"{tmp_path}/", "").splitlines() == [
        "Training data: 3 rows, 20 tokens of which 80% are to be predicted, 2 rows truncated",
        "  rows.jsonl: 3 rows from input_ids, labels, text; 1 left out with no label (first: rows.jsonl, line 3); "
        "2 left out for being empty (first: rows.jsonl, line 4); "
        "1 left out with no label within --model_max_length 8 (first: rows.jsonl, line 6); "
        "1 left out without an assistant's answer (first: rows.jsonl, line 7)",
        "Note: --train_size 5 is lowered to the 3 rows that there are.",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "a", "id": 1}, r"columns \['body', 'id'\].*--columns"),
        ({"text": "a", "Text": "b"}, "same name"),
        ({"text": {"a": 1}}, "text holds {'a': 1}, which is not text"),
        ({"text": "half an emoji \ud83d"}, "a broken character"),
        ({"input_ids": [1, VOCABULARY]}, "input_ids holds 331, outside the model's vocabulary"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels holds -1, outside"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1, 2.5]}, "holds 2.5"),
        ({"messages": [{"role": "user", "content": ""}] * 10_001}, "10,001 turns"),
        ({"messages": "hello"}, "messages holds 'hello'"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role 'narrator'"),
        ({"messages": [{"role": "user", "says": "a"}]}, r"the keys \['role', 'says'\]"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{message}"):
        from_rows(tmp_path, [{"text": "a cat"}, row])
    assert [path.suffix for path in (tmp_path / "nanoqat").iterdir()] == [".lock"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"columns": ["promt=a"]}, "Did you mean prompt"),
        ({"columns": ["text=bdy"]}, "--columns text=bdy: no row has its text there"),
        ({"dataset_weights": [1, 2]}, "--dataset_weights"),
        ({"dataset_weights": [float("nan")]}, "--dataset_weights"),
        ({"dataset_split": "train"}, "--dataset_split train: .* has no splits"),
        ({"dataset_config": "main"}, "--dataset_config main: .* has no configs"),
        ({"encoding": "klingon"}, "--encoding klingon"),
        ({"evaluating": True, "eval_size": 2}, "2 usable rows, too few to hold out 2"),
        ({"vocabulary": 10}, "line 1: the tokenizer gives the id"),
        ({"cache_dir": os.devnull}, "Give another --cache_dir"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        from_rows(tmp_path, [{"text": "a cat", "body": "a dog"}] * 2, **flags)


def test_data_without_labels_is_refused(tmp_path):
    with pytest.raises(UserError, match="nothing to learn from: 2 left out with no label"):
        from_rows(tmp_path, [{"input_ids": [1, 2], "labels": [1, -100]}] * 2)


def sentencepiece_like():
    """It sees the text as one word, and puts a space before it."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator([sentence(random.Random(seed), 9) + "\n\n" for seed in range(50)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("make", [make_tokenizer, with_leading_token, sentencepiece_like, ByT5Tokenizer])
def test_a_running_text_is_tokenized_as_if_whole(tmp_path, monkeypatch, make):
    monkeypatch.setattr("common.data.files._PASSAGE", 100)
    monkeypatch.setattr("common.data.files._CONTEXT", 50)
    tokenizer, rng = make(), random.Random(0)
    text = "".join(sentence(rng, rng.randrange(90)) + rng.choice(["\n", "\n\n ", " é😀 ", "  "]) for _ in range(60))
    (tmp_path / "book.txt").write_text(text)
    leading = [1] if make is with_leading_token else []
    ids, size = tokenizer(text, add_special_tokens=False)["input_ids"], 64 - len(leading)
    expected = [leading + ids[at : at + size] for at in range(0, len(ids), size)]
    data = prepare(tmp_path, tmp_path / "book.txt", tokenizer=tokenizer, vocabulary=999, model_max_length=64)
    assert [row.ids.tolist() for row in data.train] == [row for row in expected if len(row) > 1]


@pytest.mark.parametrize(("size", "held_out"), [(2, 1), (100, 5), (6000, 256)])
def test_held_out_rows_are_few_seeded_and_never_trained_on(tmp_path, size, held_out):
    path = numbered(tmp_path / "rows.jsonl", size)
    data = prepare(tmp_path, path, evaluating=True)
    held = numbers(data.eval)
    assert len(held) == held_out
    assert numbers(data.train) == sorted(set(range(size)) - set(held))
    fewer = prepare(tmp_path, path, evaluating=True, train_size=30)
    assert (numbers(fewer.eval), numbers(fewer.train)) == (held, numbers(data.train)[:30])
    assert size == 2 or numbers(prepare(tmp_path, path, evaluating=True, seed=1).eval) != held
    assert len(prepare(tmp_path, path, evaluating=True, eval_size=1).eval) == 1


def test_a_row_is_shown_without_the_characters_that_a_terminal_obeys(tmp_path):
    [row] = shown(from_rows(tmp_path, [{"text": "a\x1b[2J\r\n\tcat"}]).train)
    assert "a\\x1b[2J\\r\n\tcat" in row.replace("⟦", "")


@pytest.mark.parametrize(
    ("rows", "flags", "is_noted"), [(60, {}, True), (200, {}, False), (60, {"eval_size": 3}, False)]
)
def test_the_summary_says_if_few_rows_are_held_out(rows, flags, is_noted, tmp_path):
    data = prepare(tmp_path, numbered(tmp_path / "rows.jsonl", rows), evaluating=True, **flags)
    assert ("so few rows are held out" in data.summary) == is_noted


def test_sizes_take_the_first_rows_and_read_no_further(tmp_path):
    path = numbered(tmp_path / "rows.jsonl", 10)
    path.write_text(path.read_text() + "broken")
    data = prepare(tmp_path, path, eval_dataset=[path], evaluating=True, train_size=10, eval_size=3)
    assert (numbers(data.train), numbers(data.eval)) == (list(range(10)), [0, 1, 2])
    assert "3 evaluation rows are identical to training rows" in data.summary
    data = prepare(tmp_path, eval_dataset=[path], evaluating=True, eval_size=2)
    assert (len(data.train), numbers(data.eval), data.stream) == (0, [0, 1], None)


def test_sources_mix(tmp_path):
    small, large = numbered(tmp_path / "small.jsonl", 4, kind=6), numbered(tmp_path / "large.jsonl", 12)

    def rows(**flags):
        train = prepare(tmp_path, small, large, **flags).train
        return numbers(train, 6), numbers(train)

    assert rows() == ([0, 1, 2, 3], list(range(12)))
    assert rows(train_size=10) == ([0, 1, 2, 3], [0, 1, 2, 3, 4, 5])
    assert rows(dataset_weights=[3, 1]) == (sorted([0, 1, 2, 3] * 3), [0, 3, 6, 9])
    assert rows(dataset_weights=[0.25, 0.75], train_size=8) == ([0, 1], [0, 1, 2, 3, 4, 5])


def test_the_cache_is_shared_until_something_changes(tmp_path, monkeypatch):
    writes, write = [], tokenizing._write
    monkeypatch.setattr(tokenizing, "_write", lambda *arguments: writes.append(write(*arguments)))
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the cat", "completion": "sat on a mat"}])
    first = prepare(tmp_path, path).fingerprint
    TOKENIZER.save_pretrained(tmp_path / "stage")
    saved = PreTrainedTokenizerFast.from_pretrained(tmp_path / "stage")
    assert (prepare(tmp_path, path, tokenizer=saved).fingerprint, len(writes)) == (first, 1)

    (entry,) = (tmp_path / "nanoqat").glob("*.tokens")
    for size in (0, 5, 100):
        os.truncate(entry, size)
        assert prepare(tmp_path, path).fingerprint == first
    path.touch()
    assert prepare(tmp_path, path).fingerprint == first

    others = [make_tokenizer(seed=1), make_tokenizer(CHAT_TEMPLATE.replace("\n", " "))]
    changed = [prepare(tmp_path, path, tokenizer=tokenizer).fingerprint for tokenizer in others]
    before = path.stat()
    path.write_text(path.read_text().replace("cat", "dog"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({first, *changed, prepare(tmp_path, path).fingerprint}) == 4


def test_jobs_that_start_together_tokenize_once(tmp_path, monkeypatch):
    writes, write, results = [], tokenizing._write, []
    monkeypatch.setattr(tokenizing, "_write", lambda *arguments: writes.append(write(*arguments)))
    path = numbered(tmp_path / "rows.jsonl", 2000)
    jobs = [threading.Thread(target=lambda: results.append(numbers(prepare(tmp_path, path).train))) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, jobs))
    assert (results, len(writes)) == ([list(range(2000))] * 3, 1)


def test_a_signal_stops_tokenizing(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_stop_signal", 15)
    with pytest.raises(Interrupted):
        prepare(tmp_path, numbered(tmp_path / "rows.jsonl", 3))
    assert [path.suffix for path in (tmp_path / "nanoqat").iterdir()] == [".lock"]


def test_the_cache_is_under_hf_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert cache_folder(None) == tmp_path / "nanoqat"


@pytest.mark.parametrize("train_size", [0, 7])
def test_a_stream_wraps_round_without_the_held_out_rows(tmp_path, train_size):
    path = numbered(tmp_path / "rows.jsonl", 40)
    whole = prepare(tmp_path, path, evaluating=True, train_size=train_size)
    data = prepare(tmp_path, path, evaluating=True, train_size=train_size, streaming=True)
    assert numbers(data.eval) == numbers(whole.eval)
    assert numbers(data.train) == numbers(whole.train)[:4]
    assert numbers(row for _, row in islice(data.stream(0), 100)) == (numbers(whole.train) * 20)[:100]
    assert len(prepare(tmp_path, path, streaming=True, calib_size=512).train) == 40


def test_a_mixed_stream_resumes_anywhere(tmp_path):
    rng = random.Random(0)
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": sentence(rng, 5) * (n % 3)} for n in range(12)])
    (tmp_path / "book.txt").write_text(sentence(rng, 100))
    paths = texts, tmp_path / "book.txt", numbered(tmp_path / "rows.jsonl", 30)
    data = prepare(tmp_path, *paths, dataset_weights=[1, 1, 2], streaming=True, evaluating=True, model_max_length=16)

    def read(position, size):
        return [(after, row.ids.tolist(), row.labels.tolist()) for after, row in islice(data.stream(position), size)]

    rows = read(0, 150)
    for at in range(0, 140, 3):
        assert read(rows[at][0], 10) == rows[at + 1 : at + 11]
    assert sum(ids[0] == 5 for _, ids, _ in rows) == pytest.approx(rows[-1][0] / 2, abs=6)
    assert not any(ids == row.ids.tolist() for _, ids, _ in rows for row in data.eval)


def test_a_stream_reports_what_it_meets_later(tmp_path, capsys):
    path = numbered(tmp_path / "rows.jsonl", 10)
    path.write_text(path.read_text() + '{"text": ""}\n{"text": ""}\nbroken')
    data = prepare(tmp_path, path, streaming=True)
    list(islice(data.stream(0), 12))
    said = capsys.readouterr().err
    assert "line 13: not valid JSON" in said
    assert said.count("left out for being empty") == 1

"""Files as they are really saved, folders, and the hub."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import os
import random
import re
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from test_data import numbered, numbers, prepare
from tiny import write_jsonl

from common.data import sources
from common.data.rows import Conversation, LeftOut, Remark, parse_row
from common.model.batch import Document
from common.system.errors import UserError

ROWS = [{"question": "Wie groß, bitte?", "answer": '12 m²; "etwa"\nso'}, {"question": "a\tb", "answer": "007"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, delimiter=",", header=None):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header or rows[0], *map(dict.values, rows)])
    return text.getvalue()


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, table())
    return content.getvalue()


def read(path, content, encoding=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    records = sources.read_source(sources.find_source(str(path), None, None, False, None), (), encoding, None, False)
    return [record for _, record in records if not isinstance(record, LeftOut | Remark)]


SAME_ROWS = {
    "plain.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\r\n \r\n").rstrip(),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff"),
    "really-jsonl.txt": JSONL,
    "really-jsonl.json": JSONL,
    "list.json": json.dumps(ROWS),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "UPPER.CSV": table(),
    "excel.csv": ("sep=;\n" + table(delimiter=";") + ";\n;\n").replace("\n", "\r\n").encode("cp1252"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "title.csv": '\ufeffExport of "May", 2024,\n\n' + table(header=[" Question ", "ANSWER"]),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "a.csv.xz": lzma.compress(table().encode("utf-16")),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.zip": zipped("folder/rows.csv"),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_they_are_saved(tmp_path, name):
    rows = [parse_row(record, (), 9)[0] for record in read(tmp_path / name, SAME_ROWS[name])]
    assert [[turn["content"] for turn in row.messages] for row in rows] == [list(row.values()) for row in ROWS]


def test_bare_cells_and_bare_rows(tmp_path):
    assert read(tmp_path / "a.csv", 'text\na, b\n"c, d"\n') == [{"text": "a, b"}, {"text": "c, d"}]
    assert read(tmp_path / "a.tsv", 'id\ttext\n1\t"Go" she said\n') == [{"id": "1", "text": '"Go" she said'}]
    assert read(tmp_path / "a.csv", "text\nпривет\n".encode("cp1251"), "cp1251") == [{"text": "привет"}]  # noqa: RUF001
    assert read(tmp_path / "a.json", '["a", "b"]') == [{"text": "a"}, {"text": "b"}]
    assert read(tmp_path / "a.jsonl", '[{"role": "user"}]\n' * 2) == [{"messages": [{"role": "user"}]}] * 2


BAD_FILES = {
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "line 3: not valid JSON"),
    "late.jsonl": ('{"text": "a"}\n' * 9000 + '{"text": "b', "line 9001: not valid JSON"),
    "cut.json": ('[{"text": "a"},\n', "line 2: .*ends inside a list"),
    "number.jsonl": ('{"text": "a"}\n7\n', "line 2: a row must be an object"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "line 1: a value is nested too deep"),
    "empty.jsonl": ("", "it is empty"),
    "empty.txt": (" \n", "it is empty"),
    "empty.csv": ("", "it is empty"),
    "header.csv": ("text\n", "it is empty"),
    "unknown.csv": ("My export\nFrage;Antwort\na;b\n", r"line 2: .*\['Frage', 'Antwort'\]"),
    "twice.csv": ("text,text\na,b\n", "line 1: .*same name"),
    "wide.csv": ('prompt,completion\n"a\nb",c\na,b,c\n', "line 4: the row has 3 cells and the header 2"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2: a quote is not closed"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "Check that it is whole"),
    "cut.parquet": (b"PAR1", "Check that it is whole"),
    "book.xlsx": (zipped("a.xml", "b.xml"), "Save it as CSV"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        prepare(tmp_path, tmp_path / name)


def test_a_byte_outside_the_named_encoding_is_named(tmp_path):
    (tmp_path / "book.txt").write_bytes(b"the cat\n" * 5000 + b"caf\xe9\n")
    with pytest.raises(UserError, match=r"book\.txt, line 5001: a broken character"):
        prepare(tmp_path, tmp_path / "book.txt", encoding="utf-8")


def test_a_missing_file_is_named(tmp_path):
    numbered(tmp_path / "train.jsonl", 1)
    with pytest.raises(UserError, match=r"no data file or folder .*trian\.jsonl.* Did you mean train\.jsonl"):
        prepare(tmp_path, tmp_path / "trian.jsonl")


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("b.csv", 'text\n"\n')])
def test_a_huge_row_is_refused_without_reading_it(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr("common.data.files.MAX_ROW_CHARACTERS", 100_000)
    monkeypatch.setattr("common.data.files._BYTES_TO_DETECT", 100_000)
    (tmp_path / name).write_text(start + "a" * 30_000_000)
    tracemalloc.start()
    with pytest.raises(UserError, match="a row is longer than"):
        prepare(tmp_path, tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_random_rows_come_back_and_damage_is_refused_by_name_or_stays_local(tmp_path, monkeypatch):
    monkeypatch.setattr("common.data.files._PASSAGE", 64)
    rng, refused = random.Random(0), 0
    for _ in range(150):
        rows = [
            {name: "x" + "".join(rng.choices("abc \n\t,;|\"'\\{}[]\u2028", k=rng.randrange(40))) for name in ROWS[0]}
            for _ in range(rng.randint(1, 6))
        ]
        name, text = rng.choice(
            [
                ("a.json", json.dumps(rows, indent=rng.choice([None, 1]))),
                ("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)),
                ("a.csv", table(rows, rng.choice(",;\t|"))),
            ]
        )
        content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(tmp_path / name, content) == rows
        at = rng.randrange(len(content))
        damaged = content[:at] + rng.randbytes(rng.randrange(3)) + content[at + rng.randrange(9) :]
        try:
            found = read(tmp_path / name, damaged)
            summary = prepare(tmp_path, tmp_path / name).summary
        except UserError as error:
            assert name in str(error)
            refused += 1
        else:  # a few bytes touch two rows at most; in UTF-16 an odd number shifts all that follow
            is_shifted = content.startswith(b"\xff\xfe") and (len(damaged) - len(content)) % 2
            assert is_shifted or "--encoding" in summary or sum(row not in found for row in rows) <= 2
    assert 20 < refused < 130


def test_random_values_in_known_columns_give_a_sound_row_or_a_message():
    rng = random.Random(0)
    keys = "messages prompt completion input history system tools input_ids labels text".split()  # noqa: SIM905
    inner = "role from content value tool_calls function name arguments type".split()  # noqa: SIM905

    def value(depth):
        if depth and rng.random() < 0.4:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if depth and rng.random() < 0.6:
            return {"role": "assistant"} | {key: value(depth - 1) for key in rng.sample(inner, 3)}
        return rng.choice([None, "", "user", "function_call", "[1]", 0, 3, -1, 0.5, True, 10**30])

    outcomes = Counter()
    for _ in range(5000):
        record = {key: value(rng.choice([0, 3])) for key in rng.sample(keys, 4)}
        try:
            row, source = parse_row(record, (), 9)
        except UserError as error:
            assert re.search(r"\. [A-Z]|must be", str(error))  # it says what to do
            row, source = error, ()
        outcomes[type(row)] += 1
        assert all(record[name] not in (None, "") for name in source)
        if isinstance(row, Conversation):
            assert all(isinstance(turn["content"], str) for turn in row.messages)
            assert any(
                turn["role"] == "assistant" and (turn["content"] or "tool_calls" in turn) for turn in row.messages
            )
        elif isinstance(row, Document):
            assert len(row.ids) == len(row.labels) and set(row.ids) <= set(range(9))
        elif isinstance(row, str):
            assert row == str(record["text"])
    assert all(outcomes[kind] >= 20 for kind in (Conversation, Document, str, LeftOut, UserError))


def test_folders_and_globs(tmp_path):
    (folder := tmp_path / "data").mkdir()
    numbered(folder / "train-1.jsonl", 2)
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[5, 0, 2]]}), folder / "train-2.parquet")
    numbered(folder / "test.jsonl", 1, kind=6)
    (folder / "README.md").write_text("About the data")
    data = prepare(tmp_path, folder, eval_split="test", evaluating=True)
    assert (numbers(data.train), len(data.train), numbers(data.eval, 6)) == ([0, 1, 2], 3, [0])
    assert "2 of its 3 files" in data.summary
    assert numbers(prepare(tmp_path, eval_dataset=[folder], evaluating=True).eval, 6) == [0]
    assert prepare(tmp_path, folder / "train-*").fingerprint == prepare(tmp_path, folder).fingerprint
    with pytest.raises(UserError, match=r"named for the split 'dev'\. It has test\.jsonl"):
        prepare(tmp_path, folder, dataset_split="dev")
    (tmp_path / "none").mkdir()
    with pytest.raises(UserError, match="holds no data files"):
        prepare(tmp_path, tmp_path / "none")


def test_what_datasets_saved(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"input_ids": [[5, 0, n]]}) for n, name in enumerate(["train", "test"])}
    datasets.DatasetDict(splits).with_format("numpy").save_to_disk(tmp_path / "saved")
    data = prepare(tmp_path, tmp_path / "saved", eval_dataset=[tmp_path / "saved"], evaluating=True)
    assert (numbers(data.train), numbers(data.eval)) == ([0], [1])
    assert numbers(prepare(tmp_path, tmp_path / "saved/test").train) == [1]
    assert numbers(prepare(tmp_path, tmp_path / "saved/test/*.arrow").train) == [1]
    with pytest.raises(UserError, match="no split 'dev', only train, test"):
        prepare(tmp_path, tmp_path / "saved", dataset_split="dev")


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    configs = [
        {
            "config_name": "one",
            "data_files": [{"split": "train", "path": "a.jsonl"}, {"split": "test", "path": "b.jsonl"}],
        },
        {"config_name": "two", "data_files": "b.jsonl"},
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    numbered(folder / "a.jsonl", 4)
    write_jsonl(folder / "b.jsonl", [{"input_ids": [5, 0, 9]}])
    return folder


def test_a_cloned_repository_has_configs_and_splits(tmp_path, repository):
    data = prepare(tmp_path, repository, dataset_config="one", eval_split="test", evaluating=True)
    assert (numbers(data.train), numbers(data.eval)) == ([0, 1, 2, 3], [9])
    assert numbers(prepare(tmp_path, repository, dataset_config="two").train) == [9]
    assert numbers(prepare(tmp_path, repository, dataset_config="one", dataset_split="train[1:3]").train) == [1, 2]
    with pytest.raises(UserError, match=r"\['one', 'two'\].*--dataset_config"):
        prepare(tmp_path, repository)


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as serves one data set."""

    def do_GET(self):
        path, commit = unquote(urlparse(self.path).path), "c" * 40
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        tree = [{"type": "file", "path": name, "size": len(content), "oid": name} for name, content in files.items()]
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body, problem = 200, files.get(path.rpartition("/")[2]), ""
        if "nvidia/Daring-Anteater" not in path:
            status, body, problem = 404, b"", "RepoNotFound"
        elif path.endswith(f"/tree/{commit}") or "/paths-info/" in path:
            body = json.dumps(tree).encode()
        elif path.startswith("/api/") and "/tree/" not in path:
            body = json.dumps({"id": "nvidia/Daring-Anteater", "sha": commit}).encode()
        elif body is None:
            status, body, problem = 404, b"", "EntryNotFound"
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": problem, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


# The hub's address is read on import, so its client runs in a process of its own, and takes a request on each line.
CLIENT = """
import itertools, json, pathlib, sys
from test_data import UserError, numbers, prepare
for line in sys.stdin:
    try:
        data = prepare(pathlib.Path(sys.argv[1]), **json.loads(line))
        train = (row for _, row in itertools.islice(data.stream(1), 5)) if data.stream else data.train
        print(json.dumps([numbers(train), numbers(data.eval)]), flush=True)
    except UserError as error:
        print(json.dumps(str(error)), flush=True)
"""


def test_the_hub_with_and_without_a_network(tmp_path, repository):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, tests = repository, Path(__file__).parent
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "PYTHONPATH": os.pathsep.join(map(str, (tests, *tests.parents[:2]))),
    }
    command, pipes = [sys.executable, "-c", CLIENT, tmp_path], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=tmp_path, text=True, **pipes) as client:

        def ask(name, **flags):
            print(json.dumps({"dataset": [name]} | flags), file=client.stdin, flush=True)
            return json.loads(client.stdout.readline())

        whole = {"dataset_config": "one", "eval_split": "test", "evaluating": True}
        assert ask("Daring-Anteater", **whole) == [[0, 1, 2, 3], [9]]
        assert ask("nvidia/Daring-Anteater:two") == [[9], []]
        assert ask("Daring-Anteater:one", streaming=True) == [[1, 2, 3, 0, 1], []]
        assert ask("Daring-Anteater:one", train_size=2) == [[0, 1], []]
        assert "['one', 'two']" in ask("Daring-Anteater")
        assert "nor a data set on the hub" in ask("nobody/nothing")
        server.shutdown()
        server.server_close()
        assert ask("Daring-Anteater", **whole) == [[0, 1, 2, 3], [9]]
        assert ask("Daring-Anteater:one", train_size=2) == [[0, 1], []]
        assert "cannot be reached" in ask("nobody/nothing")
    assert client.returncode == 0

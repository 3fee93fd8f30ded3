import json
import random

import pytest
import yaml

from common.system.errors import UserError
from common.system.textfiles import MAX_SETTINGS_BYTES, parse_settings, read_settings


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_any_encoding_and_line_end(tmp_path, encoding, line_end):
    path = tmp_path / "run.yaml"
    path.write_bytes("output_dir: Größe “5 €”\n\nseed: 3\n".replace("\n", line_end).encode(encoding))
    assert read_settings(path) == {"output_dir": "Größe “5 €”", "seed": 3}


def test_a_code_page_is_read_and_named(tmp_path, capsys):
    (tmp_path / "run.yaml").write_bytes("seed: 1\noutput_dir: привет всем, как дела".encode("cp1251"))
    assert read_settings(tmp_path / "run.yaml")["output_dir"] == "привет всем, как дела"
    assert "1251; line 2 then reads" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café\n\n".encode() + b"caf\xe9", "byte 10 is not valid utf-8"),
        (b"PK\x03\x04\x00\x00\x00\x00", "binary"),
        ("a: 1".encode("utf-16")[:-1], "not valid utf-16"),
        (b"#" * (MAX_SETTINGS_BYTES + 1), "larger than"),
    ],
    ids=["damaged", "binary", "cut", "huge"],
)
def test_unclear_files_are_refused(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_settings(tmp_path / "run.yaml")


def test_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"nowhere\.yaml: No such file"):
        read_settings(tmp_path / "nowhere.yaml")


def test_scalars_mean_what_people_mean():
    text = "a: 1e-4\nb: 2:4\nc: 2025-01-01\nd: '1e-4'\ne: yes\nf: 010\ng: [-1, 0.5, 5.E3, null]"
    expected = {"a": 1e-4, "b": "2:4", "c": "2025-01-01", "d": "1e-4", "e": True, "f": "010", "g": [-1, 0.5, 5e3, None]}
    assert parse_settings(text, "file") == expected
    assert parse_settings("# nothing\n", "file") is None
    assert parse_settings('// note\n{\n\t"a": [1, 2,],\n}', "file") == {"a": [1, 2]}
    assert parse_settings("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "file")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "file, line 3: the key 'a' is given twice"),
        ('{"a": 1,\n"a": 3}', "file, line 2: the key 'a' is given twice"),
        ('{"a": 1,\n"b": [3}', "file, line 2"),
        ("a: !!python/object/apply:os.getcwd []", "file, line 1"),
        ("a: !!int x", "'x' is not a valid int"),
        ("[" * 100_000, "nested more than 64"),
        ("- " * 100_000, "nested more than 64"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested more than 64"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)), "aliases expand"),
        ("a: &a [*a]", "nested more than 64"),
    ],
    ids=range(10),
)
def test_bad_settings_name_their_place(text, message):
    with pytest.raises(UserError, match=message):
        parse_settings(text, "file")


def random_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind == 4:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 5:
        return {f"key{n}": random_value(rng, depth + 1) for n in range(rng.randrange(4))}
    text = "".join(rng.choices("ab *:#-'\"\\\n\té😀", k=rng.randrange(8)))
    return [text, rng.randint(-999, 999), rng.random() * 10.0 ** rng.randint(-9, 9), rng.choice([True, None])][kind]


def test_random_settings_come_back_and_damaged_ones_are_refused_or_read_as_plain_values():
    rng, refused = random.Random(0), 0
    for _ in range(200):
        value = {"top": random_value(rng)}
        for text in (json.dumps(value), json.dumps(value, indent="\t", ensure_ascii=False), yaml.safe_dump(value)):
            assert parse_settings(text, "file") == value
            cut = rng.randrange(len(text))
            try:
                found = parse_settings(text[:cut] + rng.choice("[]{}:,*&!?\t\"'\0") + text[cut + 1 :], "file")
                assert yaml.safe_load(yaml.safe_dump(found)) == found
            except UserError as error:
                assert str(error).startswith("file")
                refused += 1
    assert 100 < refused < 500

"""compare.py, on stages, checkpoints, exports and GGUF files."""

import json
import runpy
import shutil

import numpy as np
import pytest
import tiny
import torch
from exports.test_gguf import llama_cpp
from running import ROOT, metrics, run
from stages import assert_refused, copy_of, export, stage
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.reports.comparison import PICTURE, Answer, Score, paired_interval, write_comparison


@pytest.fixture(scope="module")
def tuned(llama, task, tmp_path_factory):
    """It gets some answers right, and not all."""
    out = tmp_path_factory.mktemp("compare") / "tuned"
    flags = ("--quant_cfg", "INT4_W_INT8_A", "--calib_algorithm", "max", "--eval_dataset", task[1])
    stage("qat", llama, task[0], out, *flags, "--max_steps", 40, "--save_steps", 20, "--learning_rate", 1e-3)
    return out


def compare(out, *arguments, script="compare.py", **options):
    result = run(script, *arguments, "--output_dir", out, "--torch_compile", "false", **options)
    return json.loads((out / "comparison.json").read_text()) if options.get("ok", True) else result


def test_each_kind_of_model_is_scored_as_its_run_scored_it_on_any_ranks(llama, tuned, task, tmp_path):
    exported = export(tuned, tmp_path / "_an $export^$")
    models = (llama, tuned, exported, tuned / "checkpoint-20")
    found = compare(tmp_path / "out", *models, "--dataset", task[1], ranks=2)
    original, ours, served, early = found["models"]
    figures = metrics(tuned)
    assert 0 < ours["right"] == figures["final"]["exact"] < 1
    for name in ("loss", "kl", "agreement"):
        assert ours[name] == pytest.approx(figures["final"][name], rel=2e-3)
        assert served[name] == ours[name]
    assert (original["kl"], original["right"]) == (0, 0) and original["never_ends"] > 0.5 > ours["never_ends"]
    assert served["bytes"] == (exported / "model.safetensors").stat().st_size <= ours["bytes"] < original["bytes"]
    assert ours["loss"] < early["loss"]

    gain, reach = found["differences"][0]["right"]
    assert gain == ours["right"] > reach > 0
    differing = [json.loads(line) for line in (tmp_path / "out/answers.jsonl").read_text().splitlines()]
    for line in differing:
        answer = line["answers"][str(tuned)]
        assert answer["is_right"] == (answer["ends"] and answer["text"].strip() == line["expected"])
    assert len(differing) == 40

    alone = compare(tmp_path / "out", *models[:2], "--dataset", task[1])["models"][1]
    assert (alone["loss"], alone["right"]) == pytest.approx((ours["loss"], ours["right"]), rel=2e-3)


def test_answers_are_those_of_transformers_and_a_copy_can_judge_them_otherwise(llama, task, tmp_path):
    stage("qat", llama, task[0], tmp_path / "plain", "--max_steps", 25, "--learning_rate", 1e-3, "--bf16", "false")
    script = copy_of("compare.py", tmp_path, ("if answer.strip() == expected.strip():", 'if "a" in answer:'))
    found = compare(tmp_path / "out", tmp_path / "plain", "--dataset", task[1], script=script)

    model, tokenizer = (kind.from_pretrained(tmp_path / "plain") for kind in (AutoModelForCausalLM, AutoTokenizer))
    right = []
    for row in map(json.loads, task[1].read_text().splitlines()):
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        right.append(answer[-1] == tokenizer.eos_token_id and "a" in tokenizer.decode(answer[:-1]))
    assert 0 < found["models"][0]["right"] == pytest.approx(float(torch.tensor(right).float().mean()))


def test_llama_cpp_scores_a_gguf_file_as_its_stage(tuned, task, tmp_path):
    llama_cpp("llama-server", "--version")
    file = export(tuned, tmp_path / "gguf", "--format", "gguf") / "model.gguf"
    ours, theirs = compare(tmp_path / "out", tuned, file, "--dataset", task[1], ranks=2)["models"]
    assert 0 < theirs["kl"] < 0.01 and theirs["bytes"] == file.stat().st_size
    assert (theirs["loss"], theirs["right"]) == pytest.approx((ours["loss"], ours["right"]), abs=0.06)

    other = tiny.make_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(seed=1))
    assert_refused(compare(tmp_path / "no", other, file, ok=False), file, "another tokenizer")
    capped = tiny.make_model(tmp_path / "capped", "granite")
    assert_refused(compare(tmp_path / "no", capped, file, "--dataset", task[1], ok=False), "logits in another way")


def test_a_gguf_file_that_writes_broken_text_is_still_scored(llama, task, tmp_path):
    llama_cpp("llama-server", "--version")
    file = export(llama, tmp_path / "gguf", "--format", "gguf") / "model.gguf"
    _, theirs = compare(tmp_path / "out", llama, file, "--dataset", task[1], "--eval_size", 8)["models"]
    assert theirs["kl"] < 1e-3 and (theirs["right"], theirs["never_ends"]) == (0, 1)


def test_another_tokenizer_is_compared_by_its_answers_alone(llama, task, tmp_path):
    other = tiny.make_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(seed=1))
    found = compare(tmp_path / "out", llama, other, "--dataset", task[1], "--eval_size", 4)
    assert found["models"][1]["kl"] is None and found["differences"][0].keys() == {"model", "against", "right"}


def test_without_data_the_first_model_writes_text(llama, tuned, tmp_path):
    original, ours = compare(tmp_path, llama, tuned, "--eval_size", 3, "--model_max_length", 32)["models"]
    assert "right" not in ours and ours["kl"] > 0 and ours["loss"] > original["loss"]


def test_what_cannot_be_compared_is_refused(llama, text, tmp_path):
    out = tmp_path / "out"
    assert_refused(compare(out, ok=False), "compare.py A B C")
    assert_refused(compare(out, llama, tmp_path / "missing", ok=False), "missing")
    stage("calibrate", llama, text, tmp_path / "static", "--quant_cfg", "FP8_DEFAULT_CFG", "--do_eval", "false")
    assert_refused(compare(out, llama, export(tmp_path / "static", tmp_path / "x"), ok=False), "Give the stage")
    out.mkdir()
    mine = shutil.copy(text, out / "answers.jsonl")
    assert_refused(compare(out, llama, "--overwrite_output_dir", ok=False), mine)


@pytest.mark.parametrize(
    ("answer", "expected", "verdict"),
    [
        (" yes\n", "yes", True),
        ("Yes", "yes", False),
        ('{"b": 1.0, "a": [true]}', '{"a":[true],"b":1}', True),
        ('{"a": 1}', '{"a": true}', False),
        ("1e999", "2", False),
        ("[" * 100_000, "[]", False),
    ],
    ids=range(6),
)
def test_an_answer_is_right_as_text_or_as_json(answer, expected, verdict):
    assert runpy.run_path(str(ROOT / "compare.py"))["is_right"](answer, expected) == verdict


@pytest.mark.parametrize("rows", [5, 40, 400])
def test_the_interval_holds_the_true_difference_19_times_in_20(rows):
    rng, held, held_binary = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        counts = rng.integers(20, 40, rows)
        mean, reach = paired_interval(counts * rng.normal(0.3, 1, rows), counts)  # a row's tokens go together
        held += abs(mean - 0.3) <= reach
        mean, reach = paired_interval(rng.choice([-1, 0, 1], rows, p=[0.02, 0.93, 0.05]), np.ones(rows), is_binary=True)
        held_binary += abs(mean - 0.03) <= reach
    assert 925 <= held <= 970 and held_binary >= 935


def test_any_name_stays_text_in_the_page_and_the_picture(tmp_path):
    name, ones = "_a $x^$\n# b", np.ones(3)
    scores = [Score(each, 10**6, "", ones, ones, ones, ones, [Answer("a", True, True)]) for each in ("first", name)]
    write_comparison(tmp_path, scores, [{"prompt": "p", "expected": "a"}], draws=True)
    assert "\n# b" not in (tmp_path / "comparison.md").read_text()
    assert (tmp_path / PICTURE).stat().st_size > 5000

"""The text that a model writes for itself, and its share beside the user's."""

import json

import pytest
import tiny
from running import log, metrics, run
from stages import arguments, assert_refused, copy_of, differing, keywords, stage, start

import common
import qad
from common.data.own_prompts import Prompts
from common.stage.calibrating import samples_to_calibrate


def beginnings(tokenizer, length):
    prompts = Prompts(tokenizer, len(tokenizer), length)
    return [prompts(row / 300, prompts.ordinary[row]) for row in range(300)]


def test_prompts_cover_what_a_model_is_used_for():
    tokenizer = tiny.make_tokenizer()
    texts = list(map(tokenizer.decode, beginnings(tokenizer, 512)))
    assert len(set(texts)) > 250
    for mark in ("def ", "Solve for x", "лет", "<tools>", "<|im_start|>user\nWrite"):
        assert any(mark in text for text in texts), mark
    assert all(text.endswith("<|im_start|>assistant\n") for text in texts if "<|im_start|>user" in text)


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", tiny.CHAT_TEMPLATE])
@pytest.mark.parametrize("length", [2, 9, 64])
def test_every_prompt_leaves_room_whatever_the_template(template, length, capsys):
    assert all(0 < len(ids) <= length * 3 / 4 for ids in beginnings(tiny.make_tokenizer(template), length))
    assert ("chat template fails" in capsys.readouterr().err) == ("raise" in (template or ""))


def run_counting_tokens(model, data, out, *flags):
    """Run qad.py. Return what it printed, and how many tokens of the user's text and of its own it trained on."""
    count = f"""given = sum(len(each.ids) for each in batch.documents if each.source == {str(data)!r})
            own = sum(len(each.ids) for each in batch.documents) - given
            step.record(terms | dict(given=given, own=own))"""
    result = run(copy_of("qad.py", out.parent, ("step.record(terms)", count)), *arguments(model, data, out, *flags))
    return result.stdout, *(sum(line[name] for line in log(out)) for name in ("given", "own"))


def test_own_text_takes_its_share_of_an_epoch_and_no_row_of_the_users_is_lost(llama, much_text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", "max", "--train_size", 300, "--do_eval", "false")
    flags += ("--per_device_train_batch_size", 64)
    said, given, own = run_counting_tokens(llama, much_text, tmp_path / "out", *flags)
    assert given == 300 * 32 and own / (own + given) == pytest.approx(0.25, abs=0.01)
    assert "own text is up to 25% of the tokens" in said


def test_qat_distils_on_its_own_text_and_learns_the_labels_of_any_other(llama, text, tmp_path):
    flags = ("--quant_cfg", "INT3_W", "--calib_algorithm", "mse", "--train_size", 32, "--learning_rate", 1e-3)
    for script in ("qat", "qad"):
        stage(script, llama, None, tmp_path / script, *flags)
    assert not differing(tmp_path / "qat", tmp_path / "qad")
    assert metrics(tmp_path / "qat")["final"]["kl"] < metrics(tmp_path / "qat")["start"]["kl"]
    assert "Teacher" not in stage("qat", llama, text, tmp_path / "labels", *flags, "--dry_run").stdout


def test_a_solver_and_training_get_different_rows(llama, tmp_path):
    given = keywords(llama, None, tmp_path, quant_cfg="INT4_W", train_size=24, do_eval=False)
    data = (run := common.open_run(common.parse_flags(qad.Flags, **given))).data
    trained, solved = ({tuple(rows[i].ids) for i in range(len(rows))} for rows in (data.train, data.for_calibration))
    assert (len(trained), len(solved)) == (24, 16) and len(trained & solved) < 4  # long prompts fill a short row alike
    assert {
        tuple(row) for row in samples_to_calibrate(run, unseen=True)
    } <= trained  # which --target_size measures sensitivity on


@pytest.mark.parametrize(
    ("flags", "steps"), [((), "32 steps of 4"), (("--per_device_train_batch_size", 4), "16 steps of 8")]
)
def test_more_ranks_do_not_take_steps_from_the_demo(flags, steps, llama, tmp_path):
    assert steps in stage("qat", llama, None, tmp_path, "--quant_cfg", "INT4_W", *flags, "--dry_run", ranks=2).stdout


def test_a_mixed_run_resumes_exactly_without_the_cache(llama, much_text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--train_size", 40, "--do_eval", "false", "--max_steps", 6, "--save_steps", 1)
    _, given, own = run_counting_tokens(llama, much_text, tmp_path / "whole", *flags, "--own_text_share", 0.5)
    assert given and own
    job = start("qad", llama, much_text, tmp_path / "killed", *flags, "--own_text_share", 0.5)
    job.wait_until((tmp_path / "killed/checkpoint-2").exists)
    job.kill()
    rows = (tmp_path / "killed/own-text/train.jsonl").read_text().splitlines()
    assert [len(json.loads(row)["input_ids"]) for row in rows] == [64] * 20
    assert json.loads(rows[-1])["labels"][:48] == [-100] * 48 and "labels" not in rows[0]  # a request, and prose
    again = ("--own_text_share", 0.5, "--cache_dir", tmp_path / "empty")
    assert "writing text" not in stage("qad", llama, much_text, tmp_path / "killed", *flags, *again).stderr
    assert not differing(tmp_path / "whole", tmp_path / "killed")


def test_calibration_on_narrow_text_keeps_more_of_other_text_with_its_own(llama, tmp_path):
    narrow = tiny.write_jsonl(tmp_path / "narrow.jsonl", [{"input_ids": [5, 6, 7, 8] * 16}] * 40)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"input_ids": list(range(at, 300, 7))} for at in range(3, 10)])
    flags = ("--quant_cfg", "INT3_W", "--calib_algorithm", "reconstruct", "--eval_dataset", other, "--calib_size", 40)
    for share in (0, 0.25):
        stage("calibrate", llama, narrow, tmp_path / str(share), *flags, "--own_text_share", share)
    alone, mixed = (log(tmp_path / name, "eval_kl")[0]["eval_kl"] for name in ("0", "0.25"))
    assert mixed < 0.9 * alone


@pytest.mark.parametrize(
    ("script", "sets", "flags", "is_mixed"),
    [
        ("calibrate", 1, ("--calib_size", 256), True),
        ("calibrate", 1, ("--calib_size", 256, "--calib_algorithm", "gptq"), False),
        ("qad", 2, (), False),
        ("qad", 1, ("--train_size", 100), False),
        ("qad", 1, ("--streaming", "--max_steps", 2, "--calib_size", 300), False),
    ],
)
def test_one_data_set_is_widened_by_default(script, sets, flags, is_mixed, llama, much_text, text, tmp_path):
    flags += ("--quant_cfg", "INT4_W", "--dry_run", *("--dataset", text) * (sets - 1))
    assert ("--own_text_share" in stage(script, llama, much_text, tmp_path / "out", *flags).stdout) == is_mixed


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("qad", (1,), "too large"),
        ("qad", (0.5, "--streaming", "--max_steps", 2), "stream"),
        ("qat", (0.5, "--calib_algorithm", "max"), "neither calibrates on text nor distils"),
    ],
)
def test_a_share_that_cannot_be_used_is_refused(script, flags, words, llama, text, tmp_path):
    result = stage(script, llama, text, tmp_path / "out", "--quant_cfg", "INT4_W", "--own_text_share", *flags, ok=False)
    assert_refused(result, "--own_text_share", words)


def rows_in_cache(folder):
    return {file.stem: len(file.read_text().splitlines()) for file in folder.glob("nanoqat/own-text/*/*.jsonl")}


def test_only_the_rows_that_will_be_read_are_written(llama, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", "mse", "--do_eval", "false", "--cache_dir", tmp_path)
    stage("calibrate", llama, None, tmp_path / "calibrated", *flags)
    stage("qad", llama, None, tmp_path / "trained", *flags, "--max_steps", 5)
    assert rows_in_cache(tmp_path) == {"train-16": 16, "train-20": 20}


def test_interrupted_writing_goes_on_and_gives_the_same_text(llama, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", "mse", "--do_eval", "false", "--train_size", 256)
    flags += ("--calib_size", 256, "--model_max_length", 64)
    stage("calibrate", llama, None, tmp_path / "whole", *flags, "--cache_dir", tmp_path / "one", ranks=2)
    flags += ("--cache_dir", tmp_path / "other")
    job = start("calibrate", llama, None, tmp_path / "killed", *flags)
    job.wait_until(lambda: any(tmp_path.glob("other/**/0-64.jsonl")))
    job.kill()
    [first] = tmp_path.glob("other/**/0-64.jsonl")
    written_at = first.stat().st_mtime_ns
    assert not rows_in_cache(tmp_path / "other")
    stage("calibrate", llama, None, tmp_path / "killed", *flags)
    one, other = (file.read_text() for file in tmp_path.glob("*/nanoqat/own-text/*/train-256.jsonl"))
    assert one == other and first.stat().st_mtime_ns == written_at


def test_ranks_that_hold_the_whole_model_exchange_nothing_for_a_token(llama, tmp_path):
    watch = """import sys
def note(frame, what, _):
    if what == "call" and frame.f_code.co_name in ("all_reduce", "all_gather_object", "foreach_all_gather"):
        print("collective")
sys.setprofile(note)
"""
    mine = copy_of(
        "calibrate.py",
        tmp_path,
        ("import common\n", "import common\n" + watch),
        ("        common.calibrate(run)", "        return"),
    )
    counts = []
    for length in (8, 32):
        flags = ("--quant_cfg", "INT4_W", "--model_max_length", length, "--cache_dir", tmp_path)
        counts.append(
            run(mine, *arguments(llama, None, tmp_path / str(length), *flags), ranks=2).stdout.count("collective")
        )
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(("vocabulary", "token"), [(300, 319), (320, 320)], ids=["ordinary", "in the template"])
def test_a_prompts_token_without_an_embedding_is_refused(vocabulary, token, tmp_path):
    tokenizer = tiny.make_tokenizer(tiny.CHAT_TEMPLATE + "<|new|>")
    tokenizer.add_tokens("<|new|>", special_tokens=True)
    model = tiny.make_model(tmp_path / "model", tokenizer=tokenizer, vocab_size=vocabulary)
    flags = ("--quant_cfg", "INT4_W", "--cache_dir", tmp_path)
    result = stage("calibrate", model, None, tmp_path / "out", *flags, ranks=2, ok=False)
    assert_refused(result, f"the id {token}, outside the model's vocabulary", "Resize")

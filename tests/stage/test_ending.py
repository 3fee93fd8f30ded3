"""A run does not end worse than it began, by its own loss."""

import pytest
import tiny
from running import log, metrics, run
from stages import copy_of, differing, export

QUICK = ("--torch_compile", "false", "--model_max_length", 64, "--calib_size", 16, "--eval_answers", 0)
QUICK += ("--quant_cfg", "INT4_W", "--calib_algorithm", "max", "--logging_steps", 1)


def train(script, model, data, out, *flags, **options):
    return run(script, "--model_name_or_path", model, "--dataset", data, "--output_dir", out, *QUICK, *flags, **options)


@pytest.mark.parametrize(
    ("script", "more"), [("sparse_finetune.py", ("--sparsity", "2:4")), ("qad.py", ("--lora", "--compress"))]
)
def test_a_run_that_got_worse_ends_on_its_start_and_keeps_its_last_weights(script, more, llama, text, tmp_path):
    out, flags = tmp_path / "out", (*more, "--teacher_model", "self", "--max_steps", 3, "--learning_rate", 0.5)
    last_lines = train(script, llama, text, out, *flags, ranks=2).stdout.splitlines()[-3:]
    assert "rate is likely too high" in last_lines[1] and "ends on its start" in last_lines[2]
    assert metrics(out)["final"] == metrics(out)["start"]

    said = train(script, llama, text, tmp_path / "last", *flags, "--load_best_model_at_end", "false", ranks=2).stdout
    assert "has the last weights" in said.splitlines()[-1]
    assert metrics(tmp_path / "last")["final"]["kl"] > 2 * metrics(out)["start"]["kl"]
    train(script, llama, text, tmp_path / "start", *flags, "--do_train", "false", ranks=2)
    for ours, theirs in ((out, "start"), (out / "checkpoint-3", "last")):
        plain = [
            export(each, tmp_path / f"{theirs}{n}", "--format", "bf16")
            for n, each in enumerate((ours, tmp_path / theirs))
        ]
        assert not differing(*plain)


def test_overfitting_is_told_from_a_high_rate(llama, text, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [7, 8] * 18}] * 4)
    flags = ("--eval_dataset", text, "--max_steps", 12, "--learning_rate", 1e-2)
    said = train("qat.py", llama, rows, tmp_path / "out", *flags, "--load_best_model_at_end", "--eval_steps", 6).stdout
    assert "Give more data" in said.splitlines()[-2]
    assert metrics(tmp_path / "out")["final"] == metrics(tmp_path / "out")["start"]


def test_the_scripts_own_loss_is_the_judge(llama, text, tmp_path):
    """This copy learns to get the labels wrong, and succeeds."""
    script = copy_of("qat.py", tmp_path, ('{"loss": common.label_loss(', '{"loss": -common.label_loss('))
    assert (
        "did not improve"
        not in train(script, llama, text, tmp_path / "out", "--max_steps", 4, "--learning_rate", 1e-2).stdout
    )
    start, final = (metrics(tmp_path / "out")[moment] for moment in ("start", "final"))
    assert final["loss"] > start["loss"] + 0.1
    assert final["objective"] == pytest.approx(-final["loss"], rel=1e-4)


def test_a_run_that_nears_another_teacher_has_gained_whatever_its_labels_say(llama, text, tmp_path):
    teacher = tiny.make_model(tmp_path / "teacher", seed=1, initializer_range=0.4)
    flags = ("--teacher_model", teacher, "--max_steps", 8, "--learning_rate", 1e-2)
    train("qad.py", llama, text, tmp_path / "out", *flags)
    start, final = (metrics(tmp_path / "out")[moment] for moment in ("start", "final"))
    assert final["objective"] < start["objective"] and final["kl"] > start["kl"]


def test_qats_own_loss_is_trained_on_without_a_dataset_too(llama, tmp_path):
    said = "return common.distillation_loss(model(batch), target, batch)"
    script = copy_of("qat.py", tmp_path, (said, f'{said} | {{"mine": batch.targets.new_ones(()).float()}}'))
    flags = ("--model_name_or_path", llama, "--output_dir", tmp_path / "out", *QUICK, "--train_size", 8)
    assert "to match the original" in run(script, *flags, "--max_steps", 1).stdout
    assert log(tmp_path / "out")[0]["mine"] == 1

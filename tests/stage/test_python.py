"""Stages called from a notebook or a test: these run in pytest's own process."""

import signal
import sys

import pytest
import tiny
import torch
from running import log, metrics
from stages import differing, keywords, stage
from transformers import AutoModelForCausalLM

import calibrate
import common
import export
import qad
import qat


def test_stages_follow_each_other_and_equal_the_commands(llama, text, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    handler = signal.getsignal(signal.SIGTERM)
    calibrate.main(**keywords(llama, text, tmp_path / "start", quant_cfg="INT4_W", ignore=["down_proj"]))
    qad.main(**keywords(tmp_path / "start", text, tmp_path / "out", max_steps=3, learning_rate=1e-3))
    export.main(model_name_or_path=tmp_path / "out", output_dir=tmp_path / "export")
    assert signal.getsignal(signal.SIGTERM) == handler and not torch.distributed.is_initialized()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export")(torch.tensor([[5]])).logits.isfinite().all()

    stage("qad", tmp_path / "start", text, tmp_path / "command", "--max_steps", 3, "--learning_rate", 1e-3)
    assert not differing(tmp_path / "out", tmp_path / "command")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"learning_rte": 1}, "Did you mean --learning_rate"),
        ({"max_steps": "many"}, "'many' is not a whole number"),
        ({"quant_cfg": "INT4"}, "not a known scheme"),
        ({"teacher_model": "self"}, "qad.py"),
        ({"keep_columns": ["weight"]}, "line 1: the row has no column 'weight'"),
    ],
)
def test_a_mistake_is_an_exception(mistake, words, llama, text, tmp_path):
    with pytest.raises(common.UserError, match=words):
        qat.main(**keywords(llama, text, tmp_path / "out", **mistake))


def test_launch_leaves_the_process_alive(llama, text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["qat.py", "--max_steps", "many"])
    with pytest.raises(SystemExit):
        common.launch(qat.main)
    assert "error: " in capsys.readouterr().err


def opened(model, data, out, **flags):
    run = common.open_run(common.parse_flags(qat.Flags, **keywords(model, data, out, do_eval=False, **flags)))
    return run, common.load_model(run)


def test_a_cell_that_failed_can_be_run_again_and_resumes(llama, text, tmp_path):
    flags = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
    run, model = opened(llama, text, tmp_path / "out", **flags)
    with pytest.raises(ZeroDivisionError):
        common.train(run, model, lambda batch: qat.loss(model, batch) if batch.epoch < 0.2 else 1 / 0)
    assert (tmp_path / "out/checkpoint-2").exists()
    for out in ("out", "whole"):
        qat.main(**keywords(llama, text, tmp_path / out, do_eval=False, **flags))
    assert not differing(tmp_path / "out", tmp_path / "whole")


def test_a_loop_that_is_left_early_can_be_saved(llama, text, tmp_path):
    run, model = opened(llama, text, tmp_path / "out", max_steps=9, learning_rate=0.1)
    optimizer = torch.optim.SGD(common.parameter_groups(run, model))
    for step in common.steps(run, model, optimizer):
        terms = qat.loss(model, step.batches[0])
        terms["loss"].backward()
        step.record(terms | {"mine": 7.0})
        assert step.clip_gradients()
        optimizer.step()
        if step.number == 2:
            break
    common.save(run, model)
    assert model(step.batches[0]).logits().isfinite().all()  # outside the loop too
    assert metrics(tmp_path / "out")["steps"] == 2 and log(tmp_path / "out")[0]["mine"] == 7


def test_mistakes_in_a_loop_of_ones_own_are_named(llama, text, tmp_path):
    run, model = opened(llama, text, tmp_path / "out", max_steps=2, save_steps=1)
    groups = common.parameter_groups(run, model)
    with pytest.raises(common.UserError, match=r"embed_tokens\.weight is in 0 of the optimizers' groups"):
        next(common.steps(run, model, torch.optim.SGD(groups[:1])))
    with pytest.raises(common.UserError, match=r"did not call step\.clip_gradients"):
        list(common.steps(run, model, torch.optim.SGD(groups)))

    common.train(run, model, lambda batch: qat.loss(model, batch))
    run, model = opened(llama, text, tmp_path / "out", max_steps=2, save_steps=1)
    with pytest.raises(common.UserError, match=r"trained by AdamW.* this run has SGD"):
        next(common.steps(run, model, torch.optim.SGD(common.parameter_groups(run, model))))


@pytest.mark.parametrize("streaming", [False, True])
def test_kept_columns_reach_the_batch_with_their_rows(streaming, llama, tmp_path):
    rows = [{"input_ids": [n] * (2 + n % 9), "Reward": n / 4, "tags": [f"é{n}"], "other": 0} for n in range(3, 60)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    run, model = opened(
        llama, data, tmp_path / "out", keep_columns=["reward", "tags"], streaming=streaming, max_steps=2
    )
    seen = []

    def loss(batch):
        seen.extend((int(document.ids[0]), document.columns) for document in batch.documents)
        rewards = batch.per_token([document.columns["reward"] for document in batch.documents])
        assert torch.equal(rewards[batch.labelled] * 4, batch.targets[batch.labelled].float())
        return qat.loss(model, batch)

    common.train(run, model, loss)
    assert len(seen) > 30 and all(columns == {"reward": n / 4, "tags": [f"é{n}"]} for n, columns in seen)


def test_determinism_holds_in_a_step_and_not_after_and_a_step_may_have_no_labels(llama, text, tmp_path):
    run, model = opened(llama, text, tmp_path, max_steps=1, full_determinism=True)
    assert "full_determinism=True" in repr(run.flags)
    for step in common.steps(run, model, torch.optim.AdamW(common.parameter_groups(run, model))):
        assert torch.are_deterministic_algorithms_enabled()
        step.replace_documents(lambda documents: [document.with_answer([]) for document in documents])
        loss = common.label_loss(model(step.batches[0]), step.batches[0])
        loss.backward()
        step.record({"loss": loss})
        assert step.clip_gradients()
    common.save(run, model)
    assert log(tmp_path)[0]["loss"] == 0 and not torch.are_deterministic_algorithms_enabled()

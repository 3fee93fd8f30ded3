"""The figures and answers that a stage reports, against transformers alone."""

import numpy as np
import pytest
import tiny
import torch
from running import log, metrics, run
from stages import arguments, copy_of, export, stage
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def expected_figures(original, served, rows):
    def predictions(model):
        return torch.cat([model(torch.tensor([row])).logits[0, :-1].log_softmax(-1) for row in rows])

    theirs, ours = predictions(original), predictions(served)
    loss = torch.nn.functional.nll_loss(ours, torch.tensor([token for row in rows for token in row[1:]]))
    kl, agreement = (theirs.exp() * (theirs - ours)).sum(-1), (theirs.argmax(-1) == ours.argmax(-1)).float().mean()
    figures = {"loss": loss, "perplexity": loss.exp(), "kl": kl.mean(), "agreement": agreement}
    return {name: float(value) for name, value in figures.items()} | {"kl_p99": np.quantile(kl, 0.99, method="higher")}


def test_each_data_set_has_its_figures_and_its_answers(llama, text, tmp_path):
    rng, out = np.random.RandomState(0), tmp_path / "out"
    drawn = [rng.randint(3, 300, rng.randint(20, 60)).tolist() for _ in range(12)]
    rows = {"a": drawn[:9], "b": drawn[9:]}
    for name in rows:
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": ids} for ids in rows[name]])
    scored = {"./a.jsonl": rows["a"][:5], f"{tmp_path}/b.jsonl": rows["b"]}
    flags = ("--quant_cfg", "INT3_W", "--bf16", "false", "--max_steps", 2, "--eval_size", 5, "--eval_answers", 2)
    result = stage("qad", llama, text, out, *flags, "--eval_dataset", *scored, ranks=2, cwd=tmp_path)
    assert f"lowered to the 3 rows that there are in {tmp_path}/b.jsonl" in result.stdout

    folders = (llama, export(out, tmp_path / "export", "--format", "bf16"))
    original, served = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in folders)
    found = metrics(out)
    assert found["final"].pop("objective") == pytest.approx(found["final"]["kl"], rel=0.1)  # it counts last tokens too
    assert found["final"] == pytest.approx(expected_figures(original, served, drawn[:5] + rows["b"]), rel=1e-3)
    assert list(found["by_dataset"]) == list(scored)
    for name, its_rows in scored.items():
        its_own = found["by_dataset"][name]
        assert its_own["final"] == pytest.approx(expected_figures(original, served, its_rows), rel=1e-3)
        assert its_own["original"]["loss"] == pytest.approx(expected_figures(original, original, its_rows)["loss"])
        assert its_own["start"]["kl"] == log(out, "eval_kl")[0][f"eval_{name}/kl"] and f"On {name}:" in result.stdout

    tokenizer, readme = AutoTokenizer.from_pretrained(llama), (out / "README.md").read_text()
    decode, padding = tokenizer.decode, list(range(len(tokenizer), tiny.VOCABULARY))
    for answer, (row, *_) in zip(found["answers"], scored.values(), strict=True):
        prompt = row[: min(len(row) // 2, 24)]
        assert answer["prompt"] == decode(prompt)
        for key, model in (("original", original), ("final", served)):
            whole = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False, suppress_tokens=padding)
            assert answer[key] == decode(whole[0, len(prompt) :])
    answers = readme.partition("## Greedy answers")[2].splitlines()[1:]
    assert sum("This stage:" in line for line in answers) == 2
    assert all(line.startswith("    ") for line in answers if line)  # so a model's text is never read as Markdown


def test_a_teacher_turns_the_balancing_loss_off(text, tmp_path):
    model, out = tiny.make_model(tmp_path / "model", "qwen3_moe", router_aux_loss_coef=0.5), tmp_path / "out"
    stage("qad", model, text, out, "--quant_cfg", "INT4_W", "--calib_algorithm", "max", "--max_steps", 2)
    assert [line["loss"] for line in log(out)] == pytest.approx([line["distill_loss"] for line in log(out)])


def test_a_model_whose_cache_fails_gives_the_same_answers(llama, text, tmp_path):
    broken = """
    for model in (student, teacher):
        model.model.model.layers[1].register_forward_pre_hook(
            lambda _, __, named: 1 / 0 if named.get("use_cache") else None, with_kwargs=True
        )
    groups = """
    flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", "max", "--bf16", "false")
    flags += ("--max_steps", 1, "--eval_answers", 3)
    script = copy_of("qad.py", tmp_path, ("\n    groups = ", broken))
    assert "fails with a cache" in run(script, *arguments(llama, text, tmp_path / "slow", *flags), ranks=2).stderr
    stage("qad", llama, text, tmp_path / "cached", *flags, ranks=2)
    assert metrics(tmp_path / "slow")["answers"] == metrics(tmp_path / "cached")["answers"] != []

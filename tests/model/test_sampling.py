"""Sampling from the model being trained, and its logits, against transformers on the exported model."""

import json

import pytest
import tiny
import torch
from running import run
from stages import export, keywords, stage
from transformers import AutoModelForCausalLM

import common
import qad
import qat

PROMPTS = [[5], [9, 40, 41, 200, 7], [300, 12]]


def opened(model, text, out):
    run = common.open_run(common.parse_flags(qat.Flags, **keywords(model, text, out)))
    return run, common.load_model(run)


def quantized(family, text, folder):
    settings = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    model = tiny.make_model(folder / "model", family, tie_word_embeddings=False, **settings)
    stage("calibrate", model, text, folder / "stage", "--quant_cfg", "INT3_W", "--group_size", -1, "--bf16", "false")
    return folder / "stage", AutoModelForCausalLM.from_pretrained(
        export(folder / "stage", folder / "x", "--format", "bf16")
    )


@pytest.fixture(scope="module")
def quantized_llama(text, tmp_path_factory):
    return quantized("llama", text, tmp_path_factory.mktemp("quantized"))


@torch.no_grad()
def greedy(model, prompt, length):
    answer = []
    while len(answer) < length and answer[-1:] != [2]:
        answer.append(int(model(torch.tensor([prompt + answer])).logits[0, -1, :320].argmax()))
    return answer


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "mamba", "lfm2", "bloom"])
def test_answers_and_logits_are_those_of_the_served_model(family, quantized_llama, text, tmp_path):
    folder, served = quantized_llama if family == "llama" else quantized(family, text, tmp_path)
    run, model = opened(folder, text, tmp_path / "out")
    assert common.sample(run, model, PROMPTS, 20, temperature=0) == [greedy(served, prompt, 20) for prompt in PROMPTS]

    step = next(steps := common.steps(run, model, torch.optim.SGD(common.parameter_groups(run, model))))
    batch = step.batches[0]
    logits = model.eval()(batch).logits()
    expected = torch.cat([served(torch.from_numpy(document.ids)[None]).logits[0] for document in batch.documents])
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert logits.requires_grad and torch.allclose(
        model(batch).logits(batch.labelled), logits[batch.labelled], atol=1e-5
    )
    steps.close()


def test_a_frozen_head_is_not_copied_for_each_prompt(quantized_llama, text, tmp_path):
    given = keywords(quantized_llama[0], text, tmp_path / "out")
    run = common.open_run(common.parse_flags(qad.Flags, **given))
    original = common.load_teacher(run)
    with torch.profiler.profile(record_shapes=True) as profile:
        common.sample(run, original, PROMPTS, 2)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    transposed = list(original.decoder_and_head[1].weight.shape)[::-1]
    assert transposed in shapes and [len(PROMPTS), *transposed] not in shapes


def test_tokens_are_drawn_as_often_as_the_model_expects_them(quantized_llama, text, tmp_path):
    folder, served = quantized_llama
    run, model = opened(folder, text, tmp_path / "out")
    torch.manual_seed(0)
    drawn = torch.tensor(common.sample(run, model, [PROMPTS[1]] * 4000, 1, temperature=0.4))
    expected = (served(torch.tensor([PROMPTS[1]])).logits[0, -1, :320] / 0.4).softmax(-1)
    assert (drawn.flatten().bincount(minlength=320) / 4000 - expected).abs().max() < 0.025 < expected.max() / 2

    assert len(common.sample(run, model, [[5] * 62], 20)[0]) <= 2  # within --model_max_length
    for prompts, length, words in (([[]], 5, "prompt of 0 tokens"), ([[5] * 64], 5, "of 64"), ([[5]], 0, "at least 1")):
        with pytest.raises(common.UserError, match=words):
            common.sample(run, model, prompts, length)


SCRIPT = """
import json, os, sys, common, qat
from common.model import sampling

def main():
    keywords, prompts = json.loads(sys.argv[1])
    run = common.open_run(common.parse_flags(qat.Flags, **keywords))
    model = common.load_model(run)
    for sampling._SMALL_MODEL_BYTES in (2**30, 0):  # gathered once, and then kept in shards as a large one is
        answers = common.sample(run, model, prompts[int(os.environ["RANK"])], 9, temperature=0)
        with open(f"answers-{os.environ['RANK']}.jsonl", "a") as file:
            print(json.dumps(answers), file=file)

common.launch(main)
"""


def test_ranks_with_different_prompts_or_none_stay_in_step(quantized_llama, text, tmp_path):
    folder, served = quantized_llama
    (tmp_path / "mine.py").write_text(SCRIPT)
    shares = [PROMPTS, [], [[7] * 60]]
    run(tmp_path / "mine.py", json.dumps([keywords(folder, text, "out"), shares], default=str), ranks=3, cwd=tmp_path)
    for rank, prompts in enumerate(shares):
        expected = [greedy(served, prompt, min(9, 64 - len(prompt))) for prompt in prompts]
        assert list(map(json.loads, (tmp_path / f"answers-{rank}.jsonl").read_text().splitlines())) == [expected] * 2

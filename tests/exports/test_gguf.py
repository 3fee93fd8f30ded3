"""GGUF exports, read by the gguf package and run by a real llama.cpp."""

import json
import random
import subprocess

import engines
import gguf
import numpy as np
import pytest
import torch
from running import run
from tiny import CHAT_TEMPLATE, make_model, make_tokenizer, sentence
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from common.exports import gguf_tokenizer
from common.exports.gguf_reading import reading_of
from common.exports.gguf_splitting import SPLITTING_RULES, describe, splitting_rule
from common.system.errors import UserError

CONTEXT = 128
SAMPLE = "The cat's   mat, 12345 and IT'S 7!\n\n  héllo 世界 🙂\tunder/over\n McHouse on the tree"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}


def llama_cpp(program, *args, stream="stdout"):
    engines.program(program)
    result = subprocess.run([program, *map(str, args)], capture_output=True, text=True, errors="replace", timeout=120)
    assert result.returncode == 0, result.stderr[-3000:]
    return getattr(result, stream)


def calibrate(model, text, folder, *args):
    quick = ["--calib_algorithm", "max", "--calib_size", 4, "--model_max_length", 64, "--do_eval", "false"]
    quick += ["--torch_compile", "false"]
    run("calibrate.py", "--model_name_or_path", model, "--dataset", text, "--output_dir", folder, *quick, *args)
    return folder


def export(stage, folder, format="gguf", ok=True):
    return run("export.py", "--model_name_or_path", stage, "--output_dir", folder, "--format", format, ok=ok)


def log_probabilities_in_llama_cpp(model, tmp_path):
    """The ids of one chunk of text, and the predictions for its second half, from llama-perplexity's dump."""
    (tmp_path / "text.txt").write_text(sentence(random.Random(0), 400))
    dump = tmp_path / "dump"
    options = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", 1, "-t", 1, "--kl-divergence-base", dump]
    llama_cpp("llama-perplexity", "-m", model, "-f", tmp_path / "text.txt", *options)
    _, vocabulary, _, *ids = np.fromfile(dump, np.int32, 3 + CONTEXT, offset=8).tolist()
    rows = np.fromfile(dump, np.uint16, offset=20 + 4 * CONTEXT).reshape(CONTEXT // 2 - 1, -1)
    step, lowest = rows[:, :4].copy().view(np.float32).T
    return ids, torch.from_numpy(lowest[:, None] + step[:, None] * rows[:, 4 : 4 + vocabulary])


@pytest.mark.parametrize(
    ("family", "settings", "quant_cfg", "block_type"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}, "INT4_W_INT8_A", "Q4_0"),
        ("mistral", {"sliding_window": None, "head_dim": 32}, "INT8_W", "Q8_0"),
        ("qwen2", {"rope_parameters": YARN}, "MXFP4_W", "MXFP4"),
        ("qwen3", {}, "INT4_W --calib_algorithm reconstruct", "Q4_0"),
        ("gemma2", {"attn_logit_softcapping": 1.0}, "INT4_W", "Q4_0"),
        ("gemma3_text", {"rope_parameters": GEMMA3_ROPE}, "INT8_W", "Q8_0"),
        ("mixtral", {}, "INT8_W", "Q8_0"),
        ("qwen3_moe", {"norm_topk_prob": True, "num_experts": 12}, "INT4_W", "Q4_0"),
    ],
)
def test_llama_cpp_predicts_as_the_stage_does(family, settings, quant_cfg, block_type, text, tmp_path):
    original = make_model(tmp_path / "model", family, **settings)
    stage = calibrate(original, text, tmp_path / "stage", "--quant_cfg", *quant_cfg.split())
    said = export(stage, tmp_path / "gguf")
    export(stage, tmp_path / "plain", "bf16")
    path = tmp_path / "gguf/model.gguf"
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32, attn_implementation="eager")

    assert f"llama-server --model {path}" in said.stdout
    assert ("not the rounding of activations (INT8 per token)" in said.stderr) == quant_cfg.endswith("_A")
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert reader.fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE
    assert ("output.weight" in tensors) != model.config.tie_word_embeddings
    stored = tensors["blk.1.attn_v.weight"]
    assert stored.tensor_type.name == block_type
    values = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(values.bfloat16().float(), model.model.layers[1].self_attn.v_proj.weight)

    ids, theirs = log_probabilities_in_llama_cpp(path, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(stage)
    assert ids == tokenizer((tmp_path / "text.txt").read_text())["input_ids"][:CONTEXT]
    ours = model(torch.tensor([ids])).logits[0, CONTEXT // 2 : -1].log_softmax(-1)
    # llama.cpp may round inputs to 8 bits, which now and then routes a token to another expert.
    assert (ours - theirs).abs().mean(-1).median() < 0.02


def train_bpe(splitter, alphabet, special):
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=420, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator([sentence(rng, 20) for _ in range(50)] + [SAMPLE.replace("世", "")] * 9, trainer)
    return tokenizer


def byte_level(*steps):
    splitter = pre_tokenizers.Sequence(list(steps))
    trained = train_bpe(splitter, pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=trained, bos_token="<s>", eos_token="</s>")


def sentence_piece(tokenizer_class, special):
    special = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    model = json.loads(train_bpe(pre_tokenizers.Metaspace(), [], special).to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return tokenizer_class(vocab=model["vocab"], merges=merges, add_bos_token=True)


def by_name(name):
    if name == "llama":
        return sentence_piece(LlamaTokenizer, ["<unk>", "<s>", "</s>"])
    if name == "gemma":
        return sentence_piece(GemmaTokenizer, ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"])
    [steps] = [steps for steps, rule in SPLITTING_RULES.items() if rule == name]
    if steps[-1] == "ByteLevel":
        digits = [pre_tokenizers.Digits(individual_digits=True)] * (len(steps) - 1)
        return byte_level(*digits, pre_tokenizers.ByteLevel(add_prefix_space=False))
    return byte_level(
        pre_tokenizers.Split(Regex(steps[0]), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    )


def edited(tokenizer, change):
    """The same tokenizer, with its tokenizer.json changed in place by a function."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    change(description)
    roles = {role: getattr(tokenizer, role) for role in ("bos_token", "eos_token", "unk_token")}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(description)), **roles)


def spaces(scheme):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return lambda description: description.update(normalizer=None, pre_tokenizer=metaspace)


def legacy(description):
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    description.update(normalizer={"type": "Sequence", "normalizers": steps}, pre_tokenizer=None)


def with_marks(tokenizer, marks=("<|turn|>", "<|end|>"), **options):
    tokenizer.add_tokens([AddedToken(mark, special=True, **{"normalized": False} | options) for mark in marks])
    return tokenizer


def phi3():
    tokenizer = with_marks(edited(by_name("llama"), legacy), ["<|endoftext|>"])
    return with_marks(tokenizer, ["<|turn|>", "<|end|>", "</s>"], rstrip=True)


def with_whole_word(name, ignores_merges):
    def change(description):
        description["model"]["vocab"]["Up"] = len(description["model"]["vocab"])
        description["model"]["ignore_merges"] = ignores_merges

    return with_marks(edited(by_name(name), change))


TURNS = "{% for turn in messages %}<|turn|>{{ turn.role }}\n{{ turn.content }}<|end|>\n{% endfor %}<|turn|>assistant\n"
FROM_BOS, FROM_WORDS = "{{ bos_token }}" + TURNS, "Chat:" + TURNS
RULES = ["gpt-2", "smollm", "llama-bpe", "qwen2", "tekken", "gpt-4o", "qwen35"]
# The tokenizer, its template, and whether plain text can have its right tokens too.
TOKENIZERS = {name: (lambda name=name: with_marks(by_name(name)), FROM_BOS, True) for name in [*RULES, "gemma"]}
TOKENIZERS |= {
    "legacy": (lambda: with_marks(edited(by_name("llama"), legacy)), FROM_BOS, True),
    "a space never": (lambda: with_marks(edited(by_name("llama"), spaces("never"))), FROM_BOS, True),
    "a space always": (lambda: with_marks(edited(by_name("llama"), spaces("always"))), FROM_BOS, False),
    "a space first": (lambda: with_marks(edited(by_name("llama"), spaces("first"))), FROM_BOS, False),
    "a space first, no template": (lambda: with_marks(edited(by_name("llama"), spaces("first"))), None, False),
    "a space first, words first": (lambda: with_marks(edited(by_name("llama"), spaces("first"))), FROM_WORDS, False),
    "a template without the first token": (lambda: with_marks(by_name("gemma")), TURNS, False),
    "stripping": (phi3, FROM_BOS, True),
    "stripping that no chat shows": (lambda: with_marks(by_name("gpt-4o"), ["<|x|>"], rstrip=True), FROM_BOS, True),
    "whole words": (lambda: with_whole_word("llama-bpe", True), FROM_BOS, True),
    "merged words": (lambda: with_whole_word("qwen2", False), FROM_BOS, True),
}


def tokens_in_llama_cpp(tokenizer, reading, text, tmp_path, name="model"):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_name(reading.name_for(name))
    gguf_tokenizer.add_tokenizer(writer, tokenizer, len(tokenizer) + 5, [tokenizer.eos_token_id], reading)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    options = ("--ids", "--no-escape", "--log-disable")
    return json.loads(llama_cpp("llama-tokenize", "-m", writer.path, "-f", tmp_path / "text.txt", *options))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_tokens(kind, tmp_path):
    make, template, is_always_right = TOKENIZERS[kind]
    tokenizer, text = make(), f"{SAMPLE} {sentence(random.Random(1), 100)} Up"
    reading = reading_of(tokenizer, template)
    if template:
        roles = ("system", "user", "assistant", "user")
        chat = [{"role": role, "content": part} for role, part in zip(roles, ("Up", text, "so", "7!"), strict=True)]
        prompt = tokenizer.apply_chat_template(chat, chat_template=reading.template, tokenize=False)
        prompt = prompt.removeprefix(tokenizer.bos_token) if reading.adds_bos else prompt  # as the engines do
        expected = tokenizer.apply_chat_template(chat, chat_template=template, return_dict=False)
        assert tokens_in_llama_cpp(tokenizer, reading, prompt, tmp_path) == expected

    texts = [text, f" {text}", f"{text}{tokenizer.eos_token}"]
    agree = [tokens_in_llama_cpp(tokenizer, reading, each, tmp_path) == tokenizer(each).input_ids for each in texts]
    assert all(agree) == is_always_right == (not reading.warnings)
    assert template or agree[0]


def test_a_name_like_phi3s_does_not_make_llama_cpp_strip(tmp_path):
    tokenizer, text = with_marks(edited(by_name("llama"), legacy), ["<|endoftext|>", "<|turn|>"]), "<|turn|>\n a"
    reading = reading_of(tokenizer, None)
    assert tokens_in_llama_cpp(tokenizer, reading, text, tmp_path, "my-Phi3") == tokenizer(text).input_ids


def test_no_prompt_gets_an_end_token(tmp_path):
    tokenizer = by_name("llama")
    tokenizer.add_eos_token = True
    found = tokens_in_llama_cpp(tokenizer, reading_of(tokenizer, None), "the cat", tmp_path)
    assert [*found, tokenizer.eos_token_id] == tokenizer("the cat").input_ids


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_marks(by_name("qwen2"), rstrip=True),
        lambda: with_marks(by_name("qwen2"), lstrip=True),
        lambda: with_marks(by_name("qwen2"), single_word=True),
        lambda: with_marks(edited(by_name("llama"), legacy), normalized=True),
        lambda: with_whole_word("qwen2", True),
        lambda: with_whole_word("llama-bpe", False),
    ],
)
def test_options_that_would_give_a_chat_other_tokens_are_refused(make):
    with pytest.raises(UserError, match="other tokens"):
        reading_of(make(), FROM_BOS)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("pre_tokenizer", pre_tokenizers.Whitespace()),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("normalizer", normalizers.Lowercase()),
        ("model", models.WordPiece({"[UNK]": 0})),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(part, value):
    tokenizer = make_tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    with pytest.raises(UserError, match=r"cannot hold this tokenizer"):
        splitting_rule(describe(tokenizer))


@pytest.mark.parametrize(
    ("family", "args", "message"),
    [
        ("llama", ["NVFP4_W"], "--quant_cfg Q4_K_M"),
        ("llama", ["UINT4_W"], "asymmetric INT4"),
        ("llama", ["INT4_W", "--group_size", 16], "INT4 in groups of 16"),
        ("cohere", ["INT4_W"], "a cohere model"),
        ("qwen3_moe", ["INT4_W"], "norm_topk_prob=False"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_before_anything_is_written(family, args, message, text, tmp_path):
    stage = calibrate(make_model(tmp_path / "model", family), text, tmp_path / "stage", "--quant_cfg", *args)
    result = export(stage, tmp_path / "gguf", ok=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert "--format compressed-tensors" in result.stderr
    assert not (tmp_path / "gguf").exists()


def test_a_sliding_window_that_llama_cpp_lacks_limits_the_context(text, tmp_path):
    stage = calibrate(make_model(tmp_path / "model", "mistral"), text, tmp_path / "stage", "--quant_cfg", "INT4_W")
    assert "the context is cut to 16 tokens" in export(stage, tmp_path / "gguf").stderr
    assert gguf.GGUFReader(tmp_path / "gguf/model.gguf").fields["llama.context_length"].contents() == 16

"""Each engine behind one call, and the one comparison that all must pass.

The same conversations go in. The prompt's tokens, the probability of each token of the answer, and the place where
the answer stops must be those of the stage. Answers are sampled, so that they take many tokens and reach a stop token.
"""

import json
import os
import re
import shutil
import socket
import string
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
import pytest
import torch
from stages import export
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from common.exports.gguf_splitting import SPLITTING_RULES

SPECIAL = ["<|pad|>", "<|bos|>", "<|over|>", "<|turn|>", "<|done|>"]  # llama.cpp stops at none of these by its name
STOPS = [2, 4]  # only the template names the second
TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|turn|>system\nsort the post.<|done|>\n{% endif %}"
    "{% for turn in messages %}<|turn|>{{ turn.role }}\n{{ turn.content | trim }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TURNS = [
    ("system", "be brief."),
    ("user", " the cat sat on 12 mats\n"),
    ("assistant", "and then?"),
    ("user", "it ran."),
]
_TURNS = [{"role": role, "content": text} for role, text in _TURNS]
CHATS = [_TURNS[1:2], _TURNS[1:], _TURNS] * 3
NEW_TOKENS = 32


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]  # without the stop token
    log_probabilities: list[float]
    has_ended: bool


def program(name):
    if not shutil.which(name):
        assert os.environ.get("CI") != "true", f"{name} is not on PATH"
        pytest.skip(f"{name} is not on PATH; conda-forge has it")
    return name


def text_tokenizer(rule="gpt-2", template=TEMPLATE):
    """All its tokens are valid text, since the servers withhold an answer that is not."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "t"), ("Ġ", "c"), ("1", "2"), ("Ġ", "s"), ("a", "n")]
    pieces = [*SPECIAL, *string.ascii_lowercase, *"ĠĊ.,?:12UA", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    [(pattern, *_)] = [steps for steps, name in SPLITTING_RULES.items() if name == rule]
    steps = [] if rule == "gpt-2" else [pre_tokenizers.Split(Regex(pattern), "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not steps)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 1)])
    roles = {"bos_token": "<|bos|>", "eos_token": "<|over|>", "chat_template": template}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def assert_serves_as_trained(stage, replies):
    """The weights come from the stage's plain export, which other tests compare with it. All else is the stage's."""
    tokenizer, config = AutoTokenizer.from_pretrained(stage), AutoConfig.from_pretrained(stage)
    if not (plain := stage.with_name(f"{stage.name}-plain")).exists():
        export(stage, plain, "--format", "bf16")
    model = AutoModelForCausalLM.from_pretrained(plain, config=config, dtype=torch.float32, attn_implementation="eager")
    errors, spreads = [], []
    for chat, reply in zip(CHATS, replies, strict=True):
        assert reply.prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert not set(reply.tokens) & set(STOPS)
        assert reply.has_ended or len(reply.tokens) == NEW_TOKENS
        with torch.no_grad():
            ours = model(torch.tensor([reply.prompt + reply.tokens])).logits[0, len(reply.prompt) - 1 :].log_softmax(-1)
        errors += [abs(ours[at, token] - reply.log_probabilities[at]) for at, token in enumerate(reply.tokens)]
        spreads.append(ours.std(-1).mean())
    assert any(reply.has_ended for reply in replies) and len(errors) > NEW_TOKENS
    # llama.cpp may round inputs to 8 bits, which now and then routes a token to another expert.
    error = torch.stack(errors).median() / torch.stack(spreads).mean()
    assert error < 0.02


def in_transformers(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        options = {"do_sample": True, "top_k": 0, "output_logits": True, "return_dict_in_generate": True}
        written = model.generate(**prompt, max_new_tokens=NEW_TOKENS + 1, **options)
        length = prompt["input_ids"].shape[1]
        tokens = written.sequences[0, length:-1].tolist()
        chosen = [
            float(logits[0].log_softmax(-1)[token]) for logits, token in zip(written.logits, tokens, strict=False)
        ]
        yield Reply(written.sequences[0, :length].tolist(), tokens, chosen, len(tokens) < NEW_TOKENS)


_IN_MLX = """
import json, sys
import mlx.core as mx
from mlx_lm import load, stream_generate
model, tokenizer = load(sys.argv[1])
model.set_dtype(mx.float32)
mx.random.seed(0)
for chat in json.loads(sys.argv[2]):
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    steps = list(stream_generate(model, tokenizer, prompt, int(sys.argv[3]), sampler=mx.random.categorical))
    has_ended = steps[-1].finish_reason == "stop"
    steps = steps[: len(steps) - has_ended]
    print(json.dumps([prompt, [s.token for s in steps], [s.logprobs[s.token].item() for s in steps], has_ended]))
"""


def in_mlx(folder):
    """In a process of its own, as a user would run it."""
    command = [sys.executable, "-c", _IN_MLX, folder, json.dumps(CHATS), str(NEW_TOKENS)]
    said = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MLX_DISABLE_COMPILE": "1"})
    assert said.returncode == 0, said.stderr
    return [Reply(*json.loads(line)) for line in said.stdout.splitlines()[-len(CHATS) :]]


@contextmanager
def _server(command, client, health, **options):
    with tempfile.TemporaryFile("w+", errors="replace") as log, client:
        server = subprocess.Popen(command, stdout=log, stderr=log, **options)

        def post(path, **body):
            reply = client.post(path, json=body)
            assert reply.is_success, reply.text
            return reply.json()

        try:
            while True:
                assert server.poll() is None, log.seek(0) or log.read()[-3000:]
                with suppress(httpx.TransportError):
                    if client.get(health).is_success:
                        break
                time.sleep(0.05)
            yield post
        finally:
            server.terminate()
            server.wait()


@contextmanager
def llama_server(folder, context=256):
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a limit
        place = f"{short}/server.sock"
        command = [program("llama-server"), "-m", folder / "model.gguf", "--host", place, "-t", "1", "-c", str(context)]
        client = httpx.Client(transport=httpx.HTTPTransport(uds=place), base_url="http://server", timeout=300)
        with _server([*command, "--parallel", "1"], client, "/health") as post:
            yield post


def in_llama_cpp(folder):
    with llama_server(folder) as post:
        for seed, chat in enumerate(CHATS):
            text = post("/apply-template", messages=chat)["prompt"]
            options = {"temperature": 1, "top_k": 0, "seed": seed, "n_probs": 1, "return_tokens": True}
            options["cache_prompt"] = False  # llama-server crashes on reusing the state of a tiny recurrent model
            reply = post("/completion", prompt=text, n_predict=NEW_TOKENS, **options)
            has_ended = reply["stop_type"] == "eos"
            assert not has_ended or reply["tokens"][-1] in STOPS
            tokens = reply["tokens"][: len(reply["tokens"]) - has_ended]
            prompt = post("/tokenize", content=text, add_special=True)["tokens"]
            yield Reply(prompt, tokens, [each["logprob"] for each in reply["completion_probabilities"]], has_ended)


class Ollama:
    """A server of the test's own. Every call of the program is told where that is."""

    def __init__(self, post, environment):
        self.post, self.environment = post, environment

    def create(self, folder):
        """Run the card's command, up to where it would begin to chat, and return the model's name."""
        card = (folder / "README.md").read_text()
        [(create, name)] = re.findall(r"^    (ollama create .*) && ollama run (\S+)$", card, re.MULTILINE)
        said = subprocess.run(create, shell=True, cwd=folder, env=self.environment, capture_output=True)
        assert said.returncode == 0, said.stderr
        return name

    def chat(self, name, messages, options=None, **more):
        options = {"num_thread": 1, "num_ctx": 2048} | (options or {})
        return self.post("/api/chat", model=name, messages=messages, stream=False, options=options, **more)

    def prompt(self, name, messages, **more):
        return self.chat(name, messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]


@contextmanager
def ollama_server(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": host}
    environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1", "no_proxy": "127.0.0.1"}
    client = httpx.Client(base_url=f"http://{host}", timeout=300, trust_env=False)
    with _server([program("ollama"), "serve"], client, "/api/version", env=environment) as post:
        yield Ollama(post, environment)


def in_ollama(folder, ollama, tokenizer):
    """Ollama gives a prompt's text and the number of its tokens. Other tokens would show in the probabilities."""
    name, ids = ollama.create(folder), {tokenizer.decode([index]): index for index in range(len(tokenizer))}
    for seed, chat in enumerate(CHATS):
        options = {"temperature": 1, "top_k": 0, "seed": seed, "num_predict": NEW_TOKENS}
        reply = ollama.chat(name, chat, options, logprobs=True)
        prompt = tokenizer(ollama.prompt(name, chat)).input_ids
        assert reply["prompt_eval_count"] == len(prompt)
        steps = reply.get("logprobs", [])
        tokens = [ids[step["token"]] for step in steps]
        yield Reply(prompt, tokens, [step["logprob"] for step in steps], reply["done_reason"] == "stop")

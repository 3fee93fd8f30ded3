"""Run a GGUF file in llama.cpp, so that compare.py can call it like a model of ours.

llama-server gives no logits for a prompt, but it gives the last hidden states as "embeddings". Their product with the
file's own head is the logits, and a probe checks that against the server's prediction.

The file is given the reference model's tokens, so it must have that vocabulary. The server withholds an answer that is
not valid UTF-8, which then counts as empty and never ending.
"""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..model.batch import Batch
from ..model.language_model import Head, LogitTransform, Output
from ..model.sampling import Sampling
from ..system.device import device
from ..system.errors import UserError, first_line, require
from ..system.ranks import (
    die_with_parent,
    entered_on_main,
    gather,
    on_main,
    progress_bar,
    rank,
    stop_alone_if_requested,
)

_NOT_TEXT = "Failed to parse input"  # the server withholds an answer that is not valid UTF-8
_TOKENS_TO_PROBE = 8
_TOLERANCE = 0.25  # in nats: llama.cpp rounds the activations of its own product with the head to 8 bits


def check_gguf(path: Path, tokenizer: Any, tokenizer_of: str) -> None:
    """Refuse a file that cannot be run here, or whose tokens are not the tokenizer's."""
    if not shutil.which("llama-server"):
        raise UserError(f"{path} needs llama.cpp. Install it, and put llama-server on the PATH.")
    field = _read(path).get_field("tokenizer.ggml.tokens")
    theirs = field.contents() if field else []
    added = tokenizer.get_added_vocab()  # converters respell some of these
    for token, index in tokenizer.get_vocab().items():
        if index >= len(theirs) or (theirs[index] != token and token not in added):
            problem = f"{path} has another tokenizer than {tokenizer_of}: {token!r} is not its token {index}."
            raise UserError(f"{problem} Give the model that it was made from first.")


def _read(path: Path) -> Any:
    require("gguf", str(path))
    import gguf

    try:
        return gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError) as error:
        raise UserError(f"{path} cannot be read as GGUF ({first_line(error)}). Give a whole file.") from None


class GgufModel:
    """Stands in for a LanguageModel. The server runs on the main rank, and every rank must make the same calls."""

    def __init__(self, path: Path, address: str, transform: LogitTransform) -> None:
        import gguf

        self.path = path
        self.address = address
        tensors = {tensor.name: tensor for tensor in _read(path).tensors}

        def values(name: str) -> Tensor | None:
            if name not in tensors:
                return None
            return torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type), device=device())

        weight = values("output.weight" if "output.weight" in tensors else "token_embd.weight")
        if weight is None:
            raise UserError(f"{path} has no head. If it is a part of a split file, join those with llama-gguf-split.")
        self.head = Head(weight, values("output.bias"), transform)

    def __call__(self, batch: Batch) -> Output:
        documents = gather([document.ids.tolist() for sequence in batch.sequences for document in sequence])
        hidden = on_main(lambda: [torch.cat([self._hidden_states(ids) for ids in part]) for part in documents])
        return Output(hidden[rank()].to(device()), self.head, [])

    def eval(self) -> None:
        """Do nothing, since it never trains."""

    def reshard(self) -> None:
        """Do nothing, since it has no shards."""

    def check_logits(self, ids: list[int], letter: int) -> None:
        """Refuse a model whose prediction after `ids` is not its hidden state times its head.

        The server must write valid text to report its prediction, so it is made to write the token `letter`.
        """
        ours = Output(self._hidden_states(ids).to(device()), self.head, []).logits()[-1].log_softmax(-1)
        forced = {"n_predict": 1, "temperature": 0, "logit_bias": [[letter, 1000]]}
        reply = self._post("completion", prompt=ids, n_probs=_TOKENS_TO_PROBE, **forced)
        theirs = reply["completion_probabilities"][0]["top_logprobs"]
        if max(abs(float(ours[each["id"]]) - each["logprob"]) for each in theirs) > _TOLERANCE:
            problem = f"{self.path} makes its logits in another way than the first model."
            raise UserError(f"{problem} Give the model that it was made from first.")

    def greedy_answers(self, prompts: Sequence[list[int]], sampling: Sampling, stop: int) -> list[list[int]]:
        """Return the answer to each prompt. Wherever llama.cpp ends one, its last token is given as `stop`."""
        answers = []
        with progress_bar("answering", len(prompts)) as progress:
            for prompt in prompts:
                count = min(sampling.new_tokens, sampling.longest - len(prompt))
                greedy = {"temperature": 0, "repeat_penalty": 1}  # a file may ask for a penalty
                reply = self._post("completion", prompt=prompt, n_predict=count, return_tokens=True, **greedy)
                tokens = reply.get("tokens", [])
                answers.append([*tokens[:-1], stop] if reply.get("stop_type") == "eos" else tokens)
                progress.update()
        return answers

    def _hidden_states(self, ids: list[int]) -> Tensor:
        return torch.tensor(self._post("embeddings", content=ids, embd_normalize=-1)[0]["embedding"])

    def _post(self, endpoint: str, **request: Any) -> Any:
        stop_alone_if_requested()
        try:
            status, text = _request(self.address, endpoint, request | {"cache_prompt": False})
        except (OSError, HTTPException) as error:
            raise UserError(f"llama-server stopped while running {self.path} ({first_line(error)}).") from None
        if status != 200 and _NOT_TEXT not in text:
            raise UserError(f"llama-server failed on {self.path}: {text[:300]}")
        return json.loads(text)


@contextmanager
def running(path: Path, length: int, transform: LogitTransform) -> Iterator[GgufModel]:
    """Serve the file for documents of up to `length` tokens. Every rank must call this."""
    with entered_on_main(_server(path, length)) as address:
        yield GgufModel(path, address, transform)


@contextmanager
def _server(path: Path, length: int) -> Iterator[str]:
    """Start llama-server, and yield its address: a socket in a private folder, where no one else can reach it."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+", errors="replace") as log:
        address = f"{folder}/server.sock"
        command = ["llama-server", "--model", str(path.resolve()), "--host", address, "--parallel", "1"]
        command += ["--embeddings", "--pooling", "none", "--threads", str(torch.get_num_threads())]
        for option in ("--ctx-size", "--batch-size", "--ubatch-size"):
            command += [option, str(length + 1)]
        with subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=die_with_parent) as server:
            try:
                while not _is_ready(address):
                    if server.poll() is not None:
                        log.seek(0)
                        errors = [line.strip() for line in log if "error" in line] or ["it gave no reason"]
                        raise UserError(f"llama-server cannot load {path}: {errors[0]}")
                    stop_alone_if_requested()
                    time.sleep(0.1)
                yield address
            finally:
                server.kill()


def _is_ready(address: str) -> bool:
    try:
        return _request(address, "health")[0] == 200
    except (OSError, HTTPException):
        return False


def _request(address: str, endpoint: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
    """Return the status and the text of the server's reply."""
    connection = HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect(address)
        connection.request(
            "POST" if body else "GET",
            f"/{endpoint}",
            json.dumps(body) if body else None,
            {"Content-Type": "application/json"},
        )
        reply = connection.getresponse()
        return reply.status, reply.read().decode(errors="replace")

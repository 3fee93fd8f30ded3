"""Compare a GGUF export under llama.cpp with the same stage under transformers: tokens and perplexity.

    python benchmarks/llama_cpp_perplexity.py out/gguf/model.gguf out/bf16 wikitext2-test.txt

out/bf16 is the stage's `--format bf16` export. llama-tokenize and llama-perplexity must be on PATH.
"""

import argparse
import json
import re
import subprocess

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def llama_cpp(*words: object) -> str:
    result = subprocess.run([str(word) for word in words], capture_output=True, text=True, errors="replace", check=True)
    return result.stdout + result.stderr


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("gguf", "folder", "text"):
        parser.add_argument(name)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--context", type=int, default=512)
    args = parser.parse_args()
    files = ("-m", args.gguf, "-f", args.text, "--no-escape")

    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    with open(args.text, encoding="utf-8") as file:
        ids = tokenizer(file.read())["input_ids"]
    their_ids = json.loads(llama_cpp("llama-tokenize", *files, "--ids", "--log-disable"))
    print(f"tokens: {len(ids)} in transformers, {len(their_ids)} in llama.cpp, identical: {ids == their_ids}")

    # llama-perplexity scores the second half of each chunk, and starts each with the BOS token if the model has one.
    model = AutoModelForCausalLM.from_pretrained(args.folder, dtype=torch.float32)
    chunks = torch.tensor(ids[: args.chunks * args.context]).view(args.chunks, -1)
    if ids[0] == tokenizer.bos_token_id:
        chunks[:, 0] = ids[0]
    half = args.context // 2
    losses = [torch.nn.functional.cross_entropy(model(row[None]).logits[0, half:-1], row[half + 1 :]) for row in chunks]
    ours = torch.stack(losses).mean().exp().item()
    printed = llama_cpp("llama-perplexity", *files, "-c", args.context, "-b", args.context, "--chunks", args.chunks)
    theirs = float(re.findall(r"PPL = ([\d.]+)", printed)[-1])
    print(f"perplexity: {ours:.4f} in transformers, {theirs:.4f} in llama.cpp ({theirs / ours - 1:+.3%})")


if __name__ == "__main__":
    main()

import os
import random
import re
import shutil
import tempfile
from pathlib import Path

import pytest

# Before anything imports huggingface_hub, which reads these once. Tests use neither the network nor the user's cache.
_home = tempfile.TemporaryDirectory()
os.environ |= {"HF_HOME": _home.name, "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or every run that compiles starts more Pythons, to try the CPU out

if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

import tiny  # noqa: E402

LONGEST_FILES = ["counts", "compiling", "resuming", "training", "distillation", "slurm", "benchmarks", "sparsity"]
LONGEST_FILES += ["export_models", "examples", "picking_up", "reconstruction", "released", "optimizers"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest first, so that no worker is left alone with one at the end."""
    turns = {f"test_{name}": turn for turn, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: turns.get(item.path.stem, len(turns)))
    slow = re.compile("|".join(Path(__file__).with_name("slow.txt").read_text().splitlines()[1:]))
    for item in items:
        if slow.search(item.name):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    rng = random.Random(0)
    rows = [{"text": tiny.sentence(rng, rng.randint(5, 40))} for _ in range(80)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "text.jsonl", rows)


@pytest.fixture(scope="session")
def scored_rows():
    rng, tokenizer = random.Random(1), tiny.make_tokenizer()
    return [tokenizer(tiny.sentence(rng, rng.randint(4, 30))).input_ids for _ in range(11)]


@pytest.fixture(scope="session")
def scored(tmp_path_factory, scored_rows):
    """Those rows as a file, for --eval_dataset."""
    return tiny.write_jsonl(
        tmp_path_factory.mktemp("data") / "scored.jsonl", [{"input_ids": ids} for ids in scored_rows]
    )


@pytest.fixture(scope="session")
def much_text(tmp_path_factory):
    rng, tokenizer = random.Random(2), tiny.make_tokenizer()
    rows = [{"input_ids": tokenizer(tiny.sentence(rng, 40)).input_ids[:32]} for _ in range(1100)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "much.jsonl", rows)


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """Rows to train on and rows to test on. The answer is the prompt's last word."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("task")
    prompts = [[rng.choice(tiny.WORDS[:6]) for _ in range(rng.randint(2, 5))] for _ in range(340)]
    rows = [{"prompt": " ".join(words), "completion": words[-1]} for words in prompts]
    return tiny.write_jsonl(folder / "train.jsonl", rows[:300]), tiny.write_jsonl(folder / "test.jsonl", rows[300:])

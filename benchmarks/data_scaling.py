"""CPU time and peak memory of preparing data, for a file and for one ten times as large.

    python benchmarks/data_scaling.py book.txt rows.jsonl

Each sample is repeated to each size, and prepared with an empty cache in a process of its own.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from transformers import AutoTokenizer

from common.data.selection import DataSettings, prepare_data


def measure(sample: Path, megabytes: int, model: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(model)
    with tempfile.TemporaryDirectory() as folder:
        path, lines = Path(folder, sample.name), sample.read_bytes().splitlines(keepends=True)
        with open(path, "wb") as file:
            while file.tell() < megabytes * 10**6:
                file.writelines(line for line in lines if file.tell() < megabytes * 10**6)
        settings = DataSettings(dataset=[str(path)], cache_dir=folder)
        seconds, peak_before = [], peak_megabytes()
        for _ in ("empty cache", "filled cache"):
            start = time.process_time()
            data = prepare_data(settings, tokenizer, len(tokenizer))
            seconds.append(time.process_time() - start)
    return (
        f"{sample.name}, {megabytes} MB: {data.train.lengths.sum():,} tokens in {seconds[0]:.1f} CPU seconds "
        f"({seconds[1]:.2f} from the cache), peak memory {peak_megabytes()} MB ({peak_before} MB before)"
    )


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="+", type=Path, help="text or JSON Lines files")
    parser.add_argument("--megabytes", nargs="+", type=int, default=[10, 100])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for sample in options.samples:
            for megabytes in options.megabytes:
                print(pool.submit(measure, sample, megabytes, options.model).result(), flush=True)

"""Compare --dry_run's memory estimate with the measured peak, for a model of 0.5B random weights on 1, 2 and 4 ranks.

python benchmarks/training_memory.py out/training_memory
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

sys.path.insert(0, str(Path(__file__).parents[1]))

from common.system.sizes import parse_size

QAT = Path(__file__).parent.parent / "qat.py"


def make_model(folder: Path, width: int, blocks: int) -> Path:
    if not folder.exists():
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": blocks}
        config = LlamaConfig(vocab_size=4096, num_attention_heads=width // 64, **sizes)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def train(model: Path, ranks: int, data: Path, out: Path) -> tuple[float, float]:
    """The estimate and the peak, in GB on a rank."""
    flags = "--quant_cfg INT4_W --calib_algorithm max --max_steps 2 --do_eval false --torch_compile false"
    command = [str(QAT), *flags.split(), "--model_max_length", "64", "--per_device_train_batch_size", "1"]
    command += ["--model_name_or_path", str(model), "--dataset", str(data), "--output_dir", str(out)]
    command += ["--overwrite_output_dir"]
    described = subprocess.check_output([sys.executable, *command, "--dry_run", "--shard_size", str(ranks)], text=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", str(ranks)]
    subprocess.run([*launcher, *command], check=True, stdout=subprocess.DEVNULL)
    peak = json.loads((out / "metrics.json").read_text())["peak_memory_gb"]
    return parse_size(re.search(r"tensors: about ([\d.]+ .B)", described)[1]) / 1e9, peak


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps({"input_ids": list(range(row, row + 64))}) + "\n" for row in range(8)))
    _, interpreter = train(make_model(folder / "tiny", 64, 1), 1, data, folder / "out")
    print(f"The interpreter takes {interpreter:.2f} GB.\n\n| Ranks | Estimated GB | Measured GB |\n|---|---|---|")
    for ranks in (1, 2, 4):
        estimated, peak = train(make_model(folder / "model", 1024, 30), ranks, data, folder / "out")
        print(f"| {ranks} | {estimated:.2f} | {peak - interpreter:.2f} |", flush=True)


if __name__ == "__main__":
    main()

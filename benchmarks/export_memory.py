"""The peak memory of export.py, for a model of random weights with the shapes of Llama 3.2 1B.

    python benchmarks/export_memory.py out/export_memory

It needs about 10 GB of disk. Peaks are the kernel's count of resident memory, mapped files included.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAKE_MODEL = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
config = LlamaConfig(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
                     num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(sys.argv[1])
"""


def peak_gb(*arguments: object) -> float:
    """Each measurement is a process of its own, and this one stays small, since a child starts from its peak."""
    child = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {arguments}")
    return usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    model, stage, rows = folder / "model", folder / "stage", folder / "rows.jsonl"
    if not (stage / "nanoqat.json").exists():
        peak_gb("-c", MAKE_MODEL, model)
        rows.write_text('{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8]}\n')
        quick = ["--calib_algorithm", "max", "--calib_size", 1, "--model_max_length", 8, "--do_eval", "false"]
        data = ["--dataset", rows, "--quant_cfg", "INT4_W", "--torch_compile", "false"]
        peak_gb("calibrate.py", "--model_name_or_path", model, "--output_dir", stage, *data, *quick)

    size = sum(path.stat().st_size for path in model.glob("*.safetensors")) / 1e9
    interpreter = peak_gb("-c", "import common, compressed_tensors, gguf")
    print(f"model: {size:.2f} GB; the interpreter after its imports: {interpreter:.2f} GB")
    for name in ("compressed-tensors", "gguf", "bf16"):
        start, output = time.monotonic(), ["--output_dir", folder / "export", "--overwrite_output_dir"]
        extra = peak_gb("export.py", "--model_name_or_path", stage, "--format", name, *output) - interpreter
        print(f"{name}: {extra:.2f} GB more, {extra / size:.2f} of the model, in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()

"""Draw KL against file size, for our GGUF files and for llama.cpp's own.

    python benchmarks/gguf_sizes.py wikitext2-valid.txt wikitext2-test.txt gsm8k-test.jsonl

Both calibrate on as many rows of the first file, llama.cpp by an importance matrix. llama-perplexity scores all on the
other two. Its programs must be on PATH. Every finished file is kept in --folder, so the same command goes on.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LENGTH, CALIBRATION_ROWS, SCORED_ROWS = 512, 32, 8
MODELS = {  # ours are names or sizes for --target_size; then llama.cpp's
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        ("88MB", "Q4_K_S", "Q5_K_M"),
        ("IQ3_M", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M"),
    ),
    "openai-community/gpt2": (
        ("67MB", "Q3_K_S", "Q3_K_M"),
        ("IQ3_XXS", "IQ3_M", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M"),
    ),
}
TEXTS = ("WikiText", "GSM8K")


def call(*words):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{words[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def in_llama_cpp(program, model, text, rows, *more):
    threads = ("-t", os.environ["OMP_NUM_THREADS"]) if "OMP_NUM_THREADS" in os.environ else ()
    sizes = ("-c", LENGTH, "-b", LENGTH, "--chunks", rows)
    return call(program, "-m", model, "-f", text, "--no-escape", *sizes, *threads, *more)


def once(path, make):
    """`make` writes to a draft, so that half a file never counts as done."""
    if not path.exists():
        make(draft := path.with_name(f"draft-{path.name}"))
        draft.rename(path)
    return path


def export(model, folder):
    call(sys.executable, ROOT / "export.py", "--model_name_or_path", model, "--output_dir", folder, "--format", "gguf")
    return folder / "model.gguf"


def measure(model, folder, calibration, texts):
    folder.mkdir(parents=True, exist_ok=True)
    plain = export(model, folder / "plain")

    def ours(name):
        scheme = ("Q4_K_M", "--target_size", name) if name.endswith("B") else (name,)
        settings = ("--dataset", calibration, "--calib_size", CALIBRATION_ROWS, "--model_max_length", LENGTH)
        settings += ("--do_eval", "false", "--output_dir", folder / name, "--quant_cfg", *scheme)
        call(sys.executable, ROOT / "calibrate.py", "--model_name_or_path", model, *settings)
        return export(folder / name, folder / f"{name}-export")

    def theirs(name):
        matrix = once(
            folder / "imatrix.gguf",
            lambda to: in_llama_cpp("llama-imatrix", plain, calibration, CALIBRATION_ROWS, "--no-ppl", "-o", to),
        )
        return once(folder / f"{name}.gguf", lambda to: call("llama-quantize", "--imatrix", matrix, plain, to, name))

    def kl(file, text):
        def score(model, logits, *more):
            return in_llama_cpp(
                "llama-perplexity", model, texts[text], SCORED_ROWS, "--kl-divergence-base", logits, *more
            )

        logits = once(folder / f"{text}.logits", lambda to: score(plain, to))
        return float(re.search(r"Mean +KLD: +(\S+)", score(file, logits, "--kl-divergence"))[1])

    for tool, make, names in zip(("llama.cpp", "nanoqat"), (theirs, ours), MODELS[model][::-1], strict=True):
        for name in (name for name in names if not (folder / f"{tool}-{name}.json").exists()):
            file = make(name)
            figures = {"model": model, "tool": tool, "name": name, "MB": file.stat().st_size / 1e6}
            figures |= {text: kl(file, text) for text in TEXTS}
            (folder / f"{tool}-{name}.json").write_text(json.dumps(figures))
            print(json.dumps(figures), flush=True)


def draw(results, path):
    from matplotlib.figure import Figure

    models = [model for model in MODELS if any(each["model"] == model for each in results)]
    figure = Figure(figsize=(10, 3.6 * len(models)), layout="constrained")
    for model, row in zip(models, figure.subplots(len(models), 2, squeeze=False), strict=True):
        for text, axes in zip(TEXTS, row, strict=True):
            for tool, style in (("llama.cpp", "s--"), ("nanoqat", "o-")):
                points = [each for each in results if (each["model"], each["tool"]) == (model, tool)]
                axes.plot([each["MB"] for each in points], [each[text] for each in points], style, label=tool)
                for each in points:
                    axes.annotate(each["name"], (each["MB"], each[text]), (4, 3), textcoords="offset points", size=7)
            axes.set(title=f"{model.partition('/')[2]} on {text}", xlabel="MB", ylabel="KL", yscale="log")
            axes.margins(x=0.1)
            axes.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("calibration", "wikitext", "gsm8k"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--folder", type=Path, default=Path("out/gguf-sizes"))
    asked = parser.parse_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    problems = map(json.loads, asked.gsm8k.read_text(encoding="utf-8").splitlines())
    gsm8k = "".join(f"{problem['question']}\n{problem['answer']}\n\n" for problem in problems)
    texts = {
        "WikiText": asked.wikitext,
        "GSM8K": once(asked.folder / "gsm8k.txt", lambda to: to.write_text(gsm8k, "utf-8")),
    }
    for model in asked.models:
        measure(model, asked.folder / model.partition("/")[2], asked.calibration, texts)
    results = sorted(
        (json.loads(path.read_text()) for path in asked.folder.glob("*/*.json")), key=lambda each: each["MB"]
    )
    draw(results, asked.folder / "gguf_sizes.png")
    print(f"The picture is {asked.folder / 'gguf_sizes.png'}.")


if __name__ == "__main__":
    main()

"""The results of compare.py as Markdown."""

import math

# The settings that are swept. Each method's best on the tuning rows is the one in the table.
_RATES = [3e-5, 1e-4, 3e-4]
SWEEPS = {
    "modelopt": [
        {"calibration": start, "rate": rate} for start in ("max", "mse", "awq_lite", "gptq") for rate in _RATES
    ],
    "torchao": [{"rate": rate} for rate in _RATES],
    "block_qad": [{"rate": rate} for rate in (1e-4, 3e-4, 1e-3)],
}
TITLES = {
    "nanoqat_calibrate": "nanoqat, calibration alone",
    "nanoqat": "nanoqat",
    "autoround": "llm-compressor AutoRound",
    "autoround_best": "AutoRound, batches of 8, `enable_alg_ext`",
    "gptq": "llm-compressor GPTQ, `imatrix_mse`",
    "block_qad": "llm-compressor GPTQ, then `QADModifier`",
    "modelopt": "ModelOpt",
    "torchao": "torchao",
    "plain": "transformers, not quantized",
}


def runs_of(results, part, method):
    return [result for name, result in results.items() if name.startswith(part) and result["job"]["method"] == method]


def best_run(results, method):
    runs = [result for result in runs_of(results, "accuracy/", method) if "kl" in result]
    return min(runs, key=lambda result: result.get("tuning_kl", math.inf), default=None)


def swept_setting(result):
    job = result["job"]
    return {key: job[key] for key in SWEEPS.get(job["method"], [{}])[0]}


def tables(results):
    accuracy = []
    for method, title in TITLES.items():
        if result := best_run(results, method):
            setting = "".join(f", {key} {value}" for key, value in swept_setting(result).items())
            among = f" (best of {len(runs_of(results, 'accuracy/', method))})" if setting else ""
            accuracy.append([title + setting + among, f"{result['kl']:.3f}", f"{result['seconds']:.0f}"])

    speed = []
    for kind, label in (("qat", "QAT"), ("distillation", "Distillation"), ("experts", "64 experts")):
        for method, title in TITLES.items():
            for result in runs_of(results, f"speed/{kind}-", method):
                mode = {True: ", compiled", False: ", eager", None: ""}[result["job"].get("compile")]
                speed.append([label, title + mode, f"{result['tokens_per_second']:.1f}", f"{result['peak_gb']:.2f}"])

    solving = [result["solving"] for result in runs_of(results, "solving/", "solving")]
    shares = [[str(len(each)), f"{max(each):.1f}", f"{max(each) / sum(each):.2f}"] for each in solving]
    parts = [
        _table(["Weights only", "KL", "Seconds"], accuracy),
        _table(["With INT8 inputs", "", "Tokens a second", "Peak GB"], speed),
        _table(["Ranks", "Seconds of solving on the busiest", "Its share"], shares),
        f"Measured on: {'; '.join(sorted({result['machine'] for result in results.values()}))}.\n",
    ]
    return "\n".join(filter(None, parts))


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)

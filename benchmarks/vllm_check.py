"""Put an export of each scheme and each current family through vLLM's own Python, for Ampere, Hopper and Blackwell.

    make vllm-check
    python benchmarks/vllm_check.py --vllm_python .tools/vllm/bin/python 'qwen3_moe *'    # only these cases

Each export is loaded with the command that export.py printed for it. The table has the kernels that vLLM chose. The
exit status is 1 if vLLM refuses an export of which export.py gave no warning, or loads one that it said would not load.
No GPU is needed, and no kernel runs: see vllm_loading.py.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false", "VLLM_NO_USAGE_STATS": "1"}

import shrunk  # noqa: E402
import tiny  # noqa: E402

import calibrate  # noqa: E402
import export  # noqa: E402

GENERATIONS = {"Ampere": 80, "Hopper": 90, "Blackwell": 100}
SCHEMES = ["INT2_W", "INT3_W", "INT4_W", "INT5_W", "INT6_W", "INT8_W", "UINT4_W", "UINT8_W"]
SCHEMES += [f"{name} group_size=-1" for name in ("INT3_W", "INT4_W", "UINT4_W", "INT8_W", "UINT8_W")]
SCHEMES += ["UINT3_W", "UINT3_W group_size=64", "UINT8_W group_size=64"]
SCHEMES += ["INT4_W_INT8_A", "INT4_W_FP8_A", "INT8_W_INT8_A", "INT8_DEFAULT", "INT4_WEIGHT_INT8_ACTIVATIONS"]
SCHEMES += ["FP8_W", "FP8_W_FP8_A_FP8_KV", "FP8_DEFAULT", "FP8_BLOCK_W", "FP8_BLOCK_W_FP8_BLOCK_A"]
SCHEMES += ["NVFP4_W", "NVFP4_W_NVFP4_A", "MXFP4_W", "MXFP4_W_MXFP4_A", "MXFP8_W", "MXFP8_W_MXFP8_A"]
SCHEMES += [f"{name} format=modelopt" for name in ("FP8_DEFAULT", "FP8_W_FP8_A", "NVFP4_W", "NVFP4_W_NVFP4_A")]
FAMILIES = ["llama", "mistral", "qwen2", "gemma3_text", "gemma4_text", "phi3", "granite", "smollm3", "gpt2", "lfm2"]
FAMILIES += ["qwen3_5_text", "qwen3_5_moe_text", "mixtral", "deepseek_v3", "glm4_moe", "gpt_oss", "llama4_text"]
CASES = [f"{family} {scheme}" for family in ("qwen3", "qwen3_moe") for scheme in SCHEMES]
CASES += [f"{family} INT4_W" for family in FAMILIES]
CASES += [
    f"{family} INT4_W target_size=mixed" for family in ("llama", "qwen3_5_text", "deepseek_v3", "lfm2", "qwen3_moe")
]
CASES += [
    f"{family} INT4_W embedding_format=INT8" for family in ("llama", "qwen3", "gemma3_text", "mixtral", "qwen3_moe")
]
CASES += ["gemma4_text INT4_W ignore=self_attn", "qwen3 INT4_W ignore=k_proj", "qwen3_5_text INT4_W ignore=in_proj_z"]
CASES += ["qwen3 INT4_W_INT8_A flags=none", "qwen3_moe INT4_W_INT8_A flags=none"]
CASES += ["gpt_oss MXFP4_W ignore=self_attn format=mxfp4"]
LFM2 = {"block_dim": 256, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_ff_dim": 512}
SETTINGS = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False, "conv_dim": 256} | LFM2,
    "gemma4_text": {"attention_k_eq_v": True},
    "glm4_moe": {"head_dim": 64},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "topk_method": "noaux_tc"},
}
QUICK = {"calib_algorithm": "max", "do_eval": False, "torch_compile": False, "overwrite_output_dir": True}


def exported(case, folder):
    """Make a case's export. Return the arguments of its `vllm serve`, and whether its card says that that fails."""
    family, scheme, *more = case.split()
    flags = dict(flag.split("=") for flag in more)
    model, served, stage = folder / family, folder / case, folder / "stage"
    if not model.exists():
        shrunk.make_model(model, family, wider=4, **SETTINGS.get(family, {}))
    if "target_size" in flags:
        flags["target_size"] = f"{(model / 'model.safetensors').stat().st_size * 0.38 / 1000:.0f}KB"
    rows = tiny.write_jsonl(folder / "rows.jsonl", [{"input_ids": list(range(3, 35))}] * 2)
    layout, has_flags = flags.pop("format", "compressed-tensors"), flags.pop("flags", None) != "none"
    with (folder / "log.txt").open("a") as log, redirect_stdout(log), redirect_stderr(log):
        calibrate.main(model_name_or_path=model, output_dir=stage, dataset=rows, quant_cfg=scheme, **QUICK, **flags)
        export.main(model_name_or_path=stage, output_dir=served, format=layout, overwrite_output_dir=True)
    card = (served / "README.md").read_text()
    [command] = [shlex.split(line) for line in card.splitlines() if line.startswith("    vllm serve")]
    return [str(served), *command[3:] * has_flags], "vLLM cannot" in card


def loaded(python, capability, commands, folder):
    lines = "".join(f"{json.dumps(command)}\n" for command in commands)
    with (folder / f"vllm-{capability}.txt").open("w") as log:
        command = [python, ROOT / "benchmarks/vllm_loading.py", str(capability)]
        done = subprocess.run(command, input=lines, stdout=subprocess.PIPE, stderr=log, text=True)
    if done.returncode:
        sys.exit(f"vLLM did not start. See {log.name}.")
    return list(map(json.loads, done.stdout.splitlines()))


def cell(outcome):
    return outcome.get("error") or "; ".join(f"{kind}: {', '.join(names)}" for kind, names in outcome.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["*"], help="patterns of the cases to try (default: all)")
    parser.add_argument("--vllm_python", required=True, help="in the environment that `make vllm-check` sets up")
    parser.add_argument("--folder", type=Path, default=Path("out/vllm"), help="for the exports and the logs")
    asked = parser.parse_args()
    cases = [case for case in CASES if any(fnmatch(case, pattern) for pattern in asked.cases)]
    if not cases:
        parser.error(f"No case matches {asked.cases}. They are: {', '.join(CASES)}.")
    asked.folder.mkdir(parents=True, exist_ok=True)
    commands, warned = zip(*(exported(case, asked.folder.resolve()) for case in cases), strict=True)
    columns = [loaded(asked.vllm_python, capability, commands, asked.folder) for capability in GENERATIONS.values()]

    print(f"| Case | Flags | {' | '.join(GENERATIONS)} | Was export.py right? |\n|---|---|---|---|---|---|")
    wrong = 0
    for case, command, has_warning, *outcomes in zip(cases, commands, warned, *columns, strict=True):
        is_right = has_warning == any("error" in outcome for outcome in outcomes)
        wrong += not is_right
        cells = [case, " ".join(command[1:]), *map(cell, outcomes), "yes" if is_right else "**no**"]
        print(f"| {' | '.join(cells)} |")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()

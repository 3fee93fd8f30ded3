"""Check a new machine: every stage and export on random weights, exact codes, a kill, and a step's speed.

    make gpu-check

It needs no network and installs nothing. Without a GPU it does the same at a tiny size.
"""

import argparse
import contextlib
import gc
import importlib.util
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
os.environ |= {"HF_HUB_OFFLINE": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # libraries read these once

import common  # noqa: E402  # isort: skip

import tiny  # noqa: E402
import torch  # noqa: E402

from benchmarks import compare  # noqa: E402
from common.model.attention_kernels import Boundaries, attend_by_kernel, attend_in_pieces  # noqa: E402
from common.quant.column_loop import round_by_loop, sample_problems  # noqa: E402
from common.quant.formats import FORMATS  # noqa: E402
from common.quant.quantizers import fake_quantize_activations, fake_quantize_weight  # noqa: E402
from common.quant.scale_search import find_scales  # noqa: E402
from common.schemes.presets import ACTIVATION_FORMATS, WEIGHT_FORMATS  # noqa: E402
from common.system.compiling import run_fused, set_compiling  # noqa: E402
from common.system.device import device  # noqa: E402

IS_TINY = device().type == "cpu"
LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "initializer_range": 0.02}
LENGTH, ROWS_IN_A_STEP, TIMED_STEPS = (64, 2, 3) if IS_TINY else (2048, 4, 10)
LIBRARIES = {"compressed-tensors": "compressed_tensors", "gguf": "gguf"}


class Skipped(Exception):
    pass


def require(module):
    if not importlib.util.find_spec(module):
        raise Skipped(f"{module} is not installed")


def make_inputs(folder):
    with device():
        tiny.make_model(folder / "dense", max_position_embeddings=2048, **({} if IS_TINY else LLAMA_1B))
    tiny.make_model(folder / "experts", "qwen3_moe", max_position_embeddings=2048)
    rng = random.Random(0)
    for name, shortest in (("packed", 8), ("full", LENGTH)):
        rows = [{"input_ids": rng.choices(range(3, 300), k=rng.randint(shortest, LENGTH))} for _ in range(64)]
        tiny.write_jsonl(folder / f"{name}.jsonl", rows)
    return f"torch {torch.__version__} on {compare.machine()}"


def settings(folder, model, out, **more):
    paths = {"model_name_or_path": folder / model, "output_dir": folder / out, "dataset": folder / "packed.jsonl"}
    sizes = {"model_max_length": LENGTH, "calib_size": 8, "eval_size": 4}
    return paths | sizes | {"torch_compile": False, "cache_dir": folder / "cache"} | more


def stage(folder, script, model, out, **more):
    importlib.import_module(script).main(**settings(folder, model, out, **more))
    kl = json.loads((folder / out / "metrics.json").read_text())["final"]["kl"]
    assert kl is not None and 0 < kl < 5, f"the KL is {kl}"
    return f"KL {kl:.4f}"


def calibration_speed(folder):
    import calibrate

    asked = settings(folder, "dense", "dense-calibrate", quant_cfg="INT4_W_INT8_A", calib_algorithm="reconstruct")
    run, began = common.open_run(common.parse_flags(calibrate.Flags, **asked)), time.monotonic()
    common.calibrate(run)
    seconds = time.monotonic() - began
    model = common.load_model(run)
    common.train(run, model)
    common.save(run, model)
    return f"{seconds / run.config.num_hidden_layers:.2f} s a block, on 8 rows"


def exported(folder, source, format_name):
    """Export computes the codes on the CPU, and refuses them unless their hash is the one from the device."""
    import export

    require(LIBRARIES.get(format_name, "torch"))
    export.main(model_name_or_path=folder / source, output_dir=folder / f"{source}-{format_name}", format=format_name)
    return "the stage's codes"


# Of llama.cpp's types, one with uneven levels and one with offsets. The others round as these or as integers do.
WEIGHTS = {name: spec for name, spec in WEIGHT_FORMATS.items() if not spec.grid.in_gguf or name in ("IQ4_NL", "Q4_K")}


def in_every_format(tensor, scales):
    weights = [fake_quantize_weight(tensor, spec, *scales[name]) for name, spec in WEIGHTS.items()]
    outer = tensor.new_full((1,), 2.0**-8)
    return weights + [
        fake_quantize_activations(tensor, s, outer if s.has_static_scale else None) for s in ACTIVATION_FORMATS.values()
    ]


def same_codes():
    tensor = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    scales = {name: find_scales(tensor, spec, None)[:2] for name, spec in WEIGHTS.items()}
    names = [*(f"{name}_W" for name in WEIGHTS), *(f"{name}_A" for name in ACTIVATION_FORMATS)]
    set_compiling(False)
    expected = in_every_format(tensor, scales)
    scales = {name: [t if t is None else t.to(device()) for t in both] for name, both in scales.items()}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for mode in ("eager", "compiled"):
        set_compiling(mode == "compiled")
        found = zip(names, run_fused(in_every_format, tensor.to(device()), scales), expected, strict=True)
        wrong = [name for name, values, on_cpu in found if not torch.equal(values.cpu(), on_cpu)]
        assert not wrong, f"{mode}, these differ from the CPU's: {', '.join(wrong)}"
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs, "the compiler failed"
    return f"{len(names)} formats"


def same_attention():
    """The device's kernel beside the general path, which the tests hold to the formula."""
    bounds = torch.tensor([0, 3, 200, 201, 512], dtype=torch.int32)
    tensors = [torch.randn(512, heads, 64, device=device()).bfloat16().requires_grad_() for heads in (8, 2, 2)]
    for window in (None,) if IS_TINY else (None, 50):
        by_kernel = attend_by_kernel(*tensors, Boundaries(bounds, bounds.to(device()), 512), 0.125, window)
        assert by_kernel is not None, "this device has no kernel"
        both = by_kernel, attend_in_pieces(*tensors, None, bounds, 0.125, window, None)
        results = [[each, *torch.autograd.grad(each.float().square().sum(), tensors)] for each in both]
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < 0.02 * expected.norm(), f"they differ, with window {window}"
    return "the same values and gradients"


def killed_and_resumed(folder):
    more = {"quant_cfg": "INT4_W", "calib_algorithm": "max", "max_steps": 30, "save_steps": 2, "full_determinism": True}
    more["load_best_model_at_end"] = False  # or both could end on their start
    words = [f"--{name}={value}" for name, value in settings(folder, "experts", "killed", **more).items()]
    with subprocess.Popen([sys.executable, ROOT / "qat.py", *words], stdout=sys.stdout, stderr=sys.stdout) as job:
        while job.poll() is None and not any((folder / "killed").glob("checkpoint-*")):
            time.sleep(0.005)
        job.kill()
    assert any((folder / "killed").glob("checkpoint-*")), "the run failed before its first checkpoint"
    assert not (folder / "killed/nanoqat.json").exists(), "the run finished before the kill"
    for out in ("killed", "unstopped"):
        stage(folder, "qat", "experts", out, **more | {"save_steps": 0})
    one, other = ((folder / out / "weights/model.safetensors").read_bytes() for out in ("killed", "unstopped"))
    assert one == other, "its weights differ from those of a run that was never stopped"
    return "the same weights, bit for bit"


def on_two_ranks(folder):
    """Through torchrun, FSDP2 and NCCL. Without a GPU, the ranks share the CPU."""
    if not IS_TINY and torch.accelerator.device_count() < 2:
        raise Skipped("there is only one GPU")
    more = {"quant_cfg": "INT4_W", "calib_algorithm": "gptq", "max_steps": 2, "load_best_model_at_end": False}
    words = [f"--{name}={value}" for name, value in settings(folder, "experts", "two-ranks", **more).items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    subprocess.run([*torchrun, ROOT / "qad.py", *words], stdout=sys.stdout, stderr=sys.stdout, check=True)
    stage(folder, "qad", "experts", "one-rank", gradient_accumulation_steps=2, **more)
    two, one = (
        json.loads((folder / out / "metrics.json").read_text())["final"]["kl"] for out in ("two-ranks", "one-rank")
    )
    assert math.isclose(two, one, rel_tol=0.2), f"the KL is {two} on two ranks, and {one} on one"
    return f"KL {two:.4f}, and {one:.4f} on one rank"


def same_solver_codes():
    """The solver's kernel beside the plain loop on the CPU."""
    if device().type != "cuda":
        raise Skipped("the kernel is for CUDA")
    from common.quant.column_kernel import round_by_kernel

    for name, grid in FORMATS.items():
        problems = (sample_problems(torch.bfloat16, grid, where) for where in (device(), torch.device("cpu")))
        for there, here in zip(*problems, strict=True):
            for found, expected in zip(round_by_kernel(*there), round_by_loop(*here), strict=True):
                assert torch.allclose(found.cpu(), expected, atol=1e-5), f"{name} differs"
    return f"{len(FORMATS)} formats"


def step_speed(folder, method, speeds):
    """By benchmarks/compare.py, in a process of its own."""
    require(method if method in ("torchao", "modelopt") else "torch")
    data = str(folder / "full.jsonl")
    flags = SimpleNamespace(folder=folder, model=str(folder / "dense"), dataset=data, eval_dataset=data, eval_size=1)
    vars(flags).update(length=LENGTH, batch_size=ROWS_IN_A_STEP, steps=0, timed_steps=TIMED_STEPS, calib_size=2)
    vars(flags).update(bits=4, group_size=64, autoround_steps=0, rates_from=None, peers_python=sys.executable)
    compare.write_tokens(flags)
    name = "speed/qat-nanoqat" if method == "nanoqat" else f"speed/qat-{method}-compiled"
    [succeeded] = compare.measure_in_turns(flags, {folder / name: compare.all_runs(flags)[name]})
    print(log := (folder / name / "log.txt").read_text())
    assert succeeded and "Running eagerly" not in log, "the run or its compiler failed"
    result = json.loads((folder / name / "result.json").read_text())
    speeds[method] = result["tokens_per_second"]
    ratio = f"; nanoqat's is {speeds.get('nanoqat', math.nan) / speeds[method]:.2f} of that" * (method != "nanoqat")
    return f"{speeds[method]:,.0f} tokens/s in {result['peak_gb']:.1f} GB{ratio}"


def checks(folder, is_timed):
    yield "random models", partial(make_inputs, folder)
    yield "codes on the device and the CPU, eager and compiled", same_codes
    yield "the solver's kernel", same_solver_codes
    yield "attention within documents", same_attention
    yield "dense calibrate", partial(calibration_speed, folder)
    yield (
        "experts calibrate",
        partial(stage, folder, "calibrate", "experts", "experts-calibrate", quant_cfg="FP8_DEFAULT"),
    )
    for model, formats in (("dense", ("compressed-tensors", "gguf")), ("experts", ("modelopt",))):
        train = partial(stage, folder, max_steps=2)
        yield f"{model} qat", partial(train, "qat", f"{model}-calibrate", f"{model}-qat")
        yield f"{model} qad", partial(train, "qad", f"{model}-qat", f"{model}-qad")
        yield f"{model} QLoRA", partial(train, "qad", f"{model}-qat", f"{model}-qlora", lora=True, compress=True)
        pruning = {"sparsity": "2:4", "prune_algorithm": "wanda" if model == "dense" else "sparsegpt"}
        yield f"{model} sparse_finetune", partial(train, "sparse_finetune", model, f"{model}-sparse", **pruning)
        for format_name in ("bf16", *formats):
            yield f"{model} export as {format_name}", partial(exported, folder, f"{model}-qad", format_name)
    yield "two ranks", partial(on_two_ranks, folder)
    yield "a killed run resumes", partial(killed_and_resumed, folder)
    speeds = {}
    for method in ("nanoqat", "plain", "torchao", "modelopt") if is_timed else ():
        yield f"a compiled step, {method}", partial(step_speed, folder, method, speeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--log", type=Path, default=Path("out/gpu-check.log"), help="gets all that the runs print")
    parser.add_argument("--untimed", action="store_true", help="leave out the timed steps, which take the longest")
    flags = parser.parse_args()
    file, failures = flags.log, 0
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder, file.open("w", buffering=1) as log:
        os.environ["HF_HOME"] = str(Path(folder).resolve() / "cache")
        for name, check in checks(Path(folder).resolve(), not flags.untimed):
            began = time.monotonic()
            try:
                with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                    verdict, detail = "ok", check()
            except Skipped as reason:
                verdict, detail = "skipped", reason
            except Exception as error:  # the other checks still tell something
                traceback.print_exc(file=log)
                verdict, detail, failures = "FAILED", f"{error!r:.200}; see {file}", failures + 1
            print(f"{verdict:8}{time.monotonic() - began:5.0f} s  {name}: {detail}", flush=True)
            gc.collect()
            torch.cuda.empty_cache()  # the timed runs are other processes
    sys.exit(f"{failures} checks failed." if failures else 0)


if __name__ == "__main__":
    main()

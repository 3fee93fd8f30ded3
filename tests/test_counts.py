"""What makes a run fast on a GPU, as counts that need none."""

import json
import random
import re

import pytest
import second_device
import tiny
from running import Job, log, metrics, run
from stages import arguments, copy_of, differing, export, stage, tensors

from common.system.sizes import parse_size

CHEAP = ("--quant_cfg", "INT4_W_INT8_A", "--calib_algorithm", "max", "--do_eval", "false")
LOOP, UPDATE = "        for batch in step.batches:\n", "        optimizer.zero_grad()\n"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("experts"), "qwen3_moe")


def counting(script, folder, setup, counter):
    """A copy of a script whose first rank prints the value of an expression after each step."""
    said = f"{UPDATE}        common.say(f'count {{{counter}}}.')\n"
    return copy_of(script, folder, ("\nimport common\n", f"\nimport common\nimport torch\n{setup}\n"), (UPDATE, said))


def counts(result):
    return [int(number) for number in re.findall(r"count (\d+)\.", result.stdout)]


@pytest.fixture(scope="module")
def attach(tmp_path_factory):
    """A line of Python that gives a script the second device."""
    library = second_device.build(tmp_path_factory.mktemp("device"))
    return f"import second_device; waits = second_device.attach({str(library)!r})"


def test_the_scripts_run_on_a_second_device_and_a_step_waits_for_it_once(attach, llama, experts, text, tmp_path):
    gemma = tiny.make_model(tmp_path / "gemma", "gemma2")
    kv = ("--quant_cfg", "NVFP4_W_NVFP4_A_FP8_KV", "--calib_algorithm", "gptq", "--gradient_checkpointing")
    gently = ("--learning_rate", 1e-5, "--per_device_train_batch_size", 4)  # so that both devices' runs stay close
    cases = {
        "dense": ("qat.py", llama, "--quant_cfg", "INT4_W_INT8_A", "--calib_algorithm", "reconstruct", *gently),
        "experts": ("qad.py", experts, *kv, "--gradient_accumulation_steps", 2),
        "sparse": (
            "sparse_finetune.py",
            gemma,
            "--sparsity",
            "2:4",
            "--quant_cfg",
            "INT4_W",
            "--calib_algorithm",
            "awq",
        ),
        "packed": ("qad.py", llama, "--quant_cfg", "FP8_W_FP8_A", "--lora", "--compress", "--calib_algorithm", "mse"),
    }
    for name, (script, model, *flags) in cases.items():
        flags += ["--max_steps", 4, "--save_steps", 3, "--eval_steps", 3, "--calib_size", 4]
        result = run(
            counting(script, tmp_path, attach, "waits.value"), *arguments(model, text, tmp_path / name, *flags)
        )
        _, second, third, _ = counts(result)
        assert "on 1 x second" in result.stdout and third - second == 1, name
        export(tmp_path / name, tmp_path / f"{name}-export", "--format", "compressed-tensors")  # it checks the codes
    stage("qat", llama, text, tmp_path / "on-cpu", *cases["dense"][2:], *flags[-8:])
    there, here = (metrics(tmp_path / name)["final"] for name in ("dense", "on-cpu"))
    assert [there["loss"], there["kl"]] == pytest.approx([here["loss"], here["kl"]], rel=0.2)


@pytest.mark.parametrize("script", ["qat.py", "qad.py"])
def test_nothing_is_compiled_after_the_second_step(script, llama, experts, tmp_path):
    """The first steps have one shape, and later ones any. Tracing alone finds the graphs, so no kernels are built."""
    lengths = [64, 64] * 2 + [3, 2, 40, 30, 200, 7, 256, 256, 9]
    rows = [{"input_ids": random.Random(length).choices(range(3, 300), k=length)} for length in lengths]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    setup = "torch.compiler.set_stance(force_backend='aot_eager'); found = torch._dynamo.utils.counters"
    mine = counting(script, tmp_path, setup, 'found["stats"]["unique_graphs"] + 1000 * len(found["graph_break"])')
    in_order = "        step.replace_documents(lambda _: [run.data.train[i] for i in STEPS[step.number]])\n"
    steps = "STEPS = [[], [0, 1], [2, 3], [4], [5, 6, 7, 8, 9], [10, 11], [12, 4, 5]]\n\n\ndef train("
    mine.write_text(mine.read_text().replace(LOOP, in_order + LOOP).replace("def train(", steps))
    model, more = (llama, ()) if script == "qat.py" else (experts, ("--gradient_checkpointing",))
    flags = (*CHEAP, *more, "--max_steps", 6, "--model_max_length", 256, "--torch_compile")
    result = run(mine, *arguments(model, data, tmp_path / "out", *flags))
    assert "The blocks are compiled." in result.stdout and "eagerly" not in result.stderr
    assert len(set(counts(result)[1:])) == 1 and 0 < counts(result)[-1] < 20, counts(result)


def profiled(model, data, folder, figure, *flags):
    """A figure of the profile of a distillation step."""
    setup = "profile = torch.profiler.profile(profile_memory=True)"
    mine = counting("qad.py", folder, setup, f"profile.stop() or {figure}")
    mine.write_text(mine.read_text().replace(LOOP, "        profile.start()\n" + LOOP))
    flags += ("--max_steps", 1, "--overwrite_output_dir")
    return counts(run(mine, *arguments(model, data, folder / "out", *CHEAP, *flags)))[0]


def test_the_operator_calls_do_not_depend_on_the_number_of_experts(experts, text, tmp_path):
    """Inside torch's grouped product a CPU loops, and a GPU does not."""
    figure = 'sum(e.name[:6] == "aten::" != getattr(e.cpu_parent, "name", "")[:6] for e in profile.events())'
    many = tiny.make_model(tmp_path / "many", "qwen3_moe", num_experts=32)
    assert 1000 < profiled(many, text, tmp_path, figure) <= profiled(experts, text, tmp_path, figure)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_no_tensor_grows_with_the_square_of_a_rows_length(family, tmp_path):
    model = tiny.make_model(tmp_path / "model", family, max_position_embeddings=2048)
    figure, largest = "max(event.self_cpu_memory_usage for event in profile.events())", []
    for length in (512, 2048):
        rows = [{"input_ids": [5] * (length - 100)}, {"input_ids": [6] * 100}]
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        largest.append(profiled(model, data, tmp_path, figure, "--model_max_length", length))
    assert 3 * largest[0] < largest[1] <= 4.5 * largest[0]


def test_copies_of_the_model_exchange_gradients_once_a_step(llama, text, tmp_path):
    figure = 'profile.stop() or sum(event.name == "c10d::allreduce_" for event in profile.events())'
    mine, found = counting("qat.py", tmp_path, "profile = torch.profiler.profile()", figure), []
    mine.write_text(mine.read_text().replace(LOOP, "        profile.start()\n" + LOOP))
    for batches in (1, 4):
        flags = ("--per_device_train_batch_size", 4 // batches, "--gradient_accumulation_steps", batches)
        flags += (*CHEAP, "--shard_size", 1, "--max_steps", 1, "--bf16", "false")
        found += counts(run(mine, *arguments(llama, text, tmp_path / str(batches), *flags), ranks=2))
    assert found[0] == found[1] > 3
    assert log(tmp_path / "1")[0]["grad_norm"] == pytest.approx(log(tmp_path / "4")[0]["grad_norm"], rel=1e-4)


def test_the_original_is_loaded_for_the_first_evaluation_only(llama, text, tmp_path):
    setup = "import sys; loads = []\nsys.setprofile(lambda f, what, _: (f.f_code.co_name, what) == ('load_frozen', 'call') and loads.append(1))"  # noqa: E501
    flags = (*CHEAP[:4], "--max_steps", 3, "--eval_steps", 1, "--learning_rate", 0, "--scale_learning_rate", 0)
    result = run(counting("qat.py", tmp_path, setup, "len(loads)"), *arguments(llama, text, tmp_path / "out", *flags))
    kls = [line["eval_kl"] for line in log(tmp_path / "out", "eval_kl")]
    assert counts(result) == [1, 1, 1] and kls == [kls[0]] * 4 and kls[0] > 0


@pytest.mark.parametrize("model", ["llama", "experts"])
def test_every_rank_solves_an_equal_share_and_layers_with_one_input_are_one_problem(model, text, tmp_path, request):
    watch = """import os, sys
def note(frame, what, _):
    if (frame.f_code.co_name, what) == ("solve", "call"):
        print("solves", [int(os.getenv("RANK", 0)), frame.f_locals["weight"].numel()], flush=True)
sys.setprofile(note)
"""
    mine = copy_of("calibrate.py", tmp_path, ("import common\n", "import common\n" + watch))
    flags = ("--quant_cfg", "UINT4_W", "--calib_algorithm", "gptq", "--calib_size", 2, "--do_eval", "false")
    model = request.getfixturevalue(model)
    said = run(mine, *arguments(model, text, tmp_path / "four", *flags), ranks=4).stdout
    solved = [json.loads(each) for each in re.findall(r"\[\d, \d+\]", said)]
    shares = [[size for who, size in solved if who == rank] for rank in range(4)]
    assert shares == [shares[0]] * 4 and len(shares[0]) == 2 * 4
    stage("calibrate", model, text, tmp_path / "one", *flags)
    assert not differing(tmp_path / "one", tmp_path / "four")


def test_a_rank_that_hangs_between_steps_ends_the_run(llama, text, tmp_path):
    hang = UPDATE + "        if step.number == 2:\n            common.on_main(lambda: time.sleep(7))\n"
    watch = """import os, sys, time
if os.environ["RANK"] == "1":
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "save_checkpoint" and time.sleep(300))
"""
    mine = copy_of("qat.py", tmp_path, ("\nimport common\n", "\nimport common\n" + watch), (UPDATE, hang))
    flags = (*CHEAP, "--max_steps", 9, "--save_steps", 3, "--ddp_timeout", 5)
    result = Job(mine, *arguments(llama, text, tmp_path / "out", *flags), ranks=2).wait(200)
    assert all(result.returncodes) and "another rank hangs" in result.stderr and "--ddp_timeout" in result.stderr
    assert len(log(tmp_path / "out")) == 3, "the script's own slow work has no such limit"


def test_calibration_stores_only_the_weights_that_it_changed(llama, text, tmp_path):
    mine = copy_of("calibrate.py", tmp_path, ("        common.save(run, model)\n", ""))
    for algorithm, changed in (("mse", 0), ("gptq", 14)):
        flags = ("--quant_cfg", "INT4_W", "--calib_algorithm", algorithm, "--calib_size", 2, "--do_eval", "false")
        run(mine, *arguments(llama, text, tmp_path / algorithm, *flags))
        assert sum(name.endswith(".weight") for name in tensors(tmp_path / algorithm, "start")) == changed


def test_the_dry_run_counts_calibrations_activations_and_a_mask(tmp_path):
    model = tiny.make_model(tmp_path / "model", hidden_size=1024, max_position_embeddings=8192)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5] * 8192}] * 8)

    def sizes(*flags):
        flags += ("--quant_cfg", "INT4_W", "--model_max_length", 8192, "--do_eval", "false", "--dry_run")
        said = stage("qat", model, data, tmp_path / "out", *flags, "--own_text_share", 0, "--num_gpus", 1).stdout
        return [
            parse_size(re.search(rf"([.\d]+ .B) {what}", said)[1])
            for what in ("in the machine's main memory", "to train")
        ]

    on_host, by_boundaries = sizes()
    assert on_host == pytest.approx(4 * 8 * 8192 * 1024 * 2, rel=0.01)
    assert sizes("--attn_implementation", "sdpa")[1] > by_boundaries + 4 * 8192**2 * 2


def test_a_streamed_model_takes_no_more_memory_for_more_blocks(attach, text, tmp_path):
    """That holds for evaluating, for saving, and for the backward pass of --target_size."""
    mine = copy_of("calibrate.py", tmp_path, ("\nimport common\n", f"\nimport common\n{attach}\n"))
    peaks = []
    for blocks in (12, 36):
        model = tiny.make_model(
            tmp_path / f"{blocks}", num_hidden_layers=blocks, hidden_size=128, intermediate_size=512
        )
        flags = ("--quant_cfg", "INT4_W", "--target_size", f"{blocks * 160 + 100}KB", "--calib_algorithm", "max")
        flags += ("--model_max_length", 16, "--calib_size", 2, "--eval_size", 1, "--device_memory", "12MB")
        assert "from disk" in run(mine, *arguments(model, text, tmp_path / f"out-{blocks}", *flags)).stdout
        peaks.append(metrics(tmp_path / f"out-{blocks}")["peak_memory_gb"])
    assert 0 < peaks[1] < 1.15 * peaks[0] < 0.010


def test_each_further_block_adds_as_many_function_calls(text, tmp_path):
    """transformers searches all modules to name one tensor on disk, unless it is told how."""
    counted = "profile.runcall(main), common.say(f'count {pstats.Stats(profile).total_calls}.')"
    setup = "\nimport cProfile, pstats, common\nprofile = cProfile.Profile()\n"
    changes = ("\nimport common\n", setup), ("launch(main)", f"launch(lambda: ({counted}))")
    mine = copy_of("calibrate.py", tmp_path, *changes)
    calls = []
    for blocks in (2, 12, 22):
        model = tiny.make_model(tmp_path / f"{blocks}", "mixtral", num_hidden_layers=blocks)
        flags = (*CHEAP, "--calib_size", 2)
        calls += counts(run(mine, *arguments(model, text, tmp_path / f"out-{blocks}", *flags)))
    assert calls[2] - calls[1] < 1.15 * (calls[1] - calls[0])


def test_a_layer_adds_one_operator_call_after_the_steps_wait(llama, text, tmp_path):
    """That is the rescaling of its weights, in which a GPU has enough to do. Views launch nothing."""
    views = ("view", "detach", "unsqueeze", "flatten", "slice", "split", "to_local", "reshape", "alias")
    setup = f"profile = torch.profiler.profile(); VIEWS = {views}"
    is_launch = 'e.name[:6] == "aten::" and not e.cpu_parent and not e.name[6:].startswith(VIEWS)'
    start = "        if step.number == 1:\n            profile.start()\n"
    stop = f"""        if step.number == 2:
            profile.stop()
            common.say('count %d.' % sum({is_launch} for e in profile.events()))
"""
    imports = ("\nimport common\n", f"\nimport common\nimport torch\n{setup}\n")
    mine = copy_of("qat.py", tmp_path, imports, (LOOP, stop + LOOP), (UPDATE, UPDATE + start))
    deeper = tiny.make_model(tmp_path / "deeper", num_hidden_layers=6)
    flags = (*CHEAP, "--max_steps", 2, "--overwrite_output_dir")
    shallow, deep = (
        counts(run(mine, *arguments(model, text, tmp_path / "out", *flags)))[0] for model in (llama, deeper)
    )
    assert deep - shallow == 4 * 7

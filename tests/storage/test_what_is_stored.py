"""What other programs get from a stage, a checkpoint or an export, and what a later run gets from them."""

import getpass
import json
import random
import shutil
import zipfile

import pytest
import torch
from running import metrics, run
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from stages import assert_refused, export, plain_loss, stage, tensors
from transformers import AutoModelForCausalLM

from common.quant.formats import Spec
from common.quant.masks import Sparsity, choose_mask
from common.quant.quantizers import fake_quantize_weight
from common.quant.scale_search import find_scales
from common.schemes.existing_zeros import looks_pruned

ROUND = ("--calib_algorithm", "max")
STEP = ("--max_steps", 1, "--save_steps", 1)
QLORA = ("--quant_cfg", "INT4_W", *ROUND, "--lora", "--compress", "--max_steps", 6, "--learning_rate", 2e-2)


@pytest.fixture(scope="module")
def qlora(llama, text, scored, tmp_path_factory):
    """From a folder with private files and paths in it."""
    folder = tmp_path_factory.mktemp("SECRET")
    model = shutil.copytree(llama, folder / "SECRET-model")
    for name in ("api_tokens.json", "training_config.json", "tokenizer_notes.txt", "train.py", "LICENSE_KEY.txt"):
        (model / name).write_text('"SECRET"')
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | {key: str(model / "x")}))
    stage("qat", model, shutil.copy(text, folder / "rows.jsonl"), folder / "stage", *QLORA, "--eval_dataset", scored)
    return folder / "stage"


@pytest.mark.parametrize("flags", [("INT2_W",), ("Q4_0", "--lora"), ("INT3_W", "--embedding_format", "INT4")])
def test_a_stage_with_quantized_weights_loads_as_the_model_it_evaluated(
    flags, llama, text, scored, scored_rows, tmp_path
):
    stage(
        "qat", llama, text, tmp_path, "--quant_cfg", *flags, *ROUND, *STEP, "--eval_dataset", scored, "--bf16", "false"
    )
    figures, loaded = metrics(tmp_path), plain_loss(AutoModelForCausalLM.from_pretrained(tmp_path), scored_rows)
    assert loaded == pytest.approx(figures["final"]["loss"], abs=1e-4)
    assert loaded != pytest.approx(figures["original"]["loss"], abs=1e-3)
    for part in {"checkpoint-1", "adapter_model"}.intersection(path.name for path in tmp_path.iterdir()):
        with pytest.raises((OSError, ValueError)):
            AutoModelForCausalLM.from_pretrained(tmp_path / part)


def test_a_stage_that_no_plain_model_equals_does_not_load(qlora, llama, text, tmp_path):
    stage("calibrate", llama, text, tmp_path, "--quant_cfg", "INT4_W_INT8_A", *ROUND, "--do_eval", "false")
    for folder in (tmp_path, qlora):
        with pytest.raises(OSError, match="no file named"):
            AutoModelForCausalLM.from_pretrained(folder)


def test_a_checkpoint_is_safetensors_and_json_and_cannot_ask_for_its_code_to_run(llama, text, tmp_path):
    stage("qat", llama, text, tmp_path / "out", "--max_steps", 2, "--save_steps", 1, "--do_eval", "false", ranks=2)
    checkpoint = tmp_path / "out/checkpoint-1"
    for path in filter(lambda path: path.is_file(), (checkpoint / "state").rglob("*")):
        assert not zipfile.is_zipfile(path)
        assert json.loads(path.read_text()) if path.suffix == ".json" else safe_open(path, "pt").keys()

    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    manifest["record"]["stages"][-1]["flags"]["trust_remote_code"] = True
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))
    stage(
        "qat",
        llama,
        text,
        tmp_path / "next",
        "--max_steps",
        2,
        "--do_eval",
        "false",
        "--resume_from_checkpoint",
        checkpoint,
    )
    assert json.loads((tmp_path / "next/run.json").read_text())["trust_remote_code"] is False


def test_an_export_holds_nothing_private(qlora, tmp_path):
    out = export(qlora, tmp_path / "export")
    files = [path for path in out.rglob("*") if path.is_file()]
    assert out / "adapter_model/adapter_config.json" in files
    for secret in ("SECRET", str(tmp_path.parent), f"/{getpass.getuser()}/"):
        assert not [path.name for path in files if secret.encode() in path.read_bytes().replace(b"\\", b"")]
    said = run(
        "export.py",
        "--model_name_or_path",
        qlora.parent / "SECRET-model",
        "--format",
        "gguf",
        "--output_dir",
        tmp_path / "gguf",
    ).stdout
    assert "LICENSE_KEY.txt, api_tokens.json, tokenizer_notes.txt, train.py, training_config.json" in said
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "gguf").iterdir())


def test_a_qlora_export_is_read_with_its_adapter(qlora, text, scored, tmp_path):
    flags = ("--quant_cfg", "INT8_W", "--eval_dataset", scored)
    stage("calibrate", export(qlora, tmp_path / "export"), text, tmp_path / "next", *flags)
    start, trained = (metrics(qlora)[moment]["loss"] for moment in ("start", "final"))
    assert trained < start - 0.3
    assert metrics(tmp_path / "next")["original"]["loss"] == pytest.approx(trained, abs=0.02)


def test_a_refusal_names_only_formats_that_hold_the_stage(llama, text, tmp_path):
    stage(
        "qat",
        llama,
        text,
        tmp_path / "out",
        "--quant_cfg",
        "Q4_0",
        *ROUND,
        "--lora",
        "--compress",
        *STEP,
        "--do_eval",
        "false",
    )
    for name in ("gguf", "compressed-tensors"):
        refused = run(
            "export.py",
            "--model_name_or_path",
            tmp_path / "out",
            "--format",
            name,
            "--output_dir",
            tmp_path / "x",
            ok=False,
        )
        assert_refused(refused, "written with --format bf16.")
        assert refused.stderr.count("--format") == 2


@pytest.mark.parametrize("pattern", [Sparsity(0.5, 4), Sparsity(0.4)])
def test_the_zeros_of_a_model_that_was_pruned_elsewhere_are_kept(pattern, llama, text, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    masks = {name: choose_mask(weight.abs(), pattern) for name, weight in weights.items() if "proj" in name}
    save_file(weights | {name: weights[name] * mask for name, mask in masks.items()}, model / "model.safetensors")
    stage(
        "qat",
        model,
        text,
        tmp_path / "out",
        "--quant_cfg",
        "INT8_W",
        *STEP,
        "--learning_rate",
        1e-2,
        "--do_eval",
        "false",
    )
    served = tensors(tmp_path / "out", "")
    assert not any(served[name][~mask].any() for name, mask in masks.items())
    flags = ("--quant_cfg", "Q4_1", *ROUND, "--do_eval", "false")
    assert_refused(stage("calibrate", model, text, tmp_path / "filled", *flags, ok=False), "--keep_zeros false")
    stage("calibrate", model, text, tmp_path / "filled", *flags, "--keep_zeros", "false")


@pytest.mark.parametrize("seed", range(12))
def test_rounding_is_not_taken_for_pruning(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    weight = torch.randn(rng.choice([64, 200]), 256, generator=generator).bfloat16()
    spec = Spec(rng.choice(["INT2", "INT3", "INT4", "INT8"]), "group", rng.choice([32, 128]))

    def rounded(weight):
        return fake_quantize_weight(weight, spec, find_scales(weight, spec, torch.ones(256)).scale)

    assert not any(map(looks_pruned, (weight, rounded(weight), 0 * weight)))
    assert looks_pruned(weight * choose_mask(weight.abs(), Sparsity(rng.uniform(0.15, 0.9))))
    assert looks_pruned(rounded(weight * choose_mask(weight.abs(), Sparsity(0.5, 4))))


def test_another_tools_files_in_the_input_are_not_read(llama, text, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "quantization").mkdir()
    for name in ("metrics.json", "quantization/layers.json"):
        (model / name).write_text('{"step": 1}\n{"step": 2}\n')
    stage("qat", model, text, tmp_path / "out", *STEP, "--do_eval", "false")
    assert tensors(export(model, tmp_path / "export")).keys() == tensors(tmp_path / "out").keys()

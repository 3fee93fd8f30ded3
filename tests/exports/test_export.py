"""export.py as a command: what it prints, keeps, refuses, and leaves behind when it fails."""

import json
import shlex
import shutil
import sys

import pytest
import torch
import yaml
from peft import PeftModel
from running import Job, run
from safetensors.torch import load_file, save_file
from test_export_models import assert_holds_the_trained_weights, final_loss, load, loss_of, make_stage, train
from tiny import CHAT_TEMPLATE, make_model
from transformers import AutoTokenizer, GenerationConfig

import common
from common import exports
from common.exports import compressed, gguf_model, modelopt


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    original = make_model(folder / "a *model* <b>")
    GenerationConfig(do_sample=True, temperature=0.25).save_pretrained(original)
    (original / "README.md").write_text("---\nlicense: apache-2.0\nlanguage: en\n---\n# A model\n")
    return train(original, folder, "INT4_W_INT8_A", "--save_steps", 1, "--gradient_checkpointing")


def export(stage, folder, *args, **options):
    return run("export.py", "--model_name_or_path", stage, "--output_dir", folder, *args, **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_export_keeps_all_that_is_not_a_weight_and_says_how_to_serve_it(stage, tmp_path):
    before, folder = contents(stage), tmp_path / "it's $here"
    said = export(stage, folder, ranks=2).stdout

    assert contents(stage) == before
    assert said.count("Size: 0.19 MB -> 0.09 MB") == 1
    assert f"vllm serve {shlex.quote(str(folder))} --linear-backend humming" in said
    assert "--tensor-parallel-size can be 1\n" in said  # o_proj is one group wide
    config = json.loads((folder / "config.json").read_text())
    assert (config["dtype"], config["use_cache"], config["tie_word_embeddings"]) == ("bfloat16", True, True)
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    assert GenerationConfig.from_pretrained(folder).temperature == 0.25
    assert AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE
    assert not list(folder.glob(".*"))

    card = (folder / "README.md").read_text()
    assert yaml.safe_load(card.split("\n---")[0])["license"] == "apache-2.0"
    assert "# model, compressed-tensors" in card
    assert "weights INT4 in groups of 64, activations INT8 per token" in card
    assert "ine-tuned. Data: rows.jsonl. Settings: `max_steps` 2, " in card
    assert "`learning_rate` 0.001" in card
    assert stage.parent.name not in card
    assert f"| final | {final_loss(stage):.4f} |" in card


def test_the_card_of_a_hub_model_names_its_base(stage):
    served = common.open_served(common.ModelFlags(model_name_or_path=str(stage)))
    served.record |= {"original_model": "some/model", "revision": "0" * 40}
    front = yaml.safe_load(exports.model_card(served, "gguf", [], [], None).split("\n---")[0])
    assert (front["base_model"], front["base_model_relation"]) == ("some/model", "finetune")
    assert "license" not in front and "datasets" not in front
    served.record["stages"][0]["flags"] |= {"teacher_model": "self", "dataset": ["a/b"], "hub_datasets": ["a/b"]}
    card = exports.model_card(served, "gguf", [], [], None)
    assert yaml.safe_load(card.split("\n---")[0]).items() >= {"base_model_relation": "quantized"}.items()
    assert "datasets:\n- a/b\n" in card and "Data: a/b." in card


def test_a_checkpoint_exports_without_finishing_the_run(stage, tmp_path):
    export(stage / "checkpoint-1", tmp_path / "early")
    export(stage, tmp_path / "final")
    assert_holds_the_trained_weights(load(tmp_path / "early")[0], stage / "checkpoint-1")
    assert (tmp_path / "early/model.safetensors").read_bytes() != (tmp_path / "final/model.safetensors").read_bytes()


def test_only_the_same_export_is_replaced_unasked(stage, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "--overwrite_output_dir" in export(stage, tmp_path, ok=False).stderr
    export(stage, tmp_path, "--overwrite_output_dir")
    first = contents(tmp_path)
    export(stage, tmp_path)
    assert "already holds the compressed-tensors export" in export(stage, tmp_path, "--format", "gguf", ok=False).stderr
    assert contents(tmp_path) == first
    export(stage, tmp_path, "--format", "gguf", "--overwrite_output_dir")
    assert {path.name for path in tmp_path.iterdir()} == {
        "notes.txt",
        "model.gguf",
        "Modelfile",
        "README.md",
        "export.json",
        "nanoqat-files.json",
    }


def test_a_stage_is_never_taken_for_an_output_folder(stage, tmp_path):
    other = shutil.copytree(stage, tmp_path / "other")
    assert "already holds a stage" in export(stage, other, ok=False).stderr
    assert "no stage changes its input" in export(other, other, "--overwrite_output_dir", ok=False).stderr
    assert contents(other) == contents(stage)


def test_a_dry_run_writes_nothing(stage, tmp_path):
    assert "can hold this stage" in export(stage, tmp_path / "out", "--dry_run").stdout
    refused = export(stage, tmp_path / "out", "--format", "modelopt", "--dry_run", ok=False)
    assert "INT4 in groups of 64" in refused.stderr
    assert "--format compressed-tensors" in refused.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["compressed-tensors", "gguf"])
def test_a_killed_export_does_not_look_finished_and_can_be_repeated(format, stage, tmp_path):
    out = tmp_path / "out"
    export(stage, tmp_path / "undisturbed", "--format", format)
    whole = contents(tmp_path / "undisturbed")
    job = Job("export.py", "--model_name_or_path", stage, "--output_dir", out, "--format", format)
    entry_point = "model.gguf" if format == "gguf" else "config.json"
    job.wait_until(lambda: (out / ".nanoqat-draft" / entry_point).exists() or (out / entry_point).exists())
    job.kill()
    # On a busy machine the kill can come too late.
    assert not (out / entry_point).exists() or contents(out).items() >= whole.items()
    export(stage, out, "--format", format)
    assert contents(out) == whole


@pytest.mark.parametrize("format", ["compressed-tensors", "gguf", "bf16"])
def test_changed_weights_are_noticed_and_the_earlier_export_stays(format, stage, tmp_path):
    copy = shutil.copytree(stage, tmp_path / "stage")
    export(copy, tmp_path / "out", "--format", format)
    earlier = contents(tmp_path / "out")
    weights = {name: tensor.clone() for name, tensor in load_file(copy / "weights/model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][0] *= -1
    save_file(weights, copy / "weights/model.safetensors")
    assert "not those that the stage recorded" in export(copy, tmp_path / "out", "--format", format, ok=False).stderr
    assert contents(tmp_path / "out") == earlier


@pytest.mark.parametrize(
    ("writer", "quant_cfg"), [(compressed, "INT4_W"), (gguf_model, "INT4_W"), (modelopt, "NVFP4_W")]
)
def test_reading_back_catches_a_scale_that_the_format_cannot_hold(writer, quant_cfg, llama, tmp_path):
    served = common.open_served(common.ModelFlags(str(make_stage("calibrate.py", llama, tmp_path, quant_cfg))))
    items = dict(served.items())
    items["model.layers.1.mlp.up_proj.weight"].scale[5, 0] *= 1 + 2**-14
    served.items = items.items
    (tmp_path / "out").mkdir()
    with pytest.raises(common.UserError, match=r"model\.layers\.1\.mlp\.up_proj.* reads back differently"):
        writer.write(served, tmp_path / "out")


def test_a_missing_library_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(common.UserError, match=r"--format gguf needs gguf.*`export` extra.*pip install 'gguf>="):
        exports.format_module("gguf")


def test_a_sparse_stage_exports_as_plain_weights_with_its_zeros(llama, text, tmp_path):
    data = ["--dataset", text, "--calib_size", 4, "--model_max_length", 64, "--do_eval", "false"]
    data += ["--torch_compile", "false"]
    run("calibrate.py", "--model_name_or_path", llama, "--output_dir", tmp_path / "stage", "--sparsity", "2:4", *data)
    for format in ("compressed-tensors", "modelopt"):
        export(tmp_path / "stage", tmp_path / format, "--format", format)
        assert "quantization_config" not in json.loads((tmp_path / format / "config.json").read_text())
        model, _ = load(tmp_path / format)
        assert_holds_the_trained_weights(model, tmp_path / "stage")
        assert ((model.model.layers[0].mlp.up_proj.weight.view(-1, 4) == 0).sum(1) == 2).all()


def test_qlora_exports_as_a_packed_base_with_its_adapter_or_merged(llama, tmp_path):
    stage = train(llama, tmp_path, "INT4_W", "--lora", "--compress", "--lora_rank", 20, "--learning_rate", 1e-2)
    said = export(stage, tmp_path / "packed").stdout
    assert f"--max-lora-rank 32 --lora-modules trained={tmp_path}/packed/adapter_model" in said
    base, base_loss = load(tmp_path / "packed")
    assert base_loss > final_loss(stage) + 0.05
    adapted = PeftModel.from_pretrained(base, tmp_path / "packed/adapter_model")
    assert loss_of(adapted) == pytest.approx(final_loss(stage), rel=5e-4)

    export(stage, tmp_path / "merged", "--format", "bf16")
    merged, loss = load(tmp_path / "merged")
    assert merged.dtype == torch.bfloat16
    assert loss == pytest.approx(final_loss(stage), rel=1e-3)
    for format in ("gguf", "modelopt"):
        assert (
            "with --format bf16 or --format compressed-tensors."
            in export(stage, tmp_path / format, "--format", format, ok=False).stderr
        )


def test_a_kv_cache_that_is_quantized_in_some_layers_is_refused(llama, tmp_path):
    stage = make_stage("calibrate.py", llama, tmp_path, "FP8_W_FP8_A_FP8_KV", "--ignore", "layers.1")
    assert "leaves out model.layers.1.self_attn" in export(stage, tmp_path / "out", ok=False).stderr
    assert "the KV cache (FP8 per tensor)" in export(stage, tmp_path / "out", "--format", "bf16").stderr

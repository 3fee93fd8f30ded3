import math
import shutil

import pytest
import tiny
import torch
from running import ROOT, log, metrics
from stages import assert_refused, differing, export, stage, tensors
from transformers import AutoModelForCausalLM


def masks_of(folder):
    return {name.replace(".mask", ".weight"): mask for name, mask in tensors(folder, "masks").items()}


def test_the_zeros_stay_through_training_quantization_an_adapter_and_export(llama, text, tmp_path):
    training = ("--max_steps", 4, "--learning_rate", 1e-2, "--weight_decay", 0.1)
    flags = ("--sparsity", "2:4", "--teacher_model", "self", "--block_loss_weight", 0.5, "--save_steps", 2)
    result = stage("sparse_finetune", llama, text, tmp_path / "sparse", *training, *flags, ranks=2)
    line = log(tmp_path / "sparse")[0]
    assert line["perplexity"] == pytest.approx(math.exp(line["step_loss"]))
    assert line["distill_step_loss"] == pytest.approx(line["loss"], rel=1e-5)
    result = stage(
        "qad", tmp_path / "sparse", text, tmp_path / "qad", "--quant_cfg", "INT4_W", "--lora", *training, ranks=2
    )
    assert ["model.layers.1.mlp.down_proj", "8,192", "50.0%", "100.0%"] in map(str.split, result.stdout.splitlines())
    assert (metrics(tmp_path / "qad")["sparsity"], metrics(tmp_path / "qad")["quantized"]) == (0.5, 1)

    masks = masks_of(tmp_path / "sparse")
    assert len(masks) == 14 and all((mask.view(-1, 4).sum(-1) == 2).all() for mask in masks.values())
    assert all(torch.equal(mask, masks[name]) for name, mask in masks_of(tmp_path / "qad").items())
    served = AutoModelForCausalLM.from_pretrained(export(tmp_path / "qad", tmp_path / "export"))
    served(torch.tensor([[1]]))  # transformers unpacks at the first call
    at_step_2 = tensors(export(tmp_path / "sparse/checkpoint-2", tmp_path / "early"))
    for weights in (tensors(tmp_path / "sparse"), at_step_2, tensors(tmp_path / "qad"), served.state_dict()):
        assert all(not weights[name][~mask].any() and weights[name][mask].any() for name, mask in masks.items())


def test_better_algorithms_lose_less(llama, text, tmp_path):
    for name in ("magnitude", "wanda", "sparsegpt"):
        stage(
            "calibrate",
            llama,
            text,
            tmp_path / name,
            "--sparsity",
            0.6,
            "--prune_algorithm",
            name,
            "--calib_size",
            64,
            "--eval_size",
            16,
        )
        assert metrics(tmp_path / name)["sparsity"] == pytest.approx(0.6, abs=0.01)
    by_size, wanda, solved = (metrics(tmp_path / name)["final"]["kl"] for name in ("magnitude", "wanda", "sparsegpt"))
    assert solved < min(wanda, by_size)
    weight, mask = (
        tensors(llama)["model.layers.0.mlp.up_proj.weight"].abs(),
        masks_of(tmp_path / "magnitude")["model.layers.0.mlp.up_proj.weight"],
    )
    assert weight[mask].min() >= weight[~mask].max()
    assert all(len(mask.sum(-1).unique()) == 1 for mask in masks_of(tmp_path / "wanda").values())


def test_masks_come_from_the_zeros_of_a_pruned_model(text, tmp_path):
    model = tiny.make_model(tmp_path / "model", "mixtral")
    assert_refused(stage("sparse_finetune", model, text, tmp_path / "no", ok=False), "dense", "--sparsity")
    stage("calibrate", model, text, tmp_path / "pruned", "--sparsity", "1:4", "--ignore", "o_proj")
    plain = export(tmp_path / "pruned", tmp_path / "plain")
    assert "came pruned" in stage("qat", plain, text, tmp_path / "dry", "--dry_run").stdout
    stage("sparse_finetune", plain, text, tmp_path / "out", "--max_steps", 3, "--learning_rate", 1e-2, ranks=3)
    before, after = masks_of(tmp_path / "pruned"), masks_of(tmp_path / "out")
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    trained = tensors(tmp_path / "out", "")
    assert all(torch.equal(trained[name] == 0, weight == 0) for name, weight in tensors(plain).items())


def test_a_quantized_stage_can_be_pruned_on_its_scales(llama, text, tmp_path):
    stage("calibrate", llama, text, tmp_path / "quantized", "--quant_cfg", "UINT4_W")
    stage("calibrate", tmp_path / "quantized", text, tmp_path / "both", "--sparsity", "2:4", ranks=2)
    before, after = tensors(tmp_path / "quantized", "quantization"), tensors(tmp_path / "both", "quantization")
    assert all(torch.equal(before[name], after[name]) for name in before)
    served = tensors(export(tmp_path / "both", tmp_path / "export", "--format", "bf16"))
    assert all(not served[name][~mask].any() for name, mask in masks_of(tmp_path / "both").items())


@pytest.mark.parametrize("lora", [False, True])
def test_gradual_pruning_follows_its_schedule_on_any_ranks_and_resumes(lora, llama, text, tmp_path):
    flags = (
        "--sparsity",
        "2:4",
        "--prune_steps",
        6,
        "--max_steps",
        8,
        "--save_steps",
        3,
        "--bf16",
        "false",
        "--lora",
        lora,
    )
    stage("sparse_finetune", llama, text, tmp_path / "one", *flags, "--per_device_train_batch_size", 6)
    stage("sparse_finetune", llama, text, tmp_path / "three", *flags, "--per_device_train_batch_size", 2, ranks=3)
    one, three = masks_of(tmp_path / "one"), masks_of(tmp_path / "three")
    assert all(torch.equal(one[name], three[name]) and (one[name].view(-1, 4).sum(-1) == 2).all() for name in one)
    halfway = tensors(export(tmp_path / "three/checkpoint-3", tmp_path / "halfway"))
    assert all((halfway[name] == 0).float().mean() == 0.5 * (1 - 0.5**3) for name in one)

    shutil.copytree(
        tmp_path / "three", tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-6", "nanoqat.json")
    )
    stage("sparse_finetune", llama, text, tmp_path / "resumed", *flags, "--per_device_train_batch_size", 2, ranks=3)
    assert not differing(tmp_path / "resumed", tmp_path / "three")


RECIPE = """
sparsity: 0.25
pruning_stage:
  pruning_modifiers:
    SparseGPTModifier: {sparsity: eval(sparsity), targets: [Linear], ignore: [lm_head]}
finetuning_stage:
  finetuning_modifiers:
    ConstantPruningModifier: {targets: ["re:.*proj.weight"], start: 0}
    OutputDistillationModifier: {targets: ['re:model.layers.\\d+$'], comparison: square_head, start: 0, end: 0.3}
quantization_stage:
  quantization_modifiers:
    SmoothQuantModifier: {smoothing_strength: 0.6}
    GPTQModifier: {scheme: W8A8, targets: [Linear], ignore: [lm_head]}
"""


def test_a_recipe_gives_the_same_weights_whole_or_stage_by_stage(llama, text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    flags = (
        "--recipe",
        tmp_path / "recipe.yaml",
        "--recipe_args",
        "sparsity=0.5",
        "--teacher_model",
        "self",
        "--max_steps",
        4,
    )
    stage("sparse_finetune", llama, text, tmp_path / "whole", *flags, ranks=2)
    model = llama
    for name in ("pruning_stage", "finetuning_stage", "quantization_stage"):
        stage("sparse_finetune", model, text, tmp_path / name, *flags, "--recipe_stage", name, ranks=2)
        model = tmp_path / name
    assert not differing(tmp_path / "whole", model)
    assert (metrics(model)["sparsity"], metrics(model)["quantized"]) == (0.5, 1)
    assert [line["distill_step_loss"] > 0 for line in log(tmp_path / "finetuning_stage")] == [True, True, False, False]
    assert "SparseGPTModifier" in (tmp_path / "whole/recipe/recipe.yaml").read_text()
    assert "already finished" in stage("sparse_finetune", llama, text, tmp_path / "whole", *flags).stdout
    assert_refused(
        stage("sparse_finetune", llama, text, tmp_path / "whole", *flags, "--recipe_args", "sparsity=0.6", ok=False),
        "--recipe",
    )


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples/recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_example_recipes_run(recipe, text, tmp_path):
    model = tiny.make_model(tmp_path / "model", hidden_size=128)
    flags = ["--recipe", recipe, "--per_device_train_batch_size", 16, "--num_train_epochs", 2]
    if "Distillation" in recipe.read_text():
        flags += ["--teacher_model", "self"]
    if "ConstantPruning" in recipe.read_text() and "SparseGPT" not in recipe.read_text():
        stage("calibrate", model, text, tmp_path / "pruned", "--sparsity", "2:4")
        model = export(tmp_path / "pruned", tmp_path / "plain")
    stage("sparse_finetune", model, text, tmp_path / "out", *flags)
    assert metrics(tmp_path / "out")["sparsity"] + metrics(tmp_path / "out")["quantized"] >= 0.5

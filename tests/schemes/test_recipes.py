import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
from test_schemes import ATTENTION, DOWN, EXPERTS, Q, damaged, layers

from common.schemes.assignment import assign
from common.schemes.modifiers import settings_from
from common.schemes.recipe_fields import ModelNames
from common.schemes.recipes import Variables, parse_recipe_args, read_recipe
from common.schemes.rules import parse_quant_cfg
from common.system.errors import UserError
from common.system.textfiles import read_settings

EXAMPLES = Path(__file__).parents[2] / "examples/recipes"
BLOCKS = ["model.layers.0", "model.layers.1"]
MODULES = {
    **dict.fromkeys(BLOCKS, ("DecoderLayer", "Module")),
    **{name: ("Embedding" if info.kind == "embedding" else "Linear", "Module") for name, info in layers().items()},
}


def recipe(**modifiers):
    return {"one_stage": {"all_modifiers": {f"{name}Modifier": fields for name, fields in modifiers.items()}}}


def stage_settings(stage):
    settings = settings_from(stage.content, stage.where, ModelNames(layers(), MODULES))
    return replace(settings, notices=[*stage.notices, *settings.notices])


def settings_of(value, *recipe_args, stage=None):
    return stage_settings(read_recipe(value, list(recipe_args), stage)[0])


def quantized(settings, width=256):
    return assign(parse_quant_cfg(settings.flags["quant_cfg"], None), layers(width), [ATTENTION], {})


def group(targets="Linear", **arguments):
    return {"config_groups": {"first": {"targets": targets, **arguments}}}


def test_three_stages():
    path = str(EXAMPLES / "prune_distill_quantize.yaml")
    prune, train, quantize = (settings_of(path, stage=name) for name in ("prune", "finetune_stage", "quantize"))
    assert prune.flags == {"sparsity": "2:4", "prune_algorithm": "sparsegpt", "do_train": False}
    assert prune.prune_layers == train.keep_zeros_layers == [Q, DOWN, EXPERTS]
    assert train.flags == {"label_loss_weight": 0, "block_loss_weight": 0}
    assert (train.distill_modules, train.hold_epochs, prune.distill_modules) == ([], None, None)
    assert (quantize.flags["calib_algorithm"], quantize.flags["do_train"]) == ("gptq", False)
    assert [spec.group_size for spec in quantized(quantize, 576).weights.values()] == [64, 128, 64]


def test_gradual_pruning_with_variables():
    settings = settings_of(str(EXAMPLES / "gradual.yaml"), "sparsity=0.75,epochs=4")
    assert (settings.flags["sparsity"], settings.flags["prune_algorithm"]) == ("0.75", "magnitude")
    assert (settings.initial_sparsity, settings.prune_epochs, settings.prune_every_epochs) == (0.15, (0, 2), 0.2)
    assert (settings.prune_power, settings.distill_modules, settings.flags["block_loss_weight"]) == (3, BLOCKS, 2)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_saved_text_is_the_same_recipe(path):
    stages = read_recipe(str(path), [], None)
    saved = "".join(stage.text for stage in stages)
    assert "eval(" not in saved
    for stage, again in zip(stages, read_recipe(saved, [], None), strict=True):
        assert stage.content == again.content == read_recipe(stage.text, [], None)[0].content
        assert stage_settings(again).flags == stage_settings(stage).flags


def test_an_axolotl_config():
    inner = recipe(ConstantPruning={"targets": ["re:.*q_proj.weight", "re:.*gate_proj.weight"], "start": 0})
    settings = settings_of({"learning_rate": 1e-5, "llmcompressor": {"recipe": inner, "save_compressed": True}})
    assert (settings.keep_zeros_layers, settings.flags) == ([Q, EXPERTS], {})
    assert "only what is under `llmcompressor`" in settings.notices[0]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"targets": "__ALL__"}, [Q, DOWN, EXPERTS]),
        ({"targets": ["model.layers.0"], "ignore": [DOWN]}, [Q]),
        ({"targets": ["DecoderLayer"], "ignore": ["re:.*self_attn"]}, [DOWN, EXPERTS]),
        ({"targets": ["lm_head", Q]}, [Q, "lm_head"]),
    ],
)
def test_pruning_targets(fields, expected):
    assert settings_of(recipe(WandaPruning={"sparsity": 0.5, **fields})).prune_layers == expected


def test_n_counts_the_pruned_weights_and_idle_fields_get_notices():
    fields = {"sparsity": 0.5, "mask_structure": "1:4", "block_size": 64, "ignore": ["absent"], "dampening_frac": 0.1}
    settings = settings_of(recipe(SparseGPT=fields) | {"num_epochs": 2})
    assert (settings.flags["sparsity"], settings.flags["dampening"]) == ("3:4", 0.1)
    words = ["num_epochs", "prunes 25%", "'absent'", "spares the head and router", "block_size"]
    assert all(word in notice for word, notice in zip(words, settings.notices, strict=True))


def test_scales_and_epochs_of_a_training_stage():
    blocks = {"targets": "DecoderLayer", "comparison": "square_head", "orig_scale": 0.5, "distill_scale": 4, "end": 2}
    settings = settings_of(recipe(OutputDistillation=blocks, ConstantPruning={"targets": Q, "start": 1, "end": -1}))
    assert settings.flags == {"label_loss_weight": 1, "block_loss_weight": 8}
    assert (settings.distill_epochs, settings.hold_epochs) == ((0, 2), (1, math.inf))
    logits = settings_of(recipe(OutputDistillation={"targets": "lm_head", "distill_scale": 3}))
    assert logits.flags == {"label_loss_weight": 0.25, "block_loss_weight": 0}


@pytest.mark.parametrize(
    ("fields", "weight", "inputs"),
    [
        ({"scheme": "W4A16_ASYM"}, "asymmetric INT4 in groups of 128", "None"),
        ({"scheme": "w8a8"}, "INT8 per channel", "INT8 per token"),
        ({"scheme": {"FP8": ["Linear"]}}, "FP8 per tensor", "FP8 per tensor"),
        ({"config_groups": {"NVFP4": ["Linear"]}}, "NVFP4 in groups of 16", "NVFP4 in groups of 16"),
        (group(weights={"num_bits": 4, "group_size": -1}, input_activations={}), "INT4 per channel", "INT8 per tensor"),
        (group(weights={"num_bits": 4, "type": "float", "group_size": 32}), "MXFP4 in groups of 32", "None"),
        (
            group(
                weights={"type": "float", "strategy": "block", "block_structure": [128, 128]},
                input_activations={"type": "float", "strategy": "token", "dynamic": True},
            ),
            "FP8 in blocks of 128 x 128",
            "FP8 per token",
        ),
    ],
)
def test_quantization_schemes(fields, weight, inputs):
    settings = settings_of(recipe(Quantization=fields))
    result = quantized(settings)
    assert (str(result.weights[Q]), str(result.inputs.get(Q))) == (weight, inputs)
    assert (list(result.weights), settings.flags["calib_algorithm"]) == ([Q, DOWN, EXPERTS], "max")


def test_the_most_specific_group_wins_and_gptq_uses_it():
    groups = {"W8A16": [DOWN, "lm_head"], "FP8_DYNAMIC": ["re:.*mlp.*proj"], "W4A16": ["Linear"]}
    fields = {"config_groups": groups, "kv_cache_scheme": {"type": "float"}}
    settings = settings_of(recipe(SmoothQuant=None, Quantization=fields, GPTQ={}))
    result = quantized(settings)
    assert [spec.format for spec in result.weights.values()] == ["INT4", "INT8", "FP8", "INT8"]
    assert (list(result.inputs), list(result.kv)) == ([EXPERTS], [ATTENTION])
    assert (settings.flags["calib_algorithm"], settings.flags["smoothing_strength"]) == ("gptq", 0.5)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("missing.yaml", "Cannot read missing.yaml"),
        ({"one_stag": {"a_modifiers": {}}}, "'one_stag' is neither"),
        (recipe(SparseGpt={}), "'SparseGptModifier'. Did you mean SparseGPTModifier"),
        (recipe(SparseGPT={"sparsity": 0.5, "target": "Linear"}), "unknown field 'target'. Did you mean targets"),
        (recipe(SparseGPT={}), "sparsity is missing"),
        (recipe(SparseGPT={"sparsity": 50}), "sparsity 50"),
        (recipe(SparseGPT={"sparsity": 0.5, "sparsity_profile": "owl"}), "sparsity_profile 'owl'"),
        (recipe(SparseGPT={"sparsity": 0.5}, WandaPruning={"sparsity": 0.5}), "both sparsegpt and wanda"),
        (recipe(ConstantPruning={"targets": [Q, "re:.*fc1"]}), r"'re:.\*fc1' matches nothing"),
        (recipe(ConstantPruning={"targets": Q, "start": 2, "end": 1}), "end 1"),
        (recipe(MagnitudePruning={"targets": Q, "init_sparsity": 0, "final_sparsity": 0.5}), "end is missing"),
        (recipe(OutputDistillation={"targets": BLOCKS}), "square_head"),
        (recipe(GPTQ={}), "needs a `scheme`"),
        (recipe(GPTQ={"scheme": "W7A16"}), "'W7A16' is not supported"),
        (recipe(GPTQ={"scheme": "W4A16", "ignore": "re:.*"}), "leaves nothing"),
        (recipe(GPTQ=group(weights={"group_size": 64, "actorder": "group"})), "weights: actorder 'group'"),
        (recipe(GPTQ=group(input_activations={"symmetric": False})), "Activations are symmetric"),
    ],
)
def test_refusals(value, message):
    with pytest.raises(UserError, match=message):
        settings_of(value)


def test_all_stages_and_arguments_are_checked_without_a_model():
    good = recipe(ConstantPruning={"targets": Q})
    with pytest.raises(UserError, match="two_stage: nanoqat has no modifier 'Bad'"):
        read_recipe(good | {"two_stage": {"a_modifiers": {"Bad": {}}}}, [], "one")
    with pytest.raises(UserError, match="Its stages are one"):
        read_recipe(good, [], "two")
    with pytest.raises(UserError, match=r"--recipe_args sparsty.*Did you mean sparsity"):
        read_recipe(str(EXAMPLES / "gradual.yaml"), ["sparsty=0.1"], None)


def test_recipe_args():
    given = parse_recipe_args(["a=1", "b=2:4, c=[x, y],d=1e-2", '{"e": true}'])
    assert given == {"a": 1, "b": "2:4", "c": ["x", "y"], "d": 0.01, "e": True}
    with pytest.raises(UserError, match="name=value"):
        parse_recipe_args(["a"])


def test_arithmetic_is_pythons():
    rng, variables = random.Random(0), Variables({"a": 3, "b": "eval(a / 2)"}, "recipe")

    def expression(depth):
        if depth == 0:
            return rng.choice([("a", 3), ("b", 1.5), ("-2", -2), ("0.25", 0.25)])
        (left, x), (right, y) = expression(depth - 1), expression(rng.randrange(depth))
        forms = [("({} + {})", x + y), ("({} - {})", x - y), ("({} * {})", x * y), ("max({}, {})", max(x, y))]
        form, value = rng.choice(forms + ([("({} / {})", x / y), ("({} % {})", x % y)] if y else []))
        return form.format(left, right), value

    for text, value in (expression(3) for _ in range(200)):
        assert variables.resolve(f"eval({text})") == value
    assert variables.resolve(["eval(a - 1):eval(a + 1)", "eval(2 ** a)"]) == ["2:4", 8]


@pytest.mark.parametrize(
    "text",
    ["print(1)", "a.real", "9**9**9", "1 / 0", "word * 9", "loop", "nope", "[a]", "", "-" * 990 + "x", "(" * 500],
    ids=lambda text: text[:10],
)
def test_only_bounded_arithmetic_is_worked_out(text):
    with pytest.raises(UserError, match="my recipe"):
        Variables({"a": 1, "word": "x", "loop": "eval(loop + 1)"}, "my recipe").resolve(f"eval({text})")


def test_garbage_gives_only_user_errors():
    rng, accepted = random.Random(0), 0
    weights = {
        "num_bits": 4,
        "type": "int",
        "strategy": "group",
        "group_size": 64,
        "symmetric": True,
        "observer": "mse",
    }
    sound = [read_settings(path) for path in sorted(EXAMPLES.glob("*.yaml"))]
    sound += [recipe(GPTQ=group(weights=weights) | {"kv_cache_scheme": {"type": "float"}})] * 2
    for _ in range(3000):
        try:
            for stage in read_recipe(damaged(rng.choice(sound), rng), [], None):
                settings = stage_settings(stage)
                assert "quant_cfg" not in settings.flags or quantized(settings)
            accepted += 1
        except UserError:
            pass
    assert 30 < accepted < 1500

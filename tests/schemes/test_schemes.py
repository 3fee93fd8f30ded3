import copy
import json
import random
from pathlib import Path

import pytest

from common.quant.formats import Spec
from common.quant.plan import LayerInfo
from common.schemes.assignment import assign, ignored_by, matches
from common.schemes.presets import ACTIVATION_FORMATS, NEAREST, PRESETS, WEIGHT_FORMATS
from common.schemes.rules import parse_quant_cfg
from common.system.errors import UserError

Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"
EXPERTS, ROUTER = "model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.gate"
EMBEDDING, ATTENTION = "model.embed_tokens", "model.layers.0.self_attn"
GARBAGE = [None, True, False, -1, 0, 1, 4, 128, 0.5, float("nan"), 10**30, "", "*", "re:(", "INT4", "e4m3", "nn.X"]
GARBAGE += [[], [4, 3], [[]], [None], ["x"], {}, {"-1": 16}, {1: 2}, {"a": {"b": []}}, "eval(", "eval(1/0)", "2:4"]


def layers(width=256, expert_rows=512):
    layer_infos = {
        EMBEDDING: ("embedding", (100, width)),
        Q: ("linear", (200, width)),
        DOWN: ("linear", (width, 384)),
        EXPERTS: ("expert", (4, expert_rows, width)),
        ROUTER: ("router", (4, width)),
        "lm_head": ("head", (100, width)),
    }
    return {name: LayerInfo(kind, shape, f"{name}.weight") for name, (kind, shape) in layer_infos.items()}


def assigned(quant_cfg, group_size=None, ignore=(), **shapes):
    layer_infos = layers(**shapes)
    return assign(
        parse_quant_cfg(quant_cfg, group_size), layer_infos, [ATTENTION], ignored_by(ignore, layer_infos, [ATTENTION])
    )


def rules(*pairs, **rest):
    entries = [{"quantizer_name": name, "enable" if isinstance(cfg, bool) else "cfg": cfg} for name, cfg in pairs]
    return {"quant_cfg": entries, **rest}


def damaged(value, rng):
    """A copy of nested settings with one key or value, at any depth, replaced by garbage."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.07:
        return copy.deepcopy(rng.choice(GARBAGE))
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value, dict) and rng.random() < 0.1:
        value[rng.choice([None, 3, "x", "nn.Linear", "x_stage", "x_modifiers", "enable"])] = value.pop(key)
    else:
        value[key] = damaged(value[key], rng)
    return value


@pytest.mark.parametrize(
    ("name", "weight", "inputs", "algorithm"),
    [
        ("INT4_W_INT8_A", "INT4 in groups of 128", "INT8 per token", None),
        ("INT5_W", "INT5 in groups of 128", "None", None),
        ("UINT6_W_INT8_A", "asymmetric INT6 in groups of 128", "INT8 per token", None),
        ("uint3_w", "asymmetric INT3 in groups of 128", "None", None),
        ("UINT8_W", "asymmetric INT8 per channel", "None", None),
        ("FP8_W_FP8_A", "FP8 per channel", "FP8 per token", None),
        ("FP8_BLOCK_W_FP8_BLOCK_A", "FP8 in blocks of 128 x 128", "FP8 in groups of 128", None),
        ("MXFP4_W_MXFP8_A", "MXFP4 in groups of 32", "MXFP8 in groups of 32", None),
        ("INT4_WEIGHT_INT8_ACTIVATIONS", "INT4 in groups of 128", "INT8 per tensor", "max"),
        ("INT8_SMOOTHQUANT_CFG", "INT8 per channel", "INT8 per tensor", "smoothquant"),
        ("INT4_AWQ", "INT4 in groups of 128", "None", "awq"),
        ("FP8_DEFAULT_CFG", "FP8 per tensor", "FP8 per tensor", "max"),
        ("W4A16_NVFP4", "NVFP4 in groups of 16", "None", "max"),
    ],
)
def test_names(name, weight, inputs, algorithm, capsys):
    result = assigned(name)
    assert (str(result.weights[Q]), str(result.inputs.get(Q))) == (weight, inputs)
    assert result.left_alone == {EMBEDDING: "embedding", ROUTER: "MoE router", "lm_head": "output head"}
    assert (result.kv, capsys.readouterr().out, parse_quant_cfg(name, None).algorithm) == ({}, "", algorithm)


def test_every_name_we_offer_works():
    narrow = [name for name, spec in WEIGHT_FORMATS.items() if spec.width_multiple < 256]
    spelled = [f"{weight}_W_{inputs}_A_FP8_KV" for weight in narrow for inputs in ACTIVATION_FORMATS]
    for name in spelled:
        assert assigned(name).kv == {ATTENTION: Spec("FP8", "tensor")}
    for name in {*PRESETS, *NEAREST.values()} - {"FP8_KV"}:
        assert EXPERTS in assigned(name).weights


def test_presets_for_part_of_a_model():
    assert list(assigned("NVFP4_MLP_ONLY").inputs) == [DOWN, EXPERTS]
    assert list(assigned("NVFP4_EXPERTS_ONLY").weights) == [EXPERTS]
    assert (assigned("FP8_KV").weights, list(assigned("FP8_KV").kv)) == ({}, [ATTENTION])
    assert parse_quant_cfg("INT8_SMOOTHQUANT", None).smoothing_strength == 1.0


def test_groups(capsys):
    result = assigned("INT4_W", width=576)
    assert [spec.group_size for spec in result.weights.values()] == [64, 128, 64]
    assert "128 do not divide every layer's width. Using groups of 64 where it is 576." in capsys.readouterr().out
    assert assigned("INT8_W", 32).weights[Q] == Spec("INT8", "group", 32)
    assert assigned("UINT4_W", -1, width=100).weights[Q] == Spec("INT4", "channel", symmetric=False)


def test_a_default_group_is_the_largest_that_fits():
    rng = random.Random(0)
    for width in (32 * rng.randrange(1, 200) for _ in range(50)):
        expected = max(size for size in (32, 64, 128) if width % size == 0)
        assert assigned("INT3_W", width=width).weights[Q].group_size == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *[(hit, True) for hit in ("down_proj", "mlp", "model.layers.10", "*.1?.*", "*_proj", r"re:.*\.10\.")],
        *[(miss, False) for miss in ("proj", "model.layers.1", "re:mlp", "*gate", "")],
    ],
)
def test_matches(pattern, expected):
    assert matches(pattern, "model.layers.10.mlp.down_proj") is expected


def test_ignore_covers_weights_inputs_and_the_cache():
    result = assigned("FP8_W_FP8_A_FP8_KV", ignore=["model.layers.0"])
    assert (list(result.weights), list(result.inputs), result.kv) == ([EXPERTS], [EXPERTS], {})
    assert result.left_alone[Q] == "--ignore model.layers.0"


@pytest.mark.parametrize(
    ("kind", "cfg", "expected"),
    [
        ("weight", {"num_bits": 4, "block_sizes": {-1: 64, "type": "static"}}, Spec("INT4", "group", 64)),
        ("weight", {"axis": 0, "symmetric": False, "narrow_range": False}, Spec("INT8", "channel", None, False)),
        ("weight", {"num_bits": [4, 3], "block_sizes": {"-1": 128, "-2": 128}}, Spec("FP8", "block")),
        ("input", {"num_bits": 8, "axis": None}, Spec("INT8", "tensor")),
        ("input", {"num_bits": "E4M3", "type": "dynamic", "block_sizes": {-1: None}}, Spec("FP8", "token")),
        (
            "input",
            {"num_bits": [2, 1], "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": [4, 3]}},
            Spec("NVFP4", "group", 16),
        ),
    ],
)
def test_modelopt_fields(kind, cfg, expected):
    assert getattr(assigned(rules((f"*{kind}_quantizer", cfg))), f"{kind}s")[Q] == expected


def test_later_rules_win_and_only_named_extras_are_quantized():
    everywhere = ("*", {"num_bits": "e4m3"})
    assert set(assigned(rules(everywhere)).weights) == {Q, DOWN, EXPERTS}
    result = assigned(rules(everywhere, ("*down*", False), ("lm_head.weight*", True), ("*embed*", "INT8")))
    assert result.left_alone == {DOWN: "disabled by rule *down*", ROUTER: "MoE router"}
    assert (result.weights["lm_head"], result.weights[EMBEDDING]) == (Spec("FP8", "tensor"), Spec("INT8", "channel"))
    assert (list(result.inputs), result.kv) == ([Q, EXPERTS], {})


def test_the_older_form_with_stock_exclusions(tmp_path):
    older = {
        "default": {"enable": False},
        "*weight_quantizer": {"num_bits": 8, "axis": 0},
        "*vision_tower*": {"enable": False},
        "nn.BatchNorm1d": {"*": {"enable": False}},
        "nn.Embedding": {"*weight_quantizer": {"num_bits": 4, "axis": 0, "enable": True}},
    }
    path = tmp_path / "older.json"
    path.write_text(json.dumps({"quant_cfg": older, "algorithm": {"method": "smoothquant", "alpha": 0.5}}))
    scheme = parse_quant_cfg(str(path), None)
    assert (scheme.algorithm, scheme.smoothing_strength) == ("smoothquant", 0.5)
    assert [spec.format for spec in assigned(str(path)).weights.values()] == ["INT4", "INT8", "INT8", "INT8"]


def test_the_example():
    result = assigned(str(Path(__file__).parents[2] / "examples/mixed_precision.yaml"), 32)
    assert result.weights == {EXPERTS: Spec("INT4", "group", 32)}


@pytest.mark.parametrize(
    ("quant_cfg", "options", "message"),
    [
        ("INT4_W_INT8", {}, "Did you mean INT4_W_INT8_A"),
        ("NVFP4_KV_CFG", {}, "nearest is FP8_KV"),
        ("missing.yaml", {}, "Cannot read missing.yaml"),
        ("NVFP4_W", {"group_size": 32}, "--group_size 32 has no effect"),
        ("INT4_W", {"group_size": 0}, "--group_size 0"),
        ("INT4_W", {"group_size": 128, "width": 576}, "width of 576.*groups of 128"),
        ("INT4_W", {"width": 100}, "--group_size.*--ignore q_proj"),
        ("FP8_W_FP8_BLOCK_A", {"width": 576}, "width of 576"),
        ("FP8_BLOCK_W", {"expert_rows": 384}, "halves of 192 rows"),
        ("INT4_W", {"ignore": ["dwn_proj"]}, "'dwn_proj' matches no layer. Did you mean down_proj"),
        ("INT4_W", {"ignore": ["re:("]}, "--ignore .* not a valid regular expression"),
        ("NVFP4_EXPERTS_ONLY", {"ignore": ["experts"]}, "quantizes nothing"),
        (rules(("*weight_quantizer", {"num_bits": 4, "block_sizes": {-1: 128}})), {"width": 576}, "width of 576"),
        (rules(("*q_proj", "INT4")), {}, r"'\*q_proj' matches nothing"),
        (rules(("*q_proj*", "INT4")), {}, "'INT4' is no input format.*q_proj.input_quantizer"),
        (rules(("*weight_quantizer", True)), {}, "none gives it a cfg"),
        (rules(("*k_bmm_quantizer", "FP8")), {}, "only one of the keys and values"),
        (rules(("*weight_quantizer", {"num_bits": 7})), {}, "num_bits 7"),
        (rules(("*weight_quantizer", {"numbits": 4})), {}, "'numbits'.*Did you mean num_bits"),
        (rules(("*weight_quantizer", {"narrow_range": True})), {}, "narrow_range True"),
        (rules(("*input_quantizer", {"symmetric": False})), {}, "Activations are symmetric"),
        (rules(("*input_quantizer", {"type": "dynamic"})), {}, "static per tensor"),
        (rules(("*", "INT8"), algorithm="awq_clip"), {}, "'awq_clip' is not supported"),
        (rules(("*", "INT8"), algorithm={"method": "gptq", "fused": True}), {}, "'fused' is not supported"),
    ],
)
def test_refusals(quant_cfg, options, message):
    with pytest.raises(UserError, match=message):
        assigned(quant_cfg, **options)


def test_garbage_gives_a_user_error_or_a_sound_assignment():
    rng, accepted = random.Random(0), 0
    weight = {"num_bits": 4, "axis": None, "symmetric": True, "block_sizes": {"-1": 64, "type": "static"}}
    sound = rules(("*", False), ("*weight_quantizer", weight), algorithm={"method": "smoothquant", "alpha": 1})
    sound["quant_cfg"] += [{"nn.Linear": {"*input_quantizer": {"num_bits": [4, 3]}}}]
    for _ in range(3000):
        try:
            result = assigned(damaged(sound, rng))
        except UserError:
            continue
        accepted += 1
        for name, info in layers().items():
            assert (name in result.left_alone) != (name in result.weights or name in result.inputs)
            assert name not in result.weights or info.shape[-1] % (result.weights[name].group_size or 1) == 0
    assert 30 < accepted < 1500

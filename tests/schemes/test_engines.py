import shlex
from types import SimpleNamespace

import pytest

from common.quant.formats import Spec
from common.schemes import engines
from common.schemes.engines import LayerSpecs
from common.schemes.fused_layers import fused_layers

INT4, INT8, FP8 = Spec("INT4", "group", 128), Spec("INT8", "channel"), Spec("FP8", "channel")
INT8_TOKEN, INT8_STATIC, FP8_TOKEN = Spec("INT8", "token"), Spec("INT8", "tensor"), Spec("FP8", "token")
NVFP4, MXFP4 = Spec("NVFP4", "group", 16), Spec("MXFP4", "group", 32)
BLOCKS, FP8_GROUPS = Spec("FP8", "block"), Spec("FP8", "group", 128)


def block(weight, inputs=None, hidden=4096, inner=14336, kv=1024):
    shapes = {"q_proj": (hidden, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden), "o_proj": (hidden, hidden)}
    shapes |= {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    return {f"layers.0.{name}": LayerSpecs(shape, weight, inputs, "linear") for name, shape in shapes.items()}


def experts(weight, inputs=None):
    names = [f"layers.0.experts.{index}.{name}" for index in range(2) for name in ("w1", "w2", "w3")]
    return dict.fromkeys(names, LayerSpecs((256, 256), weight, inputs, "expert"))


@pytest.mark.parametrize(
    ("weight", "inputs", "dense", "in_experts"),
    [
        (None, None, True, True),
        (INT4, None, True, True),
        (Spec("INT3", "group", 128, symmetric=False), None, True, True),
        (INT4, INT8_TOKEN, True, False),
        (Spec("INT4", "group", 64), FP8_TOKEN, False, False),
        (INT4, INT8_STATIC, False, False),
        (Spec("INT4", "tensor"), None, False, False),
        (INT8, None, True, True),
        (Spec("INT3", "channel"), None, True, False),
        (Spec("INT8", "group", 128, symmetric=False), None, True, False),
        (INT8, INT8_TOKEN, True, True),
        (INT8, INT8_STATIC, True, False),
        (FP8, FP8_TOKEN, True, True),
        (FP8, None, True, False),
        (FP8, INT8_TOKEN, False, False),
        (BLOCKS, FP8_GROUPS, True, True),
        (NVFP4, NVFP4, True, True),
        (NVFP4, FP8_TOKEN, False, False),
        (MXFP4, MXFP4, True, True),
        (None, INT8_TOKEN, False, False),
    ],
)
def test_only_schemes_without_a_kernel_are_warned_about(weight, inputs, dense, in_experts):
    for layers, served in ((block(weight, inputs), dense), (experts(weight, inputs), in_experts)):
        warnings = engines.warnings_for(layers)
        assert len(warnings) == (0 if served else 1)
        assert served or ("no GPU kernel" in warnings[0] and f"and {len(layers) - 1} more" in warnings[0])


def test_fused_layers_must_be_alike():
    layers = block(INT4) | experts(INT4)
    layers["layers.0.down_proj"] = layers["layers.0.down_proj"]._replace(weight=INT8)
    assert engines.warnings_for(layers) == []
    for name, fused in (("v_proj", "qkv_proj"), ("up_proj", "gate_up_proj"), ("experts.1.w2", "experts")):
        changed = layers | {f"layers.0.{name}": layers[f"layers.0.{name}"]._replace(weight=None)}
        [warning] = engines.warnings_for(changed)
        assert f"(layers.0.{fused})" in warning


@pytest.mark.parametrize(
    "groups",
    [
        ["q_proj k_proj v_proj", "gate_proj up_proj", "o_proj", "down_proj"],
        ["in_proj_qkv in_proj_z", "in_proj_b in_proj_a", "out_proj"],
        ["q_a_proj kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj"],
        ["w1 w3", "w2"],
        ["q_proj k_proj v_proj g_proj", "a_proj"],
        ["q_proj k_proj", "o_proj"],
        ["gate_proj", "k_proj"],
    ],
)
def test_each_familys_fused_layers_are_found(groups):
    groups = [[f"layers.{block}.{name}" for name in group.split()] for group in groups for block in (0, 1)]
    found = fused_layers(name for group in groups for name in group)
    assert sorted(found.values()) == sorted(group for group in groups if len(group) > 1)


def test_kernels_that_round_otherwise_are_named():
    assert "but on Hopper" in engines.warnings_for(block(INT4, FP8_TOKEN))[0]
    assert "rounds activations to MXFP4 too" in engines.warnings_for(block(MXFP4))[0]
    assert "in groups of 128, not as FP8 per token" in engines.warnings_for(block(BLOCKS, FP8_TOKEN))[0]
    assert "no multiple of 128 (layers.0.k_proj)" in engines.warnings_for(block(BLOCKS, kv=192))[0]


@pytest.mark.parametrize(
    ("layers", "heads", "kv_heads", "sizes"),
    [
        (block(INT4), 32, 8, [1, 2, 4, 8, 16]),
        (block(INT4, inner=11008), 32, 32, [1, 2]),  # Llama 2 7B: 86 groups
        (block(INT8, inner=11008), 32, 32, [1, 2, 4, 8, 16]),
        (block(BLOCKS, inner=512), 32, 8, [1, 2, 4]),
        (block(Spec("INT4", "group", 64), hidden=576, inner=1536), 9, 3, [1, 3]),
    ],
)
def test_tensor_parallel_sizes_keep_heads_and_groups_whole(layers, heads, kv_heads, sizes):
    config = SimpleNamespace(num_attention_heads=heads, num_key_value_heads=kv_heads)
    assert engines.tensor_parallel_sizes(layers, config) == sizes


def test_the_serve_command_has_the_flags_that_the_scheme_needs():
    assert engines.vllm_command("out", block(INT8, INT8_TOKEN)) == "vllm serve out"
    assert engines.vllm_command("out", block(INT4, INT8_TOKEN)) == "vllm serve out --linear-backend humming"
    assert engines.vllm_command("out", experts(INT8)) == "vllm serve out --moe-backend marlin"
    assert engines.vllm_command("out", experts(INT4) | block(INT8)) == "vllm serve out"
    words = shlex.split(engines.vllm_command("it's $mine", block(INT4), adapter_rank=24))
    assert words[2:6] == ["it's $mine", "--enable-lora", "--max-lora-rank", "32"]
    assert words[-1] == "trained=it's $mine/adapter_model"

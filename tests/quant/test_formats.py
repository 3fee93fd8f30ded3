"""Our codes against independent implementations, on seeded values that include every awkward case."""

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import pack_fp4_to_uint8, pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import quantize

from common.exports.compressed import arguments
from common.quant.formats import FORMATS, Spec, global_scale_for, round_scale, round_to_grid
from common.quant.packing import from_fields, pack, to_fields, unpack
from common.quant.quantizers import (
    dequantize,
    fake_quantize_activations,
    fake_quantize_weight,
    learned_scale,
    weight_codes,
)

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
WEIGHT_SPECS = [
    *(Spec(f"INT{bits}", "group", 32, symmetric) for bits in (2, 3, 4, 5, 6, 8) for symmetric in (True, False)),
    *(Spec(name, per) for name in ("INT8", "FP8") for per in ("tensor", "channel")),
    Spec("FP8", "block"),
    Spec("NVFP4", "group", 16),
    Spec("MXFP4", "group", 32),
    Spec("MXFP8", "group", 32),
]
SHAPE = (160, 384)  # the last row of 128 x 128 blocks is ragged


def grid_of(name):
    grid = FORMATS[name]
    if grid.mantissa_bits is None:
        return torch.arange(grid.lowest, grid.highest + 1.0)
    magnitudes = E2M1 if grid.bits == 4 else E4M3
    return torch.cat([-magnitudes[1:].flip(0), magnitudes])


def awkward_values(name):
    """Every code, every tie between two codes, the floats next to each tie, zeros, and values beyond the ends."""
    codes = grid_of(name)
    ties = (codes[1:] + codes[:-1]) / 2
    beyond = torch.tensor([-0.0, 1e-30, -1e-30, 1.01 * codes[-1], 1e6, 1.01 * codes[0], -1e6])
    return torch.cat([codes, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), beyond])


def nearest_e2m1(x):
    """By distance to each code. Of two equally near, the one with an even index has an even mantissa."""
    distance = (x.abs().clamp(max=6).double()[..., None] - E2M1).abs()
    nearest = distance == distance.amin(-1, keepdim=True)
    return E2M1[(nearest * torch.tensor([2, 1] * 4)).argmax(-1)] * x.sign()


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def per_weight(scale, spec):
    rows, columns = (128, 128) if spec.per == "block" else (1, spec.group_size or 1)
    return scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: SHAPE[0], : SHAPE[1]]


@pytest.mark.parametrize("name", [name for name, grid in FORMATS.items() if not grid.in_gguf])
def test_rounding_agrees_with_torch_and_a_search_of_the_grid(name):
    torch.manual_seed(0)
    grid = FORMATS[name]
    x = torch.cat([awkward_values(name), torch.randn(5000) * 2.0 ** torch.randint(-12, 10, (5000,))])
    if grid.mantissa_bits is None:
        expected = torch.fake_quantize_per_tensor_affine(x, 1.0, 0, int(grid.lowest), int(grid.highest))
    else:
        expected = e4m3(x) if grid.bits == 8 else nearest_e2m1(x)
    assert torch.equal(round_to_grid(x, grid), expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spec", WEIGHT_SPECS, ids=str)
def test_weight_codes_agree_with_compressed_tensors(spec, seed):
    torch.manual_seed(seed)
    shape = spec.scale_shape(SHAPE)
    # From below float16's subnormals upwards. Half are powers of two, under which a tie stays a tie.
    wanted = 2.0 ** torch.randint(-26, 3, shape) * torch.where(torch.rand(shape) < 0.5, 1, 1 + torch.rand(shape))
    global_scale = global_scale_for(wanted.max().reshape(1, 1) * 6, spec) if spec.format == "NVFP4" else None
    scale = round_scale(wanted, spec, torch.bfloat16, global_scale)
    zero_point = None if spec.symmetric else torch.randint(int(spec.grid.lowest), int(spec.grid.highest), shape).float()
    values = awkward_values(spec.format)
    weight = values[torch.randint(len(values), SHAPE)] * per_weight(scale, spec)
    weight[3] = 0

    codes = weight_codes(weight, spec, scale, zero_point).reshape(SHAPE)

    theirs = QuantizationArgs(**arguments(spec))
    two_levels = {} if global_scale is None else {"global_scale": 1 / global_scale.reshape(1)}
    stored = scale if global_scale is None else (scale / global_scale).to(torch.float8_e4m3fn).float()
    if zero_point is None:
        expected = quantize(weight, stored, None, theirs, **two_levels).float()
        assert torch.equal(codes, expected)
    else:
        # The library adds the zero point before it rounds, which moves the ties; all else must agree.
        expected = quantize(weight, stored, zero_point, theirs) - per_weight(zero_point, spec)
        near_tie = ((weight / per_weight(scale, spec)) % 1 - 0.5).abs() < 1e-4
        assert torch.equal(codes[~near_tie], expected[~near_tie])
        assert (codes - expected).abs().max() <= 1
    assert not codes[3].any()
    assert codes.max() >= spec.grid.highest


@pytest.mark.parametrize("spec", WEIGHT_SPECS, ids=str)
def test_scales_are_positive_and_exact_in_what_stores_them(spec):
    torch.manual_seed(0)
    wanted = torch.cat([torch.zeros(1), torch.rand(3000) * 2.0 ** torch.randint(-40, 20, (3000,))])
    global_scale = global_scale_for(wanted.max() * 6, spec) if spec.format == "NVFP4" else None
    scale = round_scale(wanted, spec, torch.bfloat16, global_scale)
    assert (scale > 0).all()
    assert torch.equal(scale.bfloat16().float(), scale)
    if spec.is_integer:
        assert torch.equal(scale.half().float(), scale)
    elif global_scale is not None:
        assert torch.equal(e4m3(scale / global_scale) * global_scale, scale)
        assert 1 / (1 / global_scale) == global_scale
    elif spec.grid.scale_type == "e8m0":
        assert torch.equal(scale.to(torch.float8_e8m0fnu).float(), scale)


@pytest.mark.parametrize(("name", "block_type"), [("INT4", "Q4_0"), ("INT8", "Q8_0"), ("MXFP4", "MXFP4")])
def test_weight_codes_agree_with_gguf_on_its_own_scales(name, block_type):
    torch.manual_seed(0)
    weight = torch.randn(64, 32) * 2.0 ** torch.randint(-8, 2, (64, 1))
    weight[:, 0] = -(2.0 ** torch.ceil(weight.abs().amax(1).log2()))  # gguf's scales are then positive and exact
    weight[:, 0] *= 127 / 64 if name == "INT8" else 1
    weight[:, 1] = 0
    scale = -weight[:, :1] / {"INT4": 8, "INT8": 127, "MXFP4": 4}[name]
    block_type = gguf.GGMLQuantizationType[block_type]
    expected = gguf.dequantize(gguf.quantize(weight.numpy(), block_type), block_type)
    codes = weight_codes(weight, Spec(name, "group", 32), scale, None).reshape(weight.shape)
    assert np.array_equal((codes * scale).numpy(), expected)


@pytest.mark.parametrize("columns", [32, 40, 96])
@pytest.mark.parametrize("name", [name for name, grid in FORMATS.items() if not grid.in_gguf])
def test_packing_agrees_with_compressed_tensors_and_comes_back(name, columns):
    torch.manual_seed(0)
    spec, grid = Spec(name, "channel"), grid_of(name)
    codes = grid[torch.randint(len(grid), (50, columns))]
    words = pack(to_fields(codes, spec), spec.grid.bits)
    if spec.is_integer:
        assert torch.equal(words, pack_to_int32(codes.to(torch.int8), spec.grid.bits))
    else:
        theirs = pack_fp4_to_uint8(codes.clone()) if spec.grid.bits == 4 else codes.to(torch.float8_e4m3fn)
        assert torch.equal(words.view(torch.uint8), theirs.view(torch.uint8))
    assert torch.equal(from_fields(unpack(words, spec.grid.bits, columns), spec), codes)


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_width_packs_as_one_stream_of_bits_and_comes_back(bits):
    rng = np.random.RandomState(bits)
    for columns in [1, 31, 32, 33, *rng.randint(1, 300, 20)]:
        fields = rng.randint(2**bits, size=(*rng.randint(1, 4, rng.randint(1, 3)), columns)).astype(np.uint8)
        stream = np.unpackbits(fields[..., None], axis=-1, count=bits, bitorder="little").reshape(
            *fields.shape[:-1], -1
        )
        stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
        words = pack(torch.from_numpy(fields), bits)
        assert np.array_equal(words.numpy(), np.packbits(stream, axis=-1, bitorder="little").view("<i4"))
        assert np.array_equal(unpack(words, bits, columns).numpy(), fields)


def as_vllm_rounds(x, spec, given):
    """The formulas of vLLM's reference kernels, in float32, with a true division by the scale."""
    groups = x.float().reshape(len(x), -1, spec.group_size or x.shape[1])
    largest = groups.abs().amax(-1, keepdim=True)
    rounded, highest = {
        "INT8": (lambda v: v.round().clamp(-128, 127), 127),
        "FP8": (e4m3, 448),
        "MXFP8": (e4m3, 448),
        "MXFP4": (nearest_e2m1, 6),
        "NVFP4": (nearest_e2m1, 6),
    }[spec.format]
    scale = given if spec.per == "tensor" else largest / highest
    if spec.format == "NVFP4":
        scale = e4m3(scale / given) * given
    elif spec.format.startswith("MX"):
        scale = (2.0 ** scale.double().log2().ceil()).float()
    return (rounded(torch.where(scale > 0, groups / scale, 0)) * scale).reshape(x.shape).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "spec",
    [
        *(Spec(name, per) for name in ("INT8", "FP8") for per in ("token", "tensor")),
        Spec("FP8", "group", 128),
        *WEIGHT_SPECS[-3:],
    ],
    ids=str,
)
def test_inputs_follow_the_formula_of_vllm(spec, dtype):
    torch.manual_seed(0)
    x = torch.randn(64, 256) * 2.0 ** torch.randint(-14, 8, (64, 1))
    values = awkward_values(spec.format).clamp(-spec.grid.highest, spec.grid.highest)
    x[:16] = values[torch.randint(len(values), (16, 256))]
    x[:16, ::16] = spec.grid.highest  # a scale of 1, so the ties are met
    x[16], x[17, :128] = 0, 0
    x = x.to(dtype)
    # Small enough that the largest rows saturate; NVFP4's smallest rows get subnormal scales, or none.
    given = torch.tensor([2.0**-4 if spec.format == "NVFP4" else 0.5])
    needs_scale = spec.per == "tensor" or spec.format == "NVFP4"

    result = fake_quantize_activations(x, spec, given if needs_scale else None)

    assert result.dtype == dtype
    assert torch.equal(result, as_vllm_rounds(x, spec, given))
    assert not result[16].any()


def test_gradients_pass_straight_through_and_frozen_codes_give_the_true_one():
    spec, scale = Spec("INT4", "channel"), torch.tensor([[0.5], [0.25]])
    weight, log_scale = (
        torch.tensor([[0.6, -1.1, 9.0], [0.0, 0.0, 0.0]], requires_grad=True),
        torch.zeros(2, 1, requires_grad=True),
    )
    fake_quantize_weight(weight, spec, learned_scale(scale, log_scale, spec)).sum().backward()
    assert weight.grad.tolist() == [[1, 1, 0], [1, 1, 1]]
    assert log_scale.grad.flatten().tolist() == pytest.approx([0.5 * ((1 - 1.2) + (-2 + 2.2) + 7), 0])
    log_scale.grad = None
    dequantize(torch.tensor([[1.0, -2, 7], [3, 0, 0]]), spec, learned_scale(scale, log_scale, spec)).sum().backward()
    assert log_scale.grad.flatten().tolist() == [3.0, 0.75]


def test_an_uneven_grid_rounds_to_its_nearest_level_compiled_or_not():
    grid, x = FORMATS["IQ4_NL"], torch.arange(-140, 140, 0.25)
    levels = torch.tensor(grid.levels).float()
    nearest = levels[(x[:, None] - levels).abs().argmin(-1)]
    assert torch.equal(round_to_grid(x, grid), nearest)
    assert torch.equal(torch.compile(round_to_grid, backend="eager", fullgraph=True)(x, grid), nearest)

"""--target_size, through the scripts."""

import json
import re

import numpy as np
import pytest
import torch
import yaml
from running import metrics
from safetensors.torch import load_file, save_file
from stages import assert_refused, export, stage, tensors
from tiny import make_model
from transformers import AutoModelForCausalLM

from common.calibration.sensitivity import layer_sensitivities
from common.data.batches import one_step_of
from common.model.losses import forward_kl
from common.model.sharding import LoadOptions, load_sharded
from common.quant.formats import Spec
from common.quant.plan import Plan
from common.quant.quantizers import fake_quantize_weight
from common.quant.scale_search import find_scales
from common.storage.hub import Access, empty_model
from common.storage.model_folder import open_model
from common.system.errors import UserError
from common.system.ranks import joined
from common.system.sizes import parse_size


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """What its second and fourth blocks compute hardly reaches the stream."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 4}
    folder = make_model(tmp_path_factory.mktemp("sized"), initializer_range=0.04, **sizes)
    weights = load_file(folder / "model.safetensors")
    for name in (name for name in weights if re.search(r"\.[13]\..*(o|down)_proj", name)):
        weights[name] *= 0.02
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def weights_of(out):
    return json.loads((out / "quantization/plan.json").read_text())["weights"]


@pytest.mark.parametrize(
    ("scheme", "size", "ranks"), [("Q4_K_M", "900KB", 1), ("INT4_W", "1MB", 2), ("FP8_W_FP8_A", "1.5MB", 1)]
)
def test_it_lands_under_the_size_and_spends_bits_where_they_matter(scheme, size, ranks, model, text, scored, tmp_path):
    out, flags = tmp_path / "out", ("--eval_dataset", scored, "--own_text_share", 0)
    stage("calibrate", model, text, out, "--quant_cfg", scheme, "--target_size", size, *flags, ranks=ranks)
    files = [path for path in export(out, tmp_path / "export").iterdir() if path.suffix in (".gguf", ".safetensors")]
    assert 0.97 * parse_size(size) < sum(path.stat().st_size for path in files) <= parse_size(size)

    def bits(block):
        formats = [
            weights_of(out).get(f"model.layers.{block}.{name}") for name in ("self_attn.v_proj", "mlp.down_proj")
        ]
        return sum(int(re.search(r"\d", each["format"])[0]) if each else 16 for each in formats)

    assert min(bits(0), bits(2)) > max(bits(1), bits(3))
    if scheme != "Q4_K_M":  # engines fuse these
        assert len({str(weights_of(out).get(f"model.layers.0.self_attn.{part}_proj")) for part in "qkv"}) == 1

    assert yaml.safe_load((out / "formats.yaml").read_text())["quant_cfg"]
    stage("calibrate", model, text, tmp_path / "again", "--quant_cfg", out / "formats.yaml", *flags)
    assert weights_of(tmp_path / "again") == weights_of(out)
    assert metrics(tmp_path / "again")["final"]["kl"] == pytest.approx(metrics(out)["final"]["kl"], rel=0.2)


def test_the_choice_keeps_how_a_rule_file_calibrates_and_is_not_lost_as_an_input(model, text, tmp_path):
    rules = {"*proj.weight_quantizer": {"num_bits": 4, "block_sizes": {"-1": 128}}}
    rules["*[kv]_bmm_quantizer"] = {"num_bits": "e4m3", "use_constant_amax": True}
    file, out = tmp_path / "rules.json", tmp_path / "out"
    file.write_text(json.dumps({"quant_cfg": rules, "algorithm": {"method": "smoothquant", "alpha": 0.3}}))
    stage("calibrate", model, text, out, "--quant_cfg", file, "--target_size", "1.3MB", "--do_eval", "false")
    assert json.loads((out / "run.json").read_text())["smoothing_strength"] == 0.3
    assert {float(s) for name, pair in tensors(out).items() if name.endswith("kv_scales") for s in pair} == {1.0}

    chosen = (out / "formats.yaml").read_text()
    again = ("--quant_cfg", out / "formats.yaml", "--overwrite_output_dir")
    assert_refused(stage("calibrate", model, text, out, *again, ok=False), "--quant_cfg", "Copy it elsewhere")
    assert (out / "formats.yaml").read_text() == chosen and (out / "nanoqat.json").exists()


def test_a_resume_keeps_the_choice(model, text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--target_size", "1MB", "--max_steps", 2, "--save_steps", 1, "--do_eval", "false")
    stage("qat", model, text, tmp_path, *flags)
    before = weights_of(tmp_path)
    (tmp_path / "nanoqat.json").unlink()
    assert "measuring sensitivity" not in stage("qat", model, text, tmp_path, *flags).stderr
    assert weights_of(tmp_path) == before


def test_an_impossible_size_is_refused_with_the_range(model, text, tmp_path):
    result = stage(
        "calibrate", model, text, tmp_path / "out", "--quant_cfg", "INT4_W", "--target_size", "1KB", ok=False
    )
    assert_refused(result, "--target_size 1KB")
    for end in re.search(r"from (\S+) to (\S+B)", result.stderr).groups():
        said = stage(
            "calibrate", model, text, tmp_path / "out", "--quant_cfg", "INT4_W", "--target_size", end, "--dry_run"
        )
        assert parse_size(re.search(r"will take (\S+B)", said.stdout)[1]) <= parse_size(end)


@pytest.mark.parametrize(
    ("text", "size"), [("4.5GB", 45 * 10**8), ("90 mb", 9 * 10**7), ("1GiB", 2**30), (".5MB", 500000)]
)
def test_sizes_are_read(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["4.5", "GB", "-1MB", "4,5GB", "4 bits"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UserError, match="unit"):
        parse_size(text)


def test_the_size_includes_a_qlora_adapter(llama, text, tmp_path):
    flags = ("--quant_cfg", "INT4_W", "--target_size", "130KB", "--lora", "--compress", "--max_steps", 1)
    stage("qat", llama, text, tmp_path / "out", *flags, "--do_eval", "false")
    files = list(export(tmp_path / "out", tmp_path / "export").rglob("*.safetensors"))
    assert len(files) == 2 and 120_000 < sum(path.stat().st_size for path in files) <= 130_000


def test_a_layers_sensitivity_is_half_its_error_times_the_gradient(model):
    source, spec = open_model(str(model), Access(bf16=False)), Spec("INT3", "channel")
    plan = Plan(weights=dict.fromkeys(source.projections, spec))
    scales = {f"{name}.scale": find_scales(source.read(f"{name}.weight"), spec, None).scale for name in plan.weights}
    samples = list(np.random.RandomState(0).randint(300, size=(3, 20)))
    with joined():
        options = LoadOptions(streams_blocks=True)
        streamed = load_sharded(
            empty_model(source.config, source.access),
            plan,
            lambda name: scales[name] if name in scales else source.read(name),
            options,
        )
        found = layer_sensitivities(streamed, source.load_frozen(options), source.read, one_step_of(samples, 40))

    student, teacher = (AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) for _ in range(2))
    for name in plan.weights:
        weight = student.get_submodule(name).weight.data
        weight.copy_(fake_quantize_weight(weight, spec, scales[f"{name}.scale"]))
    ids = torch.tensor(np.stack(samples))
    forward_kl(student(ids).logits, teacher(ids).logits.detach()).mean().backward()
    weights = {name: (student.get_submodule(name).weight, teacher.get_submodule(name).weight) for name in plan.weights}
    expected = {name: float((one.grad * (one - other).detach()).sum()) / 2 for name, (one, other) in weights.items()}
    for name in sorted(expected, key=expected.get)[-6:]:  # the smallest are raised to a floor
        assert found[name] == pytest.approx(expected[name], rel=1e-3)

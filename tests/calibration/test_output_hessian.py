"""Rows that make up for each other's errors."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from common.calibration.block_runner import BlockRunner
from common.calibration.distributing import compress_across_ranks
from common.calibration.observers import observe
from common.calibration.options import Calibration
from common.calibration.output_hessian import measure_output_hessians
from common.model.architecture import describe_layers
from common.model.prepare import prepare_model
from common.quant.formats import Spec
from common.quant.plan import Plan
from common.system.device import device
from common.system.ranks import joined

KEYS, DOWN = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"


def runner_of(folder, spec, blocks):
    """Its queries, and its head's rows, lie mostly in a few directions."""
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, num_hidden_layers=blocks), dtype=torch.float32)
    torch.manual_seed(0)
    stored = model.state_dict()
    for weight in (stored[KEYS.replace("k_", "q_") + ".weight"], stored["lm_head.weight"]):
        few = torch.randn(len(weight), 3) @ torch.randn(3, weight.shape[1])
        weight.mul_(0.2).add_(few * 3 * weight.std())
    layers = prepare_model(model, Plan(weights={name: spec for name in (KEYS, DOWN) if name in describe_layers(model)}))
    stored = {name: stored.get(name, torch.ones(t.shape)) for name, t in model.state_dict().items()}
    model.load_state_dict(stored, assign=True)
    for layer in layers.values():
        layer.fake_quant_enabled = False
    ids = torch.randint(3, 300, (2, 32, 64))
    return BlockRunner(model.to(device()).requires_grad_(False), list(ids)), layers


@pytest.fixture(autouse=True)
def ranks():
    with joined(), torch.no_grad():
        yield


@pytest.mark.parametrize("spec", [Spec("INT4", "group", 32), Spec("INT3", "channel", symmetric=False)], ids=str)
def test_the_logits_lose_less_with_an_output_hessian(spec, tmp_path):
    errors = []
    for uses_it in (False, True):
        runner, layers = runner_of(tmp_path / str(uses_it), spec, blocks=1)
        ids, group = torch.randint(3, 300, (8, 64), device=device()), {DOWN: layers[DOWN]}
        before = runner.model(ids).logits
        hessians = measure_output_hessians(runner, group) if uses_it else {}
        compress_across_ranks([group], observe(runner, [group], True, [])[0], Calibration("reconstruct"), 0, hessians)
        layers[DOWN].fake_quant_enabled = True
        errors.append((runner.model(ids).logits - before).square().sum())
    assert errors[1] < 0.6 * errors[0]


def test_noise_is_not_taken_for_correlation(tmp_path):
    """Before the last block, a random gradient reaches the layer that ends a block as it is."""
    runner, layers = runner_of(tmp_path, Spec("INT4", "group", 32), blocks=2)
    assert list(measure_output_hessians(runner, {name: layers[name] for name in (KEYS, DOWN)})) == [KEYS]


def test_a_block_without_a_backward_pass_is_reported_and_gets_no_output_hessian(tmp_path, capsys):
    runner, layers = runner_of(tmp_path, Spec("INT4", "group", 32), blocks=2)
    runner.blocks[0].mlp.register_forward_hook(lambda _, __, output: output.tanh().mul_(2))
    assert not measure_output_hessians(runner, {KEYS: layers[KEYS]})
    assert "has no backward pass" in capsys.readouterr().err

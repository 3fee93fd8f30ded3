"""Rows that make up for each other's errors."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from common.calibration.coupling import measure_couplings
from common.calibration.layers import Calibration, compress_groups
from common.calibration.sweep import Sweep, observe
from common.model.architecture import find_sites
from common.model.installing import install
from common.quant.formats import Spec
from common.quant.plan import Plan
from common.system.device import device
from common.system.ranks import joined

KEYS, DOWN = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"


def sweep_of(folder, spec, blocks):
    """Its queries, and its head's rows, lie mostly in a few directions."""
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, num_hidden_layers=blocks), dtype=torch.float32)
    torch.manual_seed(0)
    stored = model.state_dict()
    for weight in (stored[KEYS.replace("k_", "q_") + ".weight"], stored["lm_head.weight"]):
        few = torch.randn(len(weight), 3) @ torch.randn(3, weight.shape[1])
        weight.mul_(0.2).add_(few * 3 * weight.std())
    layers = install(model, Plan(weights={name: spec for name in (KEYS, DOWN) if name in find_sites(model)}))
    stored = {name: stored.get(name, torch.ones(t.shape)) for name, t in model.state_dict().items()}
    model.load_state_dict(stored, assign=True)
    for layer in layers.values():
        layer.quantizing = False
    ids = torch.randint(3, 300, (2, 32, 64))
    return Sweep(model.to(device()).requires_grad_(False), list(ids)), layers


@pytest.fixture(autouse=True)
def ranks():
    with joined(), torch.no_grad():
        yield


@pytest.mark.parametrize("spec", [Spec("INT4", "group", 32), Spec("INT3", "channel", symmetric=False)], ids=str)
def test_the_logits_lose_less_when_rows_take_turns(spec, tmp_path):
    errors = []
    for takes_turns in (False, True):
        sweep, layers = sweep_of(tmp_path / str(takes_turns), spec, blocks=1)
        ids, group = torch.randint(3, 300, (8, 64), device=device()), {DOWN: layers[DOWN]}
        before = sweep.model(ids).logits
        couplings = measure_couplings(sweep, group) if takes_turns else {}
        compress_groups([group], observe(sweep, [group], True, [])[0], Calibration("reconstruct"), 0, couplings)
        layers[DOWN].quantizing = True
        errors.append((sweep.model(ids).logits - before).square().sum())
    assert errors[1] < 0.6 * errors[0]


def test_noise_is_not_taken_for_coupling(tmp_path):
    """Before the last block, a random gradient reaches the layer that ends a block as it is."""
    sweep, layers = sweep_of(tmp_path, Spec("INT4", "group", 32), blocks=2)
    assert list(measure_couplings(sweep, {name: layers[name] for name in (KEYS, DOWN)})) == [KEYS]


def test_a_block_without_a_backward_pass_is_reported_and_not_coupled(tmp_path, capsys):
    sweep, layers = sweep_of(tmp_path, Spec("INT4", "group", 32), blocks=2)
    sweep.blocks[0].mlp.register_forward_hook(lambda _, __, output: output.tanh().mul_(2))
    assert not measure_couplings(sweep, {KEYS: layers[KEYS]})
    assert "has no backward pass" in capsys.readouterr().err

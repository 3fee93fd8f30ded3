"""What `reconstruct` does before it rounds: it rescales columns, and doubts a Hessian of few tokens."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from common.calibration.block_runner import BlockRunner
from common.calibration.distributing import compress_across_ranks
from common.calibration.observers import observe
from common.calibration.options import Calibration
from common.calibration.smoothing import balanced_factors, find_producer, smooth
from common.model.prepare import prepare_model
from common.quant.formats import Spec
from common.quant.plan import Plan
from common.system.device import device
from common.system.ranks import joined

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


def runner_of(folder, tokens, change=lambda stored: None):
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, num_hidden_layers=1), dtype=torch.float32)
    torch.manual_seed(0)
    change(stored := model.state_dict())
    layers = prepare_model(model, Plan(weights={DOWN: Spec("INT4", "group", 32)}))
    model.load_state_dict({n: stored.get(n, torch.ones(t.shape)) for n, t in model.state_dict().items()}, assign=True)
    layers[DOWN].fake_quant_enabled = False
    return BlockRunner(model.to(device()).requires_grad_(False), [torch.randint(3, 300, (tokens // 32, 32))]), layers[
        DOWN
    ]


def error_on_other_text(runner, layer, how, factors=None):
    ids, groups = torch.randint(3, 300, (16, 32), device=device()), [{DOWN: layer}]
    before = runner.model(ids).logits
    if factors:
        assert not smooth(runner, groups, observe(runner, groups, False, [])[0], factors)
    compress_across_ranks(groups, observe(runner, groups, True, [])[0], how, 0, {})
    layer.fake_quant_enabled = True
    return (runner.model(ids).logits - before).square().sum()


@pytest.fixture(autouse=True)
def ranks():
    with joined(), torch.no_grad():
        yield


def test_uneven_columns_cost_less_once_balanced(tmp_path):
    def make_uneven(stored):
        """Too mildly for outliers, and with the same function."""
        sizes = 3 ** torch.rand(len(stored[f"{UP}.weight"]))
        stored[f"{UP}.weight"] *= sizes[:, None]
        stored[f"{DOWN}.weight"] /= sizes

    plain, balanced = (
        error_on_other_text(*runner_of(tmp_path / str(index), 2048, make_uneven), Calibration("reconstruct"), factors)
        for index, factors in enumerate((None, balanced_factors))
    )
    assert balanced < 0.8 * plain


def test_an_input_that_the_text_leaves_quiet_keeps_its_weights(tmp_path):
    runner, layer = runner_of(
        tmp_path, 256, lambda stored: stored[f"{UP}.weight"][:2].mul_(torch.tensor([[0], [1e-6]]))
    )
    factors = balanced_factors([layer], observe(runner, [{DOWN: layer}], False, [])[0][0])
    assert factors[:2].tolist() == [1, 0.5]


def test_few_tokens_are_trusted_less(tmp_path):
    """With fewer tokens than inputs and no --dampening, a solver that believed them would lose to plain rounding."""
    how = Calibration("reconstruct", dampening=0), Calibration("mse")
    solved, rounded = (error_on_other_text(*runner_of(tmp_path / each.algorithm, 64), each) for each in how)
    assert solved < rounded


def test_nothing_is_folded_for_a_layer_that_the_probe_does_not_reach(tmp_path):
    runner, layer = runner_of(tmp_path, 64)
    assert find_producer(runner, [layer]).name == "mlp.up_proj"
    mlp = runner.blocks[0].mlp
    mlp.forward = lambda x: 1e-3 * mlp.up_proj(x)[..., : x.shape[-1]]  # as an expert with a small part in the output
    assert find_producer(runner, [layer]) is None

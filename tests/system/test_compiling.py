"""Compiled code computes what eager code does, and a compiler that fails costs only speed."""

import pytest
import torch
from running import log, metrics, run
from stages import arguments, copy_of, stage
from torch._dynamo.utils import counters

from common.model.projection import TRAINING_ONLY, Projection
from common.quant.formats import Spec
from common.quant.plan import Adapter, LayerInfo, Plan
from common.system.compiling import agree_on_compiling, compiled_blocks, set_compiling
from common.system.device import device

SHAPE = (48, 64)
INT4, ADAPTER = {"a": Spec("INT4", "group", 32)}, Adapter(4, 8.0, ["a"])
PLANS = {
    "masked": Plan(masks=["a"]),
    "masked, adapted and quantized": Plan(weights=INT4, masks=["a"], adapter=ADAPTER),
    "packed": Plan(weights={"a": Spec("INT3", "group", 32, symmetric=False)}, packed=True, adapter=ADAPTER),
    "quantized inputs": Plan(weights=INT4, inputs={"a": Spec("INT8", "token")}),
}


@pytest.fixture
def compiling():
    torch.compiler.reset()
    counters.clear()
    yield set_compiling
    set_compiling(False)


def random_layer(plan):
    torch.manual_seed(0)
    layer = Projection("a", LayerInfo("linear", SHAPE, "a.weight"), plan, torch.bfloat16, True).to_empty(
        device=device()
    )
    for name, parameter in layer.named_parameters():
        if not parameter.is_floating_point():
            parameter.data.random_(2 if name == "mask" else 2**31 - 1)
        elif name == "zero_point":
            parameter.data.random_(3)
        else:
            parameter.data.uniform_(*((0.05, 0.1) if name.endswith("scale") else (-0.5, 0.5)))
            parameter.requires_grad_(name == "weight" or name in TRAINING_ONLY)
    return layer


@pytest.mark.parametrize("kind", PLANS)
def test_each_kind_of_layer_compiles_to_its_eager_values_and_gradients(kind, compiling, capsys):
    layer = random_layer(PLANS[kind])
    # The rows of an identity read the served weight out exactly, whatever the order of a product's sums.
    x = torch.cat([torch.eye(SHAPE[1]), torch.randn(20, SHAPE[1])]).to(device(), torch.bfloat16).requires_grad_()
    trained = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    results = []
    for is_compiled in (False, True):
        compiling(is_compiled)
        with compiled_blocks([layer]):
            y = layer(x)
        results.append([y, *torch.autograd.grad(y.float().square().sum(), trained)])
        agree_on_compiling()
    assert counters["stats"]["unique_graphs"] == 1 and "eagerly" not in capsys.readouterr().err
    assert torch.equal(results[0][0][: SHAPE[1]], results[1][0][: SHAPE[1]])
    for eager, compiled in zip(*results, strict=True):
        assert eager.any() and (compiled - eager).float().norm() <= 0.01 * eager.float().norm()


FLAGS = ("--sparsity", "2:4", "--prune_algorithm", "magnitude", "--max_steps", 3, "--gradient_checkpointing")
FLAGS += ("--do_eval", "false", "--per_device_train_batch_size", 16)


def assert_same_steps(out, eager):
    assert metrics(out)["sparsity"] == 0.5
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in log(out)] == pytest.approx([line[key] for line in log(eager)], rel=0.05)


def test_compiled_blocks_take_eager_steps(llama, scored, tmp_path):
    stage("sparse_finetune", llama, scored, tmp_path / "eager", *FLAGS)
    result = stage("sparse_finetune", llama, scored, tmp_path / "compiled", *FLAGS, "--torch_compile")
    assert "The blocks are compiled." in result.stdout
    assert "UserWarning" not in result.stderr and "eagerly" not in result.stderr
    assert_same_steps(tmp_path / "compiled", tmp_path / "eager")


def test_all_ranks_go_on_eagerly_when_ones_compiler_fails(llama, scored, tmp_path):
    """The other rank traces its graphs, and builds no kernels."""
    break_it = f"""
    import os, torch._inductor.config
    if os.environ["RANK"] == "1":
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = {str(tmp_path / "empty")!r}
        torch._inductor.config.cpp.cxx = ("/nowhere/c++",)
    else:
        torch.compiler.set_stance(force_backend="aot_eager")
    groups = """
    script = copy_of("sparse_finetune.py", tmp_path, ("\n    groups = ", break_it))
    result = run(script, *arguments(llama, scored, tmp_path / "broken", *FLAGS, "--torch_compile"), ranks=2)
    assert result.stderr.count("warning: torch.compile failed") == 1 and "Traceback" not in result.stderr
    stage("sparse_finetune", llama, scored, tmp_path / "eager", *FLAGS)
    assert_same_steps(tmp_path / "broken", tmp_path / "eager")

"""What a quantized layer keeps for backward, and what it computes again."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from common.model.projection import Projection
from common.quant.formats import Spec
from common.quant.plan import Adapter, LayerInfo, Plan

TOKENS, OUTPUTS, INPUTS = 10, 96, 64


def make_layer(dtype, adapter=None):
    plan = Plan(weights={"a": Spec("INT4", "group", 32)}, inputs={"a": Spec("INT8", "token")}, adapter=adapter)
    layer = Projection("a", LayerInfo("linear", (OUTPUTS, INPUTS), "a.weight"), plan, dtype, True).to_empty(
        device="cpu"
    )
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data.uniform_(0.1, 0.5)
    return layer


def gated(layer, compiled):
    """As in an MLP, backward needs the layer's output."""

    def forward(x):
        return torch.nn.functional.silu(layer(x))

    torch.compiler.reset()
    return torch.compile(forward, backend="aot_eager", fullgraph=True) if compiled else forward


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_compiled_backward_takes_two_products(dtype):
    x = torch.randn(2, TOKENS // 2, INPUTS, dtype=dtype, requires_grad=True)
    forward = gated(make_layer(dtype), compiled=True)
    forward(x).sum().backward()
    total = forward(x).sum()
    with FlopCounterMode(display=False) as counter:
        total.backward()
    assert counter.get_total_flops() == 2 * (2 * TOKENS * OUTPUTS * INPUTS)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("adapter", [None, Adapter(4, 8.0, ["a"])], ids=["plain", "adapter"])
def test_no_derived_weight_is_kept_for_backward(adapter, compiled):
    layer, kept = make_layer(torch.bfloat16, adapter), []
    x = torch.randn(2, TOKENS // 2, INPUTS, dtype=torch.bfloat16, requires_grad=True)
    forward = gated(layer, compiled)
    forward(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        forward(x)
    derived = [tensor for tensor in kept if tensor.data_ptr() != layer.weight.data_ptr()]
    assert max(tensor.nbytes for tensor in derived) == TOKENS * OUTPUTS * 2  # the output, in bfloat16

"""The products that stand in for slow CPU kernels."""

import pytest
import torch
import torch.nn.functional as F

from common.products import causal_attention


@pytest.mark.parametrize("length", [1, 256, 257, 383, 512, 513])
@pytest.mark.parametrize(("key_heads", "scale"), [(2, None), (4, 0.1)])
def test_attention_in_pieces_gives_the_values_and_gradients_of_the_whole(length, key_heads, scale):
    torch.manual_seed(length)
    inputs = [torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, key_heads, key_heads)]
    whole = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)
    pieces, direction = causal_attention(*inputs, scale), torch.randn_like(whole)
    assert pieces.is_contiguous()
    torch.testing.assert_close(pieces, whole)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (pieces, whole)))

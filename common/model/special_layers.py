"""Projections for the layers of transformers that are not a plain `x @ W.T`, or are not called like one."""

from typing import Any

import torch
from torch import Tensor, nn

from .projection import Projection


class WrappingProjection(Projection):
    """Lends its fake-quantized weight to a module that has a forward pass of its own.

    That is an embedding, a router, or a subclass of nn.Linear.
    """

    wrapped: nn.Module  # without its weight and bias

    def _as_served(self, x: Tensor) -> Tensor:
        return x  # token ids, or a router's float32

    def _forward(self, x: Tensor, expert_ends: Tensor | None, quantized_x: Tensor, weight: Tensor | None) -> Tensor:
        if self.kind == "embedding" and x.is_floating_point():  # not token ids: a TiedHead calls it as a linear layer
            return super()._forward(x, expert_ends, quantized_x, weight)
        if weight is None:
            weight = self.fake_quantized_weight()
        parameters: Any = {"weight": weight, "bias": self.bias}
        return torch.func.functional_call(self.wrapped, parameters, (quantized_x,))

    def _forward_recomputing(self, x: Tensor, expert_ends: Any, quantized_x: Tensor, weight: Tensor | None) -> Tensor:
        return self._recomputed(self._forward, x, expert_ends, quantized_x, weight)


class BareExperts(Projection):
    """Stands in for a parameter of experts that the model multiplies itself, with `torch.bmm(x, experts)`."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> Any:
        if function is not torch.bmm:
            return NotImplemented
        x, layer = args
        experts, tokens = x.shape[:2]
        expert_ends = torch.arange(1, experts + 1, dtype=torch.int32, device=x.device) * tokens
        return layer(x.flatten(0, 1), expert_ends).unflatten(0, (experts, tokens))


class TiedHead(nn.Module):
    """Is the head of a model whose quantized embedding stays tied. The one matrix belongs to the embedding."""

    def __init__(self, embedding: Projection, bias: Tensor | None) -> None:
        super().__init__()
        self._embedding = (embedding,)  # in a tuple, so that it does not become a child
        self.bias = bias

    @property
    def embedding(self) -> Projection:
        return self._embedding[0]

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight

    def forward(self, x: Tensor) -> Tensor:
        logits = self.embedding(x)
        return logits if self.bias is None else logits + self.bias

"""A causal model in FSDP2 shards, which returns what a loss needs without computing the logits of all tokens."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..quant.plan import Plan
from ..system.device import linear, upload, widened
from ..system.shards import whole
from .architecture import find_decoder, find_head, find_routers, first_tensor, wrappers_of
from .attention import Boundaries, without_masks
from .batch import Batch, Row
from .projection import Projection, TiedHead

_LENGTH_STEP = 64  # a row is padded to a multiple, since libraries plan their products anew for every shape


class LogitTransform(NamedTuple):
    """What a model does to its head's output. The start-up probe checks that this is all."""

    multiplier: float = 1.0
    divisor: float = 1.0
    soft_cap: float | None = None


def transform_logits(logits: Tensor, dtype: torch.dtype, transform: LogitTransform) -> Tensor:
    """In the model's dtype, as the model does it, and then float32."""
    logits = logits.to(dtype)
    if transform.multiplier != 1 or transform.divisor != 1:
        logits = logits * transform.multiplier / transform.divisor
    if transform.soft_cap:
        logits = torch.tanh(logits / transform.soft_cap) * transform.soft_cap
    return logits.float()


class Head:
    """Not a tuple or a dataclass, since FSDP2 would hook the parameters in those anew at every forward pass."""

    def __init__(self, weight: Tensor | None, bias: Tensor | None, transform: LogitTransform) -> None:
        self.weight, self.bias, self.transform = weight, bias, transform

    def product(self, hidden: Tensor) -> Tensor:
        return hidden if self.weight is None else linear(widened(hidden), self.weight, self.bias)

    def to(self, where: Any) -> "Head":
        """A copy, which outlives FSDP2's gathered weights."""
        weight, bias = (
            None if each is None else each.detach().to(where, copy=True) for each in (self.weight, self.bias)
        )
        return Head(weight, bias, self.transform)

    def for_many_products(self) -> "Head":
        return self if self.weight is None else Head(widened(self.weight.detach()), self.bias, self.transform)


@dataclass
class Output:
    hidden: Tensor  # [tokens, width]; the logits themselves where the head has no weight
    head: Head
    watched: list[Tensor]  # [tokens, width] for each module that the caller asked for
    router_loss: Tensor | float = 0.0  # the experts' balancing loss, weighted, as this batch's share of the step's

    def logits(self, positions: Tensor | slice = slice(None)) -> Tensor:
        """[positions, vocabulary] in float32, with their gradient. They are large: `batch.labelled` asks for fewer."""
        return transform_logits(self.head.product(self.hidden[positions]), self.hidden.dtype, self.head.transform)


class LanguageModel(nn.Module):
    def __init__(
        self, model: Any, layers: dict[str, Projection], plan: Plan, longest: int, router_weight: float | None
    ) -> None:
        super().__init__()
        self.model, self.layers, self.plan = model, layers, plan
        self.ends = find_decoder(model), find_head(model)  # in a tuple, so that they do not become children
        self.wrappers = wrappers_of(model)
        self.is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
        self.units: list[Any] = []
        self.tensors: dict[str, Tensor] = {}  # sharded parameters and saved buffers, each once
        self.aliases: dict[str, str] = {}  # from every name of those to the one in `tensors`
        config, accepted = model.config.get_text_config(), inspect.signature(model.forward).parameters
        multiplier, divisor = (getattr(config, key, None) or 1.0 for key in ("logit_scale", "logits_scaling"))
        self.transform = LogitTransform(multiplier, divisor, getattr(config, "final_logit_softcapping", None))
        self.router_weight = getattr(config, "router_aux_loss_coef", 0.0) if router_weight is None else router_weight
        self.chunks_logits = "logits_to_keep" in accepted
        if self.chunks_logits:  # for a slice of the tokens, torch would copy a frozen head's weight once a row
            self.ends[1].register_forward_pre_hook(lambda _, given: given[0].contiguous())
        self.takes_positions = self.packs = "position_ids" in accepted
        self.by_boundaries, self.longest = False, longest  # of a document
        self.caches: bool | None = None  # until it first samples
        self.routers = find_routers(model) if self.router_weight else {}
        for router in self.routers:
            router.register_forward_hook(_keep_output)

    def train(self, mode: bool = True) -> "LanguageModel":
        """A wrapper is never told: in training it may insist on knowing which tokens stand for pictures."""
        super().train(mode)
        for wrapper in self.wrappers:
            wrapper.training = False
        return self

    def forward(self, batch: Batch, watch: Sequence[str] = ()) -> Output:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_frozen):
            return self._forward(batch, watch)

    def _forward(self, batch: Batch, watch: Sequence[str]) -> Output:
        laid_out = self._lay_out(batch.rows)
        ids, positions, real = map(upload, laid_out)
        documents = self._boundaries(laid_out[1]) if self.by_boundaries else None
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False, "return_dict": True}
        if self.takes_positions:
            inputs["position_ids"] = positions
        if self.chunks_logits:
            inputs["logits_to_keep"] = 1
        if hasattr(self.model.config.get_text_config(), "router_aux_loss_coef"):
            inputs["output_router_logits"] = self.training and self.router_weight > 0
        kept: dict[nn.Module, Tensor] = {}

        def keep(module: nn.Module, _inputs: Any, output: Any) -> None:
            kept[module] = first_tensor(output).flatten(0, -2)[real]
            if module is decoder and inputs.get("output_router_logits"):
                ours = [_taken_output(router, index) for router, index in self.routers.items()]
                if found := ours or getattr(output, "router_logits", None):  # padding must not count in the balance
                    output.router_logits = tuple(logits.flatten(0, -2)[real] for logits in found)

        def prepare(_decoder: nn.Module, given: tuple, named: dict[str, Any]) -> tuple:
            if "logits_to_keep" in named:  # a decoder may skip the other tokens in its last blocks
                named["logits_to_keep"] = 0
            if self.routers:  # transformers' own hooks on them would break a compiled block
                named["output_router_logits"] = False
            if documents:  # without a padding mask, transformers would read the positions back to find the documents
                named |= {"documents": documents, "attention_mask": torch.ones_like(ids)}
            return given, named

        (decoder, head), watched = self.ends, [self.model.get_submodule(name) for name in watch]
        with ExitStack() as hooks:
            for module in (decoder, *watched):
                hooks.enter_context(module.register_forward_hook(keep))
            hooks.enter_context(decoder.register_forward_pre_hook(prepare, with_kwargs=True))
            if documents:
                hooks.enter_context(without_masks(decoder.config))
            result = self.model(**inputs)

        hidden = kept[decoder].to(self.model.config.dtype)  # Mamba's decoder ends in float32
        if not self.chunks_logits:
            hidden, rest = result.logits.flatten(0, 1)[real], Head(None, None, LogitTransform())
        elif isinstance(head, TiedHead):
            rest = Head(head.tables[0].served_weight(), head.bias, self.transform)
        elif isinstance(head, Projection):
            hidden, rest = head.served_input(hidden), Head(head.served_weight(), head.bias, self.transform)
        else:
            rest = Head(head.weight, head.bias, self.transform)
        output = Output(hidden, rest, [kept[module] for module in watched])
        if self.training and isinstance(getattr(result, "aux_loss", None), Tensor):
            output.router_loss = result.aux_loss * (self.router_weight * len(batch.tokens) / batch.step_tokens)
        return output

    def own_forward(self, **inputs: Any) -> Any:
        return self.model(**inputs)

    def _lay_out(self, rows: list[Row]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids and positions [rows, length], and where the real tokens are when those are flattened.

        A document begins wherever the positions start again. Padding comes last, where causal attention hides it.
        """
        documents = [document for row in rows for document in row]
        if not self.packs:
            rows = [[document] for document in documents]
        elif self.by_boundaries or "flash" in self.model.config._attn_implementation:
            rows = [documents]
        length = max(sum(len(document.ids) for document in row) for row in rows)
        length += -length % _LENGTH_STEP * self.by_boundaries
        ids, positions = np.zeros((2, len(rows), length), np.int64)
        real = np.zeros(ids.shape, bool)
        for index, row in enumerate(rows):
            end = 0
            for document in row:
                start, end = end, end + len(document.ids)
                ids[index, start:end] = document.ids
                positions[index, start:] = np.arange(length - start)
            real[index, :end] = True
        if self.by_boundaries:
            positions[0, end:] = np.arange(length - end) % self.longest  # no longer than the model takes
        return ids, positions, np.flatnonzero(real)

    def _boundaries(self, positions: np.ndarray) -> Boundaries:
        bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
        return Boundaries(torch.from_numpy(bounds), upload(bounds), max(self.longest, int(positions.max()) + 1))

    def read(self, name: str) -> Tensor:
        """A whole tensor. Every rank must ask for the same one."""
        return whole(self.tensors[self.aliases[name]])

    def add_up_copies(self, now: bool) -> None:
        """Where --shard_size makes several copies of the model, they exchange gradients in a step's last batch only."""
        self.units[-1].set_requires_all_reduce(now)

    def release(self) -> None:
        """Drop the gathered weights, which stay after a forward pass that has no backward."""
        for unit in self.units:
            unit.reshard()


def _keep_output(module: Any, _inputs: Any, output: Any) -> None:
    """One function for all blocks, with no state of its own, so that they share a compiled graph."""
    module.kept_output = output


def _taken_output(module: nn.Module, index: int) -> Tensor:
    output = vars(module).pop("kept_output")
    return output if isinstance(output, Tensor) else output[index]

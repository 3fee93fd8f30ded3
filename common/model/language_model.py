"""The model that the scripts call: a transformers model in FSDP2 shards, which takes a Batch and returns an Output.

An Output holds the last hidden states and the head, and no logits. A loss computes those a chunk of tokens at a time.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..quant.plan import Plan
from ..system.device import upload
from ..system.shards import whole
from .architecture import find_decoder, find_head, find_routers, first_tensor, wrappers_of
from .attention import without_masks
from .attention_kernels import Boundaries
from .batch import Batch, PackedSequence
from .matmul import linear, upcast
from .projection import Projection
from .special_layers import TiedHead

_PAD_TO_MULTIPLE = 64  # of a packed sequence's length, since libraries plan their products anew for every shape


class LogitTransform(NamedTuple):
    """Say what a model does to its head's output. A probe at start-up checks that this is all."""

    multiplier: float = 1.0
    divisor: float = 1.0
    soft_cap: float | None = None


def transform_logits(logits: Tensor, dtype: torch.dtype, transform: LogitTransform) -> Tensor:
    """Apply the transform in the model's dtype, as the model itself does, and return float32."""
    logits = logits.to(dtype)
    if transform.multiplier != 1 or transform.divisor != 1:
        logits = logits * transform.multiplier / transform.divisor
    if transform.soft_cap:
        logits = torch.tanh(logits / transform.soft_cap) * transform.soft_cap
    return logits.float()


class Head:
    """Holds what turns hidden states into logits. Without a weight, the hidden states are the logits already.

    It is not a tuple or a dataclass, since FSDP2 would hook the parameters in those anew at every forward pass.
    """

    def __init__(self, weight: Tensor | None, bias: Tensor | None, transform: LogitTransform) -> None:
        self.weight = weight
        self.bias = bias
        self.transform = transform

    def product(self, hidden: Tensor) -> Tensor:
        """Return the logits before their transform."""
        return hidden if self.weight is None else linear(upcast(hidden), self.weight, self.bias)

    def to(self, where: Any) -> "Head":
        """Return a copy on that device, which outlives FSDP2's gathered weights."""
        weight = None if self.weight is None else self.weight.detach().to(where, copy=True)
        bias = None if self.bias is None else self.bias.detach().to(where, copy=True)
        return Head(weight, bias, self.transform)

    def for_many_products(self) -> "Head":
        """Return this head with its weight detached, and upcast once for all chunks."""
        return self if self.weight is None else Head(upcast(self.weight.detach()), self.bias, self.transform)


@dataclass
class Output:
    hidden: Tensor  # [tokens, width]; the logits themselves where the head has no weight
    head: Head
    watched: list[Tensor]  # [tokens, width]: the output of each module that the caller asked for
    router_loss: Tensor | float = 0.0  # the experts' load-balancing loss, weighted, as this batch's share of the step's

    def logits(self, positions: Tensor | slice = slice(None)) -> Tensor:
        """Return float32 logits [positions, vocabulary] with their gradient. `batch.labelled` asks for fewer."""
        return transform_logits(self.head.product(self.hidden[positions]), self.hidden.dtype, self.head.transform)


class LanguageModel(nn.Module):
    def __init__(
        self, model: Any, layers: dict[str, Projection], plan: Plan, max_length: int, router_weight: float | None
    ) -> None:
        super().__init__()
        self.model = model
        self.layers = layers
        self.plan = plan
        self.max_length = max_length  # of a document
        self.decoder_and_head = find_decoder(model), find_head(model)  # in a tuple, so that they do not become children
        self.wrappers = wrappers_of(model)
        self.is_frozen = not any(parameter.requires_grad for parameter in model.parameters())

        # sharding.py fills these in.
        self.fsdp_units: list[Any] = []  # the blocks, and last the root
        self.tensors: dict[str, Tensor] = {}  # sharded parameters and saved buffers, each once
        self.aliases: dict[str, str] = {}  # from every name of those to the one in `tensors`

        # The fast paths, as far as the model's signature tells. probes.py then tries each.
        accepted = inspect.signature(model.forward).parameters
        self.chunks_logits = "logits_to_keep" in accepted
        self.takes_positions = "position_ids" in accepted
        self.can_pack = self.takes_positions
        self.uses_varlen = False
        self.uses_kv_cache: bool | None = None  # unknown until it first samples
        if self.chunks_logits:  # for a slice of the tokens, torch would copy a frozen head's weight for each sequence
            _, head = self.decoder_and_head
            head.register_forward_pre_hook(lambda _, args: args[0].contiguous())

        config = model.config.get_text_config()
        self.transform = LogitTransform(
            multiplier=getattr(config, "logit_scale", None) or 1.0,
            divisor=getattr(config, "logits_scaling", None) or 1.0,
            soft_cap=getattr(config, "final_logit_softcapping", None),
        )
        self.router_weight = getattr(config, "router_aux_loss_coef", 0.0) if router_weight is None else router_weight
        self.routers = find_routers(model) if self.router_weight else {}
        for router in self.routers:
            router.register_forward_hook(_keep_output)

    def train(self, mode: bool = True) -> "LanguageModel":
        """Set the mode, except on multimodal wrappers: in training they may insist on being told of pictures."""
        super().train(mode)
        for wrapper in self.wrappers:
            wrapper.training = False
        return self

    def forward(self, batch: Batch, watch: Sequence[str] = ()) -> Output:
        """Compute a batch's hidden states. `watch` names modules whose outputs are returned too."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_frozen):
            return self._forward(batch, watch)

    def _forward(self, batch: Batch, watch: Sequence[str]) -> Output:
        host_ids, host_positions, host_real = self._pad(batch.sequences)
        ids, positions, real = upload(host_ids), upload(host_positions), upload(host_real)
        documents = self._boundaries(host_positions) if self.uses_varlen else None
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False, "return_dict": True}
        if self.takes_positions:
            inputs["position_ids"] = positions
        if self.chunks_logits:
            inputs["logits_to_keep"] = 1  # 0 would mean all
        if hasattr(self.model.config.get_text_config(), "router_aux_loss_coef"):
            inputs["output_router_logits"] = self.training and self.router_weight > 0

        decoder, _ = self.decoder_and_head
        watched = [self.model.get_submodule(name) for name in watch]
        outputs: dict[nn.Module, Tensor] = {}  # [tokens, width], without padding

        def before_decoder(_decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
            if "logits_to_keep" in kwargs:  # a decoder may skip the other tokens in its last blocks
                kwargs["logits_to_keep"] = 0
            if self.routers:  # transformers' own hooks on them would break a compiled block
                kwargs["output_router_logits"] = False
            if documents:  # without a padding mask, transformers would read the positions back to find the documents
                kwargs |= {"documents": documents, "attention_mask": torch.ones_like(ids)}
            return args, kwargs

        def keep(module: nn.Module, _args: Any, output: Any) -> None:
            outputs[module] = first_tensor(output).flatten(0, -2)[real]
            if module is decoder and inputs.get("output_router_logits"):
                from_our_hooks = [_take_output(router, index) for router, index in self.routers.items()]
                router_logits = from_our_hooks or getattr(output, "router_logits", None)
                if router_logits:  # padding must not count in the experts' balance
                    output.router_logits = tuple(logits.flatten(0, -2)[real] for logits in router_logits)

        with ExitStack() as hooks:
            for module in (decoder, *watched):
                hooks.enter_context(module.register_forward_hook(keep))
            hooks.enter_context(decoder.register_forward_pre_hook(before_decoder, with_kwargs=True))
            if documents:
                hooks.enter_context(without_masks(decoder.config))
            result = self.model(**inputs)

        if self.chunks_logits:
            hidden, head = self._with_head(outputs[decoder].to(self.model.config.dtype))  # Mamba's decoder is float32
        else:
            hidden = result.logits.flatten(0, 1)[real]
            head = Head(None, None, LogitTransform())
        output = Output(hidden, head, [outputs[module] for module in watched])
        if self.training and isinstance(getattr(result, "aux_loss", None), Tensor):
            output.router_loss = result.aux_loss * (self.router_weight * len(batch.tokens) / batch.step_tokens)
        return output

    def _with_head(self, hidden: Tensor) -> tuple[Tensor, Head]:
        """Return the two operands of the head's product, fake-quantized where the head is."""
        _, head = self.decoder_and_head
        if isinstance(head, TiedHead):
            weight = head.embedding.fake_quantized_weight()
        elif isinstance(head, Projection):
            hidden = head.fake_quantized_activations(hidden)
            weight = head.fake_quantized_weight()
        else:
            weight = head.weight
        return hidden, Head(weight, head.bias, self.transform)

    def transformers_forward(self, **inputs: Any) -> Any:
        """Call the transformers model as it is, with FSDP2 gathering its weights."""
        return self.model(**inputs)

    def _pad(self, sequences: list[PackedSequence]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return ids and positions [sequences, length], and where the real tokens are once those are flattened.

        A document begins wherever the positions start again. Padding comes last, where causal attention hides it.
        """
        documents = list(chain(*sequences))
        if not self.can_pack:
            sequences = [[document] for document in documents]
        elif self.uses_varlen or "flash" in self.model.config._attn_implementation:
            sequences = [documents]
        length = max(_length_of(sequence) for sequence in sequences)
        if self.uses_varlen:
            length += -length % _PAD_TO_MULTIPLE

        ids = np.zeros((len(sequences), length), np.int64)
        positions = np.zeros_like(ids)
        is_real = np.zeros(ids.shape, bool)
        for index, sequence in enumerate(sequences):
            end = 0
            for document in sequence:
                start = end
                end = start + len(document.ids)
                ids[index, start:end] = document.ids
                positions[index, start:] = np.arange(length - start)
            is_real[index, :end] = True
        if self.uses_varlen:  # the padding becomes documents of its own, no longer than the model takes
            positions[0, end:] = np.arange(length - end) % self.max_length
        return ids, positions, np.flatnonzero(is_real)

    def _boundaries(self, positions: np.ndarray) -> Boundaries:
        bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
        longest = max(self.max_length, int(positions.max()) + 1)
        return Boundaries(torch.from_numpy(bounds), upload(bounds), longest)

    def read(self, name: str) -> Tensor:
        """Gather a whole tensor from its shards. Every rank must ask for the same one."""
        return whole(self.tensors[self.aliases[name]])

    def set_requires_all_reduce(self, required: bool) -> None:
        """Say whether the copies of the model (--shard_size) add up their gradients. A step's last batch must."""
        self.fsdp_units[-1].set_requires_all_reduce(required)

    def reshard(self) -> None:
        """Free the gathered weights, which stay after a forward pass that has no backward pass."""
        for unit in self.fsdp_units:
            unit.reshard()


def _length_of(sequence: PackedSequence) -> int:
    return sum(len(document.ids) for document in sequence)


def _keep_output(module: Any, _args: Any, output: Any) -> None:
    """Store a router's output on the router. All blocks have this same hook, so they share a compiled graph."""
    module.kept_output = output


def _take_output(module: nn.Module, index: int) -> Tensor:
    output = vars(module).pop("kept_output")
    return output if isinstance(output, Tensor) else output[index]

"""A sharded causal model that returns what a loss needs, without computing the logits of all tokens."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

from .architecture import Site, empty_model, find_blocks, unique_tensors
from .batches import Batch, Row, make_batch
from .data import Document
from .errors import UserError
from .flags import AllFlags
from .plan import Plan
from .process import device, gather, say, stop_alone_if_requested, together
from .projection import Projection
from .sharding import allocate, fill, shard, whole
from .stored import Stored
from .surgery import install
from .weights import Reader


class LogitTransform(NamedTuple):
    """What a model does to its head's output. The start-up probe checks that this is all."""

    multiplier: float = 1.0
    divisor: float = 1.0
    soft_cap: float | None = None


def transform_logits(logits: Tensor, transform: LogitTransform) -> Tensor:
    """In the model's dtype, as the model does it, and then float32."""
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
        return hidden if self.weight is None else nn.functional.linear(hidden, self.weight, self.bias)


@dataclass
class Output:
    hidden: Tensor  # [tokens, width]; the logits themselves where the head has no weight
    head: Head
    watched: list[Tensor]  # [tokens, width] for each module that the caller asked for
    router_loss: Tensor | float = 0.0  # the experts' balancing loss, weighted, as this batch's share of the step's


class LanguageModel(nn.Module):
    def __init__(self, model: Any, layers: dict[str, Projection]) -> None:
        super().__init__()
        self.model, self.layers = model, layers
        self.units: list[Any] = []
        self.tensors: dict[str, Tensor] = {}  # sharded parameters and saved buffers, each once
        self.aliases: dict[str, str] = {}  # from every name of those to the one in `tensors`
        config, accepted = model.config.get_text_config(), inspect.signature(model.forward).parameters
        self.transform = LogitTransform(
            getattr(config, "logit_scale", None) or 1.0,
            getattr(config, "logits_scaling", None) or 1.0,
            getattr(config, "final_logit_softcapping", None),
        )
        self.router_weight = getattr(config, "router_aux_loss_coef", 0.0)
        self.chunks_logits = "logits_to_keep" in accepted
        self.takes_positions = self.packs = "position_ids" in accepted

    def forward(self, batch: Batch, watch: Sequence[str] = ()) -> Output:
        ids, positions, real = self._lay_out(batch.rows)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False, "return_dict": True}
        if self.takes_positions:
            inputs["position_ids"] = positions
        if self.chunks_logits:
            inputs["logits_to_keep"] = 1
        if self.router_weight:
            inputs["output_router_logits"] = self.training
        kept: dict[nn.Module, Tensor] = {}

        def keep(module: nn.Module, _inputs: Any, output: Any) -> None:
            kept[module] = (output if isinstance(output, Tensor) else output[0]).flatten(0, -2)[real]
            if getattr(output, "router_logits", None):  # padding must not count in the experts' balance
                output.router_logits = tuple(logits.flatten(0, -2)[real] for logits in output.router_logits)

        decoder, watched = self.model.get_decoder(), [self.model.get_submodule(name) for name in watch]
        with ExitStack() as hooks:
            for module in (decoder, *watched):
                hooks.enter_context(module.register_forward_hook(keep))
            result = self.model(**inputs)

        head = self.model.get_output_embeddings()
        if not self.chunks_logits:
            hidden, rest = result.logits.flatten(0, 1)[real], Head(None, None, LogitTransform())
        elif isinstance(head, Projection):
            hidden, rest = head.served_input(kept[decoder]), Head(head.served_weight(), head.bias, self.transform)
        else:
            hidden, rest = kept[decoder], Head(head.weight, head.bias, self.transform)
        output = Output(hidden, rest, [kept[module] for module in watched])
        if self.training and isinstance(getattr(result, "aux_loss", None), Tensor):
            output.router_loss = result.aux_loss * (self.router_weight * len(batch.tokens) / batch.step_tokens)
        return output

    def own_forward(self, **inputs: Any) -> Any:
        return self.model(**inputs)

    def _lay_out(self, rows: list[Row]) -> list[Tensor]:
        """Ids and positions [rows, length], and where the real tokens are when those are flattened.

        transformers keeps documents apart wherever the positions start again. Padding comes last, where causal
        attention hides it, so no attention mask is needed.
        """
        documents = [document for row in rows for document in row]
        if not self.packs:
            rows = [[document] for document in documents]
        elif "flash" in self.model.config._attn_implementation:
            rows = [documents]  # its kernels take one long row
        length = max(sum(len(document.ids) for document in row) for row in rows)
        ids, positions = np.zeros((2, len(rows), length), np.int64)
        real = np.zeros(ids.shape, bool)
        for index, row in enumerate(rows):
            end = 0
            for document in row:
                start, end = end, end + len(document.ids)
                ids[index, start:end] = document.ids
                positions[index, start:] = np.arange(length - start)
            real[index, :end] = True
        return [torch.from_numpy(array).to(device()) for array in (ids, positions, np.flatnonzero(real))]

    def read(self, name: str) -> Tensor:
        """A whole tensor. Every rank must ask for the same one."""
        return whole(self.tensors[self.aliases[name]])

    def release(self) -> None:
        """Drop the gathered weights, which stay after a forward pass that has no backward."""
        for unit in self.units:
            unit.reshard()


def load_sharded(
    config: Any, sites: dict[str, Site], plan: Plan, read: Reader, flags: AllFlags, training: bool = False
) -> LanguageModel:
    plain = empty_model(config, config.dtype, flags)
    layers = install(plain, sites, plan, learn_scales=training and flags.scale_learning_rate > 0)
    for name, parameter in plain.named_parameters():
        key = name.rpartition(".")[2]
        if key in ("log_scale", "log_input_scale", "lora_A", "lora_B"):
            trained = training
        else:
            trained = training and parameter.requires_grad | (key == "weight") and not plan.adapter
        if trained:
            parameter.data = parameter.data.float()
        parameter.requires_grad_(trained)
    if training and flags.gradient_checkpointing:
        if not plain.supports_gradient_checkpointing:
            raise UserError(f"{type(plain).__name__} cannot recompute its blocks. Pass --gradient_checkpointing false.")
        plain.gradient_checkpointing_enable({"use_reentrant": False})

    model = LanguageModel(plain, layers).eval()
    model.units = shard(model, find_blocks(plain)[1], config.dtype, flags)
    register_fsdp_forward_method(model, "own_forward")
    for parameter in plain.parameters():
        allocate(parameter, torch.device("cpu") if flags.cpu_offload else device())
    for buffer in plain.buffers():
        buffer.data = buffer.to(device())
    model.tensors, model.aliases = unique_tensors(plain)

    def read_unless_stopped(name: str) -> Tensor:
        stop_alone_if_requested()
        return read(name)

    together(lambda: fill(model.tensors, read_unless_stopped))
    _probe_fast_paths(model, flags)
    return model


def load_frozen(stored: Stored, flags: AllFlags) -> LanguageModel:
    together(stored.check_files)
    return load_sharded(stored.config, stored.sites, stored.plan, stored.read, flags)


@torch.no_grad()
def _probe_fast_paths(model: LanguageModel, flags: AllFlags) -> None:
    """Both fast paths can be silently wrong on an architecture that nobody tried, so check them against its own."""
    name, vocabulary = type(model.model).__name__, model.model.config.get_text_config().vocab_size
    first, other, last = (Document(ids, ids) for ids in np.random.RandomState(0).randint(vocabulary, size=(3, 6)))

    if model.chunks_logits:
        own = model.own_forward(input_ids=torch.from_numpy(first.ids).to(device())[None], use_cache=False).logits[0]
        output = model(make_batch([[first]]))
        same = output.head.weight is not None and output.hidden.shape[-1] == output.head.weight.shape[-1]
        if same:
            ours = transform_logits(output.head.product(output.hidden), output.head.transform)
            tolerance = 2 * torch.finfo(own.dtype).eps + 1e-5
            same = (
                ours.shape == own.shape
                and not ((ours - own).abs() > tolerance * own.abs().mean() + tolerance * own.abs()).any()
            )
        model.chunks_logits = all(gather(same))
    if not model.chunks_logits:
        say(f"{name} computes its logits in a way of its own, so they are taken whole from it. That needs more memory.")

    if model.packs and flags.packing:
        # What a change to the first document does to the last, packed and as one long document.
        joined = [[Document(*[np.concatenate([start.ids, last.ids])] * 2)] for start in (first, other)]
        hidden = model(make_batch([[first, last], [other, last], *joined])).hidden.view(4, 12, -1)[:, 6:].float()
        leak, context = (hidden[0] - hidden[1]).norm(), (hidden[2] - hidden[3]).norm()
        # Experts multiply matrices whose shapes depend on all tokens, which adds rounding noise but no leak.
        has_experts = any(len(layer.shape) == 3 for layer in model.layers.values())
        model.packs = all(gather(not leak > context * (0.05 if has_experts else 1e-3)))
    if flags.packing and not model.packs:
        say(f"Packed documents would see each other in {name}, so each gets a padded row of its own. That is slower.")
    model.release()

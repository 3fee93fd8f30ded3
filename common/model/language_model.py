"""A causal model in FSDP2 shards, which returns what a loss needs without computing the logits of all tokens."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from ..quant.plan import Plan, Reader
from ..system.device import device, linear, widened
from ..system.ranks import gather, together, world_size
from ..system.shards import allocate, device_mesh, fill, whole
from .architecture import find_blocks, first_tensor, install, unique_tensors
from .batch import Batch, Document, Row, make_batch
from .projection import TRAINING_ONLY, Projection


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
        return hidden if self.weight is None else linear(hidden, self.weight, self.bias)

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
        return transform_logits(self.head.product(self.hidden[positions]), self.head.transform)


class LanguageModel(nn.Module):
    def __init__(self, model: Any, layers: dict[str, Projection], plan: Plan) -> None:
        super().__init__()
        self.model, self.layers, self.plan = model, layers, plan
        self.is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
        self.units: list[Any] = []
        self.tensors: dict[str, Tensor] = {}  # sharded parameters and saved buffers, each once
        self.aliases: dict[str, str] = {}  # from every name of those to the one in `tensors`
        config, accepted = model.config.get_text_config(), inspect.signature(model.forward).parameters
        multiplier, divisor = (getattr(config, key, None) or 1.0 for key in ("logit_scale", "logits_scaling"))
        self.transform = LogitTransform(multiplier, divisor, getattr(config, "final_logit_softcapping", None))
        self.router_weight = getattr(config, "router_aux_loss_coef", 0.0)
        self.chunks_logits = "logits_to_keep" in accepted
        self.takes_positions = self.packs = "position_ids" in accepted

    def forward(self, batch: Batch, watch: Sequence[str] = ()) -> Output:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_frozen):
            return self._forward(batch, watch)

    def _forward(self, batch: Batch, watch: Sequence[str]) -> Output:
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
            kept[module] = first_tensor(output).flatten(0, -2)[real]
            if getattr(output, "router_logits", None):  # padding must not count in the experts' balance
                output.router_logits = tuple(logits.flatten(0, -2)[real] for logits in output.router_logits)

        decoder, watched = self.model.get_decoder(), [self.model.get_submodule(name) for name in watch]
        head = self.model.get_output_embeddings()
        with ExitStack() as hooks:
            if self.chunks_logits:  # for a slice of the tokens, torch would copy a frozen head's weight once a row
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: given[0].contiguous()))
            for module in (decoder, *watched):
                hooks.enter_context(module.register_forward_hook(keep))
            result = self.model(**inputs)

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


@dataclass(frozen=True)
class Placement:
    shard_size: int = 0  # ranks per copy of the model; 0 is all
    cpu_offload: bool = False
    packing: bool = True  # whether a row may hold several documents


class Trained(NamedTuple):
    learn_scales: bool = True
    recompute_blocks: bool = False


def load_sharded(plain: Any, plan: Plan, read: Reader, how: Placement, trained: Trained | None = None) -> LanguageModel:
    """From a transformers model whose parameters are on the meta device. Without `trained` it is frozen."""
    layers = install(plain, plan, bool(trained and trained.learn_scales))
    for name, parameter in plain.named_parameters():
        is_ours = name.rpartition(".")[2] in TRAINING_ONLY
        if is_trained := bool(trained) and (is_ours or (parameter.requires_grad and not plan.adapter)):
            parameter.data = parameter.data.float()  # the master; FSDP2 casts it for each forward pass
        parameter.requires_grad_(is_trained)
    if trained and trained.recompute_blocks:
        plain.gradient_checkpointing_enable({"use_reentrant": False})

    model = LanguageModel(plain, layers, plan).eval()
    _shard(model, how)
    for parameter in plain.parameters():
        allocate(parameter, torch.device("cpu") if how.cpu_offload else device())
    for buffer in plain.buffers():
        buffer.data = buffer.to(device())
    model.tensors, model.aliases = unique_tensors(plain)
    together(lambda: fill(model.tensors, read))

    # Both fast paths can be silently wrong on an architecture that nobody tried.
    vocabulary = plain.config.get_text_config().vocab_size
    documents = [Document(ids, ids) for ids in np.random.RandomState(0).randint(vocabulary, size=(3, 6))]
    model.chunks_logits = model.chunks_logits and _head_gives_the_logits(model, documents[0])
    if how.packing:
        model.packs = model.packs and _keeps_documents_apart(model, *documents)
    model.release()
    return model


def _shard(model: LanguageModel, how: Placement) -> None:
    """Each block is an FSDP2 unit, and the root is one with all that is outside them."""
    # Inputs are left alone: casting would round the rotary tables, and wrap position ids for nothing.
    precision = MixedPrecisionPolicy(model.model.config.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": device_mesh(how.shard_size), "mp_policy": precision}
    options |= {"offload_policy": CPUOffloadPolicy(device().type == "cuda")} if how.cpu_offload else {}
    model.units = [fully_shard(block, **options) for block in find_blocks(model.model)[1]]
    # The loss uses the head after the forward pass, so the root stays gathered until backward ends.
    model.units.append(fully_shard(model, reshard_after_forward=False, **options))
    register_fsdp_forward_method(model, "own_forward")
    for unit in model.units if world_size() > 1 else []:
        # Losses are already divided by the step's global token count, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


@torch.no_grad()
def _head_gives_the_logits(model: LanguageModel, document: Document) -> bool:
    widths: list[int] = []
    with model.model.get_decoder().register_forward_hook(lambda _, __, output: widths.append(output[0].shape[-1])):
        own = model.own_forward(input_ids=torch.from_numpy(document.ids).to(device())[None], use_cache=False).logits[0]
    if [own.shape[-1], *widths] != list(model.model.get_output_embeddings().weight.shape):
        return False
    difference = model(make_batch([[document]])).logits() - own
    tolerance = (2 * torch.finfo(own.dtype).eps + 1e-5) * (own.abs() + own.abs().mean())
    return not any(gather(bool((difference.abs() > tolerance).any())))


@torch.no_grad()
def _keeps_documents_apart(model: LanguageModel, first: Document, other: Document, last: Document) -> bool:
    """Compare what a change of the first document does to the last one when packed, and when they are one text."""
    joined = [np.concatenate([start.ids, last.ids]) for start in (first, other)]
    rows = [[first, last], [other, last], *([Document(ids, ids)] for ids in joined)]
    hidden = model(make_batch(rows)).hidden.view(4, len(joined[0]), -1)[:, len(first.ids) :].float()
    leak, context = (hidden[0] - hidden[1]).norm(), (hidden[2] - hidden[3]).norm()
    # Experts multiply matrices whose shapes depend on all tokens, which adds rounding noise but no leak.
    has_experts = any(len(layer.shape) == 3 for layer in model.layers.values())
    return not any(gather(bool(leak > context * (0.05 if has_experts else 1e-3))))

"""Generate text from a sharded model, through its quantizers. Every rank must take part."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..system.compiling import compiled_blocks
from ..system.device import device
from ..system.errors import first_line
from ..system.ranks import is_stop_requested_here, stop_if_requested, sum_over_ranks, warn
from .language_model import LanguageModel
from .matmul import needs_upcast, upcast
from .special_layers import WrappingProjection

_SMALL_MODEL_BYTES = 2 << 30
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # models with code of their own use the older names


@dataclass(frozen=True)
class Sampling:
    new_tokens: int
    longest: int  # a prompt and its answer together
    temperature: float = 1.0
    stop: Container[int] = ()
    vocabulary: int | None = None  # the tokenizer's; the head may be padded beyond it
    stays_gathered: bool = False  # each rank has room for the whole model, even if that is not small
    is_interruptible: bool = True  # by a signal; a training step must be finished first


@torch.no_grad()
def sample_tokens(
    model: LanguageModel, prompts: Sequence[Any], sampling: Sampling, draw: Callable[[int], Any]
) -> Iterator[list[list[int]]]:
    """Yield the answers so far after every token. `draw(n)` gives n uniform numbers. A rank may have no prompts."""
    answers: list[list[int]] = [[] for _ in prompts]
    limits = [min(sampling.new_tokens, sampling.longest - len(prompt)) for prompt in prompts]
    ids, padding = _pad_on_the_left(prompts)
    cache: dict[str, Any] = {}

    def is_finished(index: int) -> bool:
        answer = answers[index]
        return len(answer) >= limits[index] or (bool(answer) and answer[-1] in sampling.stop)

    with _ready_to_sample(model, bool(prompts), sampling.stays_gathered) as is_gathered:

        def agree(here: int) -> bool:
            """Return whether this is true on any rank that goes in step with this one."""
            return bool(here if is_gathered else sum_over_ranks(here)[0])

        while True:
            unfinished = [index for index in range(len(prompts)) if not is_finished(index)]
            if not agree(len(unfinished)):
                break
            if sampling.is_interruptible and agree(is_stop_requested_here()):
                break
            if unfinished:
                logits, cache = _predict(model, ids, padding, cache, sampling.longest)
                ids = torch.cat([ids, _draw_tokens(logits, sampling, draw)], dim=1)
                for index, token in zip(unfinished, ids[unfinished, -1].tolist(), strict=True):
                    answers[index].append(token)
            else:  # the others wait for this rank's shards
                model.transformers_forward(input_ids=ids[:1, :1], use_cache=False)
            yield answers
    if sampling.is_interruptible:
        stop_if_requested()


def _pad_on_the_left(prompts: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Return ids [prompts, length], and how much padding each has [prompts, 1], or None if none has any."""
    length = max(map(len, prompts), default=1)
    gaps = [length - len(prompt) for prompt in prompts]
    padded = [[0] * gap + list(prompt) for gap, prompt in zip(gaps, prompts, strict=True)]
    ids = torch.tensor(padded or [[0]], device=device())
    return ids, torch.tensor(gaps, device=device())[:, None] if any(gaps) else None


def _draw_tokens(logits: Tensor, sampling: Sampling, draw: Callable[[int], Any]) -> Tensor:
    """Draw the next tokens [prompts, 1] from logits [prompts, vocabulary], by inverting the cumulative sum."""
    logits = logits[:, : sampling.vocabulary].float() / max(sampling.temperature, 1e-9)
    cumulative = logits.softmax(-1).cumsum(-1)
    draws = torch.as_tensor(draw(len(logits)))[:, None].to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).clamp(max=logits.shape[-1] - 1)


def _predict(model: LanguageModel, ids: Tensor, padding: Any, cache: dict, longest: int) -> tuple[Tensor, dict]:
    """Return the logits of each text's next token, and the model's new cache."""
    new = slice(-1 if cache else 0, None)
    inputs = cache | {"input_ids": ids[:, new], "use_cache": model.uses_kv_cache}
    if model.chunks_logits:
        inputs["logits_to_keep"] = 1
    if padding is not None:
        positions = torch.arange(ids.shape[1], device=device()) - padding
        inputs["attention_mask"] = (positions >= 0).long()
        if model.takes_positions:
            inputs["position_ids"] = positions[:, new].clamp(0, longest - 1)
        if model.uses_kv_cache:  # a recurrent model takes the mask only with the prompt, and says so here
            inputs = model.model.prepare_inputs_for_generation(is_first_iteration=not cache, **inputs)
    result = model.transformers_forward(**inputs)
    return result.logits[:, -1], {key: item for key, item in result.items() if key in _CACHE_NAMES}


def _try_the_cache(model: LanguageModel) -> None:
    """Find out whether the model's cache works. A model's own code often fails on it in a newer transformers."""
    model.uses_kv_cache = True
    ids = torch.zeros(2, 3, dtype=torch.int64, device=device())
    padding = torch.arange(2, device=device())[:, None]
    try:
        _, cache = _predict(model, ids[:, :2], padding, {}, 2)
        _predict(model, ids, padding, cache, 2)
    except Exception as error:
        model.uses_kv_cache = False
        _predict(model, ids, padding, {}, 2)  # FSDP2 counts a failed pass as still running, until another ends
        warn(f"{type(model.model).__name__} fails with a cache ({first_line(error)}), so it writes text very slowly.")


@contextmanager
def _ready_to_sample(model: LanguageModel, has_prompts: bool, stays_gathered: bool) -> Iterator[bool]:
    """Put the model in eval mode, and yield whether it stays gathered.

    A small model is gathered and fake-quantized once, since doing that for every token is slow.
    """
    to_cache = [layer for layer in model.layers.values() if layer.derives_weight or needs_upcast(layer.weight)]
    cached_bytes = 4 * sum(math.prod(layer.shape) for layer in to_cache)
    is_small = sum(tensor.nbytes for tensor in model.tensors.values()) + cached_bytes < _SMALL_MODEL_BYTES
    with ExitStack() as undo:
        undo.enter_context(compiled_blocks([]))  # a growing cache would compile them anew
        undo.callback(model.train, model.training)
        undo.callback(model.reshard)
        model.eval()
        is_gathered = bool(model.fsdp_units) and (is_small or stays_gathered)
        if is_gathered:
            for unit in model.fsdp_units:
                unit.set_reshard_after_forward(False, recurse=False)
                undo.callback(unit.set_reshard_after_forward, unit is not model, recurse=False)
                unit.unshard()
            for layer in to_cache:
                weight = layer.fake_quantized_weight()  # this may need every rank, even one without prompts
                if has_prompts:
                    layer.cached_weight = weight if isinstance(layer, WrappingProjection) else upcast(weight)
                undo.callback(setattr, layer, "cached_weight", None)
        if model.uses_kv_cache is None:
            _try_the_cache(model)
        yield is_gathered

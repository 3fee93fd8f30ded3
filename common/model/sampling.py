"""Let a sharded model write, through its quantizers. The ranks go in step, so every rank must take part."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..system.compiling import compiled_blocks
from ..system.device import device, is_widened, widened
from ..system.errors import first_line
from ..system.ranks import sum_over_ranks, warn
from .language_model import LanguageModel

_SMALL_MODEL_BYTES = 2 << 30
_MEMORIES = ("cache", "past_key_values", "cache_params")  # models with code of their own use the older names


@dataclass(frozen=True)
class Sampling:
    new_tokens: int
    longest: int  # a prompt and its answer together
    temperature: float = 1.0
    stop: Container[int] = ()
    vocabulary: int | None = None  # the tokenizer's; the head may be padded beyond it


@torch.no_grad()
def sample_tokens(
    model: LanguageModel, prompts: Sequence[Any], how: Sampling, draw: Callable[[int], Any]
) -> Iterator[list[list[int]]]:
    """Yields the answers so far after every token. `draw(n)` gives n uniform numbers. A rank may have no prompts."""
    answers: list[list[int]] = [[] for _ in prompts]
    room = [min(how.new_tokens, how.longest - len(prompt)) for prompt in prompts]
    width = max(map(len, prompts), default=1)
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts] or [[0]], device=device())
    gaps = [[width - len(prompt)] for prompt in prompts]
    padding = torch.tensor(gaps, device=device()) if any(gap for (gap,) in gaps) else None
    memory: dict[str, Any] = {}

    def is_open(row: int) -> bool:
        return len(answers[row]) < room[row] and not any(token in how.stop for token in answers[row][-1:])

    with _ready_to_sample(model, bool(prompts)) as is_gathered:
        while sum_over_ranks(len(open_rows := list(filter(is_open, range(len(prompts))))))[0]:
            if open_rows:
                logits, memory = _predict(model, ids, padding, memory, how.longest)
                logits = logits[:, : how.vocabulary].float() / max(how.temperature, 1e-9)
                cumulative = logits.softmax(-1).cumsum(-1)
                draws = torch.as_tensor(draw(len(ids)))[:, None].to(cumulative) * cumulative[:, -1:]
                ids = torch.cat([ids, torch.searchsorted(cumulative, draws).clamp(max=logits.shape[-1] - 1)], dim=1)
                for row, token in zip(open_rows, ids[open_rows, -1].tolist(), strict=True):
                    answers[row].append(token)
            elif not is_gathered:  # the others wait for this rank's shards
                model.own_forward(input_ids=ids[:1, :1], use_cache=False)
            yield answers


def _predict(model: LanguageModel, ids: Tensor, padding: Any, memory: dict, longest: int) -> tuple[Tensor, dict]:
    """Each row's next logits, and what the model remembers. Rows begin with `padding` tokens, if that is not None."""
    new = slice(-1 if memory else 0, None)
    inputs = memory | {"input_ids": ids[:, new], "use_cache": model.caches}
    inputs |= {"logits_to_keep": 1} if model.chunks_logits else {}
    if padding is not None:
        positions = torch.arange(ids.shape[1], device=device()) - padding
        inputs["attention_mask"] = (positions >= 0).long()
        if model.takes_positions:
            inputs["position_ids"] = positions[:, new].clamp(0, longest - 1)
        if model.caches:  # a recurrent model takes the mask only with the prompt, and says so here
            inputs = model.model.prepare_inputs_for_generation(is_first_iteration=not memory, **inputs)
    result = model.own_forward(**inputs)
    return result.logits[:, -1], {key: item for key, item in result.items() if key in _MEMORIES}


def _try_the_cache(model: LanguageModel) -> None:
    """A model's own code often trains in a newer transformers, and fails on its cache."""
    model.caches, ids = True, torch.zeros(2, 3, dtype=torch.int64, device=device())
    padding = torch.arange(2, device=device())[:, None]
    try:
        _predict(model, ids, padding, _predict(model, ids[:, :2], padding, {}, 2)[1], 2)
    except Exception as error:
        model.caches = False
        _predict(model, ids, padding, {}, 2)  # FSDP2 counts a failed pass as still running, until another ends
        warn(f"{type(model.model).__name__} fails with a cache ({first_line(error)}), so it writes text very slowly.")


@contextmanager
def _ready_to_sample(model: LanguageModel, has_prompts: bool) -> Iterator[bool]:
    """Gathering and quantizing every weight for every token is slow, and a small model need not spare the memory."""
    derived = [layer for layer in model.layers.values() if layer.derives_weight or is_widened(layer.weight)]
    size = sum(tensor.nbytes for tensor in model.tensors.values()) + 4 * sum(math.prod(each.shape) for each in derived)
    with ExitStack() as undo:
        undo.enter_context(compiled_blocks([]))  # a growing cache would compile them anew
        undo.callback(model.train, model.training)
        undo.callback(model.release)
        model.eval()
        if size < _SMALL_MODEL_BYTES:
            for unit in model.units:
                unit.set_reshard_after_forward(False, recurse=False)
                undo.callback(unit.set_reshard_after_forward, unit is not model, recurse=False)
                unit.unshard()
            for layer in derived:
                weight = layer.served_weight()  # which may need every rank
                layer.held_weight = (weight if layer.wrapped else widened(weight)) if has_prompts else None
                undo.callback(setattr, layer, "held_weight", None)
        if model.caches is None:
            _try_the_cache(model)
        yield size < _SMALL_MODEL_BYTES

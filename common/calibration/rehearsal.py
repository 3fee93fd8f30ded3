"""Before calibration relies on it, check that running a model one block at a time gives the model's own logits."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..model.architecture import first_tensor
from ..model.installing import install
from ..model.loading import refusing_if_it_fails
from ..quant.plan import Plan, Reader
from ..system.device import device
from ..system.errors import UserError
from .sweep import Sweep, load_outside, materialize


@torch.no_grad()
def rehearse(model: Any, plan: Plan, read: Reader) -> None:
    """`model` has its parameters on the meta device, and is used up. Neither pass holds more than one block."""
    for layer in install(model, plan).values():
        layer.quantizing = False
    ids, first_of_its_kind, called = torch.arange(3, 19)[None], dict[tuple, str](), list[int]()
    sweep = Sweep(model, [ids, torch.cat([ids[:, :8], ids[:, 8:] + 16], 1)])
    load_outside(sweep, read)

    def load(index: int, block: nn.Module, *_: Any) -> None:
        """The question is one of structure, so alike blocks take the first one's weights, and little is read."""
        called.append(index)
        for key, tensor in block.state_dict(keep_vars=True).items():
            materialize(
                {first_of_its_kind.setdefault((key, tensor.shape), f"{sweep.stack}.{index}.{key}"): tensor}, read
            )

    def logits() -> Tensor:
        return model(input_ids=ids.to(device()), use_cache=False).logits.float()

    with ExitStack() as hooks, refusing_if_it_fails(model, "does not run on text alone"):
        for index, block in enumerate(sweep.blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(load, index)))
            hooks.enter_context(block.register_forward_hook(lambda block, *_: _unload(block)))
        own = logits()
    problem = "cannot be calibrated one block at a time"
    if called != list(range(len(sweep.blocks))):
        why = f"of the {len(sweep.blocks)} in {sweep.stack}, it calls {', '.join(map(str, called[:40])) or 'none'}"
        raise UserError(f"{type(model).__name__} {problem}: {why}. Use another model.")
    with refusing_if_it_fails(model, problem):
        for index, block in enumerate(sweep.blocks):
            load(index, block)
            sweep.advance()
            if index == 0 and _looks_ahead(*(first_tensor(output) for output, _ in sweep.saved)):
                raise UserError(
                    f"In {type(model).__name__} a token sees later ones. Give a model that predicts the next."
                )
        sweep.run(0)
        if (logits() - own).norm() > 0.01 * own.norm():
            raise ValueError("its logits then differ, so more passes between its blocks than their outputs")


def _looks_ahead(one: Tensor, other: Tensor) -> bool:
    """From a block's outputs for two rows of 16 tokens whose second halves differ. A model may have added tokens."""
    if one.ndim < 2 or one.shape[-2] < 16:
        return False
    difference = (one - other).float()
    return bool(difference[..., :8, :].norm() > 0.02 * difference[..., 8:, :].norm())


def _unload(block: nn.Module) -> None:
    for parameter in block.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta"), False))

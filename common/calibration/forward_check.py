"""Check that the block-by-block forward pass gives a model's own logits, before calibration relies on it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..model.architecture import first_tensor
from ..model.prepare import prepare_model
from ..model.probes import refusing_if_it_fails
from ..model.streaming import reading_like_blocks
from ..quant.plan import Plan, Reader
from ..system.device import device
from ..system.errors import UserError
from .block_runner import BlockRunner, load_outside_blocks, materialize


@torch.no_grad()
def check_block_by_block_forward(model: Any, plan: Plan, read: Reader, will_be_packed: bool) -> None:
    """Raise a UserError if the model cannot be calibrated one block at a time, or is not causal.

    `model` has its parameters on the meta device, and is used up. No more than one block is ever in memory.
    """
    for layer in prepare_model(model, plan).values():
        layer.fake_quant_enabled = False
        if will_be_packed and layer.spec:
            # Projection refuses an input that was cast to the dtype of packed codes. float16 shows that now.
            layer.weight = nn.Parameter(layer.weight.half(), requires_grad=False)
    ids = torch.arange(3, 19)[None]
    ids_with_other_end = torch.cat([ids[:, :8], ids[:, 8:] + 16], 1)
    runner = BlockRunner(model, [ids, ids_with_other_end])
    load_outside_blocks(runner, read)
    read_like = reading_like_blocks(model, read)
    called: list[int] = []

    def load(index: int, block: nn.Module, *_: Any) -> None:
        called.append(index)
        materialize(block.state_dict(prefix=f"{runner.stack}.{index}.", keep_vars=True), read_like)

    def logits() -> Tensor:
        return model(input_ids=ids.to(device()), use_cache=False).logits.float()

    # First comes the model's own forward pass, with each block loaded just for its call.
    with ExitStack() as hooks, refusing_if_it_fails(model, "does not run on text alone"):
        for index, block in enumerate(runner.blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(load, index)))
            hooks.enter_context(block.register_forward_hook(lambda block, *_: _unload(block)))
        expected = logits()
    problem = "cannot be calibrated one block at a time"
    if called != list(range(len(runner.blocks))):
        why = f"of the {len(runner.blocks)} in {runner.stack}, it calls {', '.join(map(str, called[:40])) or 'none'}"
        raise UserError(f"{type(model).__name__} {problem}: {why}. Use another model.")

    # Then comes the same pass as calibration makes it.
    with refusing_if_it_fails(model, problem):
        for index, block in enumerate(runner.blocks):
            load(index, block)
            runner.advance()
            if index == 0 and _looks_ahead(*(first_tensor(output) for output, _ in runner.inputs)):
                fix = "Give a model that predicts the next."
                raise UserError(f"In {type(model).__name__} a token sees later ones. {fix}")
        runner.forward(0)  # so that the stand-ins return the first batch's outputs
        if (logits() - expected).norm() > 0.01 * expected.norm():
            raise ValueError("its logits then differ, so more passes between its blocks than their outputs")


def _looks_ahead(one: Tensor, other: Tensor) -> bool:
    """Take a block's outputs for two texts whose last 8 of 16 tokens differ. Returns whether the first 8 do too."""
    if one.ndim < 2 or one.shape[-2] < 16:  # there may be more: some models add tokens of their own
        return False
    difference = (one - other).float()
    return bool(difference[..., :8, :].norm() > 0.02 * difference[..., 8:, :].norm())


def _unload(block: nn.Module) -> None:
    for parameter in block.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta"), requires_grad=False))

"""Fused AdamW on the float32 shards, its schedule, and the gradient's norm."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import get_scheduler

from .flags import TrainingFlags
from .process import device
from .sharding import local

_SCALE_RAMP_STEPS = 6
_KL_FOR_THE_WHOLE_SCALE_RATE = 0.1


def make_optimizer(tensors: dict[str, Tensor], flags: TrainingFlags) -> torch.optim.Optimizer:
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    scales = {name for name in trained if name.endswith((".log_scale", ".log_input_scale"))}
    matrices = {name for name in trained.keys() - scales if trained[name].ndim > 1 and not name.endswith("bias")}
    groups: list[dict[str, Any]] = [
        {"params": [t for name, t in trained.items() if name in matrices], "weight_decay": flags.weight_decay},
        {"params": [t for name, t in trained.items() if name not in matrices and name not in scales]},
        {"params": [t for name, t in trained.items() if name in scales], "lr": flags.scale_learning_rate},
    ]
    betas = flags.adam_beta1, flags.adam_beta2
    optimizer = torch.optim.AdamW(groups, flags.learning_rate, betas, flags.adam_epsilon, weight_decay=0, fused=True)
    for tensor in trained.values():  # now and not at the first step, so that a checkpoint has somewhere to load into
        moments = {key: torch.zeros_like(tensor) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[tensor] = {"step": torch.zeros((), device=local(tensor).device), **moments}
    return optimizer


def rate_tables(optimizer: torch.optim.Optimizer, flags: TrainingFlags, steps: int, ramp: bool) -> list[np.ndarray]:
    """Each group's rate at each step. As a table, a schedule has no state to save. `ramp` eases the scales in."""
    warmup = math.ceil(flags.warmup_steps * (steps if flags.warmup_steps < 1 else 1))
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    name = "constant_with_warmup" if flags.lr_scheduler_type == "constant" else flags.lr_scheduler_type
    factor = get_scheduler(name, stand_in, warmup, steps).lr_lambdas[0]
    factors = np.array([factor(step) for step in range(steps)])
    *others, scales = (group["lr"] * factors for group in optimizer.param_groups)
    # Adam's first steps move every number by the whole rate, however noisy its gradient. That upsets an attention sink.
    return [*others, scales * np.minimum(np.arange(1, steps + 1) / _SCALE_RAMP_STEPS, 1) if ramp else scales]


def slow_down_scales(optimizer: torch.optim.Optimizer, kl: float) -> None:
    """For this step. Adam's noise does not shrink with the error that is left, and would undo a good calibration."""
    optimizer.param_groups[-1]["lr"] *= min(abs(kl) / _KL_FOR_THE_WHOLE_SCALE_RATE, 1)


def gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [local(p.grad) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def gradient_norm(optimizer: torch.optim.Optimizer, shard_group: dist.ProcessGroup) -> Tensor:
    """Over the whole model, and so the same on every rank."""
    squared = torch.nn.utils.get_total_norm(gradients(optimizer)).to(device()).square()
    dist.all_reduce(squared, group=shard_group)
    return squared.sqrt()

"""The optimizer, and how its learning rate moves."""

import math

import torch
from torch import nn

from regraft.model.freezing import stages_of
from regraft.training.recipe import Recipe

# One-cycle as Smith and PyTorch have it: up from a 25th of the peak for 30% of training, then down to almost 0.
_CYCLE_START, _CYCLE_RISE = 1 / 25, 0.3


def make_optimizer(network: nn.Module, recipe: Recipe, head_speed: float = 1.0) -> torch.optim.Optimizer:
    """Each group's `speed` is its share of the learning rate."""
    *body, head = stages_of(network)
    speeds = [(recipe.layer_decay or 1) ** depth for depth in reversed(range(len(body)))]
    groups = [
        # Biases and norms are not decayed.
        {"params": chosen, "speed": speed, "weight_decay": (recipe.weight_decay or 0.0) if matrices else 0.0}
        for stage, speed in zip([*body, head], [*speeds, head_speed], strict=True)
        for matrices in (True, False)
        if (chosen := [p for p in stage if p.requires_grad and (p.ndim > 1) == matrices])
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=recipe.momentum or 0.0)
    # The fused kernels take every parameter to be laid out plainly.
    fused = all(parameter.is_contiguous() for parameter in network.parameters())
    return (torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam)(groups, fused=fused)


def scheduled_rate(recipe: Recipe, peak: float, done: float, step: float) -> float:
    """The rate once a share `done` of training is over; `step` is one step's share."""
    floor, cycle = recipe.min_lr or 0.0, recipe.schedule == "one-cycle"
    rise = _CYCLE_RISE if cycle and recipe.warmup is None else recipe.warmup or 0.0
    if done < rise:
        return (
            _half_wave(peak * _CYCLE_START, peak, done / rise)
            if cycle
            else peak * min(1, (done + step) / rise)
        )
    if recipe.schedule not in ("cosine", "one-cycle"):
        return peak
    span = recipe.period / (recipe.epochs or 1) if recipe.period and not cycle else 1 - rise
    return _half_wave(peak, floor, (done - rise) / span)


def _half_wave(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2

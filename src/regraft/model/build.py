"""From a blueprint to a network."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import timm
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.model.manifest import Blueprint
from regraft.model.small_networks import SMALL_NETWORKS
from regraft.model.taps import TappedNetwork


def build(blueprint: Blueprint) -> nn.Module:
    """The network, with random weights."""
    if blueprint.taps:
        backbone = build(replace(blueprint, taps=(), outputs=0, dropout=0.0))
        return TappedNetwork(backbone, blueprint.taps, blueprint.outputs, blueprint.dropout)
    if blueprint.architecture in SMALL_NETWORKS:
        return SMALL_NETWORKS[blueprint.architecture][0](blueprint.outputs, blueprint.dropout)
    return create_timm(blueprint.architecture, blueprint)


def create_timm(name: str, blueprint: Blueprint, **options: Any) -> nn.Module:
    arguments: dict[str, Any] = blueprint.arguments | {
        "num_classes": blueprint.outputs,
        "drop_rate": blueprint.dropout or None,
    }
    return timm.create_model(name, **arguments, **options)


def without_random_init(enabled: bool = True) -> AbstractContextManager:
    """For networks whose weights are about to be loaded: drawing random ones takes longer than loading."""
    return _ZeroInsteadOfRandom() if enabled else nullcontext()


class _ZeroInsteadOfRandom(TorchFunctionMode):
    _RANDOM = frozenset(["uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "erfinv_"])

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in self._RANDOM:
            tensor: Tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        return func(*args, **kwargs)

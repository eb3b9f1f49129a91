"""What every step of training needs to hand."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from regraft.data.cache import Cache
from regraft.data.preprocess import Preprocess, View
from regraft.data.table import Sample
from regraft.model.hardware import Hardware
from regraft.model.manifest import Blueprint
from regraft.model.scorer import Scorer
from regraft.progress import Progress
from regraft.threads import map_in_threads
from regraft.training.bank import ImageBank, batched
from regraft.training.cluster import Cluster
from regraft.training.recipe import Recipe

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class OwnParts:
    """What a Python user wrote."""

    module: nn.Module | None = None
    transform: Callable[[Any], Any] | None = (
        None  # a PIL picture -> an augmented one, or a tensor from 0 to 1
    )
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    metrics: Mapping[str, Callable[[np.ndarray, np.ndarray], float]] = field(default_factory=dict)

    def described(self) -> dict[str, str]:
        """Enough to notice, on resuming, that a part was swapped."""
        parts = {"module": self.module, "transform": self.transform, "own loss": self.loss}
        return {
            name: re.sub(r" at 0x\w+", "", repr(part)) for name, part in parts.items() if part is not None
        }


@dataclass(frozen=True, kw_only=True)
class Job:
    bank: ImageBank
    cache: Cache
    hardware: Hardware
    cluster: Cluster
    progress: Progress
    own: OwnParts = field(default_factory=OwnParts)
    callbacks: Sequence[Callable[[Row], None]] = ()  # each is given every row of the history
    checkpoints: Path | None = None
    deadline: float = math.inf  # on `time.monotonic`

    def seconds_left(self) -> float:
        return self.cluster.agree(self.deadline - time.monotonic())

    def pixel_batches(self, samples: Sequence[Sample], view: View) -> Iterator[np.ndarray]:
        """Batches for a forward pass, made in threads ahead of the network."""
        batches = batched(samples, self.hardware.batch_size(view.size))
        return map_in_threads(lambda batch: self.bank.pixels(batch, view), batches, ahead=8)


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """Probabilities (N, C) for rows of the table, from a model that had not learnt them."""

    split: str
    rows: np.ndarray
    probabilities: np.ndarray
    chose_the_model: bool = False


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What the loop did."""

    history: tuple[Row, ...] = ()
    kept_epoch: int | None = None
    lr_search: tuple[tuple[float, float], ...] = ()
    previews: tuple[np.ndarray, np.ndarray] | None = None  # a few inputs, plain and augmented


@dataclass(frozen=True, kw_only=True)
class Fitted:
    scorer: Scorer
    blueprint: Blueprint
    preprocess: Preprocess
    backbone: str
    licence: str | None
    recipe: Recipe  # with every choice filled in
    score: Callable[[Sequence[Sample]], np.ndarray]  # probabilities in fp32, as `predict` gives them
    held_out: HeldOut | None = None  # what calibrated the model
    left_out: HeldOut | None = None  # the training images, for the audit
    distances: np.ndarray | None = None  # of `left_out`'s rows from the other training images
    tuning: Tuning = field(default_factory=Tuning)
    decisions: tuple[str, ...] = ()

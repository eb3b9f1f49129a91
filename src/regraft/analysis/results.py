"""What the analysis finds, as plain values that feed the terminal, the report and JSON.

Shapes here and elsewhere: N images, C classes, D features. Targets are class positions (N,),
or booleans (N, C) for multi-label data.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np


@dataclass(frozen=True, kw_only=True)
class ClassMetrics:
    label: str
    count: int
    precision: float | None  # None where the figure is undefined
    recall: float | None
    f1: float | None
    auc: float | None
    average_precision: float | None


@dataclass(frozen=True, kw_only=True)
class Metrics:
    count: int
    correct: int  # multi-label: images with every label right
    accuracy: float
    interval: tuple[float, float]  # 95%, of the accuracy
    balanced_accuracy: float
    macro_f1: float
    auc: float | None
    calibration_error: float
    per_class: tuple[ClassMetrics, ...]
    mean_average_precision: float | None = None  # multi-label only


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How much more accurate model A is than model B on the same images."""

    difference: float  # from -1 to 1
    interval: tuple[float, float]  # 95%
    p_value: float  # two-sided
    exceeds_noise: bool
    only_a: int  # images that A alone gets right
    only_b: int


@dataclass(frozen=True, kw_only=True)
class Copies:
    """Images that show the same picture."""

    rows: tuple[int, ...]
    identical: bool  # the files are the same, byte for byte; otherwise some are resized or recompressed
    crosses_splits: bool
    conflicting_labels: bool


@dataclass(frozen=True, kw_only=True)
class SharedGroup:
    """A patient, a video or another group of the user's whose images are in several splits."""

    name: str
    rows: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Suspect:
    row: int
    suggested: tuple[str, ...]  # the labels that the image seems to deserve
    confidence: float  # in the suggestion, 0 to 1
    likely: bool  # probably wrong, rather than only worth a look


@dataclass(frozen=True, kw_only=True)
class Shortcut:
    """A property of the files that predicts the label without looking at the picture."""

    kind: Literal["size", "shape", "format", "colour"]
    accuracy: float  # balanced and cross-validated
    chance: float
    text: str  # one plain sentence


@dataclass(frozen=True, kw_only=True)
class Findings:
    """An audit. Rows index the audited table's samples."""

    copies: tuple[Copies, ...] = ()  # a set of identical files may also lie within a group of near copies
    shared_groups: tuple[SharedGroup, ...] = ()
    suspects: tuple[Suspect, ...] = ()  # most suspect first
    outliers: tuple[int, ...] = ()  # most unusual first
    shortcuts: tuple[Shortcut, ...] = ()

    @cached_property
    def repeated(self) -> tuple[Copies, ...]:
        """One group for each repeated picture, so that no image is counted twice."""
        near = {row for group in self.copies if not group.identical for row in group.rows}
        return tuple(group for group in self.copies if not (group.identical and group.rows[0] in near))


def counted_among(leaked: np.ndarray) -> np.ndarray | slice:
    """Selects the images that are not leaks, unless all are. A slice selects all, and copies nothing."""
    return ~leaked if leaked.any() and not leaked.all() else slice(None)


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A model's answers on images that it did not learn from."""

    split: str  # "test", "val", "held_out" or "cross_validation"
    rows: np.ndarray  # (N,) into the table
    probabilities: np.ndarray  # (N, C)
    leaked: np.ndarray  # (N,) True where the model learnt from a copy of the image, or from its group
    leaked_by_group: int = 0  # how many of those have no such copy
    metrics: Metrics  # the headline: without the leaked images, unless all of them are leaked
    with_leaks: Metrics | None = None
    on_original_labels: Metrics | None = None  # where corrections relabelled or removed such images
    chose_the_model: bool = False  # these images steered a choice, so the figure is a little optimistic

    @property
    def counted(self) -> np.ndarray | slice:
        """Selects the images behind `metrics`."""
        return counted_among(self.leaked)

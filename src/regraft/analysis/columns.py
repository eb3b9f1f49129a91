"""One class at a time, for figures that rank its images against all the others."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_CLASSES_AT_ONCE = 16  # a cache line of each row: reading one column at a time is several times slower


@dataclass(frozen=True)
class Column:
    """The scores that one class was given, each array in rising order."""

    scores: np.ndarray  # of every image
    positives: np.ndarray  # of the images that have the class

    @classmethod
    def of(cls, scores: np.ndarray, positive: np.ndarray) -> "Column":
        return cls(np.sort(scores), np.sort(scores[positive]))

    @property
    def negatives(self) -> int:
        return len(self.scores) - len(self.positives)

    def flagged(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many positives and how many negatives score at or above each threshold."""
        found = len(self.positives) - np.searchsorted(self.positives, thresholds)
        return found, len(self.scores) - np.searchsorted(self.scores, thresholds) - found


def columns(probabilities: np.ndarray, targets: np.ndarray) -> Iterator[Column]:
    for start in range(0, probabilities.shape[1], _CLASSES_AT_ONCE):
        block = np.ascontiguousarray(probabilities[:, start : start + _CLASSES_AT_ONCE]).T
        for position, scores in enumerate(block, start):
            yield Column.of(scores, targets[:, position] if targets.ndim == 2 else targets == position)

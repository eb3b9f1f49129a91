"""Images that belong together, such as those of one patient, and what that means for a fair score."""

import numpy as np


def class_survives(targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(N,). False where leaving an image's group out removes its class, so that a miss says nothing."""
    if targets.ndim == 2:
        return np.ones(len(targets), bool)
    width = int(targets.max()) + 1
    pairs = np.unique(groups * width + targets)
    return np.bincount(pairs % width)[targets] > 1

"""Images that belong together, such as those of one patient, and what that means for a fair score."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from regraft.analysis.results import SharedGroup
from regraft.data.table import Sample


def shares_a_group(samples: Iterable[Sample], learnt: Iterable[Sample]) -> np.ndarray:
    """For each of `samples`, whether the user put it in a group with one of `learnt`."""
    known = {sample.group for sample in learnt} - {None}
    return np.array([sample.group in known for sample in samples], bool)


def find_shared_groups(samples: Sequence[Sample]) -> tuple[SharedGroup, ...]:
    """The user's groups that lie in more than one split."""
    members = defaultdict(list)
    for row, sample in enumerate(samples):
        if sample.group is not None:
            members[sample.group].append(row)
    return tuple(
        SharedGroup(name=name, rows=tuple(rows))
        for name, rows in members.items()
        if len({samples[row].split for row in rows}) > 1
    )


def class_survives(targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(N,). False where leaving an image's group out removes its class, so that a miss says nothing."""
    if targets.ndim == 2:
        return np.ones(len(targets), bool)
    width = int(targets.max()) + 1
    pairs = np.unique(groups * width + targets)
    return np.bincount(pairs % width)[targets] > 1

"""How sure a figure is, when some images are copies of each other or come from one source."""

import math

import numpy as np

Z_95 = 1.959964


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a share seen in `count` independent trials."""
    if count <= 0:
        return 0.0, 1.0
    pull = Z_95**2 / count
    middle = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # Rounding must not leave a share of 0 or 1 outside its own interval.
    return max(0.0, min(share, middle - half)), min(1.0, max(share, middle + half))


def effective_count(outcomes: np.ndarray, groups: np.ndarray | None) -> float:
    """The number of independent images that outcomes (N,) in groups (N,) are worth.

    Copies share their outcome, so a group of them counts once. The images of one patient agree only
    in part, and count for more. This is Kish's design effect, with the agreement measured on the outcomes.
    """
    count = len(outcomes)
    if groups is None:
        return count
    _, member_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == count:
        return count
    means = np.bincount(member_of, outcomes) / sizes
    within = np.square(outcomes - means[member_of]).sum() / (count - len(sizes))
    agreement = max(0.0, 1 - within / np.var(outcomes)) if within else 1.0
    return float(count / (1 + (np.square(sizes).sum() / count - 1) * agreement))

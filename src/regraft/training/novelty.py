"""Fitting the measure behind `unfamiliar`, and setting its limit on images that it has not seen."""

import math

import numpy as np
import torch
from torch import Tensor

from regraft.model.familiarity import Familiarity

MOST_IMAGES = 4000  # more would not change a Gaussian
FALSE_ALARMS = 0.025
_FOLDS = 5
_MOST_DIRECTIONS = 128
_FEWEST_IMAGES = 8


def fit_familiarity(embeddings: Tensor) -> Familiarity:
    """From (N, D). Far fewer directions are kept than there are images, so none can be read back."""
    count, width = embeddings.shape
    if count < _FEWEST_IMAGES // 2:
        return Familiarity()
    rank = max(1, min(_MOST_DIRECTIONS, count // 4, width // 2))
    measure = Familiarity(width, rank)
    std = embeddings.std(0)
    measure.centre, measure.scale = embeddings.mean(0), std + 0.1 * std.mean() + 1e-6
    offsets = (embeddings - measure.centre) / measure.scale
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        _, spreads, directions = torch.svd_lowrank(offsets, rank)
    variances = spreads.square() / count
    rest = (offsets.square().sum() / count - variances.sum()).clamp_min(1e-6) / max(1, width - rank)
    measure.directions = directions * (1 - rest / variances.clamp_min(rest)).sqrt()
    return measure


def left_out_distances(embeddings: Tensor, groups: np.ndarray) -> Tensor:
    """Each image's distance (N,) under a measure fitted without its group."""
    folds = torch.from_numpy(np.unique(groups, return_inverse=True)[1] % _FOLDS)
    distances = torch.zeros(len(embeddings))
    for fold in folds.unique():
        distances[folds == fold] = fit_familiarity(embeddings[folds != fold])(embeddings[folds == fold])
    return distances


def set_limit(measure: Familiarity, unseen: Tensor) -> None:
    """From the distances (N,) of familiar images that the measure had not seen. With too few, nothing is flagged."""
    if len(unseen) < _FEWEST_IMAGES:
        return
    rank = math.ceil((len(unseen) + 1) * (1 - FALSE_ALARMS))
    # Too few images to reach that rank: their largest distance is only a lower bound.
    measure.limit = unseen.kthvalue(rank).values if rank <= len(unseen) else unseen.max() * 1.15

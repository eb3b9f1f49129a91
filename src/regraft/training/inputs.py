"""The preprocessing record for a run."""

from collections.abc import Sequence

import numpy as np

from regraft.data.preprocess import Preprocess, View
from regraft.data.table import Sample
from regraft.model.backbone import Backbone
from regraft.training.job import Job
from regraft.training.recipe import Recipe

_IMAGES_FOR_STATISTICS = 5000


def make_preprocess(
    job: Job, train: Sequence[Sample], backbone: Backbone, recipe: Recipe, view: View
) -> Preprocess:
    mean, std = backbone.mean, backbone.std
    if recipe.normalize == "none":
        mean, std = (0.0,) * 3, (1.0,) * 3
    elif recipe.normalize == "data":
        mean, std = _channel_statistics(job, train, view)
    return Preprocess(view=view, mean=mean, std=std, intensity=job.bank.intensity)


def _channel_statistics(
    job: Job, train: Sequence[Sample], view: View
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """From 0 to 1."""
    counts = np.zeros((3, 256))
    for pixels in job.pixel_batches(train[:: 1 + len(train) // _IMAGES_FOR_STATISTICS], view):
        counts += [np.bincount(pixels[..., channel].ravel(), minlength=256) for channel in range(3)]
    shares, levels = counts / counts.sum(1, keepdims=True), np.linspace(0, 1, 256)
    mean = shares @ levels
    std = np.sqrt(np.maximum(shares @ levels**2 - mean**2, 255**-2))
    return tuple(mean.tolist()), tuple(std.tolist())

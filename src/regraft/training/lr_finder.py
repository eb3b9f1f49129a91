"""The range test: raise the learning rate each step, and see where the loss falls fastest."""

import itertools
import math

import numpy as np

from regraft.model.freezing import start_training
from regraft.training.feed import Feed
from regraft.training.job import Job
from regraft.training.learner import Learner

_RATES = np.geomspace(1e-6, 1, 60)
_SMOOTHING = 0.8
_DIVERGED = 3  # times the least loss


def find_rate(job: Job, learner: Learner, feed: Feed) -> tuple[float, list[tuple[float, float]]]:
    """The rate to use, and each (rate, smoothed loss) tried. The learner is left as it was."""
    before, tried, running = learner.state(), [], 0.0
    batches = itertools.chain.from_iterable(map(feed.epoch, itertools.count(1)))
    start_training(learner.network)
    with job.progress.task("Finding a learning rate", len(_RATES)) as advance:
        for count, (rate, batch) in enumerate(zip(_RATES.tolist(), batches, strict=False), 1):
            loss, _, images = np.sum(job.cluster.gather(learner.step(batch, rate).tolist()), 0)
            running = _SMOOTHING * running + (1 - _SMOOTHING) * float(loss / images)
            if not math.isfinite(running):
                break
            tried.append((rate, running / (1 - _SMOOTHING**count)))
            advance(1)
            if tried[-1][1] > _DIVERGED * min(loss for _, loss in tried):
                break
    learner.restore(before)
    # At its lowest the loss is already about to rise, so step back by a factor of ten.
    settled = tried[len(tried) // 6 :] or [(float(_RATES[0]), 0.0)]
    return min(settled, key=lambda point: point[1])[0] / 10, tried

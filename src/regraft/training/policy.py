"""The planner's rules, as pure functions of what is known about the data and the machine."""

import math
from dataclasses import dataclass

from regraft.training.defaults import FAST_SIZE, FULL_SIZE, MODEST_SIZE, SMALL_SIZE

_LARGE_SIZE = 280
# To step down through under a time limit.
SIZES = (_LARGE_SIZE, FULL_SIZE, FAST_SIZE, MODEST_SIZE, 140, SMALL_SIZE, 84, 56)
_THUMBNAIL_SIDE = 56  # enlarging such images past the modest size gains nothing
_MANY_IMAGES = 20_000

# Tuning at a smaller size pays if `Diagnosis.early_lead` and the error both reach one of these pairs:
# the nearer the images are to what the backbone learnt, the more there must be to gain.
_FAR_FROM_PRETRAINING = ((0.10, 0.005), (0.03, 0.05))
_ERRORS_WORTH_SPARE_TIME = 0.01
_FEWEST_TO_TUNE = 100

_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.1, 50, 5000
_LARGEST_SHARE = 0.2


@dataclass(frozen=True)
class Diagnosis:
    """Left-out accuracy, or mean average precision for multi-label data."""

    quality: float
    early_lead: float  # how far the early stages beat the backbone's own summary: far from its pretraining
    multilabel: bool = False


@dataclass(frozen=True, kw_only=True)
class Policy:
    effort: str
    gpu: bool
    reduced_precision: bool  # which more than doubles a processor's speed

    def frozen_size(self, images: int, *, side: float = math.inf, multilabel: bool = False) -> int:
        """`side` is the longer side of a typical image."""
        thumbnails, few = side <= _THUMBNAIL_SIDE, images <= _MANY_IMAGES
        # Where one picture holds several labels, each is only a part of it, and needs the detail.
        if multilabel and side >= _LARGE_SIZE and self.effort != "fast" and (self.gpu or few):
            return _LARGE_SIZE
        if self.gpu:
            return _LARGE_SIZE if self.effort == "best" and not thumbnails else FULL_SIZE
        if self.effort == "fast":
            size = FAST_SIZE if self.reduced_precision else SMALL_SIZE
        else:
            size = FULL_SIZE if self.effort == "best" or (self.reduced_precision and few) else MODEST_SIZE
        return min(size, MODEST_SIZE) if thumbnails else size

    def worth_tuning(self, diagnosis: Diagnosis, images: int, *, spare_time: bool) -> tuple[bool, str]:
        """With the reason. `spare_time` is enough to tune at the frozen model's own size."""
        measured = "mean average precision" if diagnosis.multilabel else "accuracy"
        reached = f"reaches {diagnosis.quality:.1%} cross-validated {measured}"
        errors = 1 - diagnosis.quality
        if images < _FEWEST_TO_TUNE:
            return False, f"{images} images are too few to fine-tune on and to check the result"
        if any(diagnosis.early_lead >= lead and errors >= least for lead, least in _FAR_FROM_PRETRAINING):
            return True, (
                f"the backbone's early layers beat its last by {100 * diagnosis.early_lead:.0f} points, "
                "so these images are unlike those it learnt from"
            )
        if spare_time and errors >= _ERRORS_WORTH_SPARE_TIME:
            return True, f"there is time for it, and the frozen backbone {reached}"
        return False, f"it {reached}, and a short fine-tuning is unlikely to add to that"

    def epochs(self, images: int, *, spare_time: bool) -> float:
        """The more images, the fewer passes over each."""
        usual = 8 if spare_time else 5 if self.reduced_precision else 3
        return usual * (1.5 if self.effort == "best" and spare_time else 1) * min(2.5, (1000 / images) ** 0.4)

    def batch_size(self, images: int) -> int:
        """Small, for many steps; on a GPU, as large as still leaves some sixty steps an epoch."""
        return min(128, max(32, 2 ** round(math.log2(images / 64)))) if self.gpu else 16


def learning_rate(epochs: int, *, transformer: bool) -> float:
    return (7e-5 if epochs <= 6 else 4e-5) if transformer else 3e-4


def held_out_share(images: int, *, plain_head: bool) -> float:
    """A stacked head is refitted on the held-out images too, so they are lost only to the backbone."""
    wanted = images if plain_head else max(_HELD_OUT_SHARE * images, _FEWEST_HELD_OUT)
    return min(_LARGEST_SHARE, min(wanted, _MOST_HELD_OUT) / images)

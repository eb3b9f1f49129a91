"""Decides from the training images alone: the input size, whether to fine-tune, for how long, and with which flips."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from regraft.analysis.comparison import paired_difference
from regraft.analysis.metrics import decide_like
from regraft.data.splits import carve_validation, stratified_parts
from regraft.data.table import ImageTable, Sample
from regraft.model.backbone import Backbone, find_backbone
from regraft.model.taps import all_taps
from regraft.training import defaults
from regraft.training.budget import Costs, too_short
from regraft.training.checkpoint import interrupted_recipe
from regraft.training.diagnosis import Diagnosis, diagnose, harmless_flips
from regraft.training.features import Features
from regraft.training.head import needed_taps
from regraft.training.inputs import make_preprocess
from regraft.training.intake import Images
from regraft.training.job import Fitted, Job
from regraft.training.loop import Diverged, Lesson
from regraft.training.plain import fit_plain
from regraft.training.recipe import Recipe
from regraft.training.stacked import Frozen
from regraft.training.tuned import fit_tuned

_SIZES = (280, 224, 196, 168, 140, 112, 84, 56)  # to step down through under a time limit
_THUMBNAIL_SIDE, _THUMBNAIL_INPUT = 56, 168  # enlarging such images further gains nothing
_LARGE_PHOTO = 1_000_000  # pixels, from which decoding is slow enough to overlap with the network

_FAR_LEAD = 0.03  # see `Diagnosis.early_lead`
_ERRORS_WORTH_TUNING = 0.05
_ERRORS_WORTH_SPARE_TIME = 0.01
_FEWEST_TO_TUNE = 100
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.1, 50, 5000
_PLAIN_VAL_SHARE = 0.2
_LONG_SECONDS = 60


class Planner:
    def __init__(self, job: Job, recipe: Recipe, table: ImageTable) -> None:
        """`recipe` has been through `defaults.with_route`."""
        self.job, self.recipe = job, recipe
        self.backbone = (
            find_backbone(str(recipe.backbone), pretrained=recipe.pretrained is not False)
            if job.own.module is None
            else Backbone.standing_for(job.own.module)
        )
        own = job.own
        self._asked = recipe.asks_for_tuning() or bool(own.transform or own.loss or own.metrics)
        self._declared = [sample for sample in table.samples if sample.split == "train"]
        self._features: dict[int, Features] = {}

    def head_start(self) -> None:
        """While large photos are still being decoded, run the network on those that are ready."""
        job, recipe = self.job, self.recipe
        if (
            recipe.head == "plain"
            or recipe.split
            or recipe.normalize == "data"
            or recipe.time_limit
            or job.cluster.size > 1
        ):
            return
        first = next(job.bank.arriving(self._declared), None)
        if first and job.bank.facts[first.name].width * job.bank.facts[first.name].height >= _LARGE_PHOTO:
            features = self._frozen_features(
                self._wanted_size(thumbnails=False, images=len(self._declared)), self._declared
            )
            with job.progress.task("Reading images and extracting features", len(self._declared)) as advance:
                features.add_as_they_come(job.bank.arriving(self._declared), advance, chunk=64)

    def with_validation(self, images: Images) -> Images:
        """A plain head needs validation images to pick an epoch and to calibrate. They come from train."""
        if self.recipe.head != "plain" or self.recipe.epochs == 0 or "val" in images.table.counts():
            return images
        share = self.recipe.val_share or min(
            _PLAIN_VAL_SHARE, _MOST_HELD_OUT / len(images.table.rows("train"))
        )
        return replace(
            images, table=carve_validation(images.table, images.groups, share, self.recipe.seed or 0)
        )

    def fit(self, images: Images) -> Fitted:
        if self.recipe.head == "plain":
            recipe = defaults.for_plain_head(
                self.recipe,
                pretrained=self.backbone.weights is not None,
                transformer=self.backbone.fixed_size,
                own_transform=self.job.own.transform is not None,
            )
            return fit_plain(self.job, images, self.backbone, recipe)

        frozen = self.frozen(images, images.table.rows("train"))
        size = frozen.features.preprocess.view.size
        if self._asked:
            return self._tuned(frozen, "as asked")
        if self.recipe.effort == "fast" or self.recipe.freeze == "all":
            return self._kept_frozen(frozen, f"Fitted stacked heads to the frozen backbone at {size} px.")
        diagnosis = self.job.cluster.agree(diagnose(frozen))
        worth, reason = self._worth_tuning(diagnosis, frozen)
        if not worth and not interrupted_recipe(self.job):
            return self._kept_frozen(frozen, f"Kept the backbone frozen at {size} px: {reason}.")
        try:
            return self._better_of(frozen, self._tuned(frozen, f"because {reason}"))
        except Diverged:
            return self._kept_frozen(frozen, f"Kept the backbone frozen at {size} px: fine-tuning diverged.")

    def frozen(self, images: Images, rows: np.ndarray) -> Frozen:
        samples = images.samples(rows)
        sides = [max(facts.width, facts.height) for facts in (self.job.bank.facts[s.name] for s in samples)]
        size = self._wanted_size(thumbnails=float(np.median(sides)) <= _THUMBNAIL_SIDE, images=len(rows))
        features = self._frozen_features(size, samples)
        if self.recipe.time_limit:
            features = self._frozen_features(self._affordable_size(features, images), samples)
        elif (
            len(rows) > 2000 and (seconds := self._costs(features, images).stacked_head(size)) > _LONG_SECONDS
        ):
            self.job.progress.note(
                f"The frozen model should take about {_minutes(seconds)}, less what is cached."
            )
        frozen = Frozen.fit(features, images, rows)
        if self.job.cluster.size == 1 and not features.computed:
            self.job.progress.note("Every feature came from the cache.")
        return frozen

    def _wanted_size(self, *, thumbnails: bool, images: int) -> int:
        hardware, effort = self.job.hardware, self.recipe.effort
        if self.recipe.size or self.recipe.resize:
            return self.recipe.size or self.backbone.nearest_size(self.recipe.resize or 0, at_most=True)
        if self._asked and not hardware.is_gpu:
            size = self._tuning_size()
        elif hardware.is_gpu:
            size = _SIZES[0] if effort == "best" and not thumbnails else defaults.FULL_SIZE
        elif effort == "fast":
            size = defaults.SMALL_SIZE if hardware.dtype == torch.float32 else defaults.FAST_SIZE
        else:
            size = (
                defaults.FULL_SIZE
                if effort == "best" or (hardware.dtype != torch.float32 and images <= 20_000)
                else 168
            )
        return self.backbone.nearest_size(
            min(size, _THUMBNAIL_INPUT) if thumbnails and not hardware.is_gpu else size
        )

    def _tuning_size(self) -> int:
        return 140 if self.recipe.effort == "best" else defaults.SMALL_SIZE

    def _frozen_features(self, size: int, train: Sequence[Sample]) -> Features:
        if size not in self._features:
            network = self.backbone.create(size)
            preprocess = make_preprocess(self.job, train, self.backbone, self.recipe, self.recipe.view(size))
            taps = needed_taps(all_taps(network, size), len(train))
            self._features[size] = Features(
                self.job, network, preprocess, taps, identity=self.backbone.digest
            )
        return self._features[size]

    def _costs(self, features: Features, images: Images) -> Costs:
        train = len(images.table.rows("train"))
        return Costs(
            pace=features.pace,
            size=features.preprocess.view.size,
            train=train,
            scored=len(images.table.samples) - train,
            reduced_precision=self.job.hardware.dtype != torch.float32,
        )

    def _affordable_size(self, features: Features, images: Images) -> int:
        costs, left = self._costs(features, images), self.job.seconds_left()
        smaller = (
            []
            if self.recipe.size or self.recipe.resize
            else [self.backbone.nearest_size(s) for s in _SIZES if s < costs.size]
        )
        for size in (costs.size, *smaller):
            # Tuning that the user asked for needs the features twice, and an epoch between.
            needed = (
                2 * costs.stacked_head(size) + costs.epoch(size) if self._asked else costs.stacked_head(size)
            )
            if needed <= left:
                return size
        raise too_short(self.job, needed)

    def _worth_tuning(self, diagnosis: Diagnosis, frozen: Frozen) -> tuple[bool, str]:
        measured = "mean average precision" if frozen.images.table.multilabel else "accuracy"
        reached, errors = (
            f"it reaches {diagnosis.quality:.1%} cross-validated {measured}",
            1 - diagnosis.quality,
        )
        if len(frozen.rows) < _FEWEST_TO_TUNE:
            return False, f"{len(frozen.rows)} images are too few to fine-tune on and to check the result"
        if self.recipe.time_limit and self._affordable_epochs(frozen, self._tuning_size()) < 1:
            return False, "the time limit leaves no room to fine-tune"
        if diagnosis.early_lead >= _FAR_LEAD and errors >= _ERRORS_WORTH_TUNING:
            lead = f"{100 * diagnosis.early_lead:.0f} points"
            return (
                True,
                f"the backbone's early layers beat its last by {lead}: these images are unlike those it learnt from",
            )
        if self._has_time_to_spare(frozen) and errors >= _ERRORS_WORTH_SPARE_TIME:
            return True, f"there is time to spare, and frozen {reached}"
        return False, f"{reached}, and short fine-tuning is unlikely to add to that"

    def _has_time_to_spare(self, frozen: Frozen) -> bool:
        """To tune at the frozen model's own size. Smaller, tuning pays only for images far from the web's."""
        if self.recipe.time_limit:
            return self._affordable_epochs(frozen, frozen.features.preprocess.view.size) >= 3
        return self.job.hardware.is_gpu

    def _affordable_epochs(self, frozen: Frozen, size: int) -> float:
        costs = self._costs(frozen.features, frozen.images)
        mirror_test = costs.forward(0.3 * costs.train, costs.size)
        return (self.job.seconds_left() - costs.stacked_head(size) - mirror_test) / costs.epoch(size)

    def _plan_tuning(self, frozen: Frozen) -> Recipe:
        recipe, hardware, count = self.recipe, self.job.hardware, len(frozen.rows)
        size, spare = frozen.features.preprocess.view.size, self._has_time_to_spare(frozen)
        if not (spare or recipe.size or recipe.resize):
            size = min(size, self.backbone.nearest_size(self._tuning_size()))
        # The more images, the fewer passes over each.
        passes = (
            (8 if spare or recipe.time_limit else 4)
            * (1.5 if recipe.effort == "best" else 1)
            * min(2.5, (1000 / count) ** 0.4)
        )
        if recipe.time_limit:
            passes = min(passes, self._affordable_epochs(frozen, size))
        batch_size = int(np.clip(2 ** round(math.log2(count / 64)), 32, 128)) if hardware.is_gpu else 16
        epochs = recipe.epochs or max(1, round(passes))
        recipe = defaults.for_stacked_tuning(
            recipe.filled(size=size),
            epochs=epochs,
            batch_size=batch_size,
            lr=(7e-5 if epochs <= 5 else 4e-5) if self.backbone.fixed_size else 3e-4,
            own_transform=self.job.own.transform is not None,
        )
        if (recipe.hflip is None or recipe.vflip is None) and not self.job.own.transform:
            hflip, vflip = harmless_flips(frozen, recipe.seed or 0)
            recipe = recipe.filled(hflip=hflip, vflip=vflip)
        return recipe

    def _tuned(self, frozen: Frozen, why: str) -> Fitted:
        images, job = frozen.images, self.job
        recipe = interrupted_recipe(job) or self._plan_tuning(frozen)
        view, costs = recipe.view(0), self._costs(frozen.features, images)
        flips = {
            (True, True): "with both flips",
            (True, False): "with mirroring",
            (False, True): "with vertical flips",
        }
        mirroring = flips.get((bool(recipe.hflip), bool(recipe.vflip)), "without mirroring")
        if self.recipe.hflip is None and recipe.hflip is False:
            mirroring += " (it may change the label)"
        passes = f"{recipe.epochs} epoch{'s' * (recipe.epochs != 1)}"
        decision = f"for {passes} at {view.size} px {mirroring}, {why}."
        expected = (recipe.epochs or 0) * costs.epoch(view.size) + costs.stacked_head(view.size)
        job.progress.note(f"Fine-tuning {decision} This should take about {_minutes(expected)}.")
        train_rows, val_rows = self._held_out(images)
        lesson = Lesson(
            images=images,
            train_rows=train_rows,
            val_rows=val_rows,
            preprocess=replace(frozen.features.preprocess, view=view),
            recipe=recipe,
            seconds=max(
                1.0,
                job.seconds_left() - costs.stacked_head(view.size) - costs.forward(len(val_rows), view.size),
            ),
        )
        return replace(fit_tuned(frozen, self.backbone, lesson), decisions=(f"Fine-tuned {decision}",))

    def _held_out(self, images: Images) -> tuple[np.ndarray, np.ndarray]:
        """The rows to tune on, and those to check on: val, or else a part of train."""
        train, val = images.table.rows("train"), images.table.rows("val")
        if len(val):
            return train, val
        count = min(max(_HELD_OUT_SHARE * len(train), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
        share = self.recipe.val_share or min(_PLAIN_VAL_SHARE, count / len(train))
        names = [sample.name for sample in images.samples(train)]
        parts = stratified_parts(
            images.targets[train], images.groups[train], names, (1 - share, share), self.recipe.seed or 0
        )
        return train[parts == 0], train[parts == 1]

    def _better_of(self, frozen: Frozen, tuned: Fitted) -> Fitted:
        """The plan stands, unless the held-out images speak against it by more than noise."""
        images, held = frozen.images, tuned.held_out
        rival = frozen.finished(self.backbone, self.recipe)
        if held is None or rival.held_out is None:
            return self._kept_frozen(
                frozen, "Kept the frozen model: no image could be held out to check the tuned one."
            )
        if held.split == "val":
            known = images.without_copies_in(held.rows, frozen.rows)
            answers = rival.score(images.samples(held.rows))[known]
        else:
            known = np.isin(held.rows, rival.held_out.rows)
            answers = rival.held_out.probabilities[np.searchsorted(rival.held_out.rows, held.rows[known])]
        targets = images.targets[held.rows[known]]
        before, after = (decide_like(p, targets) == targets for p in (answers, held.probabilities[known]))
        groups = np.repeat(images.groups[held.rows[known]], targets[0].size if len(targets) else 1)
        change = paired_difference(after.ravel(), before.ravel(), groups)
        figures = (
            f"On {known.sum():,} held-out images it gets {after.mean():.1%} of labels right, "
            f"and the frozen model {before.mean():.1%}"
            if known.any()
            else "No unseen image could check it"
        )
        if self.job.cluster.agree(change.exceeds_noise and change.difference < 0):
            return replace(
                rival,
                decisions=(*tuned.decisions, f"{figures}, so the frozen one was kept."),
                tuning=replace(tuned.tuning, kept_epoch=None),
            )
        return replace(
            tuned, decisions=(*tuned.decisions, f"{figures}."), held_out=replace(held, chose_the_model=True)
        )

    def _kept_frozen(self, frozen: Frozen, decision: str) -> Fitted:
        return replace(frozen.finished(self.backbone, self.recipe), decisions=(decision,))


def _minutes(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"

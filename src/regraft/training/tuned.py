"""Fine-tuning a backbone, and then fitting stacked heads to what it has become."""

from dataclasses import replace

import numpy as np
import torch

from regraft.model.backbone import Backbone
from regraft.model.scorer import to_probabilities
from regraft.model.taps import TappedNetwork, columns_of, embedding_taps
from regraft.training import novelty
from regraft.training.calibration import fit_blend
from regraft.training.features import Features
from regraft.training.head import fit_head
from regraft.training.job import Fitted, HeldOut
from regraft.training.loop import Lesson, tune
from regraft.training.ridge import chunks
from regraft.training.stacked import Frozen, assemble, embeddings_of, examples_of, fit_stacked

# The head starts out fitted, but must follow the features as they move.
HEAD_SPEED = 4.0
# A head that is already sure of its training images would leave the backbone little to learn.
_HEAD_SOFTNESS = 0.3
_FEWEST_TO_CALIBRATE = 10


def fit_tuned(frozen: Frozen, backbone: Backbone, lesson: Lesson) -> Fitted:
    """`lesson.val_rows` are never tuned on. If they are training images, the last head learns them too."""
    job, images, recipe = frozen.features.job, lesson.images, lesson.recipe
    network = _starting_network(frozen, backbone, lesson)
    tuning = tune(job, network, replace(lesson, head_speed=HEAD_SPEED))
    features = Features(job, network.backbone, lesson.preprocess, frozen.features.taps, identity=None)

    learnt = examples_of(features, images, lesson.train_rows)
    head = fit_stacked(learnt)
    measure = novelty.fit_familiarity(embeddings_of(learnt, head.chosen_on[: novelty.MOST_IMAGES]))
    held_out, is_val = (
        None,
        images.table.samples[lesson.val_rows[0]].split == "val" if len(lesson.val_rows) else False,
    )
    if len(lesson.val_rows):
        # Left-out scores flatter a backbone that has seen the images, so only unseen ones calibrate.
        unseen = examples_of(features, images, lesson.val_rows)
        logits = torch.cat([head.logits(unseen.read(part)) for part in chunks(len(unseen))])
        fresh = images.without_copies_in(lesson.val_rows, lesson.train_rows)
        if fresh.sum() >= _FEWEST_TO_CALIBRATE:
            correction = fit_blend(logits[fresh][:, :, None], torch.from_numpy(unseen.targets[fresh]))
            logits, head = correction(logits[:, :, None]), head.recalibrated(correction)
            novelty.set_limit(measure, measure(embeddings_of(unseen, np.flatnonzero(fresh))))
        if not is_val:
            head = fit_stacked(examples_of(features, images, frozen.rows), like=head)

    fitted = assemble(features, images, job.cluster.agree(head), measure, backbone, recipe)
    if len(lesson.val_rows):
        probabilities = to_probabilities(logits + fitted.scorer.shift, images.table.multilabel).numpy()
        chose = recipe.keep != "last" or images.table.multilabel
        held_out = HeldOut(
            split="val" if is_val else "held_out",
            rows=lesson.val_rows,
            probabilities=probabilities,
            chose_the_model=chose,
        )
    return replace(
        fitted,
        held_out=held_out,
        left_out=frozen.left_out(),
        distances=frozen.familiarity()[1],
        tuning=tuning,
    )


def _starting_network(frozen: Frozen, backbone: Backbone, lesson: Lesson) -> TappedNetwork:
    """A random head would wreck the backbone's features before it learnt anything, so it starts out fitted."""
    taps = embedding_taps(frozen.features.taps)
    learnt = frozen.examples.subset(np.flatnonzero(np.isin(frozen.rows, lesson.train_rows)))
    head = fit_head(learnt, {"last": taps})
    network = TappedNetwork(
        backbone.create(lesson.preprocess.view.size), taps, learnt.classes, lesson.recipe.dropout or 0.0
    )
    network.head.load_state_dict(
        {
            "weight": _HEAD_SOFTNESS * head.weight[:, columns_of(taps, learnt.taps)],
            "bias": _HEAD_SOFTNESS * head.bias,
        }
    )
    return network

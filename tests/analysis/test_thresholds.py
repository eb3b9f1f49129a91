import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score

from regraft.analysis.thresholds import label_thresholds, operating_points, threshold_for_recall


def one_label(random, count, share, shift=0.0):
    targets = random.random((count, 1)) < share
    return expit(random.normal(4 * targets - 2 + shift, 1.5)).astype(np.float32), targets


@pytest.mark.parametrize("shift", [-3, 0, 2])
def test_the_threshold_comes_close_to_the_best_f1_on_new_images(shift):
    random = np.random.default_rng(0)
    [threshold] = label_thresholds(*one_label(random, 2000, 0.1, shift))
    scores, targets = one_label(random, 20_000, 0.1, shift)
    best = max(f1_score(targets, scores >= cut) for cut in expit(shift + np.linspace(0, 2, 9)))
    assert f1_score(targets, scores >= threshold) > best - 0.015


def test_a_rare_label_that_stands_apart_gets_a_threshold_inside_the_gap():
    scores = np.r_[np.full(200, 0.01), 0.2, 0.3][:, None]
    assert 0.03 < label_thresholds(scores, scores > 0.1)[0] < 0.17


def test_labels_without_evidence_keep_one_half():
    scores = np.tile(np.geomspace(0.001, 0.05, 200)[:, None], 3)
    targets = np.zeros((200, 3), bool)
    targets[:, 1] = True
    targets[170, 2] = True  # a lone positive, lost among the negatives
    assert label_thresholds(scores, targets).tolist() == [0.5] * 3


def test_operating_points_are_small_plain_values():
    [points] = operating_points(*one_label(np.random.default_rng(0), 100_000, 0.5))
    text = json.dumps(points)
    assert json.loads(text) == points
    assert len(text) < 1000


@pytest.mark.parametrize("min_recall", [0.01, 0.5, 0.9, 0.937, 0.99, 1.0])
def test_an_operating_point_reports_what_its_threshold_did(min_recall):
    scores, targets = one_label(np.random.default_rng(0), 3000, 0.2)
    points = operating_points(np.c_[1 - scores, scores], targets[:, 0].astype(int))
    point = threshold_for_recall(points[1], min_recall)

    flagged = scores >= point.threshold
    assert point.positives == targets.sum()
    assert point.recall == pytest.approx(flagged[targets].mean())
    assert point.precision == pytest.approx(targets[flagged].mean())
    assert min_recall <= point.recall < min_recall + 0.06
    assert point.supported == (min_recall < 1)


def test_the_asked_recall_holds_on_new_images_on_average():
    random = np.random.default_rng(0)
    new_positives, _ = one_label(random, 20_000, 1)
    chosen = [threshold_for_recall(operating_points(*one_label(random, 30, 1))[0], 0.9) for _ in range(400)]
    assert np.mean([np.mean(new_positives >= point.threshold) for point in chosen]) > 0.895


def test_too_few_positives_are_said_to_be_so():
    scores = np.array([[0.9, 0.1], [0.6, 0.4]])
    few, none = operating_points(scores, np.array([0, 0]))
    point = threshold_for_recall(few, 0.99)
    assert (point.recall, point.positives, point.supported) == (1, 2, False)
    assert point.recall_interval[0] < 0.5
    assert threshold_for_recall(none, 0.99) is None

import numpy as np
import pytest
from scipy.special import softmax

from regraft.analysis.suspects import find_suspects

CLASSES = ("ant", "bee", "cat", "dog")


def confident(random, truth, skill=4.0):
    return softmax(skill * random.normal(skill * np.eye(4)[truth]), axis=1)


def test_flipped_labels_come_first_with_the_true_class_suggested():
    random = np.random.default_rng(0)
    truth = random.integers(4, size=1000)
    targets = truth.copy()
    targets[:50] = (truth[:50] + random.integers(1, 4, 50)) % 4
    suspects = find_suspects(confident(random, truth), targets, np.arange(1000) + 7, classes=CLASSES)

    caught = [suspect for suspect in suspects[:50] if suspect.row < 57]
    assert len(suspects) >= 50
    assert len(caught) >= 47
    assert np.mean([suspect.suggested == (CLASSES[truth[suspect.row - 7]],) for suspect in caught]) > 0.95
    assert 47 <= sum(suspect.likely for suspect in suspects) <= 55


def test_clean_easy_data_gives_a_short_list():
    random = np.random.default_rng(0)
    truth = random.integers(4, size=1000)
    assert len(find_suspects(confident(random, truth, 5), truth, np.arange(1000), classes=CLASSES)) < 5


def test_a_model_that_knows_nothing_accuses_nobody():
    random = np.random.default_rng(0)
    probabilities, targets = random.dirichlet([30] * 4, 1000), random.integers(4, size=1000)
    suspects = find_suspects(probabilities, targets, np.arange(1000), classes=CLASSES)
    assert len(suspects) <= 250
    assert not any(suspect.likely for suspect in suspects)


def test_a_class_too_rare_to_learn_is_not_called_wrong():
    probabilities = np.tile([0.97, 0.01, 0.01, 0.01], (24, 1))
    targets = np.array([0] * 20 + [1, 1, 1, 2])
    suspects = find_suspects(probabilities, targets, np.arange(24), classes=CLASSES)
    assert [(suspect.row, suspect.likely) for suspect in suspects] == [(20, False), (21, False), (22, False)]


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("multilabel", [False, True])
def test_one_image_or_none_has_no_suspects(count, multilabel):
    targets = np.ones((count, 4), bool) if multilabel else np.ones(count, int)
    assert find_suspects(np.full((count, 4), 0.25), targets, np.arange(count), classes=CLASSES) == ()


def test_multi_label_suggestions_add_and_remove_labels():
    probabilities = np.array([[0.9, 0.1], [0.9, 0.95], [0.01, 0.1], [0.1, 0.4], [0.1, 0.9], [0.1, 0.35]])
    targets = np.array([[1, 0], [1, 0], [1, 0], [0, 0], [0, 1], [0, 1]], bool)
    suspects = find_suspects(probabilities, targets, np.arange(6), [0.5, 0.3], classes=CLASSES[:2])
    assert [(suspect.row, suspect.suggested, suspect.likely) for suspect in suspects] == [
        (2, (), True),
        (1, ("ant", "bee"), True),
        (3, ("bee",), False),
    ]

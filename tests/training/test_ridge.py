import numpy as np
import pytest
import torch

from regraft.training.ridge import Ridge


def solve(features, targets, strength):
    """Ridge regression with a free intercept, as a function of new features."""
    centre, mean = features.mean(0), targets.mean(0)
    centred = features - centre
    gram = centred.T @ centred + strength * torch.eye(features.shape[1])
    weights = torch.linalg.solve(gram, centred.T @ (targets - mean))
    return lambda new: (new - centre) @ weights + mean


@pytest.mark.parametrize("width", [100, 6], ids=["kernel", "normal equations"])
@pytest.mark.parametrize("penalty", [0.01, 4.0])
def test_leaving_groups_out_in_closed_form_matches_refitting(width, penalty):
    random = np.random.default_rng(0)
    # One group outnumbers the six features, which takes the other side of the solver.
    groups = random.permutation(np.repeat(np.arange(16), [*[1] * 10, 2, 2, 3, 3, 5, 15]))
    features, targets = (torch.tensor(random.normal(size=(40, size))).float() for size in (width, 3))
    features, targets = features - features.mean(0), targets - targets.mean(0)

    ridge = Ridge.fit(lambda positions: (features[positions], targets[positions]), 40, width)
    (scores,) = ridge.left_out_scores(np.arange(40), targets, groups, (penalty,))

    fitted = solve(features, targets, penalty * width)(features)
    torch.testing.assert_close(features @ ridge.weights(penalty), fitted, atol=1e-3, rtol=0)
    for group in range(16):
        out = groups == group
        expected = solve(features[~out], targets[~out], penalty * width)(features[out])
        torch.testing.assert_close(scores[out], expected, atol=3e-3, rtol=0)

"""Turning out-of-sample scores into probabilities that mean what they say."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

FEWEST_TO_CALIBRATE = 10
# How firmly each label of multi-label data is held to the slope that all labels share.
_SLOPE_PRIOR = 2.0


@dataclass(frozen=True)
class Blend:
    """logits = (weights · scores) × scale + shift, for scores from G sources."""

    weights: Tensor  # (G,), never negative
    scale: Tensor  # (C,)
    shift: Tensor  # (C,)

    def __call__(self, scores: Tensor) -> Tensor:
        """(N, C, G) -> logits (N, C)."""
        return scores @ self.weights * self.scale + self.shift


def fit_blend(scores: Tensor, targets: Tensor, *, start: float = 1.0) -> Blend:
    """Minimise cross-entropy. Scores are (N, C, G); targets are positions (N,) or booleans (N, C)."""
    from scipy.optimize import minimize

    count, classes, sources = scores.shape
    multilabel = targets.ndim == 2
    soft = _softened(targets, classes).to(scores)
    free = 2 * classes if multilabel else 0

    def unpack(values: Tensor) -> Blend:
        if not multilabel:
            return Blend(values, scores.new_ones(classes), scores.new_zeros(classes))
        weights, log_scale, shift = values.split([sources, classes, classes])
        return Blend(weights, log_scale.exp(), shift)

    def loss_and_gradient(point: object) -> tuple[float, object]:
        with torch.enable_grad():
            values = torch.tensor(point, dtype=scores.dtype, device=scores.device, requires_grad=True)
            blend = unpack(values)
            if multilabel:
                loss = F.binary_cross_entropy_with_logits(blend(scores), soft, reduction="sum")
                loss = loss + _SLOPE_PRIOR * blend.scale.log().square().sum()
            else:
                loss = F.cross_entropy(blend(scores), soft, reduction="sum")
            (gradient,) = torch.autograd.grad(loss / count, values)
        return loss.item() / count, gradient.double().cpu().numpy()

    first = [start / sources] * sources + [0.0] * free
    bounds = [(1e-3 * start / sources, None)] * sources + [(-20, 20)] * free
    best = (
        minimize(
            loss_and_gradient, first, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 100}
        ).x
        if count
        else first
    )
    return unpack(torch.tensor(best).to(scores))


def _softened(targets: Tensor, classes: int) -> Tensor:
    """Platt's rule: N right answers justify (N + 1) / (N + 2), not certainty."""
    if targets.ndim == 2:
        positives = targets.sum(0)
        return torch.where(targets, (positives + 1) / (positives + 2), 1 / (len(targets) - positives + 2))
    doubt = 1 / (len(targets) + 2)
    return torch.where(F.one_hot(targets, classes).bool(), 1 - doubt, doubt / (classes - 1))

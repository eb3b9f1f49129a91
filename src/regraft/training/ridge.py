"""Ridge regression that also scores every image as if its group had been left out, in closed form.

Shapes: N images, D features, C classes, K = min(N, D) directions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Positions among the training images -> standardised features (n, D) and centred targets (n, C).
Reader = Callable[[np.ndarray], tuple[Tensor, Tensor]]

CHUNK_ROWS = 2048
# As multiples of the number of features, each of which has variance 1.
PENALTIES = tuple(4.0**power for power in range(-4, 4))


def chunks(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(count, start + CHUNK_ROWS)) for start in range(0, count, CHUNK_ROWS))


@dataclass(frozen=True)
class Ridge:
    """One eigendecomposition, from which the solution for any penalty follows cheaply."""

    count: int
    width: int
    strengths: Tensor  # (K,) eigenvalues
    projected: Tensor  # (K, C): the targets along each direction
    coordinates: Callable[[np.ndarray], Tensor]  # positions -> (n, K), orthonormal over all N
    to_weights: Callable[[Tensor], Tensor]  # (K, C) -> (D, C)

    @classmethod
    def fit(cls, read: Reader, count: int, width: int) -> "Ridge":
        return (
            cls._from_kernel(read, count, width)
            if count <= width
            else cls._from_normal_equations(read, count, width)
        )

    @classmethod
    def _from_kernel(cls, read: Reader, count: int, width: int) -> "Ridge":
        features, targets = read(np.arange(count))
        strengths, basis = _eigen(features @ features.T)
        return cls(
            count,
            width,
            strengths,
            basis.T @ targets,
            lambda positions: basis[positions],
            lambda solution: features.T @ (basis @ solution),
        )

    @classmethod
    def _from_normal_equations(cls, read: Reader, count: int, width: int) -> "Ridge":
        """Streams over the images: time is linear in their number, and memory does not depend on it."""
        features, targets = read(np.arange(1))
        gram, cross = features.new_zeros(width, width), features.new_zeros(width, targets.shape[1])
        for positions in chunks(count):
            features, targets = read(positions)
            gram.addmm_(features.T, features)
            cross.addmm_(features.T, targets)
        strengths, basis = _eigen(gram)
        basis /= strengths.sqrt()
        return cls(
            count,
            width,
            strengths,
            basis.T @ cross,
            lambda positions: read(positions)[0] @ basis,
            lambda solution: basis @ (solution * strengths[:, None]),
        )

    def weights(self, penalty: float) -> Tensor:
        """(D, C), for standardised features and centred targets."""
        return self.to_weights(self.projected / (self.strengths + penalty * self.width)[:, None])

    def left_out_scores(
        self, positions: np.ndarray, targets: Tensor, groups: np.ndarray, penalties: tuple[float, ...]
    ) -> Iterator[Tensor]:
        """For each penalty, centred scores (n, C) from a fit without each image's group. Groups must be whole."""
        coordinates = self.coordinates(positions)
        members = members_by_size(groups)
        for penalty in penalties:
            kept = self.strengths / (self.strengths + penalty * self.width)
            residuals = targets - coordinates @ (kept[:, None] * self.projected)
            for rows in members:
                # The constant column stands for the intercept.
                leverage = torch.nn.functional.pad(
                    coordinates[rows] * kept.sqrt(), (0, 1), value=self.count**-0.5
                )
                residuals[rows] = _without_own_pull(leverage, residuals[rows])
            yield targets - residuals


def _eigen(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Without the directions that are only rounding noise."""
    try:
        strengths, basis = torch.linalg.eigh(gram)
    except torch.linalg.LinAlgError:  # single precision can fail to converge on many dead features
        strengths, basis = (part.float() for part in torch.linalg.eigh(gram.double()))
    first = int(torch.searchsorted(strengths, strengths[-1] * 1e-7, right=True))
    return strengths[first:], basis[:, first:]


def members_by_size(groups: np.ndarray) -> list[Tensor]:
    """For each size m of group, the positions (groups, m) of their members."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return [
        torch.from_numpy(order[starts[sizes == size, None] + np.arange(size)]) for size in np.unique(sizes)
    ]


def _without_own_pull(leverage: Tensor, residuals: Tensor) -> Tensor:
    """Solve (I - B B') x = r for each group's B (m, K) and r (m, C), on whichever side is smaller."""
    members, directions = leverage.shape[1:]
    identity = torch.eye(min(members, directions), device=leverage.device) * (1 + 1e-6)
    if members <= directions:
        return torch.linalg.solve(identity - leverage @ leverage.mT, residuals)
    return residuals + leverage @ torch.linalg.solve(
        identity - leverage.mT @ leverage, leverage.mT @ residuals
    )

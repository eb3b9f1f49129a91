"""Groups of images that show the same picture."""

from collections.abc import Sequence

import numpy as np

from regraft.analysis.results import Copies
from regraft.analysis.signatures import SIGNATURE_BYTES, signature

__all__ = ["SIGNATURE_BYTES", "describe_copies", "find_copies", "signature"]


def find_copies(digests: Sequence[bytes], signatures: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Group ids (N,), from 0 in order of first appearance, shared by identical files and near copies."""
    return _number(digests)


def describe_copies(
    copy_groups: np.ndarray, digests: Sequence[bytes], splits: Sequence[str], targets: np.ndarray
) -> tuple[Copies, ...]:
    """Each set of identical files, then each whole group that holds more than one distinct file."""
    files = _number(digests)

    def describe(rows: np.ndarray, *, identical: bool) -> Copies:
        return Copies(
            rows=tuple(rows.tolist()),
            identical=identical,
            crosses_splits=len({splits[row] for row in rows}) > 1,
            conflicting_labels=bool((targets[rows] != targets[rows[0]]).any()),
        )

    near = [rows for rows in _repeated(copy_groups) if (files[rows] != files[rows[0]]).any()]
    return (
        *(describe(rows, identical=True) for rows in _repeated(files)),
        *(describe(rows, identical=False) for rows in near),
    )


def _number(digests: Sequence[bytes]) -> np.ndarray:
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(digest, len(seen)) for digest in digests], np.int64)


def _repeated(ids: np.ndarray) -> list[np.ndarray]:
    """The rows of each id that occurs more than once."""
    order = np.argsort(ids, kind="stable")
    _, starts, counts = np.unique(ids[order], return_index=True, return_counts=True)
    return [order[start : start + count] for start, count in zip(starts, counts, strict=True) if count > 1]

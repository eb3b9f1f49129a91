"""How many images each class has in each split."""

from collections import Counter
from dataclasses import dataclass

from regraft.data.table import SPLITS, ImageTable, Split


@dataclass(frozen=True)
class ClassCount:
    label: str
    by_split: dict[Split, int]
    total: int


def count_classes(table: ImageTable) -> list[ClassCount]:
    """Smallest first: those are the classes that a reader must not miss."""
    found = Counter((label, sample.split) for sample in table.samples for label in sample.labels)
    counts = []
    for label in table.classes:
        by_split = {split: found[label, split] for split in SPLITS}
        counts.append(ClassCount(label, by_split, sum(by_split.values())))
    return sorted(counts, key=lambda count: count.total)

"""Whatever the user brought, as one table of images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from regraft.data.options import DataOptions
from regraft.data.suffixes import IMAGE_SUFFIXES
from regraft.data.table import ImageTable, Sample, Split
from regraft.errors import DataError

_SPLITS: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "test": "test"}


def scan(data: object, options: DataOptions | None = None) -> ImageTable:
    root = str(data)
    samples = []
    for path in image_files([root]):
        parts = Path(os.path.relpath(path, root)).parts
        split = _SPLITS.get(parts[0])
        if len(parts) > (2 if split else 1):
            samples.append(Sample(path, "/".join(parts), path, (parts[1 if split else 0],), split or "train"))
    if not samples:
        raise DataError(f"{root}: no images in class folders. Put each class in a folder of its own.")
    classes = tuple(sorted({sample.labels[0] for sample in samples}))
    return ImageTable(samples=samples, classes=classes, origin=root, reading=("Labels are folder names.",))


def describe(table: ImageTable) -> list[str]:
    return [f"{table.origin}: {len(table.samples)} images in {len(table.classes)} classes", *table.reading]


def image_files(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        for name in sorted(os.listdir(path)):
            child = os.path.join(path, name)
            if os.path.isdir(child) or os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES:
                yield from image_files([child])

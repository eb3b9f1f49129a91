"""What is read from one dataset object, and how such parts become a table."""

import sys
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from regraft.data.table import ImageTable, Sample, Source, Split
from regraft.data.words import natural_order, split_of
from regraft.errors import DataError

Labels = tuple[str, ...] | None  # None where the dataset withholds them


class Item(NamedTuple):
    source: Source
    name: str
    labels: Labels
    group: str | None = None


@dataclass(frozen=True)
class Part:
    items: list[Item]
    notes: list[str] = field(default_factory=list)


def instance_of(value: object, module: str, *classes: str) -> bool:
    """Like `isinstance`, without the import: if the module is not loaded, nothing can be of its classes."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], c) for c in classes)
    )


def plain(value: Any) -> Any:
    """Tensors and NumPy values as Python's own."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def name_labels(
    targets: Sequence[Any], names: Sequence[str] | None, origin: str, *, lists_are_indices: bool = False
) -> list[Labels]:
    """Each target (a name, a position, a list of either, a row of 0 and 1) -> class names."""
    targets = [plain(target) for target in targets]
    if not lists_are_indices and _are_indicator_rows(targets):
        if names is not None and len(names) != len(targets[0]):
            names = None
        targets = [[index for index, present in enumerate(row) if present] for row in targets]
    # -1 marks a withheld label, except where it stands beside 1 as one of two unnamed classes.
    withheld = -1 if names or 1 not in targets or 0 in targets else None

    def name(target: object) -> str:
        if isinstance(target, str):
            return unicodedata.normalize("NFC", target).strip()
        if not isinstance(target, Real) or not float(target).is_integer():
            raise DataError(
                f"{origin}: the label {target!r:.40} is not a class. Give names or whole numbers."
            )
        position = int(float(target))
        if names and not 0 <= position < len(names):
            raise DataError(
                f"{origin}: the label {position} is not among its {len(names)} class names. "
                "Number the classes from 0."
            )
        return name(names[position]) if names else str(target if isinstance(target, bool) else position)

    return [
        None
        if target in (None, "", withheld)
        else tuple(dict.fromkeys(map(name, target if isinstance(target, list) else [target])))
        for target in targets
    ]


def _are_indicator_rows(targets: Sequence[Any]) -> bool:
    width = len(targets[0]) if targets and isinstance(targets[0], list) else 0
    return width > 1 and all(
        isinstance(row, list) and len(row) == width and all(value in (0, 1) for value in row)
        for row in targets
    )


def join_parts(parts: Mapping[str, Part], origin: str) -> ImageTable:
    """`parts` are keyed by the name of their split, or by "" if there is only the one."""
    samples: dict[str, Sample] = {}
    unlabelled = repeats = 0
    for key, part in parts.items():
        labelled = [item for item in part.items if item.labels is not None]
        unlabelled += len(part.items) - len(labelled)
        split = _split_named(key, origin) if key and labelled else "train"
        for source, name, labels, group in labelled:
            name = f"{key}/{name}" if key else name
            repeats += name in samples
            path = source if isinstance(source, str) else name
            samples[name] = Sample(source, name, path, labels or (), split, group)
    classes = sorted({label for sample in samples.values() for label in sample.labels}, key=natural_order)
    if not classes:
        raise DataError(f"{origin} has no labelled image. Give (image, label) items, or name a label_column.")
    notes = list(dict.fromkeys(note for part in parts.values() for note in part.notes))
    if repeats:
        notes.append(f"{repeats:,} repeated entries count once; --balance evens out classes.")
    return ImageTable(
        samples=list(samples.values()),
        classes=tuple(classes),
        origin=origin,
        multilabel=any(len(sample.labels) != 1 for sample in samples.values()),
        unlabelled=unlabelled,
        reading=tuple(notes),
    )


def _split_named(key: str, origin: str) -> Split:
    if split := split_of(key):
        return split
    raise DataError(f"{origin}: {key!r} is not a split. Give a dict with the keys train, val and test.")

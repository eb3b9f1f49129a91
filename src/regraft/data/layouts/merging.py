"""The rows of one or more tables as one reading, alone or on top of what folders say."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from regraft.data.layouts.reading import Reading
from regraft.data.layouts.tables import Row, Rows
from regraft.data.table import Sample, Skipped, Split
from regraft.data.words import folder_of, listed, splits_of_paths
from regraft.errors import DataError

# Above this share of images, rows that repeat an image with another label are a format and not a slip.
MIN_LONG_FORMAT_SHARE = 0.1


def reading_of(rows: Rows, origin: str, multilabel: bool | None) -> Reading:
    merged, repeated = _one_row_each(rows.rows, origin)
    labelled = [row for row in merged.values() if row.labels is not None]
    missing = list(dict.fromkeys(rows.missing))
    if not labelled and missing:
        raise DataError(
            f"{origin}: no image of the table was found. {missing[0].path} was {missing[0].reason}. "
            "Pass the folder of the images as --image-root."
        )
    if repeated and multilabel is None and len(repeated) < MIN_LONG_FORMAT_SHARE * len(labelled):
        raise DataError(
            f"{origin}: several rows give different labels to {listed(repeated, 3)}. Correct the table, or "
            "pass --multilabel to keep all the labels or --no-multilabel to leave such images out."
        )
    from_paths = splits_of_paths(
        {folder_of(row.image.name) for row in labelled},
        {label for row in labelled for label in row.labels or ()},
    )
    samples = [
        _sample(row, row.split or from_paths[folder_of(row.image.name)] or "train") for row in labelled
    ]
    # A split whose every row is empty or zero is waiting for its answers.
    answered = {sample.split for sample in samples if sample.labels}
    samples = sorted((s for s in samples if s.split in answered), key=lambda sample: sample.name.split("/"))
    if multilabel is None:
        has_none = rows.has_flags and not all(sample.labels for sample in samples)
        multilabel = has_none or any(len(sample.labels) > 1 for sample in samples)
    ambiguous = [] if multilabel else [sample for sample in samples if len(sample.labels) > 1]
    if not multilabel:
        samples = [sample for sample in samples if len(sample.labels) == 1]
    return Reading(
        samples=samples,
        source=_source(rows),
        notes=_split_notes(samples, labelled),
        multilabel=multilabel,
        seen=len(merged),
        skipped=[*missing, *(Skipped(sample.path, "has several labels") for sample in ambiguous)],
    )


def supplemented(reading: Reading, rows: Rows, origin: str) -> Reading:
    """Folders name the classes; tables add splits, groups and the labels of images outside class folders."""
    merged, _ = _one_row_each(rows.rows, origin)
    names = _class_names(reading, merged, origin)
    samples = [
        replace(sample, split=row.split or sample.split, group=row.group)
        if (row := merged.pop(sample.name, None))
        else sample
        for sample in reading.samples
    ]
    classes = reading.classes()
    for row in merged.values():
        split = reading.open_folders.get(folder_of(row.image.name))
        if split and row.labels:
            label = names.get(row.labels, row.labels)
            if len(label) != 1 or label[0] not in classes:
                raise _contradiction(origin, row, "no folder of that name")
            samples.append(_sample(replace(row, labels=label), row.split or split))
    note = f"Splits, groups and further labels also come from {listed(rows.used)}."
    return replace(
        reading, samples=samples, notes=[*reading.notes, note], skipped=list(dict.fromkeys(rows.missing))
    )


class Contradiction(DataError):
    """Folders and a table both give labels, and they differ."""


def _class_names(
    reading: Reading, rows: dict[str, Row], origin: str
) -> dict[tuple[str, ...], tuple[str, ...]]:
    """The folder for each of the table's labels, which may number or respell the same classes."""
    classes = reading.classes()
    names: dict[tuple[str, ...], tuple[str, ...]] = {}
    label_of: dict[tuple[str, ...], tuple[str, ...]] = {}
    for sample in reading.samples:
        row = rows.get(sample.name)
        if row is None or not row.labels:
            continue
        is_other_class = len(row.labels) != 1 or (row.labels[0] in classes and row.labels != sample.labels)
        folder = names.setdefault(row.labels, sample.labels)
        if is_other_class or folder != sample.labels or label_of.setdefault(folder, row.labels) != row.labels:
            raise _contradiction(origin, row, f"it in {sample.labels[0]!r}")
    return names


def _contradiction(origin: str, row: Row, folders_have: str) -> Contradiction:
    return Contradiction(
        f"{origin}: {row.table} labels {row.image.name} {listed(map(repr, row.labels or ()))}, but the "
        f"folders have {folders_have}. Pass --labels-from folders or --labels-from {row.table}."
    )


def _one_row_each(rows: Iterable[Row], origin: str) -> tuple[dict[str, Row], list[str]]:
    """Also the images that one table lists again with another label."""
    by_table: dict[tuple[str, str], Row] = {}
    repeated = {}
    for row in rows:
        first = by_table.setdefault((row.table, row.image.name), row)
        if first is not row:
            both = _joined(first, row, origin)
            if first.labels and row.labels and first.labels != row.labels:
                both = replace(both, labels=tuple(sorted({*first.labels, *row.labels})))
                repeated[row.image.name] = True
            by_table[row.table, row.image.name] = both
    merged: dict[str, Row] = {}
    for row in by_table.values():
        first = merged.setdefault(row.image.name, row)
        if first is not row:
            if first.labels and row.labels and first.labels != row.labels:
                raise DataError(
                    f"{origin}: {first.table} and {row.table} label {row.image.name} differently. "
                    "Name the right table with --labels-from."
                )
            merged[row.image.name] = _joined(first, row, origin)
    return merged, list(repeated)


def _joined(first: Row, row: Row, origin: str) -> Row:
    if first.split and row.split and first.split != row.split:
        raise DataError(
            f"{origin}: {row.image.name} is in {first.split} by {first.table} and in {row.split} by "
            f"{row.table}. Keep it in one split, or name the tables to use with --labels-from."
        )
    labelled = first if first.labels or row.labels is None else row
    return replace(labelled, split=first.split or row.split, group=first.group or row.group)


def _sample(row: Row, split: Split) -> Sample:
    return Sample(row.image.source, row.image.name, row.image.path, row.labels or (), split, row.group)


def _source(rows: Rows) -> str:
    alike = defaultdict(list)
    for table, roles in rows.sources.items():
        alike[roles].append(table)
    return " ".join(f"Read {listed(tables, 3)}: {roles}." for roles, tables in alike.items())


def _split_notes(samples: list[Sample], rows: list[Row]) -> list[str]:
    if all(sample.split == "train" for sample in samples) or all(row.split for row in rows):
        return []
    return ["Splits that no table states come from the images' folders."]

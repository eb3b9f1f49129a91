"""Tables of file names and labels, read into samples."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from regraft.data.layouts import columns
from regraft.data.layouts.cells import Labels, cell_reader, is_flags, labels_from_flags
from regraft.data.layouts.finder import ImageFinder, as_path
from regraft.data.layouts.sheet import Sheet
from regraft.data.options import DataOptions
from regraft.data.table import Sample, Skipped, Split
from regraft.data.words import listed, nfc, split_of, splits_of_paths, words
from regraft.errors import DataError


@dataclass(frozen=True)
class Table:
    name: str  # within the data, with the sheet's name behind it where there are several
    folder: str  # where its relative paths start
    sheet: Sheet


@dataclass(frozen=True, slots=True)
class Row:
    image: Sample
    labels: Labels
    split: Split | None
    group: str | None
    table: str
    split_is_stated: bool  # in a column, and not just by the table's name


@dataclass
class Rows:
    rows: list[Row] = field(default_factory=list)
    missing: dict[Skipped, tuple[str, ...]] = field(default_factory=dict)  # with the labels of each
    sources: dict[str, str] = field(default_factory=dict)  # for each table with labels, the columns taken
    used: list[str] = field(default_factory=list)  # the tables that gave anything
    doubts: list[DataError] = field(default_factory=list)  # why a table's labels were passed over
    has_flags: bool = False  # in 0/1 columns, no label is an answer; an empty cell alone is not
    has_absolute_paths: bool = False
    options_used: set[str] = field(default_factory=set)


@dataclass
class _Roles:
    labels: list[int]
    split: int | None
    group: int | None


def read_tables(
    tables: Sequence[Table],
    finder: ImageFinder,
    options: DataOptions,
    known: Collection[str] = (),
    *,
    names_are_splits: bool = True,
) -> Rows:
    """`known` are the classes that folders or names give; then a table need not give labels."""
    _check_chosen_columns(tables, options)
    result = Rows()
    roles = _roles([table.sheet for table in tables], options, known, result.doubts)
    result.has_flags = any(len(role.labels) > 1 for role in roles)
    labels: list[list[Labels]] = [[None] * len(table.sheet.columns[0]) for table in tables]
    try:
        if not options.labels_in_paths:
            labels = _labels(tables, roles, options, known)
    except DataError as doubt:
        if not known:
            raise
        result.doubts.append(doubt)  # the splits and the groups hold all the same
    named = _splits_of_names([table.name for table in tables], known)
    for table, role, own in zip(tables, roles, labels, strict=True):
        sheet = table.sheet
        cells = sheet.columns[sheet.image]
        in_column: list[Split | None] = [None] * len(cells)
        if role.split is not None:
            in_column = columns.read_splits(sheet, role.split)
        likely = [split or named[table.name] for split in in_column]
        splits = likely if names_are_splits else in_column
        groups = [""] * len(cells) if role.group is None else sheet.columns[role.group]
        hint = sheet.columns[role.labels[0]] if len(role.labels) == 1 else None
        images = finder.find_all(cells, table.folder, likely, hint)
        fields = zip(cells, images, own, splits, in_column, groups, strict=True)
        rows = []
        for cell, image, labelled, split, stated, group in fields:
            if image:
                rows.append(Row(image, labelled, split, nfc(group) or None, table.name, bool(stated)))
            elif labelled is not None:
                lost = Skipped(cell, finder.tried(cell, table.folder))
                result.missing[lost] = (*result.missing.get(lost, ()), *labelled)
        result.rows += rows
        result.has_absolute_paths |= os.path.isabs(as_path(cells[0]))
        if any(own) or role.group is not None or any(splits):
            result.used.append(table.name)
            result.options_used |= _options_used(rows)
        if role.labels:
            result.sources[table.name] = _described(sheet, role)
    return result


def _options_used(rows: Sequence[Row]) -> set[str]:
    """A column counts only if it says something about an image that was found."""
    effects = {
        "split_column": any(row.split_is_stated for row in rows),
        "group_column": any(row.group for row in rows),
        **dict.fromkeys(("labels_from", "image_column", "label_column", "skip_missing"), bool(rows)),
    }
    return {name for name, has_effect in effects.items() if has_effect}


def _check_chosen_columns(tables: Sequence[Table], options: DataOptions) -> None:
    sheets = [table.sheet for table in tables]
    if options.label_column and not any(
        columns.chosen_labels(sheet, options.label_column) for sheet in sheets
    ):
        raise sheets[0].no_column(options.label_column, "--label-column")
    columns.check_chosen(sheets, options)


def _roles(
    sheets: Sequence[Sheet], options: DataOptions, known: Collection[str], doubts: list[DataError]
) -> list[_Roles]:
    roles = []
    for sheet in sheets:
        labels = columns.chosen_labels(sheet, options.label_column) if options.label_column else []
        split, group = columns.split_and_group(
            sheet, options, labels, known if options.labels_in_paths else ()
        )
        if not options.label_column and not _lacks_labels(sheet, sheets):
            try:
                labels = columns.label_columns(sheet, {split, group}, known)
            except DataError as doubt:
                if not known:
                    raise
                if sheet.header and not options.labels_in_paths:
                    doubts.append(doubt)
        roles.append(_Roles(labels, split, group))
    # A table too short for its labels to repeat is like the longer one beside it.
    pairs = list(zip(sheets, roles, strict=True))
    like = {
        (tuple(sheet.header), len(sheet.columns), sheet.image): r.labels for sheet, r in pairs if r.labels
    }
    for sheet, role in pairs if not known else ():
        role.labels = role.labels or like.get((tuple(sheet.header), len(sheet.columns), sheet.image), [])
    return roles


def _lacks_labels(sheet: Sheet, sheets: Sequence[Sheet]) -> bool:
    """A competition's test.csv has the columns of its train.csv, all but the labels."""
    fuller = [other for other in sheets if sheet.header and set(sheet.header) < set(other.header)]
    if not fuller or columns.named_labels(sheet):
        return False
    # An export with 0/1 columns may leave out a class that one split lacks.
    return any(map(columns.named_labels, fuller)) or sum(map(is_flags, sheet.columns)) < 2


def _labels(
    tables: Sequence[Table], roles: Sequence[_Roles], options: DataOptions, known: Collection[str]
) -> list[list[Labels]]:
    single = [
        (table.sheet, role.labels[0])
        for table, role in zip(tables, roles, strict=True)
        if len(role.labels) == 1
    ]
    if single:
        cells = {cell for sheet, column in single for cell in sheet.columns[column]}
        sheet, column = single[0]
        are_classes = bool(known) and all(nfc(cell) in known for cell in cells - {""})
        read = cell_reader(
            cells, sheet.path, " ".join(sheet.words(column)), False if are_classes else options.multilabel
        )
    found: list[list[Labels]] = []
    for table, role in zip(tables, roles, strict=True):
        if len(role.labels) > 1:
            found.append(labels_from_flags(table.sheet, role.labels))
        elif role.labels:
            found.append(list(map(read, table.sheet.columns[role.labels[0]])))
        else:
            found.append([None] * len(table.sheet.columns[0]))
    return found


def _splits_of_names(names: Sequence[str], classes: Collection[str]) -> dict[str, Split | None]:
    """train.csv declares its split; trainval.txt leaves it to train.txt and val.txt, if they are there."""
    plain = splits_of_paths(names, classes)
    loose = {name: split_of(name.rpartition("/")[2]) for name in names}
    if len(set(loose.values()) - {None}) > 1:
        plain = {name: loose[name] or plain[name] for name in names}
    if "val" in plain.values():
        return {name: None if _is_train_and_val(name) else split for name, split in plain.items()}
    return plain


def _is_train_and_val(name: str) -> bool:
    own = words(name)
    return "trainval" in own or {"train", "val"} <= set(map(split_of, own))


def _described(sheet: Sheet, role: _Roles) -> str:
    parts = [f"images in {sheet.title(sheet.image)}", f"labels in {listed(map(sheet.title, role.labels))}"]
    parts += [
        f"{noun} in {sheet.title(column)}"
        for noun, column in (("splits", role.split), ("groups", role.group))
        if column is not None
    ]
    return "; ".join(parts)

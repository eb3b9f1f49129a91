"""Where the labels of a folder or an archive are: in its folders, its tables or its file names."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from regraft.data.grid import parse_grids
from regraft.data.layouts.columns import holds_predictions, named_labels
from regraft.data.layouts.filenames import label_by_names, label_by_pattern
from regraft.data.layouts.finder import ImageFinder
from regraft.data.layouts.folders import read_folders
from regraft.data.layouts.listing import Listing
from regraft.data.layouts.merging import Contradiction, reading_of, supplemented
from regraft.data.layouts.reading import Reading
from regraft.data.layouts.sheet import Sheet, find_sheet
from regraft.data.layouts.tables import Table, read_tables
from regraft.data.layouts.words import is_image, listed, splits_of_paths, suffix_of, words
from regraft.data.options import DataOptions
from regraft.data.records import Grid
from regraft.errors import DataError

MAX_TABLES_IN_A_FOLDER = 200

Problems = dict[str, DataError]  # by the name of the table

# What regraft, a competition or the author wrote about the data, rather than its labels.
_NOT_LABELS = re.compile(
    r"(^|/)(history\.csv|(readme|licen[cs]e|cat_to_name)[^/]*"
    r"|[^/]*(corrections|predictions|submission)[^/]*)$",
    re.IGNORECASE,
)


def read_listing(listing: Listing, images: Listing, options: DataOptions) -> Reading:
    """`images` is the listing itself, unless --image-root names another."""
    if options.label_pattern:
        return label_by_pattern(listing, options.label_pattern)
    if options.labels_from == "names":
        splits = splits_of_paths(listing.images)
        unlabelled = Reading(
            samples=[], open_folders={folder: splits[folder] or "train" for folder in splits}
        )
        return label_by_names(listing, unlabelled, insist=True) or unlabelled
    if options.labels_from == "folders" or options.class_level:
        return read_folders(listing, options.class_level)

    finder = ImageFinder(images.root, images)
    tables, problems = _find_tables(listing, finder, options)
    if options.wants_table and not tables:
        raise next(iter(problems.values())) if problems else _no_table(listing, options)
    by_folder: Reading | DataError
    try:
        by_folder = read_folders(images)
    except DataError as doubt:
        by_folder = doubt
    if isinstance(by_folder, Reading) and len(by_folder.classes()) > 1 and not options.wants_table:
        reading = _with_tables(by_folder, tables, finder, options, problems)
        tables_gave_labels = len(reading.samples) > len(by_folder.samples)
        return reading if tables_gave_labels else label_by_names(listing, reading) or reading

    if tables and (rows := read_tables(tables, finder, options)).sources:
        if broken := [name for name in problems if splits_of_paths([name])[name]]:
            raise problems[broken[0]]  # a whole split would go missing
        reading = reading_of(rows, listing.root, options.multilabel)
        return _noting_unused(reading, tables, rows.used, [*problems.values()])
    if isinstance(by_folder, DataError):
        raise by_folder
    # A lone folder may be a class, but is more often a wrapper around names such as cat.12.jpg.
    inside = {sample.name[: sample.name.rfind("/") + 1]: sample.split for sample in by_folder.samples}
    unlabelled = replace(by_folder, samples=[], open_folders=by_folder.open_folders | inside)
    reading = label_by_names(listing, unlabelled) or by_folder
    if problems and len(reading.classes()) < 2:
        raise next(iter(problems.values()))
    return _with_tables(reading, tables, finder, options, problems) if reading.samples else reading


def tables_in(
    grids: dict[str, Grid], name: str, path: str, finder: ImageFinder, options: DataOptions
) -> list[Table]:
    """The sheets of one file that name images."""
    sheets = {
        key: sheet for key in grids if (sheet := find_sheet(grids[key], path, finder, options.image_column))
    }
    folder = name[: name.rfind("/") + 1]
    return [
        Table(f"{name}/{key}" if len(sheets) > 1 else name, folder, sheet) for key, sheet in sheets.items()
    ]


def _find_tables(listing: Listing, finder: ImageFinder, options: DataOptions) -> tuple[list[Table], Problems]:
    """The tables that name the images, and what is wrong with those that might but cannot be read."""
    tables: list[Table] = []
    problems: Problems = {}
    for name in _candidates(listing, options.labels_from):
        path = listing.path(name)
        try:
            found = tables_in(parse_grids(listing.read(name), path), name, path, finder, options)
        except DataError as problem:
            if options.labels_from or suffix_of(name) not in (".txt", ".json") or _sounds_like_labels(name):
                problems[name] = problem
            continue
        tables += [
            table for table in found if options.labels_from or _is_about_the_images(table.sheet, finder)
        ]
    return tables, problems


def _candidates(listing: Listing, wanted: str | None) -> Iterator[str]:
    if wanted:
        pattern = wanted.replace("\\", "/").removeprefix(listing.path("").replace("\\", "/"))
        exact = [name for name in listing.tables if name == pattern]
        yield from exact or (name for name in listing.tables if fnmatch.fnmatch(f"/{name}", f"*/{pattern}"))
    elif names := [name for name in listing.tables if not _NOT_LABELS.search(name)]:
        # Boxes and captions come as one small file for each image.
        stems = {file.rpartition(".")[0] for files in listing.images.values() for file in files}
        crowds = Counter(name.rpartition("/")[0] for name in names)
        for name in names:
            folder, _, file = name.rpartition("/")
            stem = file.rpartition(".")[0]
            is_sidecar = stem in stems or is_image(stem) or crowds[folder] > MAX_TABLES_IN_A_FOLDER
            if not is_sidecar or (stem.isalpha() and _sounds_like_labels(stem)):
                yield name


def _sounds_like_labels(name: str) -> bool:
    return words(name.rpartition("/")[2])[:1] in {("labels",), ("metadata",), ("train",), ("val",), ("test",)}


def _is_about_the_images(sheet: Sheet, finder: ImageFinder) -> bool:
    """A column of epochs also matches 1.jpg, 2.jpg and 3.jpg."""
    cells = set(sheet.columns[sheet.image])
    if holds_predictions(sheet):
        return False
    if any(map(is_image, cells)):
        return True
    if all(map(str.isdigit, cells)) and sheet.header and not (sheet.names_images() or named_labels(sheet)):
        return False
    return 2 * sum(map(finder.knows, cells)) >= min(len(cells), finder.listing.count())


def _with_tables(
    reading: Reading,
    tables: list[Table],
    finder: ImageFinder,
    options: DataOptions,
    problems: Problems,
) -> Reading:
    """The images have their labels already, so a table that makes no sense is noted and passed over."""
    used: list[str] = []
    doubts = list(problems.values())
    if tables:
        try:
            rows = read_tables(tables, finder, options, reading.classes())
            doubts += rows.doubts
            if rows.rows and rows.used:
                reading, used = supplemented(reading, rows, finder.root), rows.used
        except DataError as problem:
            if isinstance(problem, Contradiction) or options.split_column or options.group_column:
                raise
            doubts.append(problem)
    elif options.split_column or options.group_column or options.image_column:
        raise _no_table(finder.listing, options)
    return _noting_unused(reading, tables, used, doubts)


def _noting_unused(
    reading: Reading, tables: list[Table], used: list[str], doubts: list[DataError]
) -> Reading:
    notes = [f"Passed over {doubt}" for doubt in doubts[:3]]
    if unused := [table.name for table in tables if table.name not in used]:
        notes.append(f"Nothing is taken from {listed(unused)}.")
    return replace(reading, notes=[*reading.notes, *notes])


def _no_table(listing: Listing, options: DataOptions) -> DataError:
    which = f"no table {options.labels_from}" if options.labels_from else "no table"
    column = f"has a column {options.image_column!r}" if options.image_column else "names the images"
    present = f" Its tables are {listed(listing.tables)}." if listing.tables else ""
    return DataError(
        f"{listing.root}: {which} here {column}.{present} Check the flags, or pass the table as the data."
    )

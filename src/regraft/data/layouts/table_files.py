"""Which of the files in a folder are tables about its images."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterator

from regraft.data.grid import parse_grids
from regraft.data.layouts.columns import is_own_output, named_labels
from regraft.data.layouts.finder import ImageFinder, as_path
from regraft.data.layouts.listing import Listing
from regraft.data.layouts.sheet import Sheet, find_sheet
from regraft.data.layouts.tables import Table
from regraft.data.options import DataOptions
from regraft.data.records import Grid
from regraft.data.words import folder_of, is_image, suffix_of, words
from regraft.errors import DataError

PREVIEW_BYTES = 1 << 20
MAX_TABLES_IN_A_FOLDER = 200

Problems = dict[str, DataError]  # by the name of the table

# What regraft, a competition or the author wrote about the data, rather than its labels.
_NOT_LABELS = re.compile(
    r"(^|/)(history\.csv|(readme|licen[cs]e|cat_to_name)[^/]*"
    r"|[^/]*(corrections|predictions|submission)[^/]*)$",
    re.IGNORECASE,
)


def tables_in(
    grids: dict[str, Grid], name: str, path: str, finder: ImageFinder, options: DataOptions
) -> list[Table]:
    """The sheets of one file that name images."""
    sheets = {
        key: sheet for key in grids if (sheet := find_sheet(grids[key], path, finder, options.image_column))
    }
    folder = folder_of(name)
    return [
        Table(f"{name}/{key}" if len(sheets) > 1 else name, folder, sheet) for key, sheet in sheets.items()
    ]


def find_tables(listing: Listing, finder: ImageFinder, options: DataOptions) -> tuple[list[Table], Problems]:
    """The tables that name the images, and what is wrong with those that might but cannot be read."""
    tables: list[Table] = []
    problems: Problems = {}
    for name in _candidates(listing, options.table_name):
        path = listing.path(name)
        try:
            content = listing.read(name)
            # A large CSV file of pixels or features is not worth parsing to its end.
            if (
                len(content) > PREVIEW_BYTES
                and suffix_of(name) == ".csv"
                and content[:PREVIEW_BYTES].isascii()
            ):
                preview = content[: content.rfind(b"\n", 0, PREVIEW_BYTES)]
                if not _worth_reading(parse_grids(preview, path), name, path, finder, options):
                    continue
            tables += _worth_reading(parse_grids(content, path), name, path, finder, options)
        except DataError as problem:
            if options.table_name or suffix_of(name) not in (".txt", ".json") or _sounds_like_labels(name):
                problems[name] = problem
    return tables, problems


def _worth_reading(
    grids: dict[str, Grid], name: str, path: str, finder: ImageFinder, options: DataOptions
) -> list[Table]:
    found = tables_in(grids, name, path, finder, options)
    return [table for table in found if options.table_name or _is_about_the_images(table.sheet, finder)]


def _candidates(listing: Listing, wanted: str | None) -> Iterator[str]:
    if wanted:
        pattern = (
            os.path.expanduser(wanted).replace("\\", "/").removeprefix(listing.path("").replace("\\", "/"))
        )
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
    if is_own_output(sheet):
        return False
    if any(is_image(as_path(cell)) for cell in cells):
        return True
    if all(map(str.isdigit, cells)) and sheet.header and not (sheet.names_images() or named_labels(sheet)):
        return False
    return 2 * sum(map(finder.knows, cells)) >= min(len(cells), finder.listing.count())

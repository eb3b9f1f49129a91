"""Where in a grid the header, the rows and the file names are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from regraft.data.layouts.finder import ImageFinder, as_path
from regraft.data.records import Grid
from regraft.data.words import is_image, listed, nfc, vocabulary, words
from regraft.errors import DataError

HEADER_ROWS = 30  # titles, comments and the header lie within these
PROBED_ROWS = 1000

_FILE_WORDS = vocabulary(
    "image images img file filename filenames fname filepath path imagename imagepath imagefile imageid "
    "photo picture pic url"
)
_IMAGE_WORDS = _FILE_WORDS | vocabulary("id name code index")
_INDEX_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class Sheet:
    path: str  # for messages
    header: Sequence[str]  # empty if there is none
    columns: Sequence[Sequence[str]]
    image: int

    def title(self, column: int) -> str:
        return repr(self.header[column]) if self.words(column) else f"column {column + 1}"

    def words(self, column: int) -> tuple[str, ...]:
        return words(self.header[column]) if self.header and not self.is_unnamed(column) else ()

    def is_unnamed(self, column: int) -> bool:
        return bool(self.header and _INDEX_NAME.fullmatch(self.header[column]))

    def names_images(self) -> bool:
        return _names_images(self.header[self.image])

    def position(self, name: str) -> int | None:
        return _position([self.header], name, len(self.columns))

    def no_column(self, name: str, flag: str) -> DataError:
        own = listed(map(self.title, range(len(self.columns))), 20)
        return DataError(f"{self.path}: there is no column {name!r}. Give {flag} one of: {own}.")


def find_sheet(grid: Grid, path: str, finder: ImageFinder, image_column: str | None) -> Sheet | None:
    """None if no column names images."""
    if not grid:
        return None
    if image_column is None:
        image = _image_column(grid, path, finder)
    else:
        image = _position(grid[:HEADER_ROWS], image_column, len(grid[0]))
    if image is None:
        return None
    top = _header_row(grid, image, finder)
    header = [] if top is None else [nfc(name.removeprefix("#").strip()) for name in grid[top]]
    rows = [
        row
        for row in grid[0 if top is None else top + 1 :]
        if row[image]
        and (top is None or row != grid[top])  # tables joined end to end repeat their header
        and not _is_remark(row, image, finder)
    ]
    # R and others leave the column of row names out of the header.
    if (
        header
        and not header[-1]
        and image == 0
        and not _names_images(header[0])
        and all(row[-1] for row in rows)
    ):
        header = ["", *header[:-1]]
    return Sheet(path, header, list(zip(*rows, strict=True)), image) if rows else None


def _position(rows: Sequence[Sequence[str]], name: str, width: int) -> int | None:
    name = nfc(name.strip())
    for fold in (str, str.casefold):
        for row in rows:
            if fold(name) in (cells := [fold(nfc(cell)) for cell in row]):
                return cells.index(fold(name))
            if name.isdecimal() and len(rows) > 1:
                break  # below the first row, a number is a cell and not a name
    return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= width else None


def _image_column(grid: Grid, path: str, finder: ImageFinder) -> int | None:
    probed = grid[:: max(1, len(grid) // PROBED_ROWS)]
    cells = [set(column) - {""} for column in zip(*probed, strict=True)]
    with_suffix = [
        column for column, own in enumerate(cells) if _mostly(own, [c for c in own if is_image(as_path(c))])
    ]
    if len(with_suffix) == 1:
        return with_suffix[0]
    found = {column: sum(map(finder.knows, cells[column])) for column in with_suffix or range(len(cells))}
    best = max(found.values())
    if not best:
        return with_suffix[0] if with_suffix else None

    def rank(column: int) -> tuple[bool, bool, bool]:
        top = _header_row(grid, column, finder)
        name = "" if top is None else grid[top][column]
        is_text = not all(cell.isdigit() for cell in cells[column] - {name})
        names_files = _IMAGE_WORDS.issuperset(words(name)) and not _FILE_WORDS.isdisjoint(words(name))
        return names_files, is_text, _names_images(name)

    # A column of row numbers also matches 1.jpg, 2.jpg and so on, so a telling name outweighs a few matches.
    rivals = sorted((column for column in found if 2 * found[column] > best), key=rank, reverse=True)
    first = rivals[0]
    for other in rivals[1:]:
        is_tied = rank(other) == rank(first) and found[other] >= 0.9 * found[first]
        if is_tied and not all(_same_file(row[first], row[other]) for row in probed[len(probed) // 2 :]):
            raise DataError(
                f"{path}: columns {first + 1} and {other + 1} may both name the images. Pass --image-column."
            )
    # Of a bare name and a path to the same file, the path says more.
    tied = [column for column in rivals if rank(column) == rank(first)]
    return max(tied, key=lambda column: (found[column], len(probed[-1][column])))


def _mostly(cells: set[str], some: list[str]) -> bool:
    return bool(some) and 2 * len(some) >= len(cells) - 3  # less the titles and the header


def _same_file(one: str, other: str) -> bool:
    short, long = sorted((f"/{as_path(one)}", f"/{as_path(other)}"), key=len)
    return long.endswith(short)


def _names_images(name: str) -> bool:
    return not _IMAGE_WORDS.isdisjoint(words(name))


def _is_remark(row: list[str], image: int, finder: ImageFinder) -> bool:
    """A title, a comment or a line of totals."""
    cell = row[image]
    looks_so = row[0].startswith("#") or cell.casefold() in ("total", "sum") or row.count("") == len(row) - 1
    return looks_so and not is_image(as_path(cell)) and not finder.knows(cell)


def _header_row(grid: Grid, image: int, finder: ImageFinder) -> int | None:
    """The rows above the first image are titles, the header, or images that are missing."""
    with_suffix = is_image(as_path(grid[len(grid) // 2][image]))
    above = []
    for row in grid[:HEADER_ROWS]:
        if is_image(as_path(row[image])) or (not with_suffix and finder.knows(row[image])):
            break
        above.append(row)
    below = grid[len(above) : len(above) + PROBED_ROWS]
    if not above or not below:
        return 0 if above else None
    values = [set(column) for column in zip(*below, strict=True)]
    filled = sum(any(column) for column in values)

    def fit(position: int) -> tuple[bool, int, int] | None:
        row = above[position]
        name = row[image]
        named = _names_images(name) and (with_suffix or not any(map(str.isdigit, name)))
        recurs = any(cell and cell in values[column] for column, cell in enumerate(row) if column != image)
        count = sum(map(bool, row))
        if count < min(2, filled) - (not name) or (not named and row[0].startswith("#")):
            return None
        if not (named or with_suffix or not name) and (recurs or name.isdigit()):
            return None
        # A header in a comment comes before the comments that explain it.
        return named, min(count, filled), -position if row[0].startswith("#") else position

    fits = {position: found for position in range(len(above)) if (found := fit(position))}
    return max(fits, key=fits.__getitem__, default=None)

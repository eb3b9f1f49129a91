"""A table file, in any usual format, as rows of text."""

import ast
import csv
import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from regraft.data.records import Grid, cell_text, value_grids
from regraft.data.suffixes import IMAGE_SUFFIXES
from regraft.data.text import encoding_of
from regraft.data.words import is_image, suffix_of
from regraft.errors import DataError

MAX_TABLE_BYTES = 1 << 30
MAX_CELLS = 200_000_000
SNIFFED_LINES = 60

_WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
_JSON_LINES_SUFFIXES = frozenset({".jsonl", ".ndjson"})
TABLE_SUFFIXES = (
    _WORKBOOK_SUFFIXES | _JSON_LINES_SUFFIXES | {".csv", ".tsv", ".tab", ".txt", ".json", ".parquet"}
)
_AFTER_FILE_NAME = re.compile(
    rf"""(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"?(?: *([,;\t|])| +\S)""", re.IGNORECASE
)
_LITERAL_START = re.compile(r"\s*(?:\w+\s*=\s*)?(?=\{|\[\s*[\[{(\"'\]])")


def read_grid(path: str | Path) -> Grid:
    """Rows of equal length, every cell text without its surrounding spaces. Empty rows are dropped.

    Of a workbook's sheets, this is the longest.
    """
    return max(parse_grids(table_bytes(str(path)), str(path)).values(), key=len, default=[])


def table_bytes(path: str) -> bytes:
    if os.path.getsize(path) > MAX_TABLE_BYTES:
        raise DataError(
            f"{path}: a table may be {MAX_TABLE_BYTES >> 30} GiB at most. Drop the unused columns."
        )
    return Path(path).read_bytes()


def parse_grids(content: bytes, path: str) -> dict[str, Grid]:
    """Every table in a file, by the name of its sheet or key."""
    try:
        return {name: tidy(grid) for name, grid in _parse(content, suffix_of(path)).items()}
    except Exception as cause:  # five parsers, each with errors of its own
        raise DataError(
            f"{path}: cannot be read as a table ({cause}). Correct it, or save it as CSV."
        ) from cause


def tidy(grid: Iterable[list[str]]) -> Grid:
    rows = [row for row in grid if any(row)]
    width = max(map(len, rows), default=0)
    if width * len(rows) > MAX_CELLS:
        raise DataError(f"the table has over {MAX_CELLS:,} cells")
    return [row + [""] * (width - len(row)) for row in rows]


def _parse(content: bytes, suffix: str) -> dict[str, Grid]:
    if suffix in _WORKBOOK_SUFFIXES:
        return _workbook(content, suffix)
    if suffix == ".parquet":
        from pyarrow import parquet

        return value_grids(parquet.ParquetFile(io.BytesIO(content)).read().to_pylist())
    text = content.decode(encoding_of(content))
    if start := _LITERAL_START.match(text):
        return value_grids(_literal(text[start.end() :].strip()))
    if suffix == ".json" or suffix in _JSON_LINES_SUFFIXES:
        raise ValueError("it does not begin as a JSON object or list does")
    return {"": _delimited(text)}


def _workbook(content: bytes, suffix: str) -> dict[str, Grid]:
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    grids = {}
    for name in book.sheet_names:
        sheet = book.get_sheet_by_name(name, load_merged_cells=suffix != ".ods")
        grid = grids[name] = [list(map(cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
        # A label merged down beside several files belongs to each of them.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in grid[top + 1 : bottom + 1]:
                row[left : left + 1] = grid[top][left : left + 1]
    return grids


def _literal(text: str) -> object:
    """JSON, JSON Lines or a Python literal. JSON's numbers stay as they are written."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    space = re.compile(r"\s*")
    values, position = [], 0
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            position = space.match(text, position).end()  # type: ignore[union-attr]
    except json.JSONDecodeError as not_json:
        try:
            return ast.literal_eval(text)
        except (SyntaxError, ValueError):
            raise not_json from None
    # A lone record names its image in a value, whereas {'a.jpg': 'cat'} does so in a key.
    lone_record = isinstance(values[0], dict) and any(
        is_image(v) for v in values[0].values() if isinstance(v, str)
    )
    return values if len(values) > 1 or lone_record else values[0]


def _delimited(text: str) -> Grid:
    lines = io.StringIO(text.replace("\0", ""), newline=None).readlines()
    delimiter = _delimiter(lines)
    if not delimiter.strip(" "):
        return _space_separated(lines)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _delimiter(lines: list[str]) -> str:
    """Cells such as 'cat;dog' mislead a sniffer, whereas what follows a file name is the delimiter."""
    sample = [line[:2000] for line in lines[:SNIFFED_LINES] if line.strip()]
    sample = [line for line in sample if not line.startswith("#")] or sample
    after_names = [match[1] or " " for line in sample if (match := _AFTER_FILE_NAME.search(line))]
    if 2 * len(after_names) > len(sample):
        return (
            " " if set(after_names) == {" ", "\t"} else max(sorted(set(after_names)), key=after_names.count)
        )

    import clevercsv

    dialect = clevercsv.Sniffer().sniff("".join(sample), delimiters=",;\t|") if sample else None
    return (dialect and dialect.delimiter) or ""


def _space_separated(lines: list[str]) -> Grid:
    """Spaces also occur inside paths and labels; the file's suffix and uneven rows show where."""
    spaced = (line.replace("\t", " ").strip() for line in lines)
    rows = [_with_whole_path(row) for row in csv.reader(spaced, delimiter=" ", skipinitialspace=True) if row]
    body = [row for row in rows if is_image(row[0])] or [
        row for row in rows[2:] if not row[0].startswith("#")
    ]
    if len({len(row) for row in body if len(row) > 1}) > 1:
        return [[row[0], " ".join(row[1:])] for row in rows]
    return rows


def _with_whole_path(row: list[str]) -> list[str]:
    end = next((position + 1 for position, cell in enumerate(row) if is_image(cell)), 0)
    if 1 < end < len(row) and not row[0].isdigit():
        return [" ".join(row[:end]), *row[end:]]
    return row

"""A table file as rows of text."""

import csv
import io
from pathlib import Path


def read_grid(path: str | Path) -> list[list[str]]:
    """Every cell as text without its surrounding spaces; empty rows are dropped."""
    import chardet
    import clevercsv

    content = Path(path).read_bytes()
    text = content.decode(chardet.detect(content)["encoding"] or "utf-8")
    dialect = clevercsv.Sniffer().sniff(text[:20000], delimiters=",;\t|")
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=(dialect and dialect.delimiter) or ",")
    return [cells for row in rows if any(cells := [cell.strip() for cell in row])]

"""The CSV files that regraft writes, and those that it reads back."""

from regraft.data.sheets.cells import (
    LABEL_SEPARATOR,
    SheetWriter,
    escape,
    open_sheet,
    read_sheet,
    write_sheet,
)
from regraft.data.sheets.corrections import apply_corrections
from regraft.data.sheets.split_file import split_from, write_split

__all__ = [
    "LABEL_SEPARATOR",
    "SheetWriter",
    "apply_corrections",
    "escape",
    "open_sheet",
    "read_sheet",
    "split_from",
    "write_sheet",
    "write_split",
]

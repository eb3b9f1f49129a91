"""What a user can say about their data when its layout does not speak for itself."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def _option(text: str, **metadata: object) -> Any:
    return field(default=None, metadata={"help": text, **metadata})


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    labels_from: str | None = _option(
        "Where the labels are: 'folders', 'names' (of the files), or the name or glob of a table in the data."
    )
    image_column: str | None = _option("The table's column of file names, by name or number (from 1).")
    label_column: str | None = _option("The table's column of labels; for 0/1 columns, a list with commas.")
    split_column: str | None = _option("The table's column of train, val and test, or 'none'.")
    group_column: str | None = _option("The table's column of patients, videos or the like, or 'none'.")
    label_separator: str | None = _option("What divides several labels in one cell, or 'none'.")
    image_root: str | Path | None = _option("The folder or archive of a table's images.", flag_type=str)
    label_pattern: str | None = _option("A regular expression whose (group) takes the label from a path.")
    group_pattern: str | None = _option("A regular expression whose (group) takes the group from a path.")

"""What a user can say about their data when its layout does not speak for itself."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regraft.errors import SettingsError


def _option(text: str) -> Any:
    return field(default=None, metadata={"help": text})


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    labels_from: str | None = _option(
        "Where the labels are: 'folders', 'names' (of the files), or the name or glob of a table in the data."
    )
    class_level: int | None = _option(
        "Which folders are the classes: 1 for those directly in the data, 2 below."
    )
    image_column: str | None = _option("The table's column of file names, by name or number (from 1).")
    label_column: str | None = _option("The table's column of labels; for 0/1 columns, a list with commas.")
    split_column: str | None = _option("The table's column of train, val and test, or 'none'.")
    group_column: str | None = _option("The table's column of patients, videos or the like, or 'none'.")
    multilabel: bool | None = _option("Whether a table may give an image several labels.")
    image_root: str | Path | None = field(
        default=None, metadata={"help": "The folder or archive of a table's images.", "flag_type": str}
    )
    label_pattern: str | None = _option("A regular expression whose (group) takes the label from a path.")
    group_pattern: str | None = _option("A regular expression whose (group) takes the group from a path.")

    def __post_init__(self) -> None:
        if self.class_level is not None and self.class_level < 1:
            raise SettingsError(f"--class-level is {self.class_level}, but the first level is 1.")
        sources = {
            "--labels-from": self.labels_from in ("folders", "names") and not self.class_level,
            "--class-level": self.class_level,
            "--label-pattern": self.label_pattern,
            "the flags for a table": self.wants_table,
        }
        if len(given := [flag for flag, value in sources.items() if value]) > 1:
            raise SettingsError(f"{given[0]} and {given[1]} take the labels from different places. Drop one.")

    @property
    def wants_table(self) -> bool:
        named = self.labels_from not in (None, "folders", "names")
        return bool(named or self.label_column or self.image_root)

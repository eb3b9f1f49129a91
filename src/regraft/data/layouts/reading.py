"""One way of understanding the data, before it is checked and becomes the table."""

from dataclasses import dataclass, field

from regraft.data.table import Sample, Skipped, Split


@dataclass(kw_only=True)
class Reading:
    samples: list[Sample]
    source: str = ""  # a sentence on where the labels come from
    notes: list[str] = field(default_factory=list)
    multilabel: bool = False
    seen: int = 0  # images that the tables list, labelled or not
    skipped: list[Skipped] = field(default_factory=list)
    # Folders whose images still lack a label, which a table or their names may give.
    open_folders: dict[str, Split] = field(default_factory=dict)

    def classes(self) -> set[str]:
        return {label for labels in {sample.labels for sample in self.samples} for label in labels}

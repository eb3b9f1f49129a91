"""`regraft scan`: how the data was understood."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from regraft.cli.shared import AsJson, flags_from, print_json
from regraft.data.options import DataOptions
from regraft.terminal import TerminalProgress, printable


@flags_from(DataOptions)
def scan(
    data: Annotated[str, typer.Argument(help="A folder, a zip or tar archive, or a table of labels.")],
    check: Annotated[bool, typer.Option("--check", help="Open every image and list the unreadable.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show how the data is understood, without training."""
    from regraft.data import scan as scanning
    from regraft.data.unreadable import SHOWN_FILES, find_unreadable, without_unreadable

    progress = TerminalProgress()
    table = scanning.scan(data, DataOptions.of(options))
    if check:
        table = without_unreadable(table, find_unreadable(table, progress), stop=False)
    summary = "\n".join(
        scanning.describe(table, len(table.skipped) if check and not as_json else SHOWN_FILES)
    )
    if not as_json:
        print(printable(summary))
        return
    progress.note(summary)
    print_json(
        {
            "classes": table.classes,
            "counts": table.counts(),
            "unlabelled": table.unlabelled,
            "skipped": [asdict(item) for item in table.skipped],
            "class_counts": scanning.class_counts(table),
            "display_names": dict(table.display_names),
            "multilabel": table.multilabel,
            "reading": table.reading,
        }
    )

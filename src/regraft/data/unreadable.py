"""What becomes of images that cannot be read: a few are skipped, many stop the run."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from regraft.data.table import ImageTable, Sample, Skipped
from regraft.errors import DataError, ImageError
from regraft.progress import SILENT, Progress

MAX_UNREADABLE_SHARE = 0.05
SHOWN_FILES = 10
CHECK_BATCH = 256
CHECK_DRAFT = 32  # a JPEG drafted small is still read to its end


def find_unreadable(table: ImageTable, progress: Progress = SILENT) -> dict[int, str]:
    """Decode every image, and return the reason for each row that fails."""
    from regraft.data.decode import decode

    def fault(sample: Sample) -> str | None:
        try:
            decode(sample.source, draft=CHECK_DRAFT)
        except ImageError as error:
            return error.reason
        return None

    reasons: dict[int, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress.task("Checking", len(table.samples)) as advance:
        for start in range(0, len(table.samples), CHECK_BATCH):
            batch = table.samples[start : start + CHECK_BATCH]
            reasons |= {row: reason for row, reason in enumerate(pool.map(fault, batch), start) if reason}
            advance(len(batch))
    return reasons


def without_unreadable(table: ImageTable, reasons: Mapping[int, str]) -> ImageTable:
    """Move these rows to `skipped`. Stop if that loses over 5% of the images or a whole class."""
    if not reasons:
        return table
    lost = [Skipped(table.samples[row].path, reasons[row]) for row in sorted(reasons)]
    kept = [sample for row, sample in enumerate(table.samples) if row not in reasons]
    # A class that keeps only its test images is lost to training all the same.
    had = {(label, sample.split == "train") for sample in table.samples for label in sample.labels}
    left = {(label, sample.split == "train") for sample in kept for label in sample.labels}
    emptied = sorted({label for label, trains in had - left if trains or (label, True) not in had})
    if len(lost) > MAX_UNREADABLE_SHARE * len(table.samples):
        cause = f"{len(lost):,} of {len(table.samples):,} images cannot be read, which is over 5%"
    elif emptied:
        cause = f"no image of the class {emptied[0]!r} can be read"
    else:
        return replace(table, samples=kept, skipped=(*table.skipped, *lost))
    raise DataError("\n".join([f"{table.origin}: {cause}. Restore or remove these:", *list_skipped(lost)]))


def list_skipped(skipped: Sequence[Skipped]) -> list[str]:
    """A line for each of the first few files."""
    lines = [f"  {item.path}: {item.reason}" for item in skipped[:SHOWN_FILES]]
    if len(skipped) > SHOWN_FILES:
        lines.append(f"  and {len(skipped) - SHOWN_FILES:,} more")
    return lines

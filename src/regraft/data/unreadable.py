"""What becomes of images that cannot be read: a few are skipped, many stop the run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from regraft.data.table import ImageTable, Sample, Skipped
from regraft.errors import DataError, ImageError
from regraft.progress import SILENT, Progress
from regraft.threads import map_in_threads

MAX_UNREADABLE_SHARE = 0.05
SHOWN_FILES = 10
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
    with progress.task("Checking", len(table.samples)) as advance:
        for row, reason in enumerate(map_in_threads(fault, table.samples)):
            if reason:
                reasons[row] = reason
            advance(1)
    return reasons


def without_unreadable(table: ImageTable, reasons: Mapping[int, str], *, stop: bool = True) -> ImageTable:
    """Move these rows to `skipped`. If that loses over 5% of the images or a whole class, stop or say so."""
    if not reasons:
        return table
    lost = [Skipped(table.samples[row].path, reasons[row]) for row in sorted(reasons)]
    kept = [sample for row, sample in enumerate(table.samples) if row not in reasons]
    cause = _too_great_a_loss(table.samples, kept)
    if cause and stop:
        raise DataError(
            "\n".join([f"{table.origin}: {cause}. Restore or remove these:", *list_skipped(lost)])
        )
    notes = [f"Training would stop: {cause}."] if cause else []
    return replace(table, samples=kept, skipped=(*table.skipped, *lost), reading=(*table.reading, *notes))


def _too_great_a_loss(samples: Sequence[Sample], kept: Sequence[Sample]) -> str | None:
    if (lost := len(samples) - len(kept)) > MAX_UNREADABLE_SHARE * len(samples):
        return f"{lost:,} of {len(samples):,} images cannot be read, which is over 5%"
    # A class that keeps only its test images is lost to training all the same.
    had = {(label, sample.split == "train") for sample in samples for label in sample.labels}
    left = {(label, sample.split == "train") for sample in kept for label in sample.labels}
    emptied = sorted({label for label, trains in had - left if trains or (label, True) not in had})
    return f"no image of the class {emptied[0]!r} can be read" if emptied else None


def list_skipped(skipped: Sequence[Skipped], most: int = SHOWN_FILES) -> list[str]:
    """A line for each of the first few files."""
    lines = [f"  {item.path}: {item.reason}" for item in skipped[:most]]
    if len(skipped) > most:
        lines.append(f"  and {len(skipped) - most:,} more; `regraft scan --check` lists them all")
    return lines

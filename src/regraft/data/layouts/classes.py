"""Making the classes of different splits agree, and finding readable names for them."""

import os
from collections import defaultdict
from dataclasses import replace

from regraft.data.grid import parse_grids, table_bytes
from regraft.data.layouts.listing import Listing
from regraft.data.layouts.reading import Reading
from regraft.data.layouts.words import listed, loosely, natural_order, nfc, split_of
from regraft.errors import DataError

NAMES_FILE = "cat_to_name.json"


def reconciled(reading: Reading, origin: str) -> Reading:
    """Match test/Sea_Lion to train/sea lion, and point out classes that do not match."""
    pairs = {(sample.labels, sample.split == "train") for sample in reading.samples}
    trained = {label for labels, trains in pairs if trains for label in labels}
    strangers = {label for labels, _ in pairs for label in labels} - trained if trained else set()
    alike = defaultdict(list)
    for label in sorted(trained):
        alike[loosely(label)].append(label)
    renamed = {label: own[0] for label in strangers if len(own := alike.get(loosely(label), [])) == 1}
    strangers -= renamed.keys()
    if strangers and not renamed and all(trains or strangers.issuperset(labels) for labels, trains in pairs):
        raise DataError(
            f"{origin}: the splits have no class in common: train has {listed(sorted(trained), 3)}; the rest "
            f"have {listed(sorted(strangers), 3)}. Spell them alike, or pass the training data alone."
        )
    notes = [f"{label!r} is taken for {renamed[label]!r}." for label in sorted(renamed)[:3]]
    if strangers:
        notes.append(f"Without training images: {listed(sorted(strangers, key=natural_order))}.")
    notes += [f"{listed(map(repr, own))} are different classes." for own in alike.values() if len(own) > 1][
        :3
    ]
    samples = reading.samples
    if renamed:
        samples = [replace(s, labels=tuple({renamed.get(x, x): 0 for x in s.labels})) for s in samples]
    return replace(reading, samples=samples, notes=[*reading.notes, *notes])


def display_names(root: str, listing: Listing | None) -> dict[str, str]:
    """From the names file in the data, or beside a split folder that was passed alone."""
    inside = [name for name in listing.tables if name.rpartition("/")[2] == NAMES_FILE] if listing else []
    if listing and inside:
        name = min(inside, key=len)
        return _parse_names(listing.read(name), listing.path(name))
    folder = os.path.abspath(root)
    path = os.path.join(
        os.path.dirname(folder) if listing and split_of(os.path.basename(folder)) else folder, NAMES_FILE
    )
    return _parse_names(table_bytes(path), path) if os.path.isfile(path) else {}


def _parse_names(content: bytes, path: str) -> dict[str, str]:
    grid = parse_grids(content, path).get("", [])
    if grid and len(grid[0]) != 2:
        raise DataError(
            f'{path}: this should map classes to names, as {{"1": "rose"}} does. Correct or remove it.'
        )
    return {nfc(label): nfc(name) for label, name in grid[1:] if name}

"""`regraft.scan`: how the data is understood, without opening an image."""

from typing import Any

from regraft.data import scan as reading
from regraft.data.options import DataOptions
from regraft.data.table import ImageTable


def scan(data: object, **data_options: Any) -> ImageTable:
    """The table of images, labels and splits. Keywords mirror the flags of `regraft scan`."""
    return reading.scan(data, DataOptions.of(data_options))

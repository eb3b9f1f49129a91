"""Hugging Face `datasets` objects, read without decoding their images."""

import os
import re
from functools import partial
from typing import Any

import numpy as np

from regraft.data.libraries.part import Item, Part, instance_of, name_labels
from regraft.data.options import DataOptions
from regraft.errors import DataError

IMAGE_NAMES = r"(image|img|file)(_?(path|name))?|path"
LABEL_NAMES = r"labels?|class(es)?|target|category"


def is_dataset(data: object) -> bool:
    return instance_of(data, "datasets", "Dataset", "IterableDataset")


def read(dataset: Any, origin: str, options: DataOptions) -> Part:
    from datasets import ClassLabel, Image, IterableDataset

    if isinstance(dataset, IterableDataset):
        raise DataError(f"{origin} is a stream. Load it without streaming=True.")
    notes = []
    if dataset.format["type"] == "custom":
        notes.append("Its transform is not used: regraft resizes, augments and normalises images itself.")
    dataset = dataset.with_format(None)
    features = dataset.features
    elements = {name: getattr(feature, "feature", feature) for name, feature in features.items()}
    pictures = [name for name, feature in features.items() if isinstance(feature, Image)]
    categories = [name for name, element in elements.items() if isinstance(element, ClassLabel)]
    image = _column(dataset, "image_column", options.image_column, pictures, IMAGE_NAMES, origin)
    if image is None:
        raise _unclear(dataset.column_names, "image_column", origin)
    label = _column(dataset, "label_column", options.label_column, categories, LABEL_NAMES, origin)
    if label is None:  # a test split may withhold its labels
        return Part([Item("", str(row), None) for row in range(len(dataset))])

    names = getattr(elements[label], "names", None)
    labels = name_labels(_values(dataset, label), names, origin, lists_are_indices=names is not None)
    groups: list[str | None] = [None] * len(dataset)
    if options.group_column not in (None, "none"):
        group = _column(dataset, "group_column", options.group_column, [], "", origin)
        groups = [None if value is None else str(value) for value in _values(dataset, group)]
    stored = dataset.select_columns([image]).with_format("arrow")
    items = [
        Item(partial(_image_at, stored, row), f"{row:06d}", labels[row], groups[row])
        for row in range(len(dataset))
    ]
    return Part(items, [f"Images are in the column {image!r} and labels in {label!r}.", *notes])


def _values(dataset: Any, column: str | None) -> list[Any]:
    return dataset.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()


def _image_at(stored: Any, row: int) -> Any:
    """The file's own bytes or path where there are any, so that the one decoder reads them."""
    value = stored[row].column(0)[0].as_py()
    if isinstance(value, dict):
        if value["bytes"] or os.path.isfile(value["path"]):
            return value["bytes"] or value["path"]
        return stored.features[stored.column_names[0]].decode_example(value)  # inside an archive, say
    if isinstance(value, list):
        return np.array(value)
    return value


def _column(
    dataset: Any, option: str, given: str | None, typed: list[str], usual: str, origin: str
) -> str | None:
    """The column that was asked for, or the only one whose type or name fits. None if none does."""
    columns = dataset.column_names
    if given is not None:
        if given in columns:
            return given
        if str(given).isdecimal() and 1 <= int(given) <= len(columns):
            return columns[int(given) - 1]
        raise DataError(f"{origin} has no column {given!r}. Set {option} to one of {', '.join(columns)}.")
    named = [name for name in columns if re.fullmatch(usual, name, re.IGNORECASE)]
    preferred = (typed, named) if option == "image_column" else (named, typed)
    candidates = [name for name in named if name in typed] or preferred[0] or preferred[1]
    if len(candidates) > 1:
        raise _unclear(candidates, option, origin)
    return candidates[0] if candidates else None


def _unclear(candidates: list[str], option: str, origin: str) -> DataError:
    what = option.removesuffix("_column")
    return DataError(f"{origin}: the {what}s could be in {' or '.join(candidates)}. Name one with {option}=.")

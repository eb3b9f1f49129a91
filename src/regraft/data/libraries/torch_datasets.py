"""torch Datasets of (image, label), read without importing torch."""

import copy
import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from regraft.data.decode import decode
from regraft.data.libraries.part import Item, Part, instance_of, name_labels, plain
from regraft.data.table import Source
from regraft.errors import DataError, ImageError

TORCH_DATA = "torch.utils.data"
TARGET_ATTRIBUTES = ("targets", "labels", "_labels", "y")
PAIR_ATTRIBUTES = ("samples", "_samples")  # lists of (file, target)
FILE_ATTRIBUTES = ("_image_files", "_images")
IMAGE_KEYS = ("image", "img", "pixel_values")
LABEL_KEYS = ("label", "labels", "target")
PROBES = 8
MOST_CLASS_PROBES = 1000

# A Dataset is written for one thread and may share an open file with its other splits.
_one_reader = threading.RLock()


def is_dataset(data: object) -> bool:
    if instance_of(data, TORCH_DATA, "Dataset", "DataLoader"):
        return True
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], tuple) and len(data[0]) == 2
    is_other = isinstance(data, Sequence | Mapping) or hasattr(data, "shape")  # text, arrays, DataFrames
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not is_other


def read(dataset: Any, origin: str) -> Part:
    if instance_of(dataset, TORCH_DATA, "DataLoader"):
        return _read_loader(dataset, origin)
    if instance_of(dataset, TORCH_DATA, "IterableDataset") or not hasattr(dataset, "__len__"):
        raise DataError(f"{origin} is a stream. Give a Dataset with __len__ and __getitem__.")
    author = getattr(type(dataset), "__getitem__", type(dataset))  # a subclass may read its items another way
    if author.__qualname__ == "Subset.__getitem__":
        return _subset(read(dataset.dataset, origin), dataset.indices)
    if author.__qualname__ == "ConcatDataset.__getitem__":
        parts = [read(each, origin) for each in dataset.datasets]
        items = [i._replace(name=f"{n}/{i.name}") for n, part in enumerate(parts) for i in part.items]
        return Part(items, [note for part in parts for note in part.notes])
    if not len(dataset):
        return Part([])
    if getattr(author, "__module__", "").startswith("torchvision.datasets"):
        return _read_torchvision(dataset, origin)
    return _read_by_index(dataset, origin)


def _read_loader(loader: Any, origin: str) -> Part:
    whole = read(loader.dataset, origin)
    # The usual way to split one dataset is a SubsetRandomSampler for each loader.
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if hasattr(sampler, "indices"):
        return _subset(whole, sampler.indices)
    return _subset(whole, sampler) if isinstance(sampler, Sequence | np.ndarray) else whole


def _subset(whole: Part, indices: Any) -> Part:
    return Part([whole.items[int(index)] for index in indices], whole.notes)


def _read_torchvision(dataset: Any, origin: str) -> Part:
    """Take the pictures from before the transform, so that they are processed once and as at prediction."""
    notes = [f"Images and labels are those of torchvision's {type(dataset).__name__}."]
    if dataset.transform is not None:
        notes.append("Its transform is not used: regraft resizes, augments and normalises images itself.")
    bare = copy.copy(dataset)
    bare.transform = bare.target_transform = bare.transforms = None
    files = _listed_files(bare)
    targets = next(iter(_listed_targets(bare)), None) if _has_one_target(bare) else None
    targets = targets or _targets(bare, origin)
    names = _class_names(dataset) if _has_one_target(bare) else None
    if dataset.target_transform is not None:
        before = name_labels(targets, None, origin)
        targets = [dataset.target_transform(target) for target in targets]
        names = names if name_labels(targets, None, origin) == before else None
    labels = name_labels(targets, names, origin)

    loader = getattr(bare, "loader", None)
    if files and (loader is None or getattr(loader, "__module__", "").startswith("torchvision")):
        sources: list[Source] = list(files)
    else:
        sources = [partial(_image_at, bare, index) for index in range(len(bare))]
    keys = [Path(os.path.relpath(file, bare.root)).as_posix() for file in files] or _numbered(len(bare))
    return Part([Item(*fields) for fields in zip(sources, keys, labels, strict=True)], notes)


def _read_by_index(dataset: Any, origin: str) -> Part:
    labels = name_labels(_targets(dataset, origin), _class_names(dataset), origin)
    failures = []
    for index in (probes := _probes(dataset)):
        try:
            decode(partial(_image_at, dataset, index))
        except ImageError as failure:
            failures.append(failure.reason)
    # A few bad images are skipped later. Most of them failing is a fault of the dataset's own code.
    if len(failures) > len(probes) / 2:
        raise DataError(f"{origin}: an image from it cannot be used: {failures[0]}.")
    if isinstance(dataset, list | tuple) and all(isinstance(item[0], str | os.PathLike) for item in dataset):
        items = [
            Item(os.fspath(f), Path(f).as_posix(), label)
            for (f, _), label in zip(dataset, labels, strict=True)
        ]
    else:
        rows = enumerate(zip(_numbered(len(dataset)), labels, strict=True))
        items = [Item(partial(_image_at, dataset, index), name, label) for index, (name, label) in rows]
    return Part(items, [f"Images and labels are the items of the {type(dataset).__name__}."])


def _numbered(count: int) -> list[str]:
    return [f"{index:06d}" for index in range(count)]


def _probes(dataset: Any) -> list[int]:
    return sorted(set(np.linspace(0, len(dataset) - 1, PROBES, dtype=int).tolist()))


def _pair_at(dataset: Any, index: int) -> tuple[Any, Any]:
    with _one_reader:
        item = dataset[index]
    if isinstance(item, Mapping):
        item = [item[key] for keys in (IMAGE_KEYS, LABEL_KEYS) for key in [k for k in keys if k in item][:1]]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError("the item is not (image, label) or a dict with the keys image and label")
    return item[0], item[1]


def _image_at(dataset: Any, index: int) -> Any:
    return _pair_at(dataset, index)[0]


def _listed(dataset: Any, attributes: Sequence[str]) -> list[list[Any]]:
    """The values of those attributes that hold something for every item."""
    values = (plain(getattr(dataset, attribute, None)) for attribute in attributes)
    return [value for value in values if isinstance(value, list) and len(value) == len(dataset)]


def _listed_pairs(dataset: Any) -> list[list[Any]]:
    lists = _listed(dataset, PAIR_ATTRIBUTES)
    return next((rows for rows in lists if all(isinstance(row, list) and len(row) == 2 for row in rows)), [])


def _listed_files(dataset: Any) -> list[str]:
    files = [file for file, _ in _listed_pairs(dataset)] or next(iter(_listed(dataset, FILE_ATTRIBUTES)), [])
    return [os.fspath(file) for file in files if isinstance(file, str | os.PathLike)]


def _listed_targets(dataset: Any) -> list[list[Any]]:
    paired = [target for _, target in _listed_pairs(dataset)]
    return [paired] if paired else _listed(dataset, TARGET_ATTRIBUTES)


def _has_one_target(dataset: Any) -> bool:
    """Some of torchvision's datasets can be set to give boxes, masks or another level of class."""
    return getattr(dataset, "_target_types", getattr(dataset, "target_type", None)) in (None, ["category"])


def _targets(dataset: Any, origin: str) -> list[Any]:
    """From an attribute that agrees with a sample of the items; failing that, by loading every item."""
    for targets in _listed_targets(dataset):
        if _agrees(dataset, targets):
            return targets
    targets = []
    for index in range(len(dataset)):
        try:
            targets.append(plain(_pair_at(dataset, index)[1]))
        except Exception as cause:
            raise DataError(
                f"{origin}: reading item {index} raised {type(cause).__name__}: {cause}. Fix or remove it."
            ) from cause
    return targets


def _agrees(dataset: Any, targets: list[Any]) -> bool:
    """`__getitem__` may rename or merge some classes and not others, so try one item of each."""
    one_of_each = {repr(target): index for index, target in enumerate(targets)}
    for index in {*_probes(dataset), *list(one_of_each.values())[:MOST_CLASS_PROBES]}:
        try:
            target = plain(_pair_at(dataset, index)[1])
        except Exception:  # an unreadable image, which is reported when it is needed
            continue
        if target != targets[index]:
            return False
    return True


def _class_names(dataset: Any) -> list[str] | None:
    for attribute in ("classes", "categories", "class_names"):
        names = plain(getattr(dataset, attribute, None))
        if isinstance(names, list) and names:
            # ImageNet lists synonyms, and two of its classes share their first.
            firsts = [str(name[0] if isinstance(name, list) else name) for name in names]
            if len(set(firsts)) == len(firsts):
                return firsts
            return [f"{name} ({position})" for position, name in enumerate(firsts)]
    return None

"""`torchvision:cifar10` and the like: fetched and read by torchvision's own loaders."""

import re
import sys
from contextlib import redirect_stdout
from typing import Any

from regraft.errors import DataError
from regraft.files import cache_dir

PREFIX = "torchvision:"


def _named(**splits: str) -> dict[str, dict[str, Any]]:
    return {ours: {"split": theirs} for ours, theirs in splits.items()}


_BY_FLAG: dict[str, dict[str, Any]] = {"train": {"train": True}, "test": {"train": False}}
_TWO = _named(train="train", test="test")
_THREE = _named(train="train", val="val", test="test")
_UNDIVIDED: dict[str, dict[str, Any]] = {"train": {}}

# torchvision's class, and the arguments that select each of its splits.
CATALOGUE = {
    "CIFAR10": _BY_FLAG,
    "CIFAR100": _BY_FLAG,
    "Caltech101": _UNDIVIDED,
    "Caltech256": _UNDIVIDED,
    "Country211": _named(train="train", val="valid", test="test"),
    "DTD": _THREE,
    "EuroSAT": _UNDIVIDED,
    "FGVCAircraft": _THREE,
    "FashionMNIST": _BY_FLAG,
    "Flowers102": _THREE,
    "Food101": _TWO,
    "GTSRB": _TWO,
    "Imagenette": _named(train="train", val="val"),
    "KMNIST": _BY_FLAG,
    "MNIST": _BY_FLAG,
    "OxfordIIITPet": _named(train="trainval", test="test"),
    "RenderedSST2": _THREE,
    "STL10": _TWO,
    "SVHN": _TWO,
    "USPS": _BY_FLAG,
}


def load(data: str) -> dict[str, Any]:
    """Each split's dataset, downloaded on first use."""
    wanted = re.sub(r"[-_ ]", "", data[len(PREFIX) :]).casefold()
    name = next((name for name in CATALOGUE if name.casefold() == wanted), None)
    if name is None:
        raise DataError(
            f"{data}: not a known data set. Choose from {', '.join(sorted(map(str.lower, CATALOGUE)))}; "
            "in Python, any torchvision dataset object will do."
        )
    from filelock import FileLock
    from torchvision import datasets

    root = cache_dir() / "datasets"
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Another run must not read a half-unpacked download, and standard output is kept for results.
        with FileLock(root / f"{name}.lock"), redirect_stdout(sys.stderr):
            return {
                split: getattr(datasets, name)(str(root), download=True, **arguments)
                for split, arguments in CATALOGUE[name].items()
            }
    except Exception as cause:  # the network, the disk, an archive or a checksum
        raise DataError(
            f"{data} could not be downloaded or read ({cause}). Check the connection, or put torchvision's "
            f"files for it in {root}; delete any there that are damaged."
        ) from cause

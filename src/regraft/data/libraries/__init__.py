"""Data that another library holds: torchvision's named data sets, torch Datasets and Hugging Face's."""

from collections.abc import Mapping

from regraft.data.libraries import hugging_face, torch_datasets, torchvision_names
from regraft.data.libraries.part import Part, join_parts
from regraft.data.options import DataOptions
from regraft.data.table import ImageTable
from regraft.errors import DataError


def from_library(data: object, options: DataOptions | None = None) -> ImageTable | None:
    """The table of "torchvision:NAME", of a dataset, or of a dict of split name -> dataset. Else None."""
    options = options or DataOptions()
    origin = f"The {type(data).__name__}"
    if isinstance(data, str) and data.casefold().startswith(torchvision_names.PREFIX):
        options.check_used((), data, "this data set has its own labels and splits")  # before the download
        origin, data = data, torchvision_names.load(data)
    datasets = data if isinstance(data, Mapping) else {"": data}
    others = [name for name, dataset in datasets.items() if not _is_dataset(dataset)]
    if len(others) == len(datasets):
        return None
    if others:
        kind = type(datasets[others[0]]).__name__
        raise DataError(f"{origin}: {others[0]!r} is a {kind}. Give a dataset for every split.")
    parts = {
        str(name): _read(dataset, f"{origin} [{name}]" if name else origin, options)
        for name, dataset in datasets.items()
    }
    return join_parts(parts, origin, options)


def _is_dataset(data: object) -> bool:
    return hugging_face.is_dataset(data) or torch_datasets.is_dataset(data)


def _read(dataset: object, origin: str, options: DataOptions) -> Part:
    if hugging_face.is_dataset(dataset):
        return hugging_face.read(dataset, origin, options)
    return torch_datasets.read(dataset, origin)

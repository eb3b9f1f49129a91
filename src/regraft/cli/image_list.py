"""The images that a command's arguments name, listed before anything is written among them."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from regraft.api.inputs import each_image
from regraft.errors import DataError

_BYTES_IN_MEMORY = 1 << 22


@dataclass
class ImageList:
    count: int
    left_out: int  # images that an earlier run wrote
    _lines: IO[str]

    def __iter__(self) -> Iterator[str]:
        self._lines.seek(0)
        return map(json.loads, self._lines)

    def holds(self, file: Path) -> bool:
        return file.exists() and any(os.path.exists(path) and file.samefile(path) for path in self)


@contextmanager
def list_images(
    arguments: Sequence[str], outputs: Iterable[Path] = (), ending: str | None = None
) -> Iterator[ImageList]:
    """A search passes over what an earlier run wrote: the folders `outputs`, and files with this `ending`."""
    if not any(os.path.lexists(os.path.expanduser(argument)) for argument in arguments):
        raise DataError(f"{arguments[0]}: no such file or folder. Check the path.")
    output_folders = [folder.resolve() for folder in outputs if folder.is_dir()]
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, "w+") as lines:
        images = ImageList(0, 0, lines)
        for argument in map(os.path.expanduser, arguments):
            barred = tuple(_ways_into(output_folders, argument))
            for path in map(str, each_image(argument)):
                if path.startswith(barred) or (ending and path.endswith(ending) and path != argument):
                    images.left_out += 1
                else:
                    images.count += 1
                    lines.write(json.dumps(path) + "\n")
        if not images.count:
            where = " but those that regraft wrote" if images.left_out else ""
            raise DataError(
                f"{', '.join(arguments[:3])}: no images{where}. Give images, or a folder of them."
            )
        yield images


def _ways_into(folders: Sequence[Path], argument: str) -> Iterator[str]:
    """How the paths of images in those folders begin, when they are found by searching `argument`."""
    for folder in folders:
        if (root := Path(os.path.realpath(argument))) in folder.parents:
            yield os.path.join(argument, folder.relative_to(root), "")

"""From what a table's cell says to the image it means."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from urllib.parse import unquote

from regraft.data.layouts.listing import Listing
from regraft.data.table import Sample, Split
from regraft.data.words import folder_of, is_image, is_plain_split, listed, nfc, splits_of_paths
from regraft.errors import DataError

_WEB_ADDRESS = re.compile(r"\w+://|/data/(upload|local-files)/")
_UPLOAD_PREFIX = re.compile(
    r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)"
)  # Label Studio puts it before an uploaded file's name


def as_path(cell: str) -> str:
    if _WEB_ADDRESS.match(cell):
        cell = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
    if cell.startswith(("~/", "~\\")):
        cell = os.path.expanduser(cell)
    return posixpath.normpath(cell.replace("\\", "/")) if cell else ""


class ImageFinder:
    """Finds images under one root. Without a listing, it walks the root only if a path leads nowhere."""

    def __init__(self, root: str, listing: Listing | None = None) -> None:
        self.root = root
        self._given = listing

    @cached_property
    def listing(self) -> Listing:
        return self._given or Listing(self.root, searching=True)

    def knows(self, cell: str) -> bool:
        return _key(as_path(cell).rpartition("/")[2]) in self._by_name

    def find_all(
        self,
        cells: Sequence[str],
        folder: str,
        splits: Sequence[Split | None],
        labels: Sequence[str] | None,
    ) -> list[Sample | None]:
        """The image of each row of a table that lies in `folder`.

        Where several files share a name, a folder named for the row's label or split tells which.
        """
        paths = [as_path(cell) for cell in cells]
        exact = {path: name for path in set(paths) if (name := self._exact(path, folder))}
        # A table among images of its own must not borrow a neighbour's namesakes.
        sought = [row for row, path in enumerate(paths) if path and path not in exact]
        scope = folder if sought and any(own.startswith(folder) for own in self.listing.images) else ""
        options = {row: self._candidates(paths[row]) for row in sought}
        if labels and any(len(names) > 1 for names in options.values()):
            options = self._by_label(options, paths, labels)
        if scope:
            options = {row: [name for name in own if name.startswith(scope)] for row, own in options.items()}
        if any(len(names) > 1 for names in options.values()):
            options = self._by_split(options, splits)
        found = self._settle(options, paths, set(exact.values()))
        names = (
            exact.get(path) or found.get(row) or self._outside(path, folder) for row, path in enumerate(paths)
        )
        return [self._sample(name) if name else None for name in names]

    def tried(self, cell: str, folder: str) -> str:
        paths = dict.fromkeys(self._places(as_path(cell), folder))
        suffixes = "" if is_image(as_path(cell)) else " with every image suffix"
        return f"not found: tried {listed(paths)}{suffixes}, and that name anywhere in {self.root or '.'}"

    def _places(self, path: str, folder: str) -> Iterator[str]:
        for base in (os.path.join(self.root, folder), self.root, os.path.join(self.root, os.pardir), ""):
            yield os.path.normpath(os.path.join(base, path))

    def _exact(self, path: str, folder: str) -> str | None:
        name = posixpath.normpath(posixpath.join(folder, path))
        if self._given:
            return name if name in self._names else None
        place = os.path.join(self.root, name)
        return self._name_of(place) if is_image(name) and os.path.isfile(place) else None

    def _outside(self, path: str, folder: str) -> str | None:
        if "/" not in path or not is_image(path):
            return None
        return next(
            (self._name_of(place) for place in self._places(path, folder) if os.path.isfile(place)), None
        )

    def _name_of(self, place: str) -> str:
        try:
            return os.path.relpath(place, self.root or ".").replace(os.sep, "/")
        except ValueError:  # on another drive
            return place.replace(os.sep, "/")

    def _sample(self, name: str) -> Sample:
        if self._given and name in self._names:
            return self._given.sample(name)
        path = os.path.normpath(os.path.join(self.root, name))
        return Sample(path, name, path, ())

    def _candidates(self, path: str) -> list[str]:
        *parents, file = path.split("/")
        if not parents:
            return self._by_name.get(_key(file), [])
        parent = _folded(parents[-1])
        if parent in self._folder_names or is_plain_split(parent):
            names = self._by_parent.get((parent, _key(file)), [])
            return [name for name in names if _same_tail(parents, name.split("/")[:-1])]
        # The folder is unknown here, so the table was written on another computer.
        return self._by_name.get(_key(file)) or self._by_name.get(
            _key(_UPLOAD_PREFIX.sub("", f"/{file}")[1:]), []
        )

    def _by_label(
        self, options: dict[int, list[str]], paths: list[str], labels: Sequence[str]
    ) -> dict[int, list[str]]:
        narrowed = {
            row: names
            if "/" in paths[row]
            else self._by_parent.get((_folded(labels[row]), _key(paths[row])), [])
            for row, names in options.items()
        }
        return narrowed if 2 * sum(map(bool, narrowed.values())) > len(narrowed) else options

    def _by_split(
        self, options: dict[int, list[str]], splits: Sequence[Split | None]
    ) -> dict[int, list[str]]:
        """If splits tell namesakes apart, they bind all rows: test/5.jpg is no stand-in for train/5.jpg."""
        split_at = splits_of_paths(self.listing.images)
        narrowed = {
            row: [name for name in names if split_at[folder_of(name)] == (splits[row] or "train")]
            for row, names in options.items()
        }
        return narrowed if 2 * sum(map(bool, narrowed.values())) > len(narrowed) else options

    def _settle(self, options: dict[int, list[str]], paths: list[str], taken: set[str]) -> dict[int, str]:
        rows_in = Counter(posixpath.dirname(name) for names in options.values() for name in names)

        def fit(row: int, name: str) -> tuple[bool, bool, int]:
            folder, file = posixpath.split(name)
            wanted = paths[row] if is_image(paths[row]) else paths[row] + posixpath.splitext(file)[1]
            return f"/{name}".endswith(f"/{wanted}"), file == posixpath.basename(wanted), rows_in[folder]

        found = {}
        for row, names in options.items():
            ranked = sorted(names, key=lambda name: fit(row, name), reverse=True) if len(names) > 1 else names
            if len(ranked) > 1 and fit(row, ranked[0]) == fit(row, ranked[1]):
                raise DataError(
                    f"{self.root or '.'}: the table's {paths[row]!r} may be {ranked[0]} or {ranked[1]}. "
                    "Pass the right folder as --image-root, or write whole paths in the table."
                )
            if ranked and ranked[0] not in taken:
                found[row] = ranked[0]
        # Two spellings that reach one file: the closer one has it, and the other's image is missing.
        owner = {found[row]: paths[row] for row in sorted(found, key=lambda row: fit(row, found[row]))}
        return {row: name for row, name in found.items() if owner[name] == paths[row]}

    @cached_property
    def _names(self) -> set[str]:
        return set(self.listing.names())

    @cached_property
    def _folder_names(self) -> set[str]:
        return {_folded(part) for folder in self.listing.images for part in folder.split("/")[:-1]}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for folder, files in self.listing.images.items():
            for file in files:
                name = folder + file
                for key in (_key(file), _key(file.rpartition(".")[0])):
                    index[key].append(name)
        return dict(index)

    @cached_property
    def _by_parent(self) -> dict[tuple[str, str], list[str]]:
        index = defaultdict(list)
        own = _folded(os.path.basename(os.path.abspath(self.root)))
        for key, names in self._by_name.items():
            for name in names:
                index[_folded(name.split("/")[-2]) if "/" in name else own, key].append(name)
        return dict(index)


def _folded(text: str) -> str:
    return nfc(text).casefold()


def _key(file: str) -> str:
    """Blind to case, as Windows and macOS are, and to the zeros that a spreadsheet drops from an id."""
    return (file.lstrip("0") or "0") if file.isdigit() else _folded(file)


def _same_tail(written: list[str], real: list[str]) -> bool:
    """The paths may begin differently, but not in one split and another."""
    pairs = zip(map(_folded, reversed(written)), map(_folded, reversed(real)), strict=False)
    return not any(one != other and is_plain_split(one) and is_plain_split(other) for one, other in pairs)

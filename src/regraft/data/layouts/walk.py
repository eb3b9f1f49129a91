"""Going through folders in sorted order, past litter and around link loops."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from regraft.data.words import is_image

MAX_DEPTH = 64
# Links that fork and join again would otherwise multiply the paths to one folder without end.
MAX_LINKS_TO_A_FOLDER = 8

_LITTER_PREFIXES = (".", "~$")
_LITTER = frozenset(
    {"__MACOSX", "Icon\r", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "System Volume Information"}
    | {"@eaDir", "#recycle", "lost+found", "__pycache__", "node_modules"}
)
_RUN_FILES = frozenset({"split.csv", "predictions.csv", "history.csv", "report.html"})


def without_litter(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(_LITTER_PREFIXES) and name not in _LITTER]


def is_program_folder(names: Collection[str]) -> bool:
    """Whether these are the contents of a model folder, a run folder or a Python environment."""
    if "run.json" in names:
        return not _RUN_FILES.isdisjoint(names) or not any(map(is_image, names))
    return "pyvenv.cfg" in names or ("model.json" in names and "model.safetensors" in names)


def walk(root: str, on_error: Callable[[OSError], None]) -> Iterator[tuple[str, list[str]]]:
    """Yield (folder, file names), where the folder is '' or like 'a/b/', in the order of the whole paths.

    A folder comes again after each of its sub-folders that has files sorted behind it.
    """
    visits: Counter[str] = Counter()

    def visit(folder: str, trail: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
        path = os.path.join(root, folder)
        try:
            if len(trail) > MAX_DEPTH:
                raise OSError(errno.ELOOP, f"Folders are nested over {MAX_DEPTH} deep", path)
            with os.scandir(path) as found:
                entries = {entry.name: entry for entry in found}
        except OSError as error:
            on_error(error)
            return
        if folder and is_program_folder(entries):
            return
        files: list[str] = []
        for name in sorted(without_litter(entries)):
            entry = entries[name]
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                files.append(name)
                continue
            real = os.path.join(trail[-1], name, "")
            if entry.is_symlink() or os.name == "nt":  # a Windows junction does not say that it is a link
                real = os.path.join(os.path.realpath(entry), "")
                visits[real] += 1
                if visits[real] > MAX_LINKS_TO_A_FOLDER or any(above.startswith(real) for above in trail):
                    continue
            if files:
                yield folder, files
                files = []
            yield from visit(f"{folder}{name}/", (*trail, real))
        if files:
            yield folder, files

    return visit("", (os.path.join(os.path.realpath(root), ""),))


def image_files(paths: Iterable[str]) -> Iterator[str]:
    """Files as they are named, and the images in folders. A folder that cannot be listed comes as itself."""
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        errors: list[OSError] = []
        for folder, names in walk(path, errors.append):
            prefix = os.path.join(path, *folder.split("/"))
            yield from (prefix + name for name in names if is_image(name))
        yield from (error.filename for error in errors)

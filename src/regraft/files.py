"""Where regraft keeps its cache, and how it writes a file or a folder that is whole or absent."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_dir() -> Path:
    """The folder for everything that can be computed again. It may not exist yet."""
    return Path(os.environ.get("REGRAFT_CACHE_DIR") or user_cache_path("regraft")).expanduser()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        with _naming(path):
            yield scratch
            flush_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def is_scratch(name: str) -> bool:
    """Whether this is a file that `atomic_file` was writing when its process was killed."""
    return re.fullmatch(r"\.[0-9a-f]{8}\.partial(\.\w+)?", name) is not None


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder to fill; it takes the place of `path` only if the block succeeds.

    The caller makes sure that nobody else is writing `path`, and that what is there may go.
    """
    scratch, previous = _companions(path)
    restore_interrupted_swap(path)
    for leftover in (previous, scratch):
        shutil.rmtree(leftover, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        with _naming(path):
            yield scratch
            for file in scratch.iterdir():
                flush_to_disk(file)
        while scratch.exists():
            if path.exists():
                path.rename(previous)
            try:
                scratch.rename(path)
            except OSError:
                # A reader may take this very moment for an interrupted swap, and put the old one back.
                if not path.exists():
                    raise
    finally:
        restore_interrupted_swap(path)
        shutil.rmtree(scratch, ignore_errors=True)
    shutil.rmtree(previous, ignore_errors=True)


def restore_interrupted_swap(path: Path) -> None:
    """Folders cannot trade places in one step everywhere, so a kill may leave the old one set aside."""
    if path.name and not path.exists():
        scratch, previous = _companions(path)
        if scratch.exists():  # or else the swap was over, and the old one may be half deleted
            with suppress(OSError):
                previous.rename(path)


def _companions(path: Path) -> tuple[Path, Path]:
    """Where the new folder is filled, and where the old one is set aside."""
    return path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.previous")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A write to a full disk fails without saying which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            error.filename = str(path)
        raise


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())

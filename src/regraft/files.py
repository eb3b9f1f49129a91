"""Where regraft keeps its cache, and how it writes a file or a folder that is whole or absent."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    """The folder for everything that can be computed again. It may not exist yet."""
    return Path(os.environ.get("REGRAFT_CACHE_DIR") or user_cache_path("regraft")).expanduser()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        yield scratch
        flush_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder to fill; it takes the place of `path` only if the block succeeds.

    The caller makes sure that nobody else is writing `path`, and that what is there may go.
    """
    scratch, previous = path.with_name(f".{path.name}.partial"), _set_aside(path)
    restore_interrupted_swap(path)
    for leftover in (scratch, previous):
        shutil.rmtree(leftover, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for file in scratch.iterdir():
            flush_to_disk(file)
        if path.exists():
            path.rename(previous)
        scratch.rename(path)
    finally:
        restore_interrupted_swap(path)
        shutil.rmtree(scratch, ignore_errors=True)
    shutil.rmtree(previous, ignore_errors=True)


def restore_interrupted_swap(path: Path) -> None:
    """Folders cannot trade places in one step everywhere, so a kill may leave the old one set aside."""
    if path.name and not path.exists():
        with suppress(OSError):
            _set_aside(path).rename(path)


def _set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())

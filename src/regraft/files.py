"""Where regraft keeps its cache, and how it writes a file that is whole or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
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


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())

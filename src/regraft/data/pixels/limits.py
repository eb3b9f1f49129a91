"""How large an image may be, enforced before its pixels are decoded."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from PIL import Image

from regraft.data.pixels.raw import Unreadable

MAX_PIXELS = 250_000_000
MAX_SIDE = 100_000
MAX_FILE_BYTES = 2**31
# Larger images are decoded one at a time, so that memory does not grow with the number of threads.
LARGE_PIXELS = 50_000_000

_limit: ContextVar[int | None] = ContextVar("pixel_limit", default=None)
_large_image = threading.RLock()
_pillow_check = Image._decompression_bomb_check


def check_size(size: tuple[int, int], **options: Any) -> None:
    """Apply regraft's limit inside `pixel_limit`, and Pillow's own anywhere else."""
    limit = _limit.get()
    if limit is None:
        return _pillow_check(size, **options)
    width, height = size
    if width * height > limit:
        raise Unreadable(f"{width} × {height} pixels is over the limit of {limit / 1e6:g} megapixels")
    if max(size) > MAX_SIDE:
        raise Unreadable(f"{width} × {height} pixels is over the limit of {MAX_SIDE:,} on a side")


# Pillow refuses a 200-megapixel photo, and raising `MAX_IMAGE_PIXELS` would unguard the whole process.
# Standing in for its check changes the limit only for the thread that is inside `pixel_limit`.
Image._decompression_bomb_check = check_size


@contextmanager
def pixel_limit(pixels: int) -> Iterator[None]:
    token = _limit.set(pixels)
    try:
        yield
    finally:
        _limit.reset(token)


def room_for(size: tuple[int, int]) -> AbstractContextManager[object]:
    """Check the size, and hold other large images back while this one is decoded."""
    check_size(size)
    return _large_image if size[0] * size[1] > LARGE_PIXELS else nullcontext()

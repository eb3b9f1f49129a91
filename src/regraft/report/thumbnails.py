"""Small pictures that live inside the page."""

import base64
import io
from collections.abc import Iterable

from PIL import Image

from regraft.errors import ImageError
from regraft.report.content import Pictures
from regraft.threads import map_in_threads

# A busy picture takes the next size down, so that a few hundred of any kind make a few megabytes.
THUMBNAIL_SIZES = (176, 128, 96)
MOST_BYTES = 10_000


def shrunk(picture: Image.Image, size: int) -> Image.Image:
    """The picture within a square of `size`, never enlarged. The original is left alone."""
    scale = size / max(picture.size)
    if scale >= 1:
        return picture
    width, height = (max(1, round(side * scale)) for side in picture.size)
    return picture.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)


def data_url(picture: Image.Image) -> str:
    for size in THUMBNAIL_SIZES:
        picture, encoded = shrunk(picture, size), io.BytesIO()
        # The browser enlarges a tiny picture, and its compression artefacts with it.
        quality = "maximum" if max(picture.size) <= 64 else 72
        picture.save(encoded, "JPEG", quality=quality, optimize=True, comment=b"")
        if encoded.tell() <= MOST_BYTES:
            break
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def thumbnails(pictures: Pictures, rows: Iterable[int]) -> dict[int, str | None]:
    """Each row's picture as a data URL, decoded once; None where the file has gone."""

    def thumbnail(row: int) -> str | None:
        try:
            return data_url(pictures(row))
        except ImageError:
            return None

    distinct = sorted(set(rows))
    return dict(zip(distinct, map_in_threads(thumbnail, distinct), strict=True))

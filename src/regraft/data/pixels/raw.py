"""An image as it was stored, before it is scaled, turned and brought to sRGB."""

from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image


class Unreadable(Exception):
    """The reason why an image cannot be read. The decoder adds the image's name."""


@dataclass(frozen=True, kw_only=True)
class Raw:
    pixels: Image.Image | np.ndarray  # 8 bits a channel, or deeper values (H, W, 1 or 3)
    format: str
    alpha: Image.Image | None = None  # of deeper values; a PIL image carries its own
    orientation: int = 1  # as EXIF numbers them
    profile: bytes | None = None  # ICC
    full_size: tuple[int, int] | None = None  # as stored, where `pixels` may be a draft


def from_pillow(image: Image.Image, format: str, full_size: tuple[int, int] | None = None) -> Raw:
    image.load()  # first, because loading turns a TIFF upright and drops its orientation
    deep = image.mode == "F" or image.mode.startswith("I")
    return Raw(
        pixels=np.asarray(image)[..., None] if deep else image,
        format=format,
        orientation=orientation_of(image),
        profile=image.info.get("icc_profile"),
        full_size=full_size,
    )


def orientation_of(image: Image.Image) -> int:
    try:
        # The base class reads the header alone; the PNG reader's own method would decode the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose metadata is damaged, however it is damaged
        return 1


def from_channels(
    values: np.ndarray, format: str, *, orientation: int = 1, profile: bytes | None = None
) -> Raw:
    """Values (H, W, C) of grey or RGB; a second or a fourth channel is opacity."""
    if values.dtype == np.uint8:
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        return Raw(pixels=image, format=format, orientation=orientation, profile=profile)
    alpha = None
    if values.shape[2] in (2, 4):
        values, opacity = values[..., :-1], np.nan_to_num(values[..., -1].astype(np.float32))
        # Opaque may be 1.0, 4095 or 65535, whatever the type could hold.
        alpha = Image.fromarray((opacity.clip(0) * (255 / max(opacity.max(), 1))).round().astype(np.uint8))
    return Raw(pixels=values, format=format, alpha=alpha, orientation=orientation, profile=profile)

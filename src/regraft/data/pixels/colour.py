"""From any 8-bit mode and colour profile to sRGB on white."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

SAME_COLOUR = 2  # of 255: the many versions of the sRGB profile differ by this much


def to_srgb(image: Image.Image, profile: bytes | None, alpha: Image.Image | None) -> Image.Image:
    """Return an RGB picture, which is `image` itself if that needs no change."""
    grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        image = image.convert("LA" if grey else "RGBA")
        alpha = image.getchannel("A")
    if profile:
        mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
        if transform := _transform(bytes(profile), mode):
            image = transform.apply(_in_mode(image, mode))
    image = _in_mode(image, "RGB")
    if alpha is None or alpha.getextrema() == (255, 255):
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """None where the profile changes nothing, is damaged or describes another kind of image."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),  # type: ignore[arg-type]
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share it
        )
    except ImageCms.PyCMSError:
        return None
    # A profile's name proves nothing, so try it on a chart of colours.
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    chart = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > SAME_COLOUR else None

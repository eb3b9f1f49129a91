"""A picture in a few hundred bytes: enough to recognise its copies without a network."""

import numpy as np
from PIL import Image

SIDE = 24
COLOUR_SIDE = 6
SIGNATURE_BYTES = SIDE**2 + 2 * COLOUR_SIDE**2


def signature(picture: Image.Image) -> bytes:
    """An upright RGB picture -> a thumbnail of its brightness, then a coarser one of its colour."""
    brightness, *colour = picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    return brightness.tobytes() + b"".join(plane.reduce(SIDE // COLOUR_SIDE).tobytes() for plane in colour)


def brightness_of(signatures: np.ndarray) -> np.ndarray:
    """uint8 (N, K) -> float (N, SIDE, SIDE) from 0 to 255."""
    return signatures[:, : SIDE**2].reshape(-1, SIDE, SIDE).astype(np.float32)


def colour_of(signatures: np.ndarray) -> np.ndarray:
    """uint8 (N, K) -> blue and red differences (N, 2, COLOUR_SIDE, COLOUR_SIDE), zero for grey."""
    return signatures[:, SIDE**2 :].reshape(-1, 2, COLOUR_SIDE, COLOUR_SIDE).astype(np.float32) - 128

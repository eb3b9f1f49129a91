"""Images that arrive as NumPy arrays or torch tensors."""

from typing import Any

import numpy as np

from regraft.data.pixels.limits import check_size
from regraft.data.pixels.raw import Raw, Unreadable, from_channels

OVERSHOOT = 0.2  # bicubic resizing of floats rings past black and white
NORMALISED_REACH = 16  # no usual mean and deviation send a pixel further from zero


def is_array(source: object) -> bool:
    return isinstance(source, np.ndarray) or _is_tensor(source)


def _is_tensor(source: object) -> bool:
    return hasattr(source, "detach") and hasattr(source, "numpy")


def channels_last(source: Any) -> np.ndarray:
    """An array or tensor (H, W), (H, W, C) or (C, H, W) -> (H, W, C)."""
    tensor = _is_tensor(source)
    if tensor:
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()  # NumPy has no bf16
    values = np.asarray(source)
    if values.dtype.kind not in "buif":
        raise Unreadable(f"an array of {values.dtype}, not of pixel values")
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and len(values) <= 4 and (tensor or values.shape[2] > 4):
        values = values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[2] > 4 or not values.size:
        raise Unreadable(
            f"an array of shape {tuple(source.shape)}, not one image of (H, W), (H, W, C) or (C, H, W) "
            "with up to 4 channels"
        )
    return values


def from_array(source: Any, intensity: tuple[float, float] | None) -> Raw:
    values = channels_last(source)
    check_size((values.shape[1], values.shape[0]))
    white = _ordinary_white(values, _is_tensor(source))
    # A saved scale of the same order says that these are measurements, like those the model learnt from.
    if white and (intensity is None or intensity[1] > white or values.dtype == bool):
        values = (np.nan_to_num(values) * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    return from_channels(values, "array")


def _ordinary_white(values: np.ndarray, tensor: bool) -> int | None:
    """1 or 255 where a wider type holds an ordinary 8-bit picture; None for uint8 and for measurements."""
    if values.dtype == bool:
        return 1
    floats = values.dtype.kind == "f"
    if not floats and values.itemsize <= 2:
        return None
    low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    if floats and low >= -OVERSHOOT and high <= 1 + OVERSHOOT:
        return 1
    in_bytes = low >= 0 and high <= 255
    if in_bytes and not (values % 1).any():
        return 255
    picture = tensor or values.shape[2] >= 3
    if floats and picture and max(-low, high) <= NORMALISED_REACH:
        raise Unreadable(
            f"its values run from {low:.2f} to {high:.2f}, so it is already normalised; regraft normalises "
            "images itself, so drop Normalize from the transform"
        )
    return 255 if in_bytes and picture else None

"""Which values of an image deeper than 8 bits become black and white."""

from collections.abc import Sequence

import numpy as np

Range = tuple[float, float]

USUAL_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
NO_DATA = 1e30  # mapping tools mark missing values with the largest float
REACH = 2  # a value this many spans beyond the rest is a fault, not a signal
ODD_FILE_SHARE = 0.02
FEWEST_TO_TELL_ODD = 6
BLOCK_VALUES = 2**22


def value_range(values: np.ndarray) -> Range:
    """The least and greatest of values (H, W, C), leaving out NaN, infinities and hot or dead pixels."""
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < np.float32(NO_DATA), values, np.nan)
    least, greatest = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    if np.isnan(least):
        return 0.0, 0.0
    height, width = values.shape[0] // 2 * 2, values.shape[1] // 2 * 2
    if not height or not width:
        return least, greatest
    # A faulty pixel stands alone, while even a tiny bright cell fills two by two. Percentiles would lose it.
    a, b, c, d = (values[row:height:2, column:width:2] for row in (0, 1) for column in (0, 1))
    low = float(np.fmin.reduce(np.fmax(np.fmax(a, b), np.fmax(c, d)), None))
    high = float(np.fmax.reduce(np.fmin(np.fmin(a, b), np.fmin(c, d)), None))
    if not low < high:
        return least, greatest
    reach = REACH * (high - low)
    return least if least >= low - reach else low, greatest if greatest <= high + reach else high


def shared_intensity(ranges: Sequence[Range]) -> Range | None:
    """One (black, white) for all deep images, from each one's `depth_range`. None if there are none."""
    if not len(ranges):
        return None
    lows, highs = np.sort(np.array(ranges, np.float64), axis=0).T
    odd = max(1, int(ODD_FILE_SHARE * len(lows))) if len(lows) >= FEWEST_TO_TELL_ODD else 0
    low, high = lows[odd], highs[-1 - odd]
    if low < high:
        reach = REACH * (high - low)
        lows, highs = lows[lows >= low - reach], highs[highs <= high + reach]
    black, white = float(lows[0]), float(highs[-1])
    usual = next((usual for usual in USUAL_WHITES if white <= usual), None)
    # Data that fills most of a usual range is shown as a viewer shows it; a narrow band is stretched.
    if usual and black >= 0 and (white - black >= usual / 2 or black == white):
        return 0.0, float(usual)
    return (black, white) if black < white else (black - 1, white + 1)


def to_8_bits(values: np.ndarray, intensity: Range) -> np.ndarray:
    """Map (black, white) to 0..255. NaN becomes black."""
    black, white = intensity
    scaled = np.empty(values.shape, np.uint8)
    rows = max(1, BLOCK_VALUES // values[0].size)
    for top in range(0, len(values), rows):
        block = np.fmin(np.fmax(values[top : top + rows].astype(np.float64), black), white)
        block -= black
        block *= 255 / (white - black)
        scaled[top : top + rows] = np.rint(block, out=block)
    return scaled

"""The one record of how a picture becomes a network's input, shared by training, export and serving."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image

# JPEG drafting close to the final size changes the pixels, so drafts keep this margin.
DRAFT_MARGIN = 3
# Inputs up to this size share one draft, so that one decoding serves them all.
SHARED_DRAFT_SIZE = 224


@dataclass(frozen=True, kw_only=True)
class View:
    """Resize to `resize` pixels, then keep the central square of `size`.

    "whole" squeezes the whole picture into a square; "crop" scales its shorter side and keeps its proportions.
    """

    size: int
    resize: int
    mode: Literal["whole", "crop"] = "whole"

    @classmethod
    def whole(cls, size: int) -> "View":
        return cls(size=size, resize=size)

    def uncropped(self) -> "View":
        """The view that augmentation starts from."""
        return replace(self, size=self.resize)

    @property
    def draft(self) -> int:
        """The shortest side that the decoder may shrink a JPEG to."""
        return DRAFT_MARGIN * max(self.resize, SHARED_DRAFT_SIZE)

    def resized_shape(self, width: int, height: int) -> tuple[int, int]:
        if self.mode == "whole":
            return self.resize, self.resize
        shorter = min(width, height)
        return width * self.resize // shorter, height * self.resize // shorter

    def window(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of a picture that the network sees: left, top, right, bottom in the picture's pixels."""
        across, down = self.resized_shape(width, height)
        left, top = (across - self.size) // 2, (down - self.size) // 2
        return (
            left * width / across,
            top * height / down,
            (left + self.size) * width / across,
            (top + self.size) * height / down,
        )

    def pixels(self, picture: Image.Image) -> np.ndarray:
        """An RGB picture -> uint8 (size, size, 3)."""
        # Resizing only the window keeps a long, thin picture from growing huge.
        square = picture.resize((self.size, self.size), Image.Resampling.BICUBIC, self.window(*picture.size))
        return np.asarray(square)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    view: View
    mean: tuple[float, ...]  # of RGB scaled to [0, 1]
    std: tuple[float, ...]
    intensity: tuple[float, float] | None = None  # black and white of images deeper than 8 bits

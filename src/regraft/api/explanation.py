"""A prediction with the picture and the heatmap behind it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from regraft.api.prediction import Prediction
from regraft.data.preprocess import View
from regraft.report.thumbnails import shrunk

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Enough for a figure, and a list of explanations does not hold whole photos.
_PICTURE_PIXELS = 800


@dataclass(frozen=True, eq=False)
class Explanation:
    prediction: Prediction
    heatmap: np.ndarray = field(repr=False)  # (h, w) from 0 to 1, for the likeliest class
    picture: Image.Image = field(repr=False)
    window: tuple[float, float, float, float]  # the part of `picture` under the heatmap, as a Pillow box

    error: ClassVar[None] = None

    @classmethod
    def of(cls, prediction: Prediction, picture: Image.Image, view: View) -> "Explanation":
        assert prediction.heatmap is not None
        small = shrunk(picture, _PICTURE_PIXELS)
        return cls(prediction, prediction.heatmap, small, view.window(*small.size))

    def plot(self) -> "Figure":
        """The picture, and beside it the heatmap laid over it."""
        from regraft.report import plots

        remark = ", unfamiliar" if self.prediction.unfamiliar else ""
        return plots.heatmap(self.picture, self.heatmap, self.window, f"{self.prediction.top[0]}{remark}")

    def save(self, path: str | Path) -> None:
        from regraft.report import plots

        plots.save(self.plot(), path)

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()  # type: ignore[attr-defined]

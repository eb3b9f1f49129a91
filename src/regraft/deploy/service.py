"""From an uploaded file to its record, with decoding and the model kept off the event loop."""

import asyncio
import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from regraft.api.classifier import Classifier
from regraft.api.prediction import Prediction
from regraft.deploy.batcher import Batcher
from regraft.deploy.limits import Limits
from regraft.deploy.metrics import Metrics
from regraft.report.thumbnails import shrunk
from regraft.threads import READER_THREADS

LARGEST_BATCH = 32
PREVIEW_SIZE = 720


@dataclass(frozen=True)
class _Job:
    pixels: np.ndarray
    top_k: int
    explain: bool


class Service:
    def __init__(self, model: Classifier, limits: Limits, metrics: Metrics) -> None:
        self._model = model
        self._max_pixels = int(limits.max_megapixels * 1e6)
        self._metrics = metrics
        self._readers = ThreadPoolExecutor(READER_THREADS)
        self._batcher = Batcher(self._answer_batch, LARGEST_BATCH)
        # The first run is the slowest, and a model that cannot run should fail now.
        model.answer([model.prepare(Image.new("RGB", (1, 1)))], heatmaps=True)

    async def answer(self, name: str | None, content: bytes, top_k: int, explain: bool) -> dict[str, Any]:
        """Raises `ImageError`, before the image can join a batch."""
        pixels, shown = await asyncio.wrap_future(self._readers.submit(self._read, content, explain))
        prediction = await self._batcher.submit(_Job(pixels, top_k, explain))
        self._metrics.count(prediction)
        record = replace(prediction, path=name, top=prediction.top[:top_k]).record()
        if explain and prediction.heatmap is not None:
            record |= {"heatmap": prediction.heatmap.astype(float).round(3).tolist(), **shown}
        return record

    def _read(self, content: bytes, explain: bool) -> tuple[np.ndarray, dict[str, Any]]:
        view = self._model.manifest.preprocess.view
        picture = self._model.picture(content, max_pixels=self._max_pixels)
        if not explain:
            return view.pixels(picture), {}
        window = np.divide(view.window(*picture.size), picture.size * 2).tolist()
        return view.pixels(picture), {"window": window, "picture": _preview(picture)}

    def _answer_batch(self, jobs: Sequence[_Job]) -> list[Prediction]:
        self._metrics.batches.observe(len(jobs))
        return self._model.answer(
            [job.pixels for job in jobs],
            top_k=max(job.top_k for job in jobs),
            heatmaps=any(job.explain for job in jobs),
        )


def _preview(picture: Image.Image) -> str:
    """Browsers cannot show every format that the model reads, so the picture goes back with its heatmap."""
    encoded = io.BytesIO()
    shrunk(picture, PREVIEW_SIZE).save(encoded, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()

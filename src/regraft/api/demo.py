"""A whole run on images that come with scikit-learn: 8 × 8 scans of handwritten digits."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from regraft.api.classifier import Classifier
from regraft.api.train import train
from regraft.errors import SettingsError

_TRAIN_EACH, _TEST_EACH = 50, 15
_WHITE = 16  # the scans count the inked cells of a 4 × 4 block


def demo(folder: Path) -> tuple[Classifier, list[Path]]:
    """Write the digits, train on them, and return the model with a test image of each digit."""
    files = _digit_files(folder / "digits")
    if (folder / "model").exists() and not all(path.exists() for path in files):
        raise SettingsError(f"{folder}: it holds a model that is not the demo's. Choose another -o.")
    for path, content in files.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    model = train(folder / "digits", folder / "model", effort="fast", size=112, overwrite=True)
    return model, [
        min(path for path in files if path.parent == folder / "digits" / "test" / label)
        for label in model.classes
    ]


def _digit_files(root: Path) -> dict[Path, bytes]:
    from sklearn.datasets import load_digits

    digits, files = load_digits(), {}
    for digit in range(10):
        rows = np.flatnonzero(digits.target == digit)
        for split, chosen in (("train", rows[:_TRAIN_EACH]), ("test", rows[-_TEST_EACH:])):
            for row in chosen:
                picture = Image.fromarray((255 * (1 - digits.images[row] / _WHITE)).astype(np.uint8))
                picture.resize((64, 64), Image.Resampling.BICUBIC).save(encoded := io.BytesIO(), "PNG")
                files[root / split / str(digit) / f"{row:04}.png"] = encoded.getvalue()
    return files

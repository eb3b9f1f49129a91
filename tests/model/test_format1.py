"""Every later release opens a format-1 model and gives its answers. If this fails, fix the code, not the files.

`plain` is small-cnn. `stacked` has stacked heads on a miniature of the default backbone with random weights.
Both learnt the pictures of `shapes.py`.
"""

import json
from pathlib import Path

import pytest

import regraft

FORMAT1 = Path(__file__).with_name("format1")


@pytest.mark.parametrize("name", ["plain", "stacked"])
def test_a_format_1_model_gives_its_answers(name):
    model = regraft.load(FORMAT1 / name, device="cpu")
    assert model.manifest.format == 1
    assert list(model.classes) == ["disc", "square", "wedge"]
    for image, expected in json.loads((FORMAT1 / "expected.json").read_bytes())[name].items():
        found = model.predict(FORMAT1 / "images" / image)
        assert (found.label, found.unfamiliar) == (expected["label"], expected["unfamiliar"]), image
        assert found.probability == pytest.approx(expected["probability"], abs=1e-4), image

import numpy as np
import onnx
import pytest

from regraft.api.load import load
from regraft.errors import ModelError, SettingsError


@pytest.mark.parametrize("location", ["private.bin", "../private.bin", "{folder}/private.bin"])
def test_a_file_cannot_read_other_files(stacked_file, location, tmp_path, monkeypatch):
    model = onnx.load(stacked_file)
    tensor = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    folder = tmp_path / "inner"
    folder.mkdir()
    for place in (folder, tmp_path):
        (place / "private.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location.format(folder=folder))
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(folder)
    with pytest.raises(ModelError, match="refers to other files"):
        load("model.onnx")


@pytest.mark.parametrize("kept", [0, 10, 100_000])
def test_a_file_cut_short_is_named(stacked_file, kept, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(stacked_file.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"cut\.onnx: .*Copy it again"):
        load(tmp_path / "cut.onnx")


def test_a_file_from_another_tool_is_refused(stacked_file, tmp_path):
    model = onnx.load(stacked_file)
    model.ClearField("metadata_props")
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(ModelError, match="regraft did not export this"):
        load(tmp_path / "other.onnx")


def test_a_missing_file_and_a_missing_device_are_named(stacked_file, tmp_path):
    with pytest.raises(ModelError, match="no such model"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(SettingsError, match="mps"):
        load(stacked_file, device="mps")


def test_answers_come_in_the_order_of_the_images(tagger, tagger_file):
    pixels = list(
        np.random.default_rng(0).integers(0, 256, (37, 1, 1, 3), np.uint8).repeat(96, 1).repeat(96, 2)
    )
    expected = tagger.engine.run(pixels).probabilities
    np.testing.assert_allclose(load(tagger_file).engine.run(pixels).probabilities, expected, atol=1e-4)

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from deploy.support import CLASSES, DINO, encoded, own_model, picture, timm_model
from numpy.testing import assert_allclose
from PIL import Image
from torch import nn

import regraft
from regraft.api.classifier import Classifier
from regraft.api.load import load
from regraft.data.preprocess import View
from regraft.deploy.export import export
from regraft.errors import DataError, ModelError, SettingsError

SHAPES = [(120, 90), (61, 200), (96, 96), (111, 111), (1, 1), (900, 7), (1500, 1100)]
PICTURES = [picture(seed, shape) for seed, shape in enumerate(SHAPES)] + [Image.new("RGB", (50, 50))]


class Own(nn.Module):
    def __init__(self, twist=lambda features: features):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.head, self.twist = nn.Conv2d(3, 8, 3, 2), nn.Linear(8, 3), twist

    def forward(self, images):
        return self.head(self.twist(self.convolution(images).relu().mean((2, 3))))


def own(network, resize=32):
    return own_model(network, network.head, View(size=32, resize=resize))


def assert_same_in_runtime_alone(model, path):
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    expected = model.engine.run([model.prepare(image) for image in PICTURES], heatmaps=True)
    for row, image in enumerate(PICTURES):
        names = ["probabilities", "unfamiliar", "heatmap"]
        probabilities, unfamiliar, heatmap = session.run(names, {"image": np.asarray(image)})
        assert probabilities.shape == (3,)
        assert_allclose(probabilities, expected.probabilities[row], atol=0.01)
        assert unfamiliar == expected.unfamiliar[row]
        assert heatmap.shape == expected.heatmaps[row].shape


def assert_same_in_regraft(model, path):
    exported = load(path)
    # Saving the model, as another test may have done, adds the checksum.
    assert replace(exported.manifest, weights_sha256=model.manifest.weights_sha256) == model.manifest
    for before, after in zip(model.predict(PICTURES), exported.predict(PICTURES), strict=True):
        assert (after.labels, after.unfamiliar) == (before.labels, before.unfamiliar)
        assert_allclose(after.probabilities, before.probabilities, atol=1e-4)
    assert_allclose(exported.embed(PICTURES), model.embed(PICTURES), atol=1e-3)
    pixels = list(map(model.prepare, PICTURES[:4]))  # a flat picture's heatmap is only rounding, enlarged
    heatmaps = [each.engine.run(pixels, heatmaps=True).heatmaps for each in (exported, model)]
    assert_allclose(*heatmaps, atol=2e-3)


@pytest.mark.parametrize("name", ["stacked", "tagger"])
def test_convolutional_models_keep_their_answers(name, request):
    model, path = request.getfixturevalue(name), request.getfixturevalue(f"{name}_file")
    assert {prediction.unfamiliar for prediction in model.predict(PICTURES)} == {False, True}
    assert_same_in_runtime_alone(model, path)
    assert_same_in_regraft(model, path)


@pytest.fixture(scope="module")
def transformer():
    """The first two blocks of the default backbone."""
    return timm_model(DINO, View.whole(56), stacked=True, depth=2)


@pytest.fixture
def resnet18():
    return timm_model("resnet18.tv_in1k", View.whole(64), stacked=True)


def test_a_transformer_keeps_its_answers(transformer, tmp_path):
    path = export(transformer, tmp_path / "model.onnx").path
    assert_same_in_runtime_alone(transformer, path)
    assert_same_in_regraft(transformer, path)


def test_an_own_module_needs_no_code_once_exported(tmp_path):
    model = own(Own(), resize=41)
    path = export(model, tmp_path / "model.onnx").path
    assert_same_in_runtime_alone(model, path)
    assert_same_in_regraft(model, path)


def test_a_batched_file_takes_any_number_of_resized_images(transformer, tmp_path):
    path = export(transformer, tmp_path / "model.onnx", batched=True).path
    pixels, session = np.stack(list(map(transformer.prepare, PICTURES))), onnxruntime.InferenceSession(path)
    for count in (1, 5):
        (probabilities,) = session.run(["probabilities"], {"images": pixels[:count]})
        assert_allclose(probabilities, transformer.engine.run(pixels[:count]).probabilities, atol=1e-4)
    assert_same_in_regraft(transformer, path)


def test_a_large_turned_photo_gets_the_same_answer(stacked, stacked_file):
    photo, exif = picture(4, (4000, 3000)), Image.Exif()
    exif[0x0112] = 6
    jpeg = encoded(photo.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    feed = {"image": np.asarray(photo)}
    (probabilities,) = onnxruntime.InferenceSession(stacked_file).run(["probabilities"], feed)
    assert_allclose(probabilities, stacked.predict(jpeg).probabilities, atol=0.02)  # JPEG is lossy


def test_the_file_is_standard_and_names_nothing_on_this_machine(stacked_file):
    onnx.checker.check_model(stacked_file, full_check=True)
    assert {node.domain for node in onnx.load(stacked_file).graph.node} == {""}
    content = stacked_file.read_bytes()
    for local in (sys.prefix, Path(regraft.__file__).parent, stacked_file.parent, "scorer.py"):
        assert str(local).encode() not in content
    assert list(stacked_file.parent.iterdir()) == [stacked_file]


@pytest.mark.parametrize(
    ("name", "precision", "share"),
    [("transformer", "fp16", 0.56), ("transformer", "int8", 0.4), ("resnet18", "int8", 0.3)],
)
def test_fewer_bits_are_measured_on_data(name, precision, share, colour_folder, request, tmp_path):
    model = request.getfixturevalue(name)
    record = export(model, tmp_path / "small.onnx", precision=precision, data=colour_folder).record()
    assert record["bytes"] == (tmp_path / "small.onnx").stat().st_size < share * record["original_bytes"]
    assert (record["split"], record["images"]) == ("test", 12)
    assert record["accuracy"] == load(tmp_path / "small.onnx").evaluate(colour_folder).accuracy == 1
    assert record["ms_per_image"] > 0 and 0 < record["mean_difference"] < 0.05


def test_a_precision_that_ruins_the_model_is_refused(colour_folder, tmp_path):
    model = own(Own())
    with torch.no_grad():
        model.module.convolution.bias += 1e5  # more than fp16 can hold
        model.module.head.bias -= 1e5 * model.module.head.weight.sum(1)
    with pytest.raises(ModelError, match=r"not written: in fp16.*--precision fp32"):
        export(model, tmp_path / "model.onnx", precision="fp16", data=colour_folder)
    assert not list(tmp_path.iterdir())


def test_an_export_that_disagrees_is_refused_and_the_earlier_one_kept(tmp_path):
    model = own(Own(lambda features: features.flip(1) if torch.compiler.is_exporting() else features))
    (tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(ModelError, match="not written: it disagrees"):
        export(model, tmp_path / "model.onnx", overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_a_network_that_cannot_be_traced_gets_one_message(tmp_path, capfd):
    model = own(Own(lambda features: features if features.sum() > 0 else -features))
    with pytest.raises(ModelError, match="must not branch on pixel values"):
        export(model, tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")


def test_a_file_is_replaced_only_when_asked(tmp_path):
    model, path = own(Own()), tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(ModelError, match="--overwrite"):
        export(model, path)
    assert path.read_bytes() == b"earlier"
    export(model, path, overwrite=True)
    assert load(path).classes == list(CLASSES)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.onnx", {"precision": "int8"}, "Add --data"),
        ("model.onnx", {"precision": "int4"}, "fp32, fp16, int8"),
        ("model.onnx", {"format": "tflite"}, "onnx or timm"),
        ("model.onnx", {"format": "timm"}, "writes a folder"),
        ("folder", {"format": "timm", "batched": True}, "for ONNX files"),
        ("model.safetensors", {"overwrite": True}, "ends in .onnx"),
    ],
)
def test_settings_are_checked_before_the_model_is_read(name, options, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        export(tmp_path / "absent", tmp_path / name, **options)


def test_data_of_other_classes_is_refused(tagger, colour_folder, tmp_path):
    other = Classifier(replace(tagger.manifest, classes=("a", "b", "c")), tagger.engine)
    with pytest.raises(DataError, match="does not know"):
        export(other, tmp_path / "model.onnx", data=colour_folder)


def test_an_export_cannot_be_exported_again(stacked_file, tmp_path):
    with pytest.raises(ModelError, match="model folder that it came from"):
        export(stacked_file, tmp_path / "again.onnx")

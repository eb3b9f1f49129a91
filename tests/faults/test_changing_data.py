"""Whatever happens to the images and the cache, a run gives the right model or says why it cannot."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from runs import FROZEN, PLAIN, contents, weights

import regraft
from regraft.data.cache import Cache
from regraft.errors import DataError
from regraft.progress import Progress


def answers(data, shapes, **settings):
    model = regraft.train(data, **FROZEN | settings)
    return np.array([found.probability for found in model.predict(sorted(shapes.glob("test/*/*")))])


def without_a_cache(data, shapes, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGRAFT_CACHE_DIR", str(data.parent / "unused"))
        patch.setenv("REGRAFT_CACHE_GB", "0")
        return answers(data, shapes, **settings)


def mirror(image):
    ImageOps.mirror(Image.open(image)).save(image)


def test_renamed_images_come_from_the_cache(photos, shapes, cache, capsys):
    first = answers(shapes, shapes)
    assert "came from the cache" not in capsys.readouterr().err
    assert (answers(photos, shapes) == first).all()
    assert "came from the cache" in capsys.readouterr().err


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(photos, shapes, cache):
    bitmaps = [image.with_suffix(".bmp") for image in photos.glob("train/disc/*")]
    for bitmap in bitmaps:
        Image.open(bitmap.with_suffix(".png")).save(bitmap)
        bitmap.with_suffix(".png").unlink()
    before = answers(photos, shapes, precision="fp32")
    for bitmap in bitmaps:
        status = bitmap.stat()
        ImageOps.invert(Image.open(bitmap)).save(bitmap)
        os.utime(bitmap, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert bitmap.stat().st_size == status.st_size
    after = answers(photos, shapes, precision="fp32")
    assert after == pytest.approx(without_a_cache(photos, shapes, precision="fp32"), abs=1e-3)
    assert after != pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize(
    "other", [{"size": 48}, {"resize": 80}, {"normalize": "none"}, {"precision": "bf16"}]
)
def test_other_settings_get_their_own_features(photos, shapes, cache, other):
    answers(photos, shapes, precision="fp32")
    settings = {"precision": "fp32"} | other
    assert (answers(photos, shapes, **settings) == without_a_cache(photos, shapes, **settings)).all()


def test_a_backbone_changed_in_place_gets_its_own_features(photos, shapes, cache, tmp_path):
    import timm
    from timm.models import save_for_hf

    network, folder = timm.create_model(FROZEN["backbone"], pretrained=True), tmp_path / "backbone"
    folder.mkdir()
    save_for_hf(network, folder, safe_serialization=True)
    answers(photos, shapes, backbone=str(folder))
    network.conv1[0].weight.data.neg_()
    save_for_hf(network, folder, safe_serialization=True)
    after = answers(photos, shapes, backbone=str(folder))
    assert (after == without_a_cache(photos, shapes, backbone=str(folder))).all()


def test_a_dataset_that_varies_leaves_no_wrong_features(photos, shapes, cache):
    from torch.utils.data import Dataset

    class Pictures(Dataset):
        inverted = False

        def __init__(self):
            self.files = sorted(photos.glob("train/*/*"))

        def __len__(self):
            return len(self.files)

        def __getitem__(self, at):
            picture = Image.open(self.files[at]).convert("RGB")
            return ImageOps.invert(picture) if self.inverted else picture, self.files[at].parent.name

    class InvertOnceSurveyed(Progress):
        def task(self, title, total):
            varying.inverted = title != "Reading images"
            return super().task(title, total)

    varying, steady = Pictures(), Pictures()
    regraft.train(steady, **FROZEN | {"size": 32})  # the next survey then keeps no pixels
    regraft.train(varying, progress=InvertOnceSurveyed(), **FROZEN)
    after = answers(steady, shapes)
    Cache().clear()
    assert (after == answers(steady, shapes)).all()


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b"not a database" * 1000),
        lambda file: os.truncate(file, file.stat().st_size // 2),
        lambda file: (shutil.rmtree(file.parent), file.parent.touch()),
    ],
    ids=["overwritten", "cut short", "its folder cannot be made"],
)
def test_a_broken_cache_changes_nothing(shapes, cache, damage):
    first = answers(shapes, shapes)
    damage(Cache().path)
    assert (answers(shapes, shapes) == first).all()


def test_images_that_vanish_after_they_were_read_are_not_missed(photos, out, cache, unbroken):
    regraft.train(photos, out, callback=lambda _: shutil.rmtree(photos, ignore_errors=True), **PLAIN)
    assert weights(out) == weights(unbroken)
    assert (out.parent / "model-run/report.html").exists()


@pytest.mark.parametrize(("change", "message"), [(os.remove, "it went away"), (mirror, "the file changed")])
def test_an_image_that_is_needed_again_must_be_the_same(
    photos, earlier, unbroken, monkeypatch, change, message
):
    monkeypatch.setenv("REGRAFT_CACHE_GB", "0")  # no pixels are kept
    image = photos / "test/wedge/1-002.png"
    with pytest.raises(DataError, match=rf"1-002\.png: {message}"):
        regraft.train(
            photos, earlier, overwrite=True, callback=lambda _: change(image), **PLAIN | {"epochs": 1}
        )
    assert contents(earlier) == contents(unbroken)

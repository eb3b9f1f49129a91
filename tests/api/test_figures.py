"""What could flatter a run's figures is left out of them, or stands beside them."""

import shutil

import pytest
from shapes import write_shapes
from short_runs import FROZEN, PLAIN, TUNED, train

import regraft

PATIENT = r"-(\d+)\.png"  # test has patients 0 to 5 in each class, and train has 0 to 15


@pytest.fixture
def mislabelled(tmp_path):
    """Class folders of 36 good images, and 12 discs filed as wedges."""
    data = write_shapes(tmp_path / "data", 12)
    write_shapes(tmp_path / "wrong", 12, kinds=("disc",), seed=1)
    shutil.copytree(tmp_path / "wrong/disc", data / "wedge", dirs_exist_ok=True)
    return data


def corrections(folder, rows):
    (path := folder / "corrections.csv").write_text("\n".join(["path,corrected,action", *rows]))
    return path


def test_corrections_cannot_flatter_cross_validation_unseen(mislabelled, tmp_path):
    rows = [f"wedge/1-{at:03}.png,{'disc,' if at % 2 else ',remove'}" for at in range(12)]
    model = train(mislabelled, **FROZEN, corrections=corrections(tmp_path, rows))
    figures = model.metrics["cross_validation"]
    original = figures["on_original_labels"]
    assert (figures["correct"], figures["count"], original["correct"], original["count"]) == (42, 42, 36, 48)
    assert "On the original labels it scores 75.0%" in model.notes


@pytest.mark.parametrize(("settings", "split"), [(TUNED, "held_out"), (PLAIN, "val")], ids=["tuned", "plain"])
def test_a_part_held_out_of_train_gets_its_share_of_the_removed_images(
    mislabelled, tmp_path, settings, split
):
    removed = corrections(tmp_path, [f"wedge/1-{at:03}.png,,remove" for at in range(12)])
    model = train(mislabelled, **settings | {"epochs": 1, "size": 32}, val_share=0.25, corrections=removed)
    assert (model.metrics[split]["count"], model.metrics[split]["on_original_labels"]["count"]) == (9, 12)


def test_a_removed_leak_does_not_return_with_the_original_labels(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(data / "train/disc/0-000.png", data / "test/disc/leak.png")
    removed = corrections(tmp_path, ["test/disc/leak.png,,remove", "test/disc/1-000.png,,remove"])
    test = train(data, **FROZEN, corrections=removed).metrics["test"]
    assert (test["count"], test["on_original_labels"]["count"]) == (17, 18)


def test_a_model_tested_only_on_its_own_patients_is_not_praised(shapes, tmp_path):
    model = train(shapes, tmp_path / "model", **FROZEN, group_pattern=PATIENT)
    assert "Not tested on new groups" in model.notes
    page = (tmp_path / "model-run/report.html").read_text(encoding="utf-8")
    assert "Not tested on new groups" in page and "3 in train, 3 in test" in page
    assert "<span>Leaks</span><b>6</b>" in page
    assert "Every test image has a group in common" in (tmp_path / "model/README.md").read_text("utf-8")


def test_patients_who_are_in_train_too_are_leaks_for_every_verb(shapes):
    # Numbers 000 and 001 are two patients in both splits; the others differ from split to split.
    two_patients = {"group_pattern": r"(00[01](?=\.png)|[01]-(?!00[01])\d+)"}
    model = train(shapes, **FROZEN, **two_patients)
    test = model.metrics["test"]
    assert (test["count"], test["leaked"], test["with_leaks"]["count"]) == (12, 6, 18)
    assert "leaves out 6 images with a group in common with the training images" in model.notes

    evaluation = model.evaluate(shapes, **two_patients)
    assert (evaluation.leaked, evaluation.leaked_by_group, evaluation.without_leaks.count) == (6, 6, 12)

    audit = regraft.audit(shapes, backbone=FROZEN["backbone"], **two_patients)
    assert {found["group"]: len(found["paths"]) for found in audit.record()["shared_groups"]} == {
        "000": 6,
        "001": 6,
    }
    assert "needs attention" in str(audit) and "(6 of 18) have a group in common" in str(audit)

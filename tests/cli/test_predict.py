import csv
import json
import os
import subprocess
import sys

import pytest
from colour_model import COLOURS, colour_model, command, paint
from PIL import Image

from regraft.deploy.export import export


@pytest.fixture
def model(tmp_path):
    return colour_model().save(tmp_path / "model")


@pytest.fixture
def photos(tmp_path):
    for folder, colour in zip(["a", "b", "b/c"], COLOURS, strict=True):
        paint(tmp_path / "photos" / folder / "1.png", colour)
    return tmp_path / "photos"


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_json_has_a_line_for_each_image_in_order(model, photos, capsys):
    (photos / "a" / "2.png").write_text("damaged")
    status, out, err = command(capsys, "predict", model, photos, photos / "gone.png", "--json")
    records = [json.loads(line) for line in out.splitlines()]
    names = ["a/1.png", "a/2.png", "b/1.png", "b/c/1.png", "gone.png"]
    assert [record["path"] for record in records] == [str(photos / name) for name in names]
    assert [record.get("label") for record in records] == ["red", None, "green", "blue", None]
    assert len(records[0]["top"]) == 3 and records[4]["error"] == "no such file"
    assert status == 0 and "2 could not be read" in err


@pytest.mark.parametrize(
    ("name", "cause"), [("gone", "no such file"), ("empty", "no images"), ("bad.png", "Give a whole image")]
)
def test_nothing_to_label_is_a_mistake(model, tmp_path, capsys, name, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.png").write_text("damaged")
    status, _, err = command(capsys, "predict", model, tmp_path / name)
    assert status == 2 and name in err and cause in err


def test_names_stay_text(photos, tmp_path, capsys):
    model = colour_model(["=1+1", "[red]\x1b[2J", "鸟"]).save(tmp_path / "odd")
    out = command(capsys, "predict", model, photos).out
    assert "[red]\\x1b[2J" in out and "\x1b" not in out
    command(capsys, "predict", model, photos, "-o", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["label"], rows[0]["top1_label"], rows[2]["label"]) == ("'=1+1", "'=1+1", "鸟")


@pytest.mark.parametrize(
    ("name", "labels"),
    [("out.csv", "path,label\na.png,cat\n"), ("out.jsonl", '{"path": "a", "label": "b"}\n')],
)
def test_only_earlier_predictions_are_replaced_unasked(model, photos, tmp_path, capsys, name, labels):
    out = tmp_path / name
    out.write_text(labels)
    assert command(capsys, "predict", model, photos, "-o", out).status == 2
    assert out.read_text() == labels
    assert command(capsys, "predict", model, photos, "-o", out, "--overwrite").status == 0
    assert command(capsys, "predict", model, photos / "a", "-o", out).status == 0
    assert out.read_text().count("1.png") == 1


def test_no_output_replaces_an_image(model, photos, tmp_path, capsys):
    before, image = contents(photos), photos / "a" / "1.png"
    for flag in ("-o", "--plot"):
        assert command(capsys, "predict", model, photos, flag, image, "--overwrite").status == 2
    assert command(capsys, "predict", model, photos / "b", "--plot", image).status == 2
    assert contents(photos) == before
    assert command(capsys, "predict", model, photos, "--plot", tmp_path / "plot.svg").status == 0
    assert "green 99.9%" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_sorting_stays_inside_its_folder_and_keeps_classes_apart(photos, tmp_path, capsys):
    model = colour_model(["../up", "a/b", "A_b"]).save(tmp_path / "odd")
    command(capsys, "predict", model, photos, "--sort-into", tmp_path / "sorted")
    assert sorted(contents(tmp_path / "sorted")) == ["A_b/1.png", "_._up/1.png", "a_b-2/1.png"]


def test_sorting_replaces_nothing_and_does_not_read_its_own_copies(model, photos, capsys):
    paint(photos / "d" / "1.png", "red", width=50)
    paint(photos / "unsure.png", (255, 255, 0))
    mine = paint(photos / "sorted" / "red" / "1.png", "blue", width=60).read_bytes()
    arguments = ("predict", model, photos, "--sort-into", photos / "sorted", "--threshold", 0.9, "--json")
    command(capsys, *arguments)
    once = contents(photos / "sorted")
    assert sorted(name.split("/")[0] for name in once) == ["_unsure", "blue", "green", "red", "red", "red"]
    assert once["red/1.png"] == mine
    assert len(command(capsys, *arguments).out.splitlines()) == 5
    assert contents(photos / "sorted") == once


def test_a_multi_label_image_goes_into_each_of_its_folders(tmp_path, capsys):
    model = colour_model(multilabel=True).save(tmp_path / "multi")
    images = paint(tmp_path / "both.png", (255, 200, 0)), paint(tmp_path / "none.png", (0, 0, 0))
    command(capsys, "predict", model, *images, "--sort-into", tmp_path / "sorted", "-o", tmp_path / "out.csv")
    assert sorted(contents(tmp_path / "sorted")) == ["_no_label/none.png", "green/both.png", "red/both.png"]
    assert "both.png,red|green," in (tmp_path / "out.csv").read_text()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    export(colour_model(["red", "green", "鸟"]), path)
    return path


def test_an_export_predicts_and_evaluates_without_torch_in_any_code_page(exported, photos, tmp_path):
    def run(*arguments):
        line = [sys.executable, "-X", "importtime", "-m", "regraft", *arguments]
        done = subprocess.run(line, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
        assert b"onnxruntime" in done.stderr and b" torch" not in done.stderr
        return done.stdout.decode("cp1252")

    assert "1.png  \\u9e1f 99.9%" in run("predict", exported, photos)
    for colour in ("red", "green"):
        paint(tmp_path / "data" / colour / "1.png", "red")
    assert json.loads(run("evaluate", exported, tmp_path / "data", "--json"))["accuracy"] == 0.5


def test_a_closed_pipe_is_quiet(exported, photos):
    arguments = [sys.executable, "-m", "regraft", "predict", exported, photos]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_explain_gives_each_image_its_own_file(model, photos, capsys):
    before = contents(photos)
    for _ in range(2):  # the second run finds the heatmaps of the first among the images
        out = command(capsys, "explain", model, photos, "-o", photos / "a", "--json").out
        records = [json.loads(line) for line in out.splitlines()]
        assert [record["label"] for record in records] == list(COLOURS)
    assert len({record["heatmap"] for record in records}) == 3
    with Image.open(records[0]["heatmap"]) as heatmap:
        assert heatmap.format == "PNG"
    assert before.items() < contents(photos).items()

import io
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

from regraft.errors import DataError, SettingsError
from regraft.report import plots

WHITE = Image.new("RGB", (60, 40), "white")
SCORES = np.array([[0.9, 0.1], [0.2, 0.8], [0.3, 0.7], [0.4, 0.6]])
TARGETS = np.array([0, 1, 0, 1])
# Mathematics that does not parse, so that drawing fails if it is ever read as such.
CLASSES = [r"$\nope{$", "_<b>"]

PLOTS = {
    "roc": (lambda run: plots.roc(SCORES[:, 1], TARGETS == 1, CLASSES[0]), CLASSES[0]),
    "precision_recall": (lambda run: plots.precision_recall(SCORES[:, 1], TARGETS, CLASSES[0]), CLASSES[0]),
    "calibration": (lambda run: plots.calibration(SCORES, TARGETS), "Confidence"),
    "abstention": (lambda run: plots.abstention(SCORES, TARGETS), "Threshold"),
    "confusion": (lambda run: plots.confusion(SCORES, TARGETS, CLASSES), CLASSES[0]),
    "per_class": (lambda run: plots.per_class(run.scored[0].metrics), CLASSES[0]),
    "class_counts": (lambda run: plots.class_counts(run.audit.table, 1), "Class counts: the 1 smallest of 2"),
    "history": (lambda run: plots.history(run.history, 4), "Epoch kept"),
    "no history": (lambda run: plots.history([]), "No epochs: this model was not fine-tuned."),
    "lr_search": (lambda run: plots.lr_search([(1e-5, 1), (1e-3, 0.5), (0.1, 1.5)]), "1e-5"),
    "samples": (lambda run: plots.samples([WHITE, np.asarray(WHITE)], CLASSES), CLASSES[0]),
    "augmentation": (lambda run: plots.augmentation([WHITE], [WHITE]), "Augmented"),
    "mistakes": (lambda run: plots.mistakes([WHITE] * 4, SCORES, TARGETS, CLASSES), "→ _<b> 70%"),
    "predictions": (lambda run: plots.predictions([WHITE], [[("$x$", 0.75)]], ["a\0.png"]), "$x$ 75.0%"),
    "heatmap": (lambda run: plots.heatmap(WHITE, np.eye(3), (0, 0, 60, 40), CLASSES[0]), CLASSES[0]),
    "filters": (lambda run: plots.filters(np.zeros((5, 1, 3, 3))), "5 filters of 3 × 3 pixels"),
}


def pixels(figure):
    return np.asarray(Image.open(io.BytesIO(figure._repr_png_())).convert("RGB"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PLOTS)
def test_plot_is_a_figure_whose_names_stay_text(name, make_run, history, tmp_path):
    draw, expected = PLOTS[name]
    figure = draw(make_run(dict.fromkeys(CLASSES, 3), history=history))
    assert isinstance(figure, Figure)
    plots.save(figure, tmp_path / "plot.svg")
    assert expected in [text.text for text in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}text")]


def test_roc_draws_the_curve():
    curve = plots.roc(SCORES[:, 1], TARGETS == 1).axes[0].lines[0]
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == 0.75


@pytest.mark.parametrize(("scores", "positive"), [(SCORES, TARGETS), ([0.1, 0.2], [True, True])])
def test_roc_refuses_what_it_cannot_draw(scores, positive):
    with pytest.raises(DataError):
        plots.roc(scores, positive)


def test_heat_lies_over_its_window():
    figure = plots.heatmap(WHITE, np.array([[0.0, 0.0], [0.0, 1.0]]), (20, 0, 60, 40), "")
    drawn = pixels(figure)

    def colour(x, y):
        across, up = figure.axes[1].transData.transform((x, y)).astype(int)
        return drawn[-up, across].tolist()

    assert colour(10, 20) == [255, 255, 255]
    assert sum(colour(55, 35)) > sum(colour(25, 35)) + 200
    assert sum(colour(55, 35)) > sum(colour(55, 5)) + 200


def test_filters_keep_their_colour_and_order():
    weights = np.zeros((4, 3, 2, 2))
    weights[1, 0], weights[2, 2] = 0.01, -3
    mosaic = plots.filters(weights).axes[0].images[0].get_array()
    assert mosaic[0, 3].tolist() == [1, 0.5, 0.5]
    assert mosaic[3, 0].tolist() == [0.5, 0.5, 0]


def test_many_pictures_are_capped_and_say_so():
    assert plots.samples([WHITE] * 5000).get_suptitle() == "The first 48 of 5,000 images"


@pytest.mark.filterwarnings("error")  # matplotlib warns of each glyph that it lacks
@pytest.mark.skipif(not any("CJK" in file for file in font_manager.findSystemFonts()), reason="no CJK font")
def test_chinese_names_render():
    assert (pixels(plots.samples([WHITE], ["猫"])) != pixels(plots.samples([WHITE], ["狗"]))).any()


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<?xml")])
def test_save_follows_the_suffix(name, start, tmp_path):
    plots.save(plots.samples([WHITE]), tmp_path / "new" / name)
    assert (tmp_path / "new" / name).read_bytes().startswith(start)


def test_save_refuses_an_unknown_format(tmp_path):
    with pytest.raises(SettingsError, match=r"plot\.docx.*\.png"):
        plots.save(plots.samples([WHITE]), tmp_path / "plot.docx")
    assert not list(tmp_path.iterdir())


def test_abstention_gives_accuracy_and_share_answered_at_each_threshold():
    scores = np.array([[0.95, 0.05], [0.85, 0.15], [0.65, 0.35], [0.62, 0.38]])
    right, answered = plots.abstention(scores, [0, 0, 1, 0]).axes[0].lines
    assert right.get_xydata().tolist() == [[0, 0.75], [0.6, 0.75], [0.8, 1], [0.9, 1]]
    assert answered.get_ydata().tolist() == [1, 1, 0.5, 0.25]

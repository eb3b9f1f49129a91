"""The report's line charts, drawn with matplotlib."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from regraft.errors import DataError
from regraft.report import charts
from regraft.report.plots.figure import COLOURS, finished, new_figure, shortened, tidy


def history(epochs: charts.History, kept_epoch: int | None = None) -> Figure:
    """Loss, accuracy, AUC and learning rate by epoch, from a model's `history`."""
    return _figure(charts.history_charts(epochs, kept_epoch), "No epochs: this model was not fine-tuned.")


def lr_search(search: Sequence[tuple[float, float]]) -> Figure:
    """Loss against learning rate, from (rate, loss) pairs."""
    return _figure(charts.lr_search_charts(search), "No learning-rate search was run.")


def roc(scores: ArrayLike, positive: ArrayLike, name: str = "Model") -> Figure:
    """The ROC curve of one class, from its scores (N,) and whether each image belongs to it (N,)."""
    return _figure([charts.roc_chart(*_one_class(scores, positive), name)])


def precision_recall(scores: ArrayLike, positive: ArrayLike, name: str = "Model") -> Figure:
    """Precision against recall for one class, from its scores (N,) and whether each image belongs to it."""
    return _figure([charts.precision_recall_chart(*_one_class(scores, positive), name)])


def calibration(probabilities: ArrayLike, targets: ArrayLike) -> Figure:
    """Accuracy against confidence, from probabilities (N, C) and class positions (N,) or booleans (N, C)."""
    return _figure([charts.calibration_chart(np.asarray(probabilities), np.asarray(targets))])


def abstention(probabilities: ArrayLike, targets: ArrayLike) -> Figure:
    """What each confidence threshold gains and gives up, from probabilities (N, C) and class positions."""
    return _figure([charts.abstention_chart(np.asarray(probabilities), np.asarray(targets))])


def _one_class(scores: ArrayLike, positive: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    scores, positive = np.asarray(scores, float), np.asarray(positive, bool)
    if scores.ndim != 1 or scores.shape != positive.shape:
        raise DataError(
            f"The scores have shape {scores.shape} and the answers {positive.shape}. "
            "Pass one of each for every image, such as probabilities[:, 1] and targets == 1."
        )
    if positive.all() or not positive.any():
        raise DataError("This curve needs images both in the class and outside it. Add some of each.")
    return scores, positive


def _figure(shown: Sequence[charts.Chart], if_none: str = "") -> Figure:
    if not shown:
        figure = new_figure(5, 0.6)
        figure.text(0.5, 0.5, if_none, ha="center", va="center")
        return figure
    columns = 2 if len(shown) == 4 else len(shown)
    rows = len(shown) // columns
    figure = new_figure(4.8 * columns, 3.9 * rows)
    for place, chart in enumerate(shown, 1):
        _draw(figure.add_subplot(rows, columns, place), chart)
    return finished(figure)


def _draw(axes: Axes, chart: charts.Chart) -> None:
    for line in chart.drawn():
        label, colour = shortened(line.label), COLOURS[line.role]
        if line.counts is not None:
            axes.scatter(line.x, line.y, (1.5 * line.radii) ** 2, colour, label=label, zorder=3)
        elif line.role == "guide":
            axes.plot(line.x, line.y, "--", color=colour, linewidth=1, label=label)
        else:
            axes.plot(line.x, line.y, ".-" if len(line.radii) else "-", color=colour, label=label)
    if chart.x_scale == "log":
        axes.set_xscale("log")
        axes.minorticks_off()
    for side, axis in zip((axes.xaxis, axes.yaxis), chart.axes(), strict=True):
        side.set_ticks(axis.ticks, [axis.text(tick) for tick in axis.ticks])
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid(axis="y", alpha=0.3)
    # Naming the handles keeps a class called "_other" in the legend.
    artists = [*axes.lines, *axes.collections]
    labels = [str(artist.get_label()) for artist in artists]
    axes.legend(
        artists, labels, loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, frameon=False, fontsize=9
    )
    tidy(axes, chart.title)

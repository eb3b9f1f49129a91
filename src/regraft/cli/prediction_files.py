"""The files that `predict` writes, and the checks that keep them from replacing the user's own."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from regraft.api.classifier import Classifier
from regraft.api.prediction import Failure, Prediction
from regraft.data.sheets import LABEL_SEPARATOR, open_sheet
from regraft.errors import ImageError, SettingsError
from regraft.files import atomic_file
from regraft.model.manifest import Manifest

Writer = Callable[[Prediction | Failure], None]

# How a file from an earlier `predict` begins, in each format.
_OWN_BEGINNING = {
    ".csv": re.compile(rb"path,labels?,(names?,)?probability,unfamiliar,[\w,]*,error\r?\n"),
    ".jsonl": re.compile(rb'\{"path": .*("error": ".*"|"unfamiliar": (true|false).*)\}\r?\n'),
}
_BEGINNING_BYTES = 1 << 20


def check_table(path: Path, overwrite: bool) -> None:
    """Earlier predictions are replaced unasked, and nothing else is."""
    own = _OWN_BEGINNING.get(path.suffix.lower())
    if own is None:
        raise SettingsError(
            f"{path}: predictions cannot be written in this format. End it in .csv or .jsonl."
        )
    if path.is_file():
        with path.open("rb") as file:
            overwrite |= bool(own.match(file.readline(_BEGINNING_BYTES).removeprefix(codecs.BOM_UTF8)))
    check_free(path, overwrite)


def check_plot(path: Path, overwrite: bool) -> None:
    from regraft.report.plots.figure import check_format

    check_format(path)
    check_free(path, overwrite)


def check_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise SettingsError(f"{path}: a folder is there. Give the name of a file to write.")
    if path.exists() and path.stat().st_size and not overwrite:
        raise SettingsError(
            f"{path}: a file is there and would be lost. Choose another name, or pass --overwrite."
        )


@contextmanager
def open_table(path: Path, manifest: Manifest, top_k: int, positive: bool) -> Iterator[Writer]:
    """A CSV or JSON Lines file that appears when the block succeeds."""
    if path.suffix.lower() == ".jsonl":
        with atomic_file(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
            yield lambda result: print(json.dumps(result.record()), file=file)
        return
    plural = "s" if manifest.multilabel else ""
    ranks = range(1, min(top_k, len(manifest.classes)) + 1)
    header = [
        "path",
        f"label{plural}",
        *([f"name{plural}"] if manifest.display_names else []),
        "probability",
        "unfamiliar",
        *(["positive"] if positive else []),
        *(f"top{rank}_{part}" for rank in ranks for part in ("label", "probability")),
        "error",
    ]
    with open_sheet(path, header) as sheet:
        yield lambda result: sheet.write(map(_cells(result).get, header))


def _cells(result: Prediction | Failure) -> dict[str, object]:
    cells = result.record()
    for rank, choice in enumerate(cells.pop("top", ()), 1):
        cells |= {f"top{rank}_{part}": value for part, value in choice.items()}
    return {name: _cell(value) for name, value in cells.items()}


def _cell(value: object) -> object:
    if isinstance(value, list):
        return LABEL_SEPARATOR.join(value)
    return round(value, 6) if isinstance(value, float) else value


def save_plot(path: Path, model: Classifier, predictions: Sequence[Prediction]) -> None:
    from regraft.report import plots
    from regraft.report.plots.pictures import GRID_PIXELS
    from regraft.report.thumbnails import shrunk

    pictures, tops, titles = [], [], []
    for prediction in predictions:
        try:
            pictures.append(shrunk(model.picture(prediction.path), GRID_PIXELS))
        except ImageError:  # it has gone since it was predicted
            continue
        tops.append([(choice.name or choice.label, choice.probability) for choice in prediction.top])
        name = Path(str(prediction.path)).name
        as_drawn = prediction.chosen == prediction.top[:1] and not prediction.unfamiliar
        titles.append(name if as_drawn else f"{name}\n{prediction}")
    plots.save(plots.predictions(pictures, tops, titles), path)

"""`regraft demo`"""

from pathlib import Path
from typing import Annotated

import typer

from regraft.cli.shared import AsJson, print_json
from regraft.terminal import printable


def demo(
    out: Annotated[
        Path, typer.Option("--out", "-o", help="Where to put the images, the model and the report.")
    ] = Path("regraft-demo"),
    as_json: AsJson = False,
) -> None:
    """Train on handwritten digits that need no download, and predict a few."""
    from regraft.api.demo import demo as run_demo

    model, photos = run_demo(out)
    predictions = model.predict(photos, top_k=3)
    if as_json:
        print_json(
            {
                "classes": model.classes,
                "metrics": model.metrics,
                "predictions": [p.record() for p in predictions],
            }
        )
        return
    for photo, prediction in zip(photos, predictions, strict=True):
        digit = photo.parent.name
        remark = "" if prediction.label == digit else f"  wrong: the digit is {digit}"
        print(printable(f"{prediction.path}  {prediction.label}  {prediction.probability:.1%}{remark}"))

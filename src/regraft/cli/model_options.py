"""Arguments of the verbs that use a trained model."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="A model folder, an .onnx file or hf://owner/name.")]
Images = Annotated[list[str], typer.Argument(help="Images, or folders to search for them.")]
Precision = Annotated[
    str, typer.Option(help="fp32, bf16 or fp16. The last two can be faster, and change a few answers.")
]
SplitName = Annotated[
    str | None, typer.Option(help="test, val, train or all. By default test, else val, else all.")
]
SplitFrom = Annotated[Path | None, typer.Option(help="Divide the data as this split.csv of a run does.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an output file that is there.")]

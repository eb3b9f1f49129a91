"""`regraft export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from regraft.cli.results import print_result
from regraft.cli.shared import AsJson, flags_from
from regraft.data.options import DataOptions
from regraft.terminal import TerminalProgress


@flags_from(DataOptions)
def export(
    model: Annotated[str, typer.Argument(help="A model folder, or hf://owner/name.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The .onnx file, or the folder for timm.")],
    format: Annotated[str, typer.Option(help="onnx or timm.")] = "onnx",
    data: Annotated[str | None, typer.Option(help="Labelled images to check the export on.")] = None,
    precision: Annotated[str, typer.Option(help="fp32, fp16 or int8. The last two need --data.")] = "fp32",
    batched: Annotated[
        bool, typer.Option("--batched", help="Take a batch of resized images, not one of any size.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    as_json: AsJson = False,
    **data_options: Any,
) -> None:
    """Write a model as one ONNX file or for timm, checked against the original."""
    from regraft.deploy.export import export as write

    result = write(
        model,
        out,
        format=format,
        data=data,
        precision=precision,
        batched=batched,
        overwrite=overwrite,
        progress=TerminalProgress(),
        **data_options,
    )
    print_result(result, as_json)

"""`regraft compare`"""

from typing import Annotated, Any

import typer

from regraft.cli.model_options import SplitFrom, SplitName
from regraft.cli.results import print_result
from regraft.cli.shared import AsJson, Device, flags_from
from regraft.data.options import DataOptions


@flags_from(DataOptions)
def compare(
    models: Annotated[list[str], typer.Argument(help="Model folders, .onnx files or hf://owner/name.")],
    data: Annotated[
        str | None,
        typer.Option(help="Labelled images, to learn whether the models differ by more than noise."),
    ] = None,
    split: SplitName = None,
    split_from: SplitFrom = None,
    device: Device = None,
    as_json: AsJson = False,
    **data_options: Any,
) -> None:
    """Set models side by side."""
    from regraft.api import comparison

    result = comparison.compare(
        models, data=data, split=split, split_from=split_from, device=device, **data_options
    )
    print_result(result, as_json)

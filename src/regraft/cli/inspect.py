"""`regraft inspect`"""

from pathlib import Path
from typing import Annotated

import typer

from regraft.cli.model_options import Overwrite
from regraft.cli.results import print_result
from regraft.cli.shared import AsJson
from regraft.terminal import TerminalProgress


def inspect(
    model: Annotated[str, typer.Argument(help="A trained model, or a backbone such as resnet18.")],
    classes: Annotated[
        int | None, typer.Option(help="The outputs of a backbone's new head. By default, 1,000.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="A backbone's input in pixels. By default its own, up to 224.")
    ] = None,
    filters: Annotated[
        Path | None, typer.Option(help="Draw the first layer's filters in this file. Needs the weights.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """List a network's layers, parameters, memory and multiply-adds."""
    from regraft.api import inspection
    from regraft.cli.prediction_files import check_plot

    if filters:
        check_plot(filters, overwrite)
    result = inspection.inspect(model, classes=classes, size=size, pretrained=filters is not None)
    if filters:
        from regraft.report import plots

        plots.save(result.plot_filters(), filters)
        TerminalProgress().note(f"Drew the filters in {filters}.")
    print_result(result, as_json)

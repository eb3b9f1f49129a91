"""`regraft audit`"""

from typing import Annotated, Any

import typer

from regraft.cli.results import print_result
from regraft.cli.shared import AsJson, Device, flags_from
from regraft.data.options import DataOptions


@flags_from(DataOptions)
def audit(
    data: Annotated[str, typer.Argument(help="Labelled images, in any form that `train` takes.")],
    out: Annotated[
        str | None, typer.Option("--out", "-o", help="An HTML page to review the findings on.")
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(help="The backbone whose features judge the labels.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
    **data_options: Any,
) -> None:
    """Find copies, leaks between splits, suspect labels, outliers and shortcuts."""
    from regraft.api.audit import audit as run_audit

    print_result(run_audit(data, out, backbone=backbone, device=device, **data_options), as_json)
    if not as_json:
        typer.echo(
            f"See the pictures in {out}" if out else "Add -o audit.html to see the pictures.", err=True
        )

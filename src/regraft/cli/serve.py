"""`regraft serve`."""

from typing import Annotated

import typer

from regraft.cli.shared import Device
from regraft.deploy.limits import Limits
from regraft.terminal import TerminalProgress


def serve(
    model: Annotated[str, typer.Argument(help="A model folder, an .onnx file or hf://owner/name.")],
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option(envvar="REGRAFT_TOKEN", help="The secret that clients send as a bearer token."),
    ] = None,
    device: Device = None,
    max_megabytes: Annotated[float, typer.Option(help="The largest upload.")] = Limits.max_megabytes,
    max_megapixels: Annotated[float, typer.Option(help="The largest image.")] = Limits.max_megapixels,
    max_queue: Annotated[int, typer.Option(help="Requests held at once; more get 503.")] = Limits.max_queue,
) -> None:
    """Answer HTTP requests with a model, and show a page to try it on."""
    from regraft.deploy.server import serve as listen

    listen(
        model,
        host=host,
        port=port,
        token=token,
        device=device,
        max_megabytes=max_megabytes,
        max_megapixels=max_megapixels,
        max_queue=max_queue,
        progress=TerminalProgress(),
    )

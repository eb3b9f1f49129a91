"""`serve` and `create_app`: a model behind HTTP."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.api.classifier import Classifier
from regraft.api.load import load
from regraft.deploy.limits import Limits
from regraft.errors import SettingsError, import_extra
from regraft.progress import SILENT, Progress

if TYPE_CHECKING:
    from fastapi import FastAPI

_NEEDED = ("fastapi", "fastapi_offline", "prometheus_client", "python_multipart", "uvicorn")
# Load balancers keep an idle connection for a minute, and must not find it closed.
_KEEP_ALIVE_SECONDS = 75


def create_app(
    model: Classifier | str | Path, *, token: str | None = None, device: str | None = None, **limits: Any
) -> "FastAPI":
    """The ASGI application, to mount in your own or to run in a server of your choice.

    Without a `token` it answers anyone who can reach it. `limits` are the fields of `Limits`.
    """
    _import_needed()
    from regraft.deploy.routes import build_app

    return build_app(_loaded(model, device), Limits(**limits), token, local_only=False)


def serve(
    model: Classifier | str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    device: str | None = None,
    progress: Progress = SILENT,
    **limits: Any,
) -> None:
    """Answer requests until Ctrl-C or SIGTERM, then finish those in flight and return.

    Any `host` but loopback needs a `token`. `limits` are the fields of `Limits`.
    """
    _import_needed()
    import uvicorn

    from regraft.deploy.gate import check_token, is_loopback
    from regraft.deploy.routes import build_app

    check_token(token)
    if token is None and not is_loopback(host):
        raise SettingsError(
            f"--host {host} lets other machines in, so it needs a token. Set REGRAFT_TOKEN to a long random "
            "secret, which clients send as `Authorization: Bearer TOKEN`."
        )
    bounds = Limits(**limits)
    with _bound(host, port) as listener:
        app = build_app(_loaded(model, device), bounds, token, local_only=True)
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client is told the cause
        config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=_KEEP_ALIVE_SECONDS, ws="none")
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        with _returning_when_stopped():
            listener.listen(config.backlog)
            progress.note(f"Serving at {address} (API: {address}/docs). Ctrl-C stops it.")
            uvicorn.Server(config).run([listener])


def _import_needed() -> None:
    for module in _NEEDED:
        import_extra(module, "serve")


def _loaded(model: Classifier | str | Path, device: str | None) -> Classifier:
    return model if isinstance(model, Classifier) else load(model, device=device)


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Take the port before the model loads, so that a busy one is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Only for a socket that names its protocol does asyncio turn off the 40 ms delay on small writes.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        # On Windows this option would let two servers share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
        try:
            listener.bind((host, port))
        except OSError as cause:
            raise SettingsError(
                f"Cannot listen on {host}, port {port} ({cause.strerror}). Choose another --port or --host."
            ) from cause
        yield listener


@contextmanager
def _returning_when_stopped() -> Iterator[None]:
    """uvicorn raises the signal again once it has finished, so a clean stop would look like a kill."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)

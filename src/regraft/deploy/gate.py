"""Which requests the server takes: who may ask, how many at once, and how much each may send."""

import asyncio
import ipaddress
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from regraft.deploy.limits import Limits
from regraft.errors import SettingsError

FIELD = "file"
_HOW_TO_SEND = f"Send one image as the multipart field `{FIELD}`, as in: curl -F {FIELD}=@photo.jpg"
_MOST_OTHER_FIELDS = 16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_token(token: str | None) -> None:
    if token is not None and not (token.isascii() and token.isprintable() and token == token.strip() != ""):
        raise SettingsError(
            "The token is empty, or cannot be sent in a header. Use ASCII letters, digits and punctuation."
        )


class Gate:
    def __init__(self, limits: Limits, token: str | None, local_only: bool) -> None:
        check_token(token)
        self._limits = limits
        self._token = token
        self._local_only = local_only
        self.in_flight = 0

    def authorise(self, request: Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.strip().encode(), self._token.encode())
            if not (right and scheme.lower() == "bearer"):
                raise HTTPException(
                    401,
                    "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`.",
                    {"WWW-Authenticate": "Bearer"},
                )
        # A web page can point a name of its own at 127.0.0.1, and so reach this server through the browser.
        elif self._local_only and not is_loopback(_host_name(request)):
            raise HTTPException(
                403, "Without a token this server answers only as localhost. Set REGRAFT_TOKEN."
            )

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        if self.in_flight >= self._limits.max_queue:
            raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def upload(self, request: Request) -> tuple[str | None, bytes]:
        """The name and the content of the one file in a request. The name is only ever echoed."""
        limited = self._limited(request)
        try:
            async with (
                asyncio.timeout(self._limits.upload_seconds),
                limited.form(max_files=_MOST_OTHER_FIELDS, max_fields=_MOST_OTHER_FIELDS) as form,
            ):
                files = form.getlist(FIELD)
                if len(files) != 1 or not isinstance(files[0], UploadFile):
                    raise HTTPException(422, f"{_HOW_TO_SEND}. Paths and addresses are never opened.")
                return files[0].filename, await files[0].read()
        except TimeoutError as cause:
            raise HTTPException(408, f"The upload took over {self._limits.upload_seconds:g} s.") from cause
        except (ValueError, LookupError, ClientDisconnect) as cause:
            raise HTTPException(400, f"The upload is malformed or incomplete. {_HOW_TO_SEND}") from cause

    def _limited(self, request: Request) -> Request:
        """The same request, refused as soon as it announces or delivers too much."""
        received = 0

        def check(length: float) -> None:
            if length > self._limits.max_megabytes * 1e6:
                raise HTTPException(
                    413, f"The upload is over {self._limits.max_megabytes:g} MB. Shrink the image."
                )

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        check(float(request.headers.get("content-length", 0)))
        return Request(request.scope, receive)


def _host_name(request: Request) -> str:
    host = request.headers.get("host", "localhost")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]

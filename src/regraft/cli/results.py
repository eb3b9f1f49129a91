"""Results on standard output, for a program or for a person."""

import sys
from typing import Any, Protocol

from regraft.cli.shared import print_json


class Result(Protocol):
    def record(self) -> dict[str, Any]: ...


def print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(result.record())
    else:
        print_text(str(result))


def print_text(text: str) -> None:
    # On Windows, redirected output is in a code page that lacks most of the world's characters.
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

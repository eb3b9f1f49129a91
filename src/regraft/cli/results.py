"""Results on standard output, for a program or for a person."""

from typing import Any, Protocol

from regraft.cli.shared import print_json


class Result(Protocol):
    def record(self) -> dict[str, Any]: ...


def print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(result.record())
    else:
        print(result)

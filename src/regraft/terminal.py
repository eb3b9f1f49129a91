"""Notes and progress bars on standard error, for the command line and for Python callers alike."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from regraft.progress import Advance, Progress

# A name from the user's data must not move the cursor or recolour the terminal.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if code != ord("\n")}


def printable(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS).encode(errors="backslashreplace").decode()


def plain_console(*, stderr: bool = False) -> Console:
    """A console on which `[red]` and `:smile:` in a class name stay text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._console = plain_console(stderr=True)

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    @contextmanager
    def task(self, title: str, total: int | None) -> Iterator[Advance]:
        with Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not (self._console.is_terminal or self._console.is_jupyter),
        ) as bars:
            task = bars.add_task(printable(title), total=total)
            yield lambda done: bars.advance(task, done)

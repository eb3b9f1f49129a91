"""How long jobs tell their caller what is happening. The library yields; the edge prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


class Progress:
    """Says nothing. Subclasses show notes and bars."""

    def note(self, text: str) -> None:
        """One line of plain text."""

    @contextmanager
    def task(self, title: str, total: int | None) -> Iterator[Advance]:
        """A step of `total` units; call the yielded function with each number of units done."""
        yield lambda done: None


SILENT = Progress()

"""How the library tells a front end what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

Advance = Callable[[int], None]
"""Called with the number of units finished since the last call."""


class Progress(Protocol):
    def say(self, message: str) -> None:
        """Show one line of plain text."""

    def task(self, name: str, total: int, unit: str) -> AbstractContextManager[Advance]:
        """Track a job of `total` units while the context is open."""


def ignore(count: int) -> None:
    """An `Advance` for callers that do not watch."""


class Silent:
    def say(self, message: str) -> None:
        pass

    @contextmanager
    def task(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        yield ignore

"""Progress and messages on stderr: bars on a terminal, a line a minute anywhere else."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

from dataselect.errors import counted
from dataselect.progress import Advance, Progress, Silent

LINE_INTERVAL = 60  # seconds


def printable(text: str) -> str:
    """Users' names and keys with their control characters spelt out, so a terminal does not obey them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found.group())[1:-1], text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


class _Reserved:
    def __init__(self, stdout: TextIO) -> None:
        self.buffer, self.fileno = stdout.buffer, stdout.fileno

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def reserve_stdout() -> TextIO:
    """From now on `print` goes to stderr, and only bytes to stdout. Returns the true stream.

    Libraries print, Ray at any time and from its own thread, and a pipe would take that for a path.
    """
    stdout, sys.stdout = sys.stdout, _Reserved(sys.stdout)
    return stdout


class Lines:
    def say(self, message: str) -> None:
        say(message)

    @contextmanager
    def task(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        started = said = time.monotonic()
        done = 0

        def advance(count: int) -> None:
            nonlocal done, said
            done += count
            if done and (now := time.monotonic()) - said >= LINE_INTERVAL:
                said, rate = now, done / (now - started)
                left = timedelta(seconds=round(max(total - done, 0) / rate))
                say(f"{name}: {done:,} of {total:,} {unit}, {rate:,.1f}/s, {left} left")

        yield advance
        say(f"{name}: {counted(done, unit.removesuffix('s'), unit)} in {time.monotonic() - started:,.1f} s")


class Bars(Lines):
    @contextmanager
    def task(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description:<12}", markup=False),
            progress.BarColumn(bar_width=28),
            progress.TextColumn("{task.completed:,.0f}/{task.total:,.0f} " + unit),
            progress.TextColumn("{task.fields[rate]:,.0f}/s"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(
            *columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False
        ) as bars:
            bar, started = bars.add_task(name, total=total, rate=0), time.monotonic()

            def advance(count: int) -> None:
                rate = (bars.tasks[0].completed + count) / max(time.monotonic() - started, 1e-3)
                bars.update(bar, advance=count, rate=rate)

            yield advance


def reporter(quiet: bool) -> Progress:
    if quiet:
        return Silent()
    return Bars() if sys.stderr.isatty() else Lines()

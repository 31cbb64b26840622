"""How a command ends: signals and errors as one line and an exit code."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from dataselect.errors import DataselectError, UsageError
from dataselect.pool.urls import redact
from dataselect_cli.terminal import say

STOPS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 3
INTERRUPTED = "Interrupted; the same command carries on from here."
SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSWORD|PASSWD|_KEY(_ID)?$", re.IGNORECASE)


class _Signals:
    """Turns both signals into KeyboardInterrupt, so that computed rows are saved on the way out.

    Native code and threads that wait for a store do not heed that, so a watcher ends the process after a
    grace. This is as safe as `kill -9`.
    """

    def __init__(self) -> None:
        self.code: int | None = None
        self._heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told, warn_on_full_buffer=False)  # written to even while Python is not running
        for number in STOPS:
            signal.signal(number, self._unwind)
        threading.Thread(target=self._watch, daemon=True).start()
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def _unwind(self, number: int, _: object) -> None:
        if self.code is None:  # `timeout` and service managers send a signal twice
            self.code = 128 + number
            raise KeyboardInterrupt

    def _watch(self) -> None:
        while (number := os.read(self._heard, 1)[0]) not in STOPS:
            pass
        time.sleep(GRACE_SECONDS)
        try:
            show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""
            os.write(2, f"{show_cursor}{INTERRUPTED}\n".encode())
        finally:
            os._exit(128 + number)


@contextmanager
def exit_codes(debug: bool) -> Iterator[None]:
    signals = _Signals()
    try:
        yield
    except BrokenPipeError:  # as in `-o - | head`: the reader has what it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (KeyboardInterrupt, Exception) as error:
        if signals.code or not isinstance(error, Exception):  # DuckDB and others wrap an interruption
            say(INTERRUPTED)
            raise typer.Exit(signals.code or 130) from None
        if debug:
            print(_without_secrets("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        say(f"Error: {_sentence(error, debug)}")
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


def _sentence(error: Exception, debug: bool) -> str:
    text = _without_secrets(str(error))
    if isinstance(error, DataselectError):
        return text
    cause = " ".join(text.split()).rstrip(".")
    advice = "" if debug else "; add --debug for the traceback"
    return f"{type(error).__name__}{cause and ': ' + cause}{advice}."


def _without_secrets(text: str) -> str:
    """A library's error may quote a URL, or a header that it made from the environment."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), f"${name}")
    return redact(text)

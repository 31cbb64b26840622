"""Locks that the kernel releases, however their holder ends."""

import fcntl
from collections.abc import Callable
from pathlib import Path
from typing import IO

from dataselect.errors import DataselectError


def try_lock(path: Path, shared: bool = False) -> IO[bytes] | None:
    """The lock, held until the returned file is closed; None if someone else has it."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, _mode(shared) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError as error:
        file.close()
        raise DataselectError(
            f"The file system of {path.parent} gives no locks ({error.strerror}); "
            "mount it with flock, or use another."
        ) from None
    return file


def lock(path: Path, on_wait: Callable[[], None], shared: bool = False) -> IO[bytes]:
    """Like `try_lock`, but calls `on_wait` and waits if someone else has it."""
    if file := try_lock(path, shared):
        return file
    on_wait()
    file = path.open("a+b")
    fcntl.flock(file, _mode(shared))
    return file


def _mode(shared: bool) -> int:
    return fcntl.LOCK_SH if shared else fcntl.LOCK_EX

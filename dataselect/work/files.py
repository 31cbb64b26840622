"""Files that appear whole or not at all."""

import functools
import hashlib
import json
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def temporary_name(folder: Path) -> Path:
    """A unique hidden name that says which process on which machine made it."""
    return folder / f".{_machine()}{os.getpid():08x}{secrets.token_hex(8)}.tmp"


@functools.cache
def _machine() -> str:
    """Containers may share a host name, but not their process numbers."""
    namespace = os.readlink(link) if os.path.islink(link := "/proc/self/ns/pid") else ""
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def _sweep(folder: Path) -> None:
    """Delete the temporary files of this machine's killed processes."""
    for path in folder.glob(f".{_machine()}{'[0-9a-f]' * 24}.tmp"):
        with suppress(OSError):  # another user's
            if not _is_alive(int(path.name[9:17], 16)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to; it replaces `path` once the block ends without an error.

    The name is unique, so two writers are harmless even where locks do not reach across machines.
    """
    _sweep(path.parent)
    temporary = temporary_name(path.parent)
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a failed write names no file
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    (folder := temporary_name(parent)).mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())

"""Files that are named by a local path or by any fsspec URL."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dataselect.errors import DataselectError
from dataselect.work.files import atomic


def local_path(place: str) -> Path | None:
    """None for a remote place."""
    name = place.removeprefix("file://")
    return None if "://" in name else Path(os.path.abspath(os.path.expanduser(name)))


def shown(place: str) -> str:
    """The place without credentials."""
    if local_path(place):
        return place
    from dataselect.pool.sources import redact

    return redact(place)


def ending(place: str) -> str:
    name = place if local_path(place) else place.partition("?")[0]
    return os.path.splitext(name)[1].lower()


def filesystem(place: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path on it."""
    import fsspec

    return fsspec.core.url_to_fs(place)


@contextmanager
def explained(action: str, place: str) -> Iterator[None]:
    """Turn a storage error into a sentence. Remote clients raise their own types, with the whole URL."""
    try:
        yield
    except (DataselectError, BrokenPipeError):
        raise
    except Exception as error:
        if local_path(place) and not isinstance(error, OSError):
            raise
        from dataselect.pool.sources import redact

        cause = "it does not exist" if isinstance(error, FileNotFoundError) else None
        cause = cause or getattr(error, "strerror", None) or redact(str(error)) or type(error).__name__
        raise DataselectError(f"Cannot {action} {shown(place)}: {cause}.") from None


@contextmanager
def publishing(place: str) -> Iterator[Path]:
    """Yield a local name to write to; it replaces `place` whole once the block ends without an error."""
    if path := local_path(place):
        path = path.resolve()  # through a link, which stays one
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as temporary:
            yield temporary
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "upload")
        _upload(Path(folder, "upload"), place)


def _upload(source: Path, place: str) -> None:
    storage, path = filesystem(place)
    folder = path.rpartition("/")[0]
    temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
    storage.makedirs(folder, exist_ok=True)
    try:
        storage.put_file(str(source), temporary)
        storage.mv(temporary, path)
    finally:
        if storage.exists(temporary):
            storage.rm_file(temporary)


@contextmanager
def fetched(place: str) -> Iterator[Path]:
    """Yield the file itself, or a local copy of a remote one."""
    if path := local_path(place):
        yield path
        return
    storage, remote = filesystem(place)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(remote.partition("?")[0]).name)
        storage.get_file(remote, str(copy))
        yield copy

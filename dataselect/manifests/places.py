"""Files that are named by a local path or by any fsspec URL."""

import errno
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dataselect.errors import DataselectError
from dataselect.pool import urls
from dataselect.pool.remote import Unreadable
from dataselect.pool.urls import redact
from dataselect.work.files import atomic


def local_path(place: str) -> Path | None:
    """None for a remote place."""
    url = urls.absolute(place)
    return None if urls.is_remote(url) else Path(url)


def ending(place: str) -> str:
    return f".{urls.ending(urls.split_query(place)[0])}"


def filesystem(place: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path on it."""
    import fsspec

    return fsspec.core.url_to_fs(place)


def is_absent(place: str) -> bool:
    """A store that is down fails instead."""
    from dataselect.pool.storage import describe

    with explained("read", place):
        return describe(urls.absolute(place)) is None


@contextmanager
def explained(action: str, place: str) -> Iterator[None]:
    """Turn a storage error into a sentence. Remote clients raise their own types, with the whole URL."""
    try:
        yield
    except DataselectError:
        raise
    except Exception as error:
        if local_path(place) and not isinstance(error, OSError | Unreadable):
            raise
        raise DataselectError(
            f"Cannot {action} {redact(place)} ({_cause(error)}): {_remedy(error)}."
        ) from None


def _cause(error: Exception) -> str:
    text = "it is not there" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None)
    return redact(text or str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _remedy(error: Exception) -> str:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return "free some space on the disk, and run the command again"
    return "check the path and your access to it"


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
    from dataselect.pool.storage import open_file  # it retries, and resumes a dropped connection

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"manifest{ending(place)}")
        with open_file(place) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy

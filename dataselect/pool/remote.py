"""Stores behind fsspec, with bounded retries and reads that resume."""

import errno
import io
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import IO, Any, NamedTuple

from dataselect.errors import DataselectError
from dataselect.pool.urls import is_http, redact, split_query

RETRY_WAITS = (0.5, 1.0, 2.0, 4.0, 8.0)  # seconds
STALL_SECONDS = 60.0
BUFFER_BYTES = 1 << 20
SKIP_BY_READING = 4 << 20  # a gap that is cheaper to read than to ask again after
TAG_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "Content-MD5")
TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "Last-Modified", "created")
OUT_OF_RESOURCES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Unreadable(Exception):
    """A file cannot be read, or is not what it should be. The message is the reason."""


class FileInfo(NamedTuple):
    size: int
    version: str  # changes when the file does
    modified: float | None  # seconds since 1970
    is_folder: bool


class Listing(NamedTuple):
    names: dict[str, bool]  # name: is it a folder?
    files: dict[str, FileInfo]  # what the listing told about them


@contextmanager
def reading(url: str = "") -> Iterator[None]:
    """Blame the file for what goes wrong in the block, unless this machine ran out of something."""
    try:
        yield
    except (Unreadable, DataselectError, MemoryError):
        raise
    except Exception as error:  # each store and codec has its own exceptions
        if getattr(error, "errno", None) in OUT_OF_RESOURCES:
            raise
        raise Unreadable(_reason(error, url)) from None  # the original may quote a secret


def _status(error: BaseException) -> int | None:
    return getattr(error, "status", None) or getattr(error.__cause__, "status", None)


def _reason(error: Exception, url: str) -> str:
    if status := _status(error):
        return f"the server answered {status}"
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    if isinstance(cause, FileNotFoundError):
        return "it is not there"
    if redact(url) != url:  # a store may quote any piece of the URL
        return type(cause).__name__
    text = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    return redact(text).strip().splitlines()[0].rstrip(".")[:200]


def _is_absent(error: Exception, url: str) -> bool:
    """fsspec's HTTP store calls every failure FileNotFoundError, a 503 or a refused connection too."""
    if is_http(url) and error.__cause__ is not None:
        return _status(error) in (404, 410)
    return isinstance(error, FileNotFoundError | NotADirectoryError)


def _may_pass(error: Exception, url: str) -> bool:
    if status := _status(error):
        return status >= 500 or status in (408, 429)
    lasting = PermissionError | IsADirectoryError | ValueError | MemoryError | DataselectError
    return not (isinstance(error, lasting) or _is_absent(error, url))


def _retrying[Output](action: Callable[[], Output], url: str) -> Output:
    for wait in RETRY_WAITS:
        try:
            return action()
        except Exception as error:
            if not _may_pass(error, url):
                raise
        time.sleep(wait)
    return action()


def _connect(url: str) -> tuple[Any, str]:
    """The file system, and the path in it."""
    import fsspec

    try:
        return fsspec.url_to_fs(url, **(_http_options() if is_http(url) else {}))
    except (ImportError, ValueError) as error:
        raise DataselectError(
            f"{redact(url)} cannot be opened ({_reason(error, url)}): "
            "check its protocol, or install fsspec's package for it."
        ) from None


def _http_options() -> dict[str, Any]:
    """aiohttp's default ends any download after five minutes; only a stall should."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    return {"client_kwargs": {"timeout": timeout}}


def _seconds(moment: Any) -> float | None:
    if isinstance(moment, str):
        for parse in (datetime.fromisoformat, parsedate_to_datetime):
            with suppress(ValueError):
                return parse(moment).timestamp()
        return None
    return moment.timestamp() if isinstance(moment, datetime) else moment


def _file_info(details: Mapping[str, Any]) -> FileInfo:
    size = details.get("size") or 0
    tag = next((str(details[key]).strip('"') for key in TAG_KEYS if details.get(key)), None)
    modified = _seconds(next((details[key] for key in TIME_KEYS if details.get(key)), None))
    return FileInfo(size, f"{size}-{tag or f'{modified or 0:.6f}'}", modified, details["type"] == "directory")


def _ask[Output](url: str, question: Callable[[Any, str], Output]) -> Output | None:
    """The store's answer about `url`, never a cached one. None if nothing is there."""
    with reading(url):
        system, path = _connect(url)
        system.invalidate_cache(path)
        try:
            return _retrying(lambda: question(system, path), url)
        except Exception as error:
            if _is_absent(error, url):
                return None
            raise


def describe(url: str) -> FileInfo | None:
    details = _ask(url, lambda system, path: system.info(path))
    if details is not None and is_http(url) and details.get("mimetype") == "text/html":
        is_page_of_links = split_query(details.get("url", url))[0].endswith("/")
        details["type"] = "directory" if is_page_of_links else "file"
    return None if details is None else _file_info(details)


def list_folder(url: str) -> Listing:
    listing = Listing({}, {})
    for name, details in _ask(url, _children) or []:
        listing.names[name] = details["type"] == "directory"
        if not is_http(url):
            listing.files[name] = _file_info(details)
    return listing


def _children(system: Any, path: str) -> list[tuple[str, Mapping[str, Any]]]:
    """Without the folder's own marker, and without a web page's links to elsewhere."""
    prefix = path.strip("/") + "/" if path.strip("/") else ""
    found = [(details["name"].strip("/"), details) for details in system.ls(path, detail=True)]
    below = [(name.removeprefix(prefix), details) for name, details in found if name.startswith(prefix)]
    return [(name, details) for name, details in below if name and "/" not in name and name[0] != "?"]


def open_file(url: str) -> IO[bytes]:
    return io.BufferedReader(_ResumingFile(url), BUFFER_BYTES)


class _ResumingFile(io.RawIOBase):
    """Reads on from one request for as long as it can, and asks again from where it was after a failure."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._size: int | None = None
        self._stream: Any = None
        self._stream_position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            self._size = info.size if (info := describe(self._url)) else 0
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._size and self._position >= self._size:
            return 0
        with reading(self._url):
            data = _retrying(lambda: self._read(len(buffer)), self._url)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(BUFFER_BYTES), b""))

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _read(self, count: int) -> bytes:
        try:
            if self._stream is None or not 0 <= self._position - self._stream_position <= SKIP_BY_READING:
                self._request()
            while (gap := self._position - self._stream_position) > 0:
                if not self._take(min(gap, BUFFER_BYTES)):
                    return b""
            return self._take(count)
        except Exception as error:
            self._hang_up()
            if _status(error) == 416:  # a range past the end
                return b""
            raise

    def _take(self, count: int) -> bytes:
        data: bytes = self._stream.read(count)
        self._stream_position += len(data)
        return data

    def _request(self) -> None:
        self._hang_up()
        system, path = _connect(self._url)
        if not is_http(self._url):
            self._stream = system.open(path, "rb")
            self._stream_position = self._stream.seek(self._position)
            return
        headers = {"Range": f"bytes={self._position}-"} if self._position else {}
        # A size, any size, saves fsspec a request for it.
        self._stream = system.open(path, "rb", block_size=0, size=1, headers=headers)
        self._stream_position = self._position if self._stream.r.status == 206 else 0

    def _hang_up(self) -> None:
        if self._stream is not None:
            with suppress(Exception):
                self._stream.close()
        self._stream = None

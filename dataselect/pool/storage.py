"""Listing, describing and opening files, here or through fsspec.

Local files go through `os`: fsspec rounds their times to floats, and is slow on a million of them.
Whatever goes wrong in a store comes out as `Unreadable`, whose message holds no credential.
"""

import os
import stat
from collections.abc import Iterable
from typing import IO

from dataselect.pool import remote
from dataselect.pool.remote import FileInfo, Listing, Unreadable, reading
from dataselect.pool.urls import child, is_http, is_remote, split_name, split_query
from dataselect.threads import ordered_map

PARALLEL_REQUESTS = 16


def describe(url: str) -> FileInfo | None:
    """None if nothing is there."""
    if is_remote(url):
        return remote.describe(url)
    with reading():
        try:
            status = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
    version = f"{status.st_size}-{status.st_mtime_ns}"
    return FileInfo(status.st_size, version, status.st_mtime, stat.S_ISDIR(status.st_mode))


def list_folder(url: str) -> Listing:
    """Empty if there is no such folder."""
    if is_remote(url):
        return remote.list_folder(url)
    with reading():
        try:
            with os.scandir(url) as entries:
                return Listing({entry.name: _is_folder(entry) for entry in entries}, {})
        except (FileNotFoundError, NotADirectoryError):
            return Listing({}, {})


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def open_file(url: str) -> IO[bytes]:
    """A seekable file. A remote one carries on after a dropped connection."""
    if is_remote(url):
        return remote.open_file(url)
    with reading():
        return open(url, "rb")


def read_bytes(url: str, limit: int = -1) -> bytes:
    with open_file(url) as file, reading():
        return file.read(limit)


class Survey:
    """One look at a store, in which each folder is listed once and each file described once."""

    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._described: dict[str, FileInfo | None] = {}
        self._unlistable: set[str] = set()

    def names(self, folder: str) -> dict[str, bool]:
        """What the folder holds, and whether each is a folder itself."""
        if folder not in self._listings:
            self._listings[folder] = list_folder(folder)
        return self._listings[folder].names

    def neighbours(self, folder: str) -> dict[str, bool]:
        """`names`, or nothing where files can be read but not listed, as on most web servers."""
        if folder not in self._unlistable and not split_query(folder)[1]:
            try:
                return self.names(folder)
            except Unreadable:
                self._unlistable.add(folder)
        return {}

    def describe(self, url: str) -> FileInfo | None:
        if not is_remote(url):
            return describe(url)
        if url not in self._described:
            self._described[url] = self._from_listing(url) or describe(url)
        return self._described[url]

    def describe_in(self, folder: str, name: str) -> FileInfo | None:
        return self.describe(child(folder, name))

    def prefetch(self, urls: Iterable[str]) -> None:
        """A web server's listing gives no sizes, so ask about many files at a time."""
        wanted = [url for url in urls if is_http(url) and url not in self._described]
        self._described.update(zip(wanted, ordered_map(describe, wanted, PARALLEL_REQUESTS), strict=True))

    def _from_listing(self, url: str) -> FileInfo | None:
        folder, name = split_name(url)
        if is_http(url) or folder.endswith(":/") or name not in self.neighbours(folder):
            return None
        return self._listings[folder].files.get(name)

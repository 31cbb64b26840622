"""Replacing a folder of exported shards, so that a reader never finds old and new ones mixed."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from dataselect.errors import DataselectError
from dataselect.manifests.places import explained, filesystem, local_path
from dataselect.pool.urls import redact
from dataselect.work.files import sync
from dataselect.work.locks import lock, try_lock

RECORD = "dataselect.json"  # lists the files that we wrote, which alone we may delete
SIZES = "sizes.json"
STAGING = ".dataselect-staging-"
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # left by looking at a folder


class Staging(Protocol):
    @property
    def scratch(self) -> Path:
        """A local folder that is deleted at the end."""

    def add(self, file: Path) -> None:
        """Move a finished file of `scratch` into the new folder."""


def check_folder(place: str, root: str | None) -> None:
    """Refuse a folder that is part of the pool, or whose files are not ours to delete."""
    if root is not None and f"{_canonical(place)}/".startswith(f"{_canonical(root)}/"):
        raise DataselectError(
            f"{redact(place)} is inside the pool {redact(root)}, which is never written to: "
            "give -o a folder outside it."
        )
    local = local_path(place)
    if local and (os.path.ismount(local.resolve()) or local.resolve() == Path.cwd()):
        raise DataselectError(f"{place} cannot be replaced while it is in use: give -o a folder inside it.")
    storage, path = filesystem(str(local) if local else place)
    names = _names(storage, path)
    ours = {*_recorded(storage, path), *LITTER}
    if foreign := sorted(name for name in names - ours if not name.startswith(STAGING)):
        raise DataselectError(
            f"{redact(place)} holds {foreign[0]!r}, which an export did not write: "
            "give -o a new or empty folder."
        )


def check_upload(place: str) -> None:
    """A store has no way to ask whether we may write at `place`, other than trying."""
    with explained("write", place):
        storage, path = filesystem(place)
        folder = path.rstrip("/") if place.endswith("/") else path.rpartition("/")[0]
        probe = f"{folder}/{STAGING}{uuid.uuid4().hex}"
        storage.makedirs(folder, exist_ok=True)
        storage.pipe_file(probe, b"")
        storage.rm_file(probe)


def staged(place: str, scratch: Path | None) -> AbstractContextManager[Staging]:
    """The files added replace those of `place` when the block ends without an error."""
    local = local_path(place)
    return _staged_beside(local.resolve()) if local else _staged_remotely(place, scratch)


def _canonical(place: str) -> str:
    local = local_path(place)
    return (str(local.resolve()) if local else redact(place)).rstrip("/")


def _names(storage: Any, path: str) -> set[str]:
    storage.invalidate_cache()
    try:
        entries = [entry.rstrip("/") for entry in storage.ls(path, detail=False)]
    except FileNotFoundError:
        return set()
    return {entry.rpartition("/")[2] for entry in entries if entry != path.rstrip("/")}


def _recorded(storage: Any, path: str) -> list[str]:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # or someone else's file of that name
        return [RECORD, *json.loads(storage.cat_file(f"{path.rstrip('/')}/{RECORD}"))["files"]]
    return []


@dataclass(frozen=True)
class _Local:
    scratch: Path

    def add(self, file: Path) -> None:
        sync(file)
        file.rename(self.scratch / "new" / file.name)


@contextmanager
def _staged_beside(target: Path) -> Iterator[Staging]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with _scratch(target.parent) as scratch:
        (scratch / "new").mkdir()
        yield _Local(scratch)
        sync(scratch / "new")
        check_folder(f"{target}/", None)  # again: hours may have passed
        _swap(scratch / "new", target, scratch / "old")


def _swap(new: Path, target: Path, old: Path) -> None:
    try:
        if target.exists():
            shutil.copymode(target, new)
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    sync(target.parent)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A locked folder. One that is not locked was left by a killed run, and may be as large as an export."""
    for other in parent.glob(f"{STAGING}*/lock"):
        with suppress(OSError):
            if held := try_lock(other):
                with held:
                    shutil.rmtree(other.parent)
    folder = Path(tempfile.mkdtemp(prefix=STAGING, dir=parent))
    try:
        with lock(folder / "unseen", lambda: None):
            (folder / "unseen").rename(folder / "lock")  # so that nobody finds it before it is held
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class _Remote:
    scratch: Path
    storage: Any
    folder: str
    names: list[str] = field(default_factory=list)

    def add(self, file: Path) -> None:
        self.storage.put_file(str(file), f"{self.folder}/{file.name}")
        self.names.append(file.name)
        file.unlink()


@contextmanager
def _staged_remotely(place: str, parent: Path | None) -> Iterator[Staging]:
    storage, path = filesystem(place)
    path = path.rstrip("/")
    for name in _names(storage, path):
        if name.startswith(STAGING):
            storage.rm(f"{path}/{name}", recursive=True)
    folder = f"{path}/{STAGING}{uuid.uuid4().hex}"
    storage.makedirs(folder, exist_ok=True)
    try:
        with _scratch(parent or Path(tempfile.gettempdir())) as scratch:
            remote = _Remote(scratch, storage, folder)
            yield remote
        check_folder(place, None)
        _move_in(remote, path, place)
    finally:
        if storage.exists(folder):
            storage.rm(folder, recursive=True)


def _move_in(remote: _Remote, path: str, place: str) -> None:
    """Object stores cannot rename a folder. `sizes.json` goes first and comes last: it marks a whole one."""
    storage = remote.storage
    if _names(storage, remote.folder) != set(remote.names):
        raise DataselectError(f"Another export to {redact(place)} has started: run one at a time.")
    old = _names(storage, path).intersection(_recorded(storage, path))
    for name in sorted(old, key=_arrival, reverse=True):
        storage.rm_file(f"{path}/{name}")
    for name in sorted(remote.names, key=_arrival):
        storage.mv(f"{remote.folder}/{name}", f"{path}/{name}")


def _arrival(name: str) -> tuple[bool, bool]:
    return name != RECORD, name == SIZES

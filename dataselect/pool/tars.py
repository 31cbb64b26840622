"""WebDataset tars: members paired into samples by key, wherever they lie in the file.

All headers are read first, so a truncated tar fails before it gives a sample. A local tar is then read
in place. A compressed or remote one can be read only once, so its wanted members wait in a temporary file.
"""

import gzip
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import IO

from dataselect.pool import storage, tar_format
from dataselect.pool.model import IMAGE_FIELDS, MAX_CAPTION_BYTES, Rejected, Sample, Shard, over_limit
from dataselect.pool.remote import Unreadable, reading
from dataselect.pool.tar_format import TRUNCATED, ReadAt
from dataselect.pool.urls import is_remote

Place = tuple[int, int]  # offset and size
Members = dict[str, Place | str]  # by field: where its bytes are, or why they are refused

SKIPPED = "it was not asked for"
GZIP_MAGIC = b"\x1f\x8b"
IMAGE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")
READ_AHEAD = 16 << 10
SPOOL_IN_MEMORY = 64 << 20
MAX_SKIPPED_BYTES = 2 << 30  # of one compressed member, which must be unpacked to get past it
PAPERWORK = re.compile(r"(.*/)?(readme|licen[cs]e|notice|thumbs|desktop)", re.IGNORECASE)


def read_tar(shard: Shard, keys: Collection[str] | None) -> Iterator[Sample | Rejected]:
    with storage.open_file(shard.url) as file:
        is_compressed = _stream_reader(file)(0, 2) == GZIP_MAGIC
        if not is_compressed and not is_remote(shard.url):
            read_at = _file_reader(file)
            yield from _samples(_pair(read_at, lambda key, place: place), keys, read_at)
            return
        with tempfile.SpooledTemporaryFile(SPOOL_IN_MEMORY) as spool:
            samples = _spool(file, is_compressed, keys, spool)
            if any(SKIPPED in samples.get(key, {}).values() for key in keys or ()):
                samples = _spool(file, is_compressed, None, spool)  # a hard link to a member that we passed
            yield from _samples(samples, keys, lambda offset, size: _read_back(spool, offset, size))


def _spool(
    file: IO[bytes], is_compressed: bool, keys: Collection[str] | None, spool: IO[bytes]
) -> dict[str, Members]:
    """Writing is outside `reading()`: a full disk is not the shard's fault."""
    file.seek(0)
    stream = _stream_reader(gzip.GzipFile(fileobj=file) if is_compressed else file, is_compressed)

    def keep(key: str, place: Place) -> Place | str:
        return (spool.tell(), spool.write(stream(*place))) if keys is None or key in keys else SKIPPED

    return _pair(stream, keep)


def _file_reader(file: IO[bytes]) -> ReadAt:
    """Headers and captions are read many at a time: each system call hands the GIL to another thread."""
    descriptor, end = file.fileno(), os.fstat(file.fileno()).st_size
    start, held = 0, b""

    def read_at(offset: int, size: int) -> bytes:
        nonlocal start, held
        if offset < start or offset + size > start + len(held):
            try:
                start, held = offset, os.pread(descriptor, size + READ_AHEAD, min(offset, end))
            except OSError as error:
                raise Unreadable(error.strerror) from None
        return held[offset - start : offset - start + size]

    return read_at


def _stream_reader(stream: IO[bytes] | gzip.GzipFile, is_compressed: bool = False) -> ReadAt:
    def read_at(offset: int, size: int) -> bytes:
        with reading():
            if is_compressed and offset - stream.tell() > MAX_SKIPPED_BYTES:
                raise Unreadable(f"a member claims {offset - stream.tell():,} bytes")
            try:
                stream.seek(offset)
                return stream.read(size)
            except EOFError:
                raise Unreadable(TRUNCATED) from None

    return read_at


def _read_back(spool: IO[bytes], offset: int, size: int) -> bytes:
    spool.seek(offset)
    return spool.read(size)


def split_member(name: bytes) -> tuple[str, str] | None:
    """The key and the field, or None for what is no part of a sample."""
    path = name.decode(errors="backslashreplace")
    while path.startswith("./"):
        path = path[2:]
    folder, slash, file = path.rpartition("/")
    stem, _, field = file.partition(".")
    if not stem or not field or "__MACOSX" in folder:
        return None
    return folder + slash + stem, field.lower()


def _pair(read_at: ReadAt, keep: Callable[[str, Place], Place | str]) -> dict[str, Members]:
    """Each key's members, in the order that keys first appear. `keep` says where to find them later."""
    samples: dict[str, Members] = {}
    for name, offset, size, link in tar_format.walk(read_at):
        if (parts := split_member(name)) is None:
            continue
        key, field = parts
        members = samples.setdefault(key, {})
        if field in members:
            raise Unreadable(f"it holds the field {field} of key {key} twice")
        if link is not None:
            members[field] = _linked(samples, link) or f"its {field} is a link; make the tar with `tar -h`"
        elif size > MAX_CAPTION_BYTES and (reason := over_limit(field, size)):
            members[field] = reason
        else:
            members[field] = keep(key, (offset, size))
    return samples


def _linked(samples: dict[str, Members], target: bytes) -> Place | str | None:
    key, field = split_member(target) or ("", "")
    return samples.get(key, {}).get(field)


def _samples(
    samples: dict[str, Members], keys: Collection[str] | None, read_at: ReadAt
) -> Iterator[Sample | Rejected]:
    if samples:
        _check_last_member(next(reversed(samples.values())), read_at)
    for key, members in samples.items():
        if keys is None or key in keys:
            image_field = next((field for field in IMAGE_FIELDS if field in members), "")
            if image_field or not PAPERWORK.fullmatch(key):
                yield _sample(key, image_field, members, read_at)


def _check_last_member(members: Members, read_at: ReadAt) -> None:
    """A short zeroed tail passes for the tar's padding, but not inside a file that cannot end in zeros."""
    field, place = next(reversed(members.items()))
    if isinstance(place, tuple) and field in ("jpg", "jpeg", "png", "json", "txt", "cls"):
        data = read_at(*place)
        content = data.rstrip(b"\0")
        zeros, is_image = len(data) - len(content), field in IMAGE_FIELDS
        is_padded_image = is_image and (zeros < 64 or content.endswith(IMAGE_ENDS))
        if zeros and not is_padded_image:
            raise Unreadable(tar_format.ZEROED)


def _sample(key: str, image_field: str, members: Members, read_at: ReadAt) -> Sample | Rejected:
    fields = {}
    for field, place in members.items():
        if isinstance(place, str):
            return Rejected(key, place)
        fields[field] = read_at(*place)
    return Sample(key, fields.pop(image_field, None), image_field, fields)

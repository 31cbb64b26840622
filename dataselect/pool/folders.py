"""Folders of images, cut into parts of bounded size."""

import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from dataselect.pool import storage
from dataselect.pool.model import (
    IMAGE_FIELDS,
    MAX_MEMBER_BYTES,
    TEXT_FIELDS,
    Rejected,
    Sample,
    Shard,
    over_limit,
)
from dataselect.pool.remote import FileInfo, Unreadable
from dataselect.pool.urls import child, ending, is_remote, printable
from dataselect.threads import ordered_map

PART_IMAGES = 1024
SIDECAR_FIELDS = (*TEXT_FIELDS, "json")


def is_image(name: str) -> bool:
    return ending(name) in IMAGE_FIELDS


def sidecars_by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in sorted(name for name in names if ending(name) in SIDECAR_FIELDS):
        found[name.rpartition(".")[0]].append(name)
    return dict(found)


def files_of(image: str, sidecars: Mapping[str, list[str]]) -> list[str]:
    """`a.jpg`, then `a.txt` and the like, then `a.jpg.txt`, which wins where both are there."""
    return [image, *sidecars.get(image.rpartition(".")[0], ()), *sidecars.get(image, ())]


def split_parts(images: list[str], part: str = "") -> Iterator[tuple[str, list[str]]]:
    """Halve by the next bit of each name's hash until the parts are small, so a new file changes one part."""
    if len(images) <= PART_IMAGES or len(part) == 32:
        yield part, sorted(images)
        return
    halves: tuple[list[str], list[str]] = ([], [])
    for name in images:
        halves[zlib.crc32(os.fsencode(name)) >> len(part) & 1].append(name)
    for bit, half in enumerate(halves):
        if half:
            yield from split_parts(half, f"{part}{bit}")


def part_stamp(files: Mapping[str, FileInfo | None]) -> str:
    lines = "\n".join(f"{name}/{info.version if info else ''}" for name, info in files.items())
    return hashlib.sha256(os.fsencode(lines)).hexdigest()[:32]


def current_stamp(shard: Shard) -> str:
    infos = ordered_map(lambda name: storage.describe(child(shard.url, name)), shard.files, _workers(shard))
    return part_stamp(dict(zip(shard.files, infos, strict=True)))


def _workers(shard: Shard) -> int:
    return storage.PARALLEL_REQUESTS if is_remote(shard.url) else 1


def read_part(shard: Shard, keys: Collection[str] | None) -> Iterator[Sample | Rejected]:
    sidecars = sidecars_by_stem(shard.files)
    images = [name for name in shard.files if is_image(name) and (keys is None or printable(name) in keys)]
    return ordered_map(
        lambda name: _read_sample(shard.url, files_of(name, sidecars)), images, _workers(shard)
    )


def _read_sample(folder: str, names: list[str]) -> Sample | Rejected:
    key = printable(names[0])
    fields = {}
    for name in names:
        try:
            fields[ending(name)] = _read_file(child(folder, name), ending(name))
        except _Refused as error:
            return Rejected(key, str(error))
    image_field = ending(names[0])
    return Sample(key, fields.pop(image_field), image_field, fields)


class _Refused(Exception):
    pass


def _read_file(url: str, field: str) -> bytes:
    """Any other failure is the whole part's: a reject is remembered, and the store may only be down."""
    if is_remote(url):
        data = storage.read_bytes(url, MAX_MEMBER_BYTES + 1)
        _check_size(field, len(data))
        return data
    if not os.path.isfile(url):
        if os.path.lexists(url):
            raise _Refused(f"its {field} is a broken link or not a plain file")
        raise Unreadable(f"{printable(os.path.basename(url))} has gone")
    _check_size(field, os.path.getsize(url))
    try:
        return storage.read_bytes(url)
    except Unreadable as error:
        raise Unreadable(f"{printable(os.path.basename(url))}: {error}") from None


def _check_size(field: str, size: int) -> None:
    if reason := over_limit(field, size):
        raise _Refused(reason)

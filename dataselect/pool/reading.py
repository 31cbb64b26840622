"""Samples out of a shard of any kind."""

import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from dataselect.errors import BadShard, PendingShard
from dataselect.pool import folders, storage, tars
from dataselect.pool.model import CAPTION_FIELDS, LABEL_FIELDS, Rejected, Sample, Shard, first_text
from dataselect.pool.remote import Unreadable
from dataselect.pool.urls import child, split_name

TRAINER_FIELDS = ("jpg", "jpeg", "png", "webp")  # open_clip skips other endings, and decodes by content


def read(shard: Shard, keys: Collection[str] | None = None) -> Iterator[Sample]:
    """The shard's samples, or those with these keys, in the order of its index.

    BadShard or PendingShard may come after the last sample: keep nothing from such a read.
    """
    return (sample for sample in read_all(shard, keys) if isinstance(sample, Sample))


def read_all(shard: Shard, keys: Collection[str] | None = None) -> Iterator[Sample | Rejected]:
    """`read`, with the samples that are over a limit in their places."""
    with guarded(shard):
        yield from _samples(shard, None if keys is None else frozenset(keys))


@contextmanager
def guarded(shard: Shard) -> Iterator[None]:
    """Around a read of the shard: it must be the same before and after, and its faults get its name."""
    try:
        _check_unchanged(shard)
        yield
        _check_unchanged(shard)
    except Unreadable as error:
        raise _blame(shard, error) from None


def check_unchanged(shard: Shard) -> None:
    """Raise PendingShard or BadShard unless the shard is as it was when the pool was scanned."""
    try:
        _check_unchanged(shard)
        if shard.kind == "folder" and folders.current_stamp(shard) != shard.stamp:
            raise _pending(shard)
    except Unreadable as error:
        raise _blame(shard, error) from None


def _samples(shard: Shard, keys: Collection[str] | None) -> Iterator[Sample | Rejected]:
    if shard.kind == "parquet":
        from dataselect.pool.parquet import read_parquet  # pyarrow is slow to import

        return read_parquet(shard, keys)
    return tars.read_tar(shard, keys) if shard.kind == "tar" else folders.read_part(shard, keys)


def _check_unchanged(shard: Shard) -> None:
    """Results are filed under the stamp, so they must come from the bytes that it stands for."""
    if shard.kind == "folder":
        return  # a file that changes gives its part a new stamp, and the old one never returns
    info = storage.describe(shard.url)
    if info is None:
        raise Unreadable("it has gone")
    if not f"{shard.stamp} ".startswith(f"{info.version} "):
        raise _pending(shard)


def _pending(shard: Shard) -> PendingShard:
    return PendingShard(f"Shard {shard.name} is still being written: run again once it is whole.")


def _blame(shard: Shard, error: Unreadable) -> BadShard | PendingShard:
    """A shard that cannot be read is bad, unless somebody is at work on it."""
    try:
        _check_unchanged(shard)
        if shard.kind == "tar" and shard.files and _is_unfinished(sidecar_url(shard)):
            return _pending(shard)
    except PendingShard as pending:
        return pending
    except Unreadable:
        pass
    return BadShard(f"Shard {shard.name} cannot be read ({error}): replace it.")


def sidecar_url(shard: Shard) -> str:
    return child(split_name(shard.url)[0], shard.files[0])


def _is_unfinished(table: str) -> bool:
    """img2dataset opens a tar and its table together, and the table gets its footer last."""
    if storage.describe(table.replace(".parquet", "_stats.json")) or not (info := storage.describe(table)):
        return False
    with storage.open_file(table) as file:
        file.seek(max(info.size - 4, 4))
        return file.read() != b"PAR1"


def tar_members(sample: Sample) -> dict[str, bytes]:
    """The sample as WebDataset fields. Bytes stay as they are.

    Of a Parquet row, the label becomes `cls`, the caption `txt`, a vector `NAME.npy` and the rest `json`.
    """
    image_field = sample.image_field if sample.image_field in TRAINER_FIELDS else "jpg"
    members = {image_field: sample.image} if sample.image is not None else {}
    values = {}
    for name, value in sample.fields.items():
        if isinstance(value, bytes):
            members.setdefault(_member_name(name), value)
        elif hasattr(value, "dtype"):
            members[f"{_member_name(name)}.npy"] = _npy(value)
        elif isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
            members.setdefault(f"{_member_name(name)}.bin", value["bytes"])
        else:
            values[name] = value
    return _value_members(values) | members if values else members


def _member_name(name: str) -> str:
    return re.sub(r"[/\\\x00]", "_", name).lower()


def _npy(array: Any) -> bytes:
    import numpy as np

    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _value_members(values: dict[str, Any]) -> dict[str, bytes]:
    members = {"json": json.dumps(values, ensure_ascii=False, default=str).encode()}
    by_name = {name.lower(): value for name, value in values.items() if value is not None}
    label = next((by_name[name] for name in LABEL_FIELDS if name in by_name), None)
    caption = first_text(next((by_name[name] for name in CAPTION_FIELDS if name in by_name), None))
    if isinstance(label, int) and label != -1:  # WebDataset reads `cls` as an integer
        members["cls"] = b"%d" % label
    if isinstance(caption, str):
        members["txt"] = caption.encode()
    return members

"""What a pool is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Shard:
    """One unit of work: a tar, a Parquet file, or a bounded part of a folder of images."""

    name: str  # relative to the pool's root, as manifests give it; the parts of one folder share it
    kind: Literal["tar", "parquet", "folder"]
    stamp: str  # changes when the shard or a sidecar does: from sizes and mtimes or ETags
    size: int  # bytes
    url: str = field(repr=False)  # may hold a credential, so it is never stored or printed
    part: str = ""  # tells the parts of one folder apart
    files: tuple[str, ...] = field(default=(), repr=False)  # a folder part's files; a tar's sidecars

    @property
    def unit(self) -> str:
        """A name that is unique in the pool."""
        return f"{self.name}#{self.part}" if self.part else self.name


@dataclass(frozen=True)
class Pool:
    """What SOURCE matched when it was last looked at."""

    root: str  # an absolute path or a URL, without credentials
    sources: tuple[str, ...]  # absolute and without credentials, so they can be stored and scanned again
    shards: tuple[Shard, ...]  # sorted by name and part
    pending: tuple[str, ...] = ()  # names of shards that are still being written


@dataclass(frozen=True)
class Sample:
    key: str
    image: bytes | None
    image_field: str  # the ending that the image has in a tar: jpg, png, …
    fields: Mapping[str, Any]  # all the rest: bytes from a tar or a folder, Python values from Parquet

"""What a pool is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_MEMBER_BYTES = 256 << 20  # one file of a sample
MAX_CAPTION_BYTES = 1 << 20
MAX_PIXELS = 120_000_000

IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp", "avif", "gif", "bmp", "tif", "tiff")  # most preferred first
TEXT_FIELDS = ("txt", "cls", "caption", "text", "label", "class", "uid")  # files that are one plain value
LABEL_FIELDS = ("cls", "label", "class")
OWN_COLUMNS = ("shard", "key", "has_image")  # of the catalog, which no field may replace
CAPTION_FIELDS = ("txt", "caption", "text")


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
    label: str | None = None  # the class that a subfolder stands for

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
    missing: tuple[str, ...] = ()  # what SOURCE names but is not there; only under `allow_missing`
    ignored: tuple[str, ...] = ()  # names of manifests, metadata and stray pictures among the shards


@dataclass(frozen=True)
class Sample:
    key: str
    image: bytes | None
    image_field: str  # the ending that the image has in a tar: jpg, png, …
    fields: Mapping[str, Any]  # all the rest: bytes from a tar or a folder, Python values from Parquet


@dataclass(frozen=True)
class Rejected:
    """A sample that is left out without being read."""

    key: str
    reason: str


def first_text(value: Any) -> Any:
    """Of several captions, the first."""
    return value[0] if isinstance(value, list) and value and isinstance(value[0], str) else value


def over_limit(name: str, size: int) -> str | None:
    """Why a sample's field of `size` bytes is refused, if it is."""
    limit = MAX_CAPTION_BYTES if name.lower() in TEXT_FIELDS else MAX_MEMBER_BYTES
    return f"its {name} is over the limit of {limit >> 20} MiB" if size > limit else None


@dataclass(frozen=True)
class Annotations:
    """Where labels, captions and further columns come from. None means by convention."""

    label: str | None = None
    caption: str | None = None
    metadata: tuple[str, ...] = ()
    on: str | None = None
    class_names: str | None = None


@dataclass(frozen=True)
class CatalogSummary:
    samples: int
    counts: tuple[int, ...]  # rows per index
    label_source: str | None
    caption_source: str | None
    class_names: tuple[str, ...] | None  # of the integer labels 0, 1, …
    digests: Mapping[str, str]  # of the contents of `label`, `label_name` and `caption`, where present
    notes: tuple[str, ...]  # sentences for the user

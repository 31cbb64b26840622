"""A selection of samples, and what is needed to find them again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from dataselect.pool.model import Shard

COLUMNS = ("shard", "key", "uid", "label", "rank", "gain", "mimic_score", "keep_probability")


@dataclass(frozen=True)
class ShardMark:
    """One unit of the pool as it was when the manifest was made."""

    name: str
    stamp: str
    digest: str  # over keys and image bytes, so it survives a copy
    folder: bool = False  # keys are file names, which keep their meaning when other files come and go

    @classmethod
    def of(cls, shard: Shard, digest: str) -> "ShardMark":
        return cls(shard.name, shard.stamp, digest, shard.kind == "folder")


@dataclass(frozen=True)
class Manifest:
    """One row per kept sample, best first. Only a Parquet file stores more than the table."""

    table: pa.Table  # some of COLUMNS: `shard` and `key`, or at least `uid`
    root: str | None = None
    sources: tuple[str, ...] = ()
    recipe: Mapping[str, Any] = field(default_factory=dict)
    shards: Mapping[str, ShardMark] = field(default_factory=dict)  # by `Shard.unit`

    def __len__(self) -> int:
        return self.table.num_rows

    def head(self, count: int) -> "Manifest":
        return replace(self, table=self.table.slice(0, count))

    @property
    def has_keys(self) -> bool:
        return {"shard", "key"} <= set(self.table.column_names)

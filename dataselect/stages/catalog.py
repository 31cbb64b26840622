"""The pool's samples as one table, and selections of its rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.manifests.columns import to_numpy
from dataselect.manifests.model import Manifest, ShardMark
from dataselect.manifests.rows import read_rows
from dataselect.pool.model import Shard
from dataselect.work.results import Result, digest

if TYPE_CHECKING:
    from dataselect.manifests.matching import Match


@dataclass(frozen=True)
class Entry:
    """One shard of the catalog."""

    shard: Shard
    digest: str  # over its keys and image bytes, so neither a copy nor a new label changes it
    start: int  # its first row in the catalog
    samples: int
    images: int
    index: str  # the path of its index file

    def keys(self, rows: np.ndarray) -> list[str]:
        """The keys of some of its rows, counted from its first."""
        keys = pq.ParquetFile(self.index).read(["key"])["key"].to_pylist()
        return [keys[row] for row in rows]


@dataclass(frozen=True)
class Catalog:
    """A row per sample in pool order, with its label, caption and every other small field."""

    entries: tuple[Entry, ...]
    path: Path | None  # None in a dry run over shards never seen, whose sizes are then estimates
    summary: Mapping[str, Any] = field(default_factory=dict)  # a `CatalogSummary`
    results: Sequence[Result] = ()  # its own and the indexes'

    def __len__(self) -> int:
        return sum(entry.samples for entry in self.entries)

    @cached_property
    def columns(self) -> list[str]:
        return pq.ParquetFile(self.path).schema_arrow.names if self.path else []

    def table(self, columns: Sequence[str]) -> pa.Table:
        """Those of `columns` that the pool has."""
        return pq.ParquetFile(self.path).read([name for name in columns if name in self.columns])

    def take(self, columns: Sequence[str], rows: np.ndarray) -> pa.Table:
        """`table`, for some rows in the order given."""
        assert self.path is not None
        return read_rows(self.path, [name for name in columns if name in self.columns], rows)

    def match(self, manifest: Manifest, root: str) -> "Match":
        """Remembered, since a run may ask twice."""
        from dataselect.manifests.matching import match

        if id(manifest) not in self._matches:
            names = self.table(["shard", "key"] if manifest.has_keys else ["shard", "key", "uid"])
            self._matches[id(manifest)] = manifest, match(manifest, names, self.marks, root)
        return self._matches[id(manifest)][1]

    @cached_property
    def _matches(self) -> dict[int, tuple[Manifest, "Match"]]:
        """Each holds its manifest, so that no other takes its id."""
        return {}

    def digest(self, column: str) -> str | None:
        """Of the contents of `label` or `caption`; None if the pool has none."""
        return self.summary.get("digests", {}).get(column)

    @cached_property
    def marks(self) -> dict[str, ShardMark]:
        return {entry.shard.unit: ShardMark.of(entry.shard, entry.digest) for entry in self.entries}

    def everything(self) -> "Selection":
        return Selection(self, np.arange(len(self)))

    def with_images(self) -> "Selection":
        if all(entry.images == entry.samples for entry in self.entries):
            return self.everything()
        return Selection(self, np.flatnonzero(to_numpy(self.table(["has_image"])["has_image"])))


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of a catalog's samples, in pool order."""

    catalog: Catalog
    rows: np.ndarray  # int64, ascending

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, wanted: np.ndarray) -> "Selection":
        """Narrowed by a mask, or by ascending positions."""
        return Selection(self.catalog, self.rows[wanted])

    def by_shard(self) -> Iterator[tuple[Entry, np.ndarray]]:
        """Each shard that has selected samples, with their rows counted from its first."""
        entries = self.catalog.entries
        bounds = np.searchsorted(self.rows, [*(entry.start for entry in entries), len(self.catalog)])
        for entry, start, end in zip(entries, bounds, bounds[1:], strict=False):
            if start < end:
                yield entry, self.rows[start:end] - entry.start

    @cached_property
    def digest(self) -> str:
        """Of the selected images and their order. Shards with nothing selected do not count."""
        return digest(
            [
                (entry.shard.name, entry.digest, "all" if len(rows) == entry.samples else digest(rows))
                for entry, rows in self.by_shard()
            ]
        )

    def table(self, columns: Sequence[str]) -> pa.Table:
        """The selected samples' values, in those of `columns` that the pool has."""
        catalog = self.catalog
        return catalog.table(columns) if len(self) == len(catalog) else catalog.take(columns, self.rows)

    @cached_property
    def classes_digest(self) -> str | None:
        """Of which selected samples share a label; None without labels."""
        classes = self.classes()
        return None if classes is None else digest(classes)

    def classes(self) -> np.ndarray | None:
        """An int32 class per sample, from 0; unlabelled samples are one more. None without labels."""
        if "label" not in self.catalog.columns:
            return None
        labels = self.table(["label"])["label"].combine_chunks()
        return to_numpy(labels.dictionary_encode(null_encoding="encode").indices)

"""A manifest as rows of the pool, beside the samples that it is compared with."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from dataselect.errors import DataselectError, counted
from dataselect.manifests.matching import Match
from dataselect.manifests.model import Manifest
from dataselect.stages.catalog import Selection
from dataselect.stages.choosing import Scope
from dataselect.stages.run import Run


@dataclass(frozen=True, eq=False)
class Subset:
    run: Run
    manifest: Manifest
    candidates: Selection
    has_images: bool  # the pool, that is
    rows: np.ndarray  # of the catalog, in the manifest's order
    positions: np.ndarray  # of those in the manifest
    unmatched: int

    @classmethod
    def find(cls, run: Run, manifest: Manifest, scope: Scope) -> "Subset":
        has_images = any(entry.images for entry in run.catalog.entries)
        found = Match(np.arange(0), 0, np.arange(0))  # in a dry run over shards never seen
        if run.catalog.path is not None:
            found = run.catalog.match(manifest, run.pool.root)
        if found.unmatched:
            run.progress.say(f"Not in the pool: {counted(found.unmatched, 'row')} of the manifest.")
        return cls(run, manifest, scope.candidates(run, images=has_images), has_images, **vars(found))

    @cached_property
    def kept(self) -> np.ndarray:
        """A mask over the catalog."""
        mask = np.zeros(len(self.run.catalog), bool)
        mask[self.rows] = True
        return mask

    def mask(self, selection: Selection) -> np.ndarray:
        return self.kept[selection.rows]

    def fate(self, row: int) -> str:
        return "kept" if self.kept[row] else "dropped"

    def scores(self, column: str) -> np.ndarray | None:
        """A float per row, NaN for an empty cell. None unless the manifest has some."""
        if column not in self.manifest.table.column_names:
            return None
        values = self.manifest.table[column].cast(pa.float64(), safe=False).to_numpy()[self.positions]
        return values if np.isfinite(values).any() else None


def locate(run: Run, samples: pa.Table) -> np.ndarray:
    """The catalog row of each `shard` and `key` in a result of this pool, or −1 where it has gone."""
    rows = np.full(len(samples), -1)
    with suppress(DataselectError):  # all have gone
        found = run.catalog.match(Manifest(samples.select(["shard", "key"]), run.pool.root), run.pool.root)
        rows[found.positions] = found.rows
    return rows

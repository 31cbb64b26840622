"""Finding a manifest's rows in the pool."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError, counted
from dataselect.manifests.columns import Column, text_scalar, to_numpy
from dataselect.manifests.model import Manifest, ShardMark


@dataclass(frozen=True)
class Match:
    rows: np.ndarray  # int64 rows of the catalog, each once, in the manifest's order
    unmatched: int  # rows of the manifest that name nothing in the pool
    positions: np.ndarray  # int64, for each of `rows` the first row of the manifest that names it


def match(manifest: Manifest, catalog: pa.Table, marks: Mapping[str, ShardMark]) -> Match:
    """Match by shard and key, or by uid where the manifest has no keys. Fails if no row matches."""
    refuse_replaced(manifest, marks)
    wanted, present = _identities(manifest, catalog)
    found = pc.index_in(present, value_set=wanted, skip_nulls=True)  # per catalog row
    rows = np.flatnonzero(to_numpy(found.is_valid()))
    if len(rows) == 0:
        raise DataselectError(
            f"No row of the manifest is in this pool (its first is {_first(manifest.table)}, the pool's is "
            f"{_first(catalog)}): give the SOURCE that it was made from."
        )
    positions = to_numpy(found.drop_null()).astype(np.int64)
    order = np.argsort(positions, kind="stable")
    return Match(rows[order], _unmatched(wanted, positions), positions[order])


def refuse_replaced(manifest: Manifest, marks: Mapping[str, ShardMark]) -> None:
    """Fail if a shard that the manifest draws on holds other images now: its keys would name them."""
    changed = {
        old.name
        for unit, old in manifest.shards.items()
        if unit in marks and marks[unit].digest != old.digest and not (old.folder or marks[unit].folder)
    }
    if changed and (replaced := sorted(changed.intersection(manifest.table["shard"].unique().to_pylist()))):
        others = f" (and {counted(len(replaced) - 1, 'other shard')})" if len(replaced) > 1 else ""
        raise DataselectError(
            f"{replaced[0]}{others} holds other images than when the manifest was made: "
            "make the manifest again, or put the old data back."
        )


def _identities(manifest: Manifest, catalog: pa.Table) -> tuple[Column, Column]:
    if manifest.has_keys:
        return _sample_names(manifest.table), _sample_names(catalog)
    if "uid" not in catalog.column_names:
        raise DataselectError(
            "The manifest names samples by uid, and this pool has none: "
            "use a manifest with shard and key, or join the uids with --metadata."
        )
    wanted, present = (
        pc.ascii_lower(table["uid"].cast(pa.large_string())) for table in (manifest.table, catalog)
    )
    return wanted, present


def _sample_names(table: pa.Table) -> Column:
    shard, key = (table[name].cast(pa.large_string()) for name in ("shard", "key"))
    return pc.binary_join_element_wise(shard, key, text_scalar("\0"))  # no path holds a NUL


def _unmatched(wanted: Column, positions: np.ndarray) -> int:
    """A repeat of a row that matched is no miss."""
    hit = np.zeros(len(wanted), bool)
    hit[positions] = True
    if hit.all():
        return 0
    first = pc.index_in(wanted, value_set=wanted)
    return int(np.count_nonzero(~hit[to_numpy(first)]))


def _first(table: pa.Table) -> str:
    names = [name for name in ("shard", "key", "uid") if name in table.column_names]
    rows = table.select(names).slice(0, 1).to_pylist()
    return ", ".join(f"{name} {value!r}" for row in rows for name, value in row.items() if value is not None)

"""Finding and fetching rows of a large table in pieces that fit the CPU's caches, on every core."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.manifests.columns import Column, from_numpy, to_numpy, widened
from dataselect.threads import ordered_map, usable_cores

BUCKET_ROWS = 1 << 16


def stable_order(values: np.ndarray) -> np.ndarray:
    """A stable argsort of row numbers. NumPy's plain sort is vectorised, and its argsort far slower."""
    packed = values.astype(np.int64)
    packed <<= 32
    packed |= np.arange(len(values))
    packed.sort()
    packed &= 0xFFFF_FFFF
    return packed


def read_rows(path: Path, columns: list[str], rows: np.ndarray) -> pa.Table:
    """Some rows of a Parquet file, in the order given. Only they are held, not the file's whole columns."""
    with pq.ParquetFile(path) as file:
        metadata = file.metadata
    order = None if (rows[1:] >= rows[:-1]).all() else stable_order(rows)
    ascending = rows if order is None else rows[order]
    starts = np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])
    bounds = np.searchsorted(ascending, starts)

    def read(group: int) -> pa.Table:
        with pq.ParquetFile(path, metadata=metadata) as file:
            table = file.read_row_group(group, columns, use_threads=False)
        return table.take(from_numpy(ascending[bounds[group] : bounds[group + 1]] - starts[group]))

    groups = np.flatnonzero(np.diff(bounds)).tolist() or [0]
    table = pa.concat_tables(ordered_map(read, groups, usable_cores()))
    if order is None:
        return table
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return _reordered(table, from_numpy(places))


def _reordered(table: pa.Table, places: pa.Array) -> pa.Table:
    table = widened(table) if table.nbytes >= 1 << 31 else table
    columns = ordered_map(lambda column: column.take(places), table.columns, usable_cores())
    return pa.Table.from_arrays(list(columns), table.column_names)


def places_in(values: Column, value_set: Column) -> np.ndarray:
    """Per value, its first place in `value_set`, or −1. A null is never found."""
    import pyarrow.compute as pc

    found = pc.index_in(values, value_set=value_set, skip_nulls=True)
    return to_numpy(pc.coalesce(found, from_numpy(np.array([-1], np.int32))[0]))


def places_by_shard(names: Column, shards: Column, wanted: Column, wanted_shards: Column) -> np.ndarray:
    """`places_in(names, wanted)`, where equal names have equal shards: a few shards are hashed at a time."""
    known = shards.unique()
    own, theirs = places_in(shards, known), places_in(wanted_shards.cast(known.type), known)
    buckets = np.cumsum(np.bincount(own)) // BUCKET_ROWS
    buckets = np.append(buckets, buckets[-1] + 1)  # the last is for shards that are not in the pool
    sides = [_grouped(buckets[side], buckets[-1]) for side in (own, theirs)]
    names, wanted = (
        side.combine_chunks() if isinstance(side, pa.ChunkedArray) else side for side in (names, wanted)
    )
    places = np.full(len(names), -1)

    def look_up(pair: tuple[np.ndarray, ...]) -> None:
        rows, offered = pair
        found = places_in(names.take(from_numpy(rows)), wanted.take(from_numpy(offered)))
        places[rows] = np.append(offered, -1)[found]

    for _ in ordered_map(look_up, zip(*sides, strict=True), usable_cores()):
        pass
    return places


def _grouped(buckets: np.ndarray, count: int) -> list[np.ndarray]:
    """The ascending rows of each of the first `count` buckets."""
    ends = np.cumsum(np.bincount(buckets, minlength=count))
    return np.split(stable_order(buckets), ends)[:count]

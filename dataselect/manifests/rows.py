"""Finding and fetching rows of a large table in pieces that fit the CPU's caches, on every core."""

from dataclasses import dataclass
from itertools import pairwise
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


@dataclass(frozen=True)
class Piece:
    """The wanted rows of one row group of a Parquet file."""

    path: Path
    metadata: pq.FileMetaData
    group: int
    span: slice  # among all wanted rows
    rows: np.ndarray  # in the file
    first: int  # the group's first row

    def read(self, columns: list[str]) -> pa.Table:
        with pq.ParquetFile(self.path, metadata=self.metadata) as file:
            table = file.read_row_group(self.group, columns, use_threads=False)
        whole = len(self.rows) == len(table) and np.diff(self.rows).all()
        return table if whole else table.take(from_numpy(self.rows - self.first))


def pieces(path: Path, ascending: np.ndarray) -> list[Piece]:
    """At least one, so that no rows still have a schema."""
    metadata = pq.read_metadata(path)
    starts = np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])
    spans = [slice(*bounds) for bounds in pairwise(np.searchsorted(ascending, starts).tolist())]
    every = [Piece(path, metadata, n, span, ascending[span], starts[n]) for n, span in enumerate(spans)]
    return [piece for piece in every if len(piece.rows)] or every[:1]


def read_rows(path: Path, columns: list[str], rows: np.ndarray) -> pa.Table:
    """Some rows of a Parquet file, in the order given. Only they are held, not the file's whole columns."""
    order = None if (rows[1:] >= rows[:-1]).all() else stable_order(rows)
    wanted = pieces(path, rows if order is None else rows[order])
    table = pa.concat_tables(ordered_map(lambda piece: piece.read(columns), wanted, usable_cores()))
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

"""Finding and fetching rows of a large table in pieces that fit the CPU's caches, on every core."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.manifests.columns import Column, from_numpy, to_numpy, widened
from dataselect.threads import ordered_map, usable_cores

STRETCH_ROWS = 1 << 18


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


def _starts(metadata: pq.FileMetaData) -> np.ndarray:
    return np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])


def pieces(path: Path, ascending: np.ndarray) -> list[Piece]:
    """At least one, so that no rows still have a schema."""
    metadata = pq.read_metadata(path)
    starts = _starts(metadata)
    spans = [slice(*bounds) for bounds in pairwise(np.searchsorted(ascending, starts).tolist())]
    every = [Piece(path, metadata, n, span, ascending[span], starts[n]) for n, span in enumerate(spans)]
    return [piece for piece in every if len(piece.rows)] or every[:1]


def read_head(path: Path, columns: list[str], count: int) -> pa.Table:
    with pq.ParquetFile(path) as file:
        groups = np.searchsorted(_starts(file.metadata)[:-1], count)
        return file.read_row_groups(range(groups), columns).slice(0, count)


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
    """Each core takes a stretch of every column, since one column of uids costs more than all the others."""
    table = widened(table) if table.nbytes >= 1 << 31 else table
    columns = ordered_map(pa.ChunkedArray.combine_chunks, table.columns, usable_cores())
    whole = pa.RecordBatch.from_arrays(list(columns), table.column_names)
    stretches = (places[start : start + STRETCH_ROWS] for start in range(0, len(places), STRETCH_ROWS))
    return pa.Table.from_batches(ordered_map(whole.take, stretches, usable_cores()))


def places_in(values: Column, value_set: Column) -> np.ndarray:
    """Per value, its first place in `value_set`, or −1. A null is never found."""
    import pyarrow.compute as pc

    found = pc.index_in(values, value_set=value_set, skip_nulls=True)
    return to_numpy(pc.coalesce(found, from_numpy(np.array([-1], np.int32))[0]))

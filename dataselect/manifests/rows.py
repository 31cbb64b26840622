"""Finding and fetching rows of a large table in pieces that fit the CPU's caches, on every core."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.manifests.columns import Column, from_numpy, to_numpy
from dataselect.threads import ordered_map, usable_cores

STRETCHES = 64
STRETCH_ROWS = 1 << 16, 1 << 21  # at least, and at most: a stretch's text must stay under 2 GB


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
        return _spelt_out(self.read_coded(columns))

    def read_coded(self, columns: list[str]) -> pa.Table:
        """With `shard` as a dictionary, since its few names are cheaper to move as numbers."""
        coded = [name for name in columns if name == "shard"]
        with pq.ParquetFile(self.path, metadata=self.metadata, read_dictionary=coded) as file:
            table = file.read_row_group(self.group, columns, use_threads=False)
        whole = len(self.rows) == len(table) and (np.diff(self.rows) > 0).all()
        return table if whole else table.take(from_numpy(self.rows - self.first))


def _spelt_out(table: pa.Table) -> pa.Table:
    if (at := table.schema.get_field_index("shard")) < 0:
        return table
    return table.set_column(at, "shard", table[at].cast(table[at].type.value_type))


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
    if (rows[1:] >= rows[:-1]).all():
        return pa.concat_tables(
            ordered_map(lambda piece: piece.read(columns), pieces(path, rows), usable_cores())
        )
    return _shuffled(path, columns, rows)


def _shuffled(path: Path, columns: list[str], rows: np.ndarray) -> pa.Table:
    """Each piece deals its rows out to stretches of the result, so that no step reads far at random."""
    order = stable_order(rows)
    starts = np.arange(0, len(rows), np.clip(len(rows) // STRETCHES, *STRETCH_ROWS))

    def deal(piece: Piece) -> list[tuple[pa.Table, np.ndarray]]:
        turns = stable_order(order[piece.span])
        table, places = replace(piece, rows=piece.rows[turns]).read_coded(columns), order[piece.span][turns]
        bounds = pairwise([*np.searchsorted(places, starts).tolist(), len(places)])
        return [(table.slice(start, stop - start), places[start:stop]) for start, stop in bounds]

    dealt = list(ordered_map(deal, pieces(path, rows[order]), usable_cores()))

    def gather(stretch: int) -> pa.Table:
        tables, places = zip(*(hands[stretch] for hands in dealt), strict=True)
        return _spelt_out(pa.concat_tables(tables).take(from_numpy(stable_order(np.concatenate(places)))))

    return pa.concat_tables(ordered_map(gather, range(len(starts)), usable_cores()))


def places_in(values: Column, value_set: Column) -> np.ndarray:
    """Per value, its first place in `value_set`, or −1. A null is never found."""
    import pyarrow.compute as pc

    found = pc.index_in(values, value_set=value_set, skip_nulls=True)
    return to_numpy(pc.coalesce(found, from_numpy(np.array([-1], np.int32))[0]))

"""All fields of a pool's samples, from its indexes and joined tables, read a bounded batch at a time.

Fields go by their lower-cased names here, since SQL does not tell `Width` from `width`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dataselect.pool import columns
from dataselect.pool.index import names_in
from dataselect.pool.joins import PATH, Join
from dataselect.pool.model import Shard
from dataselect.pool.parquet import rows_per_batch

FOLDER = "\0folder"  # the class that a subfolder stands for
BATCH_ROWS = 1 << 16
BATCH_BYTES = 64 << 20

Batch = dict[str, pa.Array]


@dataclass(frozen=True)
class Layout:
    """What an index holds. Thousands of indexes share a few layouts."""

    fields: tuple[tuple[str, pa.DataType], ...]
    class_names: tuple[tuple[str, tuple[str, ...]], ...]

    def types(self) -> dict[str, pa.DataType]:
        return {name.lower(): kind for name, kind in self.fields}


class Fields:
    def __init__(self, indexes: Sequence[tuple[Shard, Path]]) -> None:
        self._indexes = indexes
        self.counts: list[int] = []
        self.joins: list[Join] = []
        self._layout_ids: list[int] = []
        known: dict[Layout, int] = {}
        for shard, path in indexes:
            with pq.ParquetFile(path) as file:
                self.counts.append(file.metadata.num_rows)
                self._layout_ids.append(known.setdefault(_layout(shard, file.schema_arrow), len(known)))
        self.layouts = list(known)  # the distinct ones

    def is_one_folder(self) -> bool:
        return len({shard.name for shard, _ in self._indexes}) == 1

    def joined_types(self) -> dict[str, pa.DataType]:
        return {name.lower(): kind for join in self.joins for name, kind in join.types.items()}

    def types(self) -> dict[str, pa.DataType]:
        """A joined column replaces the samples' own field of that name."""
        own = columns.common_types(field for layout in self.layouts for field in layout.types().items())
        return own | self.joined_types()

    def spellings(self) -> dict[str, str]:
        names = [name for layout in self.layouts for name, _ in layout.fields]
        names += [name for join in self.joins for name in join.types]
        return {name.lower(): name for name in reversed(names)}

    def text(self, name: str) -> pa.Array | None:
        """One field of every sample, or None if there is none such."""
        name = name.lower()
        if name not in ("shard", "key", PATH) and name not in self.types():
            return None
        pieces = [batch[name].cast(pa.large_string()) for _, batch in self.batches([name]) if name in batch]
        return pa.chunked_array(pieces, pa.large_string()).combine_chunks()

    def batches(self, only: Collection[str] | None = None) -> Iterator[tuple[Layout, Batch]]:
        """Every sample in order, with every field or `only` some. A batch's shards share a layout."""
        start = 0
        nulls = dict.fromkeys(self.types() if only is None else only, None)
        for layout, table in self._gathered(only):
            batch = {name: pa.nulls(len(table)) for name in nulls}
            batch |= {name.lower(): table[name].combine_chunks() for name in table.column_names}
            for join in self.joins:
                _overlay(batch, join, start, len(table))
            start += len(table)
            yield layout, batch

    def _gathered(self, only: Collection[str] | None) -> Iterator[tuple[Layout, pa.Table]]:
        """Small indexes together and large ones in pieces, so that the work per batch pays."""
        waiting: list[pa.RecordBatch] = []
        current = rows = size = 0
        for (shard, path), layout_id in zip(self._indexes, self._layout_ids, strict=True):
            for piece in _pieces(shard, path, self.layouts[layout_id], only):
                if waiting and (layout_id != current or rows >= BATCH_ROWS or size >= BATCH_BYTES):
                    yield self.layouts[current], pa.Table.from_batches(waiting)
                    waiting, rows, size = [], 0, 0
                waiting.append(piece)
                current, rows, size = layout_id, rows + len(piece), size + piece.get_total_buffer_size()
        if waiting:
            yield self.layouts[current], pa.Table.from_batches(waiting)


def _layout(shard: Shard, schema: pa.Schema) -> Layout:
    fields = list(zip(schema.names, schema.types, strict=True))
    if shard.label is not None:
        fields.append((FOLDER, pa.string()))
    return Layout(tuple(fields), tuple((name.lower(), names) for name, names in names_in(schema).items()))


def _pieces(
    shard: Shard, path: Path, layout: Layout, only: Collection[str] | None
) -> Iterator[pa.RecordBatch]:
    stored = [name for name, _ in layout.fields if name != FOLDER]
    wanted = None if only is None else [name for name in stored if name == "key" or name.lower() in only]
    with pq.ParquetFile(path) as file:
        rows = (
            rows_per_batch(file.metadata.row_group(0), BATCH_BYTES, BATCH_ROWS) if file.num_row_groups else 1
        )
        for piece in file.iter_batches(rows, columns=wanted, use_threads=False):
            names = pa.repeat(shard.name, len(piece))
            piece = piece.replace_schema_metadata().append_column("shard", names)
            if shard.label is not None:
                piece = piece.append_column(FOLDER, pa.repeat(shard.label, len(piece)))
            if only is not None and PATH in only:
                is_below = shard.kind == "folder" and shard.name != "."
                paths = pc.binary_join_element_wise(names, piece["key"], "/") if is_below else piece["key"]
                piece = piece.append_column(PATH, paths)
            yield piece


def _overlay(batch: Batch, join: Join, start: int, count: int) -> None:
    names = [name for name in join.types if name.lower() in batch]
    if not names:
        return
    rows = join.table.take(join.rows[start : start + count])
    for name in names:
        joined, own = rows[name].combine_chunks(), batch[name.lower()]
        # These are facts about a sample, which hold where the table has no row for it.
        is_fact = name.lower() in ("width", "height", "uid")
        batch[name.lower()] = _filled(joined, own) if is_fact else joined


def _filled(column: pa.Array, fallback: pa.Array) -> pa.Array:
    try:
        return pc.coalesce(column, columns.convert(fallback, column.type))
    except pa.ArrowException:
        return column

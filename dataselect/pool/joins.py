"""`--metadata FILE… --on COLUMN`: columns of the user's tables, row by row beside the samples."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError, counted
from dataselect.pool import columns, sources, tables
from dataselect.pool.model import LABEL_FIELDS, OWN_COLUMNS
from dataselect.pool.name_matching import NO_ROW, Pairing, lookup, pair_names, tidy
from dataselect.pool.parquet import PATH_FIELD
from dataselect.pool.urls import ending, redact, split_name

SampleColumn = Callable[[str], pa.Array | None]
"""Gives a field of all samples as text, or None if they have no such field."""

Attempts = Iterator[tuple[Pairing, pa.Array]]
"""Ways to pair samples with rows, likeliest first, each with what tells its rows apart."""

PATH = "\0path"  # asks a SampleColumn for the key, behind its subfolder in a folder of images
USUAL_ON = (
    "uid",
    "key",
    "__key__",
    "file_name",
    "filename",
    "file",
    "path",
    "image",
    "image_id",
    "id",
    "name",
)
SPILL_ROWS = 1 << 18


class Spilled:
    """Tables with the same columns, end to end in mapped files, so their size costs no memory."""

    def __init__(self, name: str, on: str) -> None:
        self.name, self.on = name, on
        self.types: dict[str, pa.DataType] = {}
        self._batches: list[pa.RecordBatch] = []
        self._starts = [0]
        self.remarks: list[str] = []
        self._fields: list[tuple[str, pa.DataType]] = []

    def append(self, cells: Mapping[str, pa.ChunkedArray], scratch: Path) -> None:
        spellings = {name.lower(): name for name in (*cells, *self.types)}
        table = pa.table({spellings[name.lower()]: column for name, column in cells.items()})
        path = str(scratch / f"{uuid.uuid4().hex}.arrow")
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, SPILL_ROWS)
        for batch in pa.ipc.open_file(pa.memory_map(path)).read_all().to_batches():
            self._batches.append(batch)
            self._starts.append(self._starts[-1] + len(batch))
        self._fields = list(dict.fromkeys([*self._fields, *((f.name, f.type) for f in table.schema)]))
        self.types = columns.common_types(self._fields)

    def text(self, name: str) -> pa.Array:
        pieces = [batch[name].cast(pa.large_string()) for batch in self._batches]
        return pa.chunked_array(pieces, pa.large_string()).combine_chunks()

    def take(self, rows: np.ndarray) -> pa.Table:
        """Null for NO_ROW. Batch by batch, since Arrow's `take` would first copy them all into one."""
        schema = pa.schema(self.types)
        order = np.argsort(rows, kind="stable")
        cuts = np.searchsorted(rows[order], self._starts)
        pieces = [pa.record_batch([pa.nulls(cuts[0], kind) for kind in schema.types], schema=schema)]
        for place in np.flatnonzero(np.diff(cuts)):
            piece = self._batches[place].take(
                rows[order[cuts[place] : cuts[place + 1]]] - self._starts[place]
            )
            pieces.append(
                pa.record_batch([columns.convert(piece[f.name], f.type) for f in schema], schema=schema)
            )
        return pa.Table.from_batches(pieces).take(np.argsort(order))


@dataclass(frozen=True)
class Join:
    table: Spilled
    rows: np.ndarray  # for each sample, its row or NO_ROW
    is_on_a_field: bool
    notes: tuple[str, ...]

    @property
    def types(self) -> dict[str, pa.DataType]:
        """The columns that it adds."""
        kept = (*OWN_COLUMNS, self.table.on.lower()) if self.is_on_a_field else OWN_COLUMNS
        return {name: kind for name, kind in self.table.types.items() if name.lower() not in kept}


def join_all(files: Sequence[str], on: str | None, of_samples: SampleColumn, scratch: Path) -> list[Join]:
    """Files with the same columns are parts of one table. Others are joined one after another."""
    spilled: dict[frozenset[str], Spilled] = {}
    for url in dict.fromkeys(url for file in files for url in _table_urls(file)):
        name = split_name(redact(url))[1]
        table = tables.read_table(url, [on] if on else USUAL_ON)
        column = _on_column(table, on, name)
        typed = tables.typed_columns(table, column)
        whole = spilled.setdefault(frozenset(map(str.lower, typed)), Spilled(name, column))
        whole.append(typed, scratch)
        whole.remarks += _stray_texts(typed, name, column) if tables.is_delimited(table) else []
    return [_join(table, of_samples) for table in spilled.values()]


def _table_urls(source: str) -> list[str]:
    """A folder of tables may hold other files too."""
    urls = list(sources.match_files(source))
    return [url for url in urls if ending(redact(url)) in tables.ENDINGS] or urls


def _stray_texts(typed: Mapping[str, pa.ChunkedArray], name: str, on: str) -> Iterator[str]:
    for title, cells in typed.items():
        if title != on and columns.is_text(cells.type) and (stray := columns.stray_text(cells)):
            yield f"{title} in {name} is taken as text, since {stray[:40]!r} is not a number."


def _on_column(table: pa.Table, on: str | None, name: str) -> str:
    names = [field.name for field in table.schema if columns.plain_type(field.type) is not None]
    found = (tables.find_column(names, wanted) for wanted in ([on] if on else USUAL_ON))
    if column := next(filter(None, found), None):
        return column
    cause = f"has no column {on}" if on else "has no column that plainly names samples"
    raise DataselectError(f"{name} {cause}: give --on one of {columns.listed(names)}.")


def _join(table: Spilled, of_samples: SampleColumn) -> Join:
    names = table.text(table.on)
    field = None if table.on.lower() == "key" else of_samples(table.on)
    tried = []
    for pairing, identities in (
        _by_name(table, names, of_samples) if field is None else _by_field(field, names)
    ):
        if (pairing.rows >= 0).sum() > len(pairing.ambiguous):
            notes = (*_notes(table, pairing, identities), *table.remarks[:3])
            return Join(table, pairing.rows, field is not None, notes)
        tried.append(pairing)
    raise _no_match(table, names, tried, of_samples(PATH) if field is None else field)


def _by_field(field: pa.Array, names: pa.Array) -> Attempts:
    """Samples that share the field's value share the row."""
    yield Pairing(lookup(tidy(field), tidy(names)), np.empty(0, int)), names
    yield pair_names(field, names), names


def _by_name(table: Spilled, names: pa.Array, of_samples: SampleColumn) -> Attempts:
    """A Parquet row with a file name goes by that: its key may be a row number, which any id would match."""
    if table.on.lower() in LABEL_FIELDS:
        return
    files = None if table.on.lower() == "key" else of_samples(PATH_FIELD)
    if shard := tables.find_column(list(table.types), "shard"):
        paths = _in_shards(table.text(shard), names)
        yield pair_names(_in_shards(of_samples("shard"), files or of_samples("key")), paths), paths
    else:
        yield pair_names(files or of_samples(PATH), names), names


def _in_shards(shards: pa.Array, names: pa.Array) -> pa.Array:
    stems = pc.replace_substring_regex(shards, r"\.(tar|tar\.gz|tgz|parquet)$", "")
    return pc.binary_join_element_wise(stems, names, pa.scalar("/", pa.large_string()))


def _no_match(table: Spilled, names: pa.Array, tried: list[Pairing], own: pa.Array) -> Exception:
    if ambiguous := [pairing.ambiguous[0] for pairing in tried if len(pairing.ambiguous)]:
        return DataselectError(
            f"{table.name} names {names[ambiguous[0]].as_py()!r}, which could be more than one sample: "
            "add a shard column, or give the names with their folders."
        )
    theirs, ours = names.drop_null()[:1].to_pylist(), own.drop_null()[:1].to_pylist()
    example = f" (it has {theirs[0]!r} where a sample is named {ours[0]!r})" if theirs and ours else ""
    return DataselectError(f"No {table.on} in {table.name} matches a sample{example}: check --on.")


def _notes(table: Spilled, pairing: Pairing, identities: pa.Array) -> Iterator[str]:
    tidied = tidy(identities)
    rows, firsts = pairing.rows, lookup(tidied, tidied)
    repeated = np.flatnonzero((firsts != np.arange(len(firsts))) & (firsts != NO_ROW))
    is_unmatched = np.ones(len(firsts), bool)
    is_unmatched[np.concatenate([rows[rows >= 0], repeated, pairing.ambiguous])] = False
    yield f"Joined {table.name} on {table.on} to {(rows >= 0).sum():,} of {counted(len(rows), 'sample')}."
    for ids, fate in (
        (np.flatnonzero(is_unmatched), "matched no sample"),
        (pairing.ambiguous, "could not be told from another and went unused"),
        (repeated, "repeated a name, whose first row was used"),
    ):
        if len(ids):
            example = identities[ids[0]].as_py() or ""
            yield f"{counted(len(ids), 'row')} of {table.name} {fate}, such as {example!r}."

"""`--metadata FILE… --on COLUMN`: columns of the user's tables, row by row beside the samples."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError, counted
from dataselect.pool import columns, sources, tables
from dataselect.pool.model import OWN_COLUMNS
from dataselect.pool.name_matching import NO_ROW, Pairing, lookup, pair_names, tidy
from dataselect.pool.parquet import PATH_FIELD
from dataselect.pool.urls import redact, split_name

SampleColumn = Callable[[str], pa.Array | None]
"""Gives a field of all samples as text, or None if they have no such field."""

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
        self._fields: list[tuple[str, pa.DataType]] = []

    def append(self, table: pa.Table, scratch: Path) -> None:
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
    notes: tuple[str, ...]

    @property
    def types(self) -> dict[str, pa.DataType]:
        """The columns that it adds."""
        return {name: kind for name, kind in self.table.types.items() if name.lower() not in OWN_COLUMNS}


def join_all(files: Sequence[str], on: str | None, of_samples: SampleColumn, scratch: Path) -> list[Join]:
    """Files with the same columns are parts of one table. Others are joined one after another."""
    spilled: dict[frozenset[str], Spilled] = {}
    for url in dict.fromkeys(url for file in files for url in sources.match_files(file)):
        name = split_name(redact(url))[1]
        table = tables.read_table(url, [on] if on else USUAL_ON)
        column = _on_column(table, on, name)
        plain = {
            title.lower(): (title, cells) for title, cells in tables.typed_columns(table, column).items()
        }
        whole = spilled.setdefault(frozenset(plain), Spilled(name, column))
        spellings = {title.lower(): title for title in whole.types}
        whole.append(
            pa.table({spellings.get(low, title): cells for low, (title, cells) in plain.items()}), scratch
        )
    return [_join(table, of_samples) for table in spilled.values()]


def _on_column(table: pa.Table, on: str | None, name: str) -> str:
    names = [field.name for field in table.schema if columns.plain_type(field.type) is not None]
    found = (tables.find_column(names, wanted) for wanted in ([on] if on else USUAL_ON))
    if column := next(filter(None, found), None):
        return column
    cause = f"has no column {on}" if on else "has no column that plainly names samples"
    raise DataselectError(f"{name} {cause}: give --on one of {columns.listed(names)}.")


def _join(table: Spilled, of_samples: SampleColumn) -> Join:
    names = table.text(table.on)
    attempts = []
    for pairing, identities in _pairings(table, names, of_samples):
        matched = int((pairing.rows >= 0).sum())
        if matched > len(pairing.ambiguous):
            return Join(table, pairing.rows, tuple(_notes(table, pairing, identities)))
        attempts.append(pairing)
    raise _no_match(table, names, attempts, of_samples)


def _pairings(
    table: Spilled, names: pa.Array, of_samples: SampleColumn
) -> Iterator[tuple[Pairing, pa.Array]]:
    """Ways to pair samples with rows, likeliest first, each with what tells its rows apart."""
    if shard := tables.find_column(list(table.types), "shard"):
        slash = pa.scalar("/", pa.large_string())
        paths = pc.binary_join_element_wise(table.text(shard), names, slash)
        yield (
            pair_names(pc.binary_join_element_wise(of_samples("shard"), of_samples("key"), slash), paths),
            paths,
        )
    if table.on.lower() not in ("key", "shard") and (field := of_samples(table.on)) is not None:
        # Samples may share a field's value, and then they share the row.
        yield Pairing(lookup(tidy(field), tidy(names)), np.empty(0, int)), names
    if table.on.lower() == "shard":
        yield Pairing(lookup(of_samples("shard"), tidy(names)), np.empty(0, int)), names
    for source in (PATH_FIELD, PATH):
        if (sample_names := of_samples(source)) is not None:
            yield pair_names(sample_names, names), names


def _no_match(table: Spilled, names: pa.Array, tried: list[Pairing], of_samples: SampleColumn) -> Exception:
    if ambiguous := [pairing.ambiguous[0] for pairing in tried if len(pairing.ambiguous)]:
        return DataselectError(
            f"{table.name} names {names[ambiguous[0]].as_py()!r}, which could be more than one sample: "
            "add a shard column, or give the names with their folders."
        )
    theirs, ours = names.drop_null()[:1].to_pylist(), (of_samples(PATH) or names[:0])[:1].to_pylist()
    example = f" (it has {theirs[0]!r} where a sample is named {ours[0]!r})" if theirs and ours else ""
    return DataselectError(f"No {table.on} in {table.name} matches a sample{example}: check --on.")


def _notes(table: Spilled, pairing: Pairing, identities: pa.Array) -> Iterator[str]:
    rows, firsts = pairing.rows, lookup(tidy(identities), tidy(identities))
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

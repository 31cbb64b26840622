"""Finding a manifest's rows in the pool."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError, counted
from dataselect.manifests.columns import Column, distinct_texts, from_numpy, text_scalar
from dataselect.manifests.model import Manifest, ShardMark
from dataselect.manifests.rows import places_in, stable_order

MANY_ROWS = 1_000_000


@dataclass(frozen=True)
class Match:
    rows: np.ndarray  # int64 rows of the catalog, each once, in the manifest's order
    unmatched: int  # rows of the manifest that name nothing in the pool
    positions: np.ndarray  # int64, for each of `rows` the first row of the manifest that names it


def match(
    manifest: Manifest, catalog: pa.Table, marks: Mapping[str, ShardMark], root: str | None = None
) -> Match:
    """Match by shard and key, or by uid where the manifest has no keys. Fails if no row matches."""
    manifest = _rebased(manifest, root, marks)
    refuse_replaced(manifest, marks)
    found = _by_name(manifest, catalog) if manifest.has_keys else _by_uid(manifest.table, catalog)
    if len(found.rows) == 0:
        raise DataselectError(
            f"No row of the manifest is in this pool (its first is {_first(manifest.table)}, the pool's is "
            f"{_first(catalog)}): give the SOURCE that it was made from."
        )
    return found


def _by_name(manifest: Manifest, catalog: pa.Table) -> Match:
    if len(manifest) < MANY_ROWS:
        rows = _rows_of(_sample_names(manifest.table), _sample_names(catalog))
    else:
        from dataselect.manifests.lookup import find_samples  # numba is slow to import

        rows = find_samples(manifest.table, catalog)
    if manifest.root is None and rows.min() < 0:
        present = _sample_names(catalog)
        rows = places_in(_mended(_sample_names(manifest.table), present), present)
    firsts = np.full(len(catalog) + 1, len(rows), np.int32)  # the last is for the misses
    np.minimum.at(firsts, rows, np.arange(len(rows), dtype=np.int32))
    is_first = np.zeros(len(rows) + 1, bool)
    is_first[firsts[:-1]] = True
    positions = np.flatnonzero(is_first[:-1])
    return Match(rows[positions].astype(np.int64, copy=False), int(np.count_nonzero(rows < 0)), positions)


def _rows_of(wanted: Column, present: Column) -> np.ndarray:
    """`places_in(wanted, present)`, but hashing the few and not the many."""
    rows = np.flatnonzero(places_in(present, wanted) >= 0)
    return np.append(rows, -1)[places_in(wanted, present.take(from_numpy(rows)))]


def _by_uid(manifest: pa.Table, catalog: pa.Table) -> Match:
    """Several samples may share a uid, and it names them all."""
    if "uid" not in catalog.column_names:
        raise DataselectError(
            "The manifest names samples by uid, and this pool has none: "
            "use a manifest with shard and key, or join the uids with --metadata."
        )
    wanted, present = (pc.ascii_lower(table["uid"].cast(pa.large_string())) for table in (manifest, catalog))
    places = places_in(present, wanted)
    rows = np.flatnonzero(places >= 0)
    rows = rows[stable_order(places[rows])]
    positions = places[rows].astype(np.int64, copy=False)
    return Match(rows, _unmatched(wanted, positions), positions)


def refuse_replaced(manifest: Manifest, marks: Mapping[str, ShardMark]) -> None:
    """Fail if a shard that the manifest draws on holds other images now: its keys would name them."""
    changed = {
        old.name
        for unit, old in manifest.shards.items()
        if unit in marks and marks[unit].digest != old.digest and not (old.folder or marks[unit].folder)
    }
    used = manifest.table["shard"].unique().to_pylist() if changed else ()
    if names := sorted(changed.intersection(used)):
        raise replaced(names)


def replaced(names: Sequence[str]) -> DataselectError:
    others = f" (and {counted(len(names) - 1, 'other')})" if len(names) > 1 else ""
    return DataselectError(
        f"Shard {names[0]}{others} holds other images than when the manifest was made: "
        "make the manifest again, or put the old data back."
    )


def _rebased(manifest: Manifest, root: str | None, marks: Mapping[str, ShardMark]) -> Manifest:
    """Name shards from the pool's `root`, where the manifest was made of a wider or a narrower SOURCE."""
    if root is None or manifest.root in (None, root):
        return manifest
    names, places = distinct_texts(manifest.table["shard"])
    moved = {name: name and _relative(f"{manifest.root}/{name}", root) for name in names}
    if {mark.name for mark in marks.values()}.isdisjoint(moved.values()):
        return manifest  # the pool itself has moved, and took its names along
    column = pa.array(moved.values(), pa.large_string()).take(from_numpy(places))
    table = manifest.table.set_column(manifest.table.column_names.index("shard"), "shard", column)
    kept = [replace(old, name=name) for old in manifest.shards.values() if (name := moved.get(old.name))]
    return replace(manifest, table=table, shards={mark.name: mark for mark in kept})


def _relative(path: str, root: str) -> str:
    return posixpath.relpath(f"/{path}", f"/{root}")


def _mended(wanted: Column, present: Column) -> Column:
    """Spreadsheets turn `000012` into `12`, and people pad cells. Undo that where one sample alone fits."""
    exact = pc.is_in(wanted, value_set=present)
    loose = _loosely(present)
    counts = pc.value_counts(loose)
    sole = pc.is_in(loose, value_set=counts.field("values").filter(pc.equal(counts.field("counts"), 1)))
    fitting = pc.index_in(_loosely(wanted), value_set=loose.filter(sole))
    return pc.if_else(exact, wanted, pc.coalesce(present.filter(sole).take(fitting), wanted))


def _loosely(names: Column) -> Column:
    plain = pc.utf8_normalize(names, "NFKD")  # macOS spells accents another way
    unpadded = pc.replace_substring_regex(pc.utf8_trim_whitespace(plain), r"\s*\x00\s*", "\0")
    bare_shard = pc.replace_substring_regex(unpadded, r"^0+(\d+\x00)", r"\1")
    return pc.replace_substring_regex(bare_shard, r"(\x00)0*(\d+)(\.0+)?$", r"\1\2")


def _sample_names(table: pa.Table) -> Column:
    shard, key = (table[name].cast(pa.large_string()) for name in ("shard", "key"))
    return pc.binary_join_element_wise(shard, key, text_scalar("\0"))  # no path holds a NUL


def _unmatched(wanted: Column, positions: np.ndarray) -> int:
    """A repeat of a row that matched is no miss."""
    hit = np.zeros(len(wanted), bool)
    hit[positions] = True
    if hit.all():
        return 0
    missed, matched = (wanted.take(from_numpy(np.flatnonzero(side))) for side in (~hit, hit))
    repeated = matched.filter(pc.is_in(matched, value_set=missed))  # few rows miss, so those are hashed
    return int(np.count_nonzero(places_in(missed, repeated) < 0))


def _first(table: pa.Table) -> str:
    names = [name for name in ("shard", "key", "uid") if name in table.column_names]
    rows = table.select(names).slice(0, 1).to_pylist()
    return ", ".join(f"{name} {value!r}" for row in rows for name, value in row.items() if value is not None)

"""`-o DIR/`: a selection as new, shuffled WebDataset shards.

Each sample's place in the shuffle is drawn first. One pass over the source shards then deals the samples
into a spool file per new shard, and each spool is put in order. So the shuffle is uniform over the whole
selection, every source is read once, and neither memory nor spare disk grows with the images' bytes.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dataselect.errors import DataselectError, counted
from dataselect.manifests.columns import from_numpy, is_text, widened
from dataselect.manifests.formats import VERSION, Export
from dataselect.manifests.matching import match
from dataselect.manifests.model import Manifest
from dataselect.manifests.originals import Picks, find_picks, locate_shards
from dataselect.manifests.places import local_path
from dataselect.manifests.spools import Spools, tar_blocks
from dataselect.manifests.staging import RECORD, SIZES, Staging, staged
from dataselect.manifests.text import write_delimited
from dataselect.pool.class_names import NUMBERED
from dataselect.pool.urls import redact
from dataselect.progress import Progress
from dataselect.threads import ordered_map

ANNOTATIONS = ("shard", "key", "uid", "label", "label_name", "caption")
KEYS = "keys.csv"
CLASSES = "classes.txt"
LOCAL_WRITERS = 2  # one copies while the other waits for the disk


@dataclass(frozen=True)
class Layout:
    """Where each sample goes. It follows from the manifest and the seed alone."""

    manifest: Manifest
    picks: list[Picks]
    classes: dict[int, str]  # names, by `cls`
    positions: np.ndarray  # in the shuffle, by row of the manifest
    sizes: dict[str, int]  # samples, by new shard

    @cached_property
    def class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in self.classes.items()}

    def refuse_lost(self, lengths: np.ndarray) -> None:
        """`lengths` holds the bytes that were found for each position."""
        if lost := int(np.count_nonzero(lengths == 0)):
            raise DataselectError(
                f"The pool lacks {counted(lost, 'row')} of the manifest, or they are repeats: "
                "export it with `filter --within`, which leaves those out."
            )


def export_shards(manifest: Manifest, place: str, export: Export) -> str:
    """Returns the brace pattern of the new shards."""
    layout = lay_out(manifest, export)

    def write_shards(staging: Staging) -> None:
        spools = Spools(staging.scratch, len(layout.positions), export.shard_size)
        _deal(layout, spools, export.progress)
        _write(
            spools, list(layout.sizes), staging, export.progress, LOCAL_WRITERS if local_path(place) else 1
        )

    return publish(layout, place, export, write_shards)


def lay_out(manifest: Manifest, export: Export) -> Layout:
    manifest, annotations, classes = _annotate(manifest, export.catalog)
    picks = find_picks(annotations, export.shards or locate_shards(manifest), manifest.shards)
    positions = np.random.default_rng(export.seed).permutation(len(manifest))
    return Layout(manifest, picks, classes, positions, _sizes(len(manifest), export.shard_size))


def publish(layout: Layout, place: str, export: Export, write_shards: Callable[[Staging], None]) -> str:
    """Replace `place` with the shards that `write_shards` adds, and the files that describe them."""
    manifest, sizes = layout.manifest, layout.sizes
    with staged(place, export.catalog and export.catalog.parent) as staging:
        write_shards(staging)
        _add_keys(staging, manifest, layout.positions, sizes, export.shard_size)
        _add_notes(staging, manifest, sizes, layout.classes, export.seed)
    first, last = (name.removesuffix(".tar") for name in (min(sizes), max(sizes)))
    return f"{str(local_path(place) or redact(place)).rstrip('/')}/{{{first}..{last}}}.tar"


def _annotate(manifest: Manifest, catalog: Path | None) -> tuple[Manifest, pa.Table, dict[int, str]]:
    """The manifest's rows that are in the pool, their labels and captions, and the pool's classes."""
    if catalog is None:
        return manifest, manifest.table, _classes(manifest.table)
    with pq.ParquetFile(catalog) as file:
        pool = file.read([name for name in ANNOTATIONS if name in file.schema_arrow.names])
    found = match(manifest, pool, {})
    manifest = replace(manifest, table=widened(manifest.table).take(from_numpy(found.positions)))
    return manifest, widened(pool).take(from_numpy(found.rows)), _classes(pool)


def _classes(table: pa.Table) -> dict[int, str]:
    """`cls` holds a number. Counting over the whole pool gives every export of it the same ones."""
    if "label" not in table.column_names:
        return {}
    labels = table["label"].drop_null().unique().sort()
    if is_text(labels.type):
        return dict(enumerate(labels.to_pylist()))
    if "label_name" not in table.column_names:
        return {}
    names = widened(table.select(["label_name"]))[0].take(pc.index_in(labels, table["label"]))
    return {
        label: name or str(label) for label, name in zip(labels.to_pylist(), names.to_pylist(), strict=True)
    }


def _class_lines(classes: dict[int, str]) -> str:
    """As `--class-names` reads them: numbered if there are gaps, or a name starts with a number."""
    plain = list(classes) == list(range(len(classes))) and not any(map(NUMBERED.fullmatch, classes.values()))
    lines = (name if plain else f"{number}: {name}" for number, name in classes.items())
    return "".join(f"{' '.join(line.splitlines())}\n" for line in lines)


def _sizes(samples: int, shard_size: int) -> dict[str, int]:
    starts = range(0, samples, shard_size)
    digits = max(5, len(str(len(starts) - 1)))
    return {f"{n:0{digits}}.tar": min(shard_size, samples - start) for n, start in enumerate(starts)}


def _new_key(position: int) -> str:
    return f"{position:09}"


def dealt(layout: Layout, pick: Picks) -> Iterator[tuple[int, bytes]]:
    """The position and tar blocks of each sample that is picked from one source shard."""
    for row, _, members in pick.read(layout.class_numbers):
        position = int(layout.positions[row])
        yield position, tar_blocks(_new_key(position), members)


def _deal(layout: Layout, spools: Spools, progress: Progress) -> None:
    with progress.task("export", len(layout.positions), "samples") as advance:
        for pick in layout.picks:
            for position, blocks in dealt(layout, pick):
                spools.add(position, blocks)
                advance(1)
    spools.flush()
    layout.refuse_lost(spools.lengths)


def _write(spools: Spools, names: list[str], staging: Staging, progress: Progress, writers: int) -> None:
    def write(number: int) -> None:
        staging.add(spools.to_tar(number, staging.scratch / names[number]))

    with progress.task("write shards", len(names), "shards") as advance:
        for _ in ordered_map(write, range(len(names)), writers):
            advance(1)


def _add_keys(
    staging: Staging, manifest: Manifest, positions: np.ndarray, sizes: dict[str, int], shard_size: int
) -> None:
    """The map from new names to old ones. It is itself a manifest of the pool."""
    shards = pc.take(pa.array(list(sizes)), positions // shard_size)
    keys = pa.array(map(_new_key, positions.tolist()), pa.string())
    table = manifest.table.append_column("new_shard", shards).append_column("new_key", keys)
    with (staging.scratch / KEYS).open("wb") as file:
        write_delimited(table, file, ",")
    staging.add(staging.scratch / KEYS)


def _add_notes(
    staging: Staging, manifest: Manifest, sizes: dict[str, int], classes: dict[int, str], seed: int
) -> None:
    notes = {SIZES: json.dumps(sizes, indent=1)}
    if classes:
        notes[CLASSES] = _class_lines(classes)
    about = {"version": VERSION, "root": manifest.root, "recipe": dict(manifest.recipe), "seed": seed}
    notes[RECORD] = json.dumps({**about, "files": [*sizes, KEYS, *notes]}, indent=1, default=str)
    for name, text in notes.items():
        (staging.scratch / name).write_text(text, encoding="utf-8")
        staging.add(staging.scratch / name)

"""Near-copies in the work directory: thumbnails per shard, groups in a pool, matches with a test set."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.errors import BadSample
from dataselect.manifests.columns import to_numpy
from dataselect.stages.catalog import Selection
from dataselect.stages.features import Features
from dataselect.stages.run import Run
from dataselect.stages.store import Store, Worker, read_images
from dataselect.work.directory import DONE, Make
from dataselect.work.parts import Row, block
from dataselect.work.results import Result
from dataselect.work.scratch import Scratch

if TYPE_CHECKING:
    from dataselect.duplicates.search import Finder

VERSION = 1
THUMBNAIL_BYTES = 2800
TABLE = "duplicates.parquet"
GROUPS = "duplicate-groups"


def thumbnails(run: Run, selection: Selection) -> Features:
    store = Store(run, Result("thumbnails", 1), selection)
    worker = Worker(read_images, _shrink, batch=64, threads=run.workers)
    return Features(store, store.step(lambda: store.fill(worker), THUMBNAIL_BYTES))


def _shrink(items: Sequence[Row]) -> list[Row]:
    from dataselect.duplicates.thumbnails import shrink

    rows: list[Row] = []
    for item in items:
        try:
            rows.append({"key": item["key"], **shrink(item["image"])})
        except BadSample as reason:
            rows.append({"key": item["key"], "reject": str(reason)})
    return rows


def _finder(run: Run, stores: Sequence[Store], scratch: Scratch) -> "Finder":
    """Over the usable images of the stores, one after the other."""
    from dataselect.duplicates.search import Finder
    from dataselect.duplicates.thumbnails import Thumbnails

    starts = np.cumsum([0, *(store.usable.sum() for store in stores)]).tolist()
    images = Thumbnails.empty(starts[-1], scratch.allocate)
    for start, store in zip(starts, stores, strict=False):
        for positions, table in store.parts(list(vars(images))):
            images.put(start + positions, {name: block(table[name]) for name in table.column_names})
    return Finder(images, run.workers, run.progress, scratch.allocate)


def find_copies(run: Run, samples: Selection) -> dict[str, np.ndarray]:
    """Of the samples that have copies: `position`, its group's `centre`, `quality` (0 is best), `similarity`.

    The samples' thumbnails are made, and usable.
    """

    def make(scratch: Scratch) -> dict[str, Any]:
        from dataselect.duplicates.groups import find_groups, quality
        from dataselect.duplicates.likeness import likeness

        finder = _finder(run, [thumbnails(run, samples).store], scratch)
        centres = find_groups(finder, scratch)
        rows = np.flatnonzero(np.bincount(centres)[centres] > 1)
        columns = {
            "position": rows,
            "centre": centres[rows],
            "quality": quality(finder.thumbnails.sizes[rows]),
        }
        return write(
            scratch, pa.table({**columns, "similarity": likeness(finder.thumbnails, rows, centres[rows])})
        )

    result = Result("duplicates", VERSION, inputs={"candidates": samples.digest})
    table = pq.ParquetFile(stored(run, result, make)).read()
    return {name: to_numpy(table[name]) for name in table.column_names}


def find_matches(run: Run, samples: Selection, test: Features, spared: Sequence[str]) -> Path:
    """A table of the samples that are copies of a test image: `position`, and the names of both."""

    def make(scratch: Scratch) -> dict[str, Any]:
        finder = _finder(run, [thumbnails(run, samples).store, test.store], scratch)
        own, others = np.split(np.arange(len(finder.thumbnails)), [len(samples)])
        pairs = finder.pairs(own, others, "unlike", scratch)
        positions, firsts = np.unique(pairs[:, 0], return_index=True)
        tested = test.store.selection.only(test.store.usable).table(["shard", "key"])
        table = samples.only(positions).table(["shard", "key"])
        for name in ("shard", "key"):
            table = table.append_column(f"test_{name}", tested[name].take(pairs[firsts, 1] - len(samples)))
        return write(scratch, table.append_column("position", pa.array(positions)))

    inputs = {"candidates": samples.digest, "test set": test.store.selection.digest}
    return stored(run, Result("unlike", VERSION, inputs=inputs), make, spared)


def write(scratch: Scratch, table: pa.Table) -> dict[str, Any]:
    with scratch.file(TABLE) as path:
        pq.write_table(table, path)
    return {"samples": table.num_rows}


def stored(run: Run, result: Result, make: Make, spared: Sequence[str] = ()) -> Path:
    """The file of a result's table, made if it is lacking. `clean` spares it, and the results in `spared`."""
    folder = run.work.build(result, make, run.progress)
    if run.memory:
        images = run.catalog.everything().digest
        run.memory.write(f"filter.{result.stage}", {"results": [result.name, *spared], "images": images})
    return folder / TABLE


def last_duplicates(run: Run) -> pa.Table | None:
    """The groups of the pool's last `filter --dedup`, the largest first and each starting with its kept one.

    The columns are `group`, `shard`, `key`, `kept` and `similarity`, which is to the group's best image.
    None if the pool's images have changed since.
    """
    record = run.memory.records.get(f"filter.{GROUPS}") if run.memory else None
    if not record or record["images"] != run.catalog.everything().digest:
        return None
    folder = run.work.path / record["results"][0]
    return pq.ParquetFile(folder / TABLE).read() if (folder / DONE).exists() else None

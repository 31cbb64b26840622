"""`-o DIR/` under `--part` or `--ray`, with the same bytes as from one process.

Each source shard is read once, and its picked samples wait in the work directory as tar blocks. Whoever
finds them all there copies them into the new shards, publishes those, and deletes the blocks.
"""

import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.errors import counted
from dataselect.manifests.export import Layout, dealt, lay_out, publish
from dataselect.manifests.formats import Export
from dataselect.manifests.model import Manifest
from dataselect.manifests.originals import Picks
from dataselect.manifests.places import explained, local_path
from dataselect.manifests.staging import Staging
from dataselect.pool.urls import redact
from dataselect.stages.run import Run
from dataselect.stages.spreading import spread
from dataselect.threads import ordered_map
from dataselect.work import inventory
from dataselect.work.locks import lock
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch
from dataselect.work.sharing import Cluster

BLOCKS = "blocks"
PLACES = "places.parquet"


def export_shared(run: Run, manifest: Manifest, place: str, export: Export) -> str | None:
    """The pattern of the new shards; None while other parts are still to come."""
    family = Result("export", 1, inputs={"place": digest(str(local_path(place) or redact(place)))})
    blocks = _Blocks(run, lay_out(manifest, export), family)
    if not run.options.get("ray"):
        blocks.fill()
    elif sizes := {pick.shard.unit: len(pick.table) for pick, _ in blocks.lacking()}:
        spread(run, blocks.fill, sizes, "export", gpus=False)
        run.await_nodes(lambda: not blocks.lacking())
    with lock(run.work.lock_file(family), lambda: run.progress.say("Waiting for another part.")):
        if lacking := blocks.lacking():
            run.progress.say(
                f"Part {run.part} is done; other parts have {counted(len(lacking), 'shard')}, "
                "and the last to end writes the folder."
            )
            return None
        with explained("write", place):
            pattern = publish(blocks.layout, place, export, blocks.write_shards)
        for result in blocks.results:
            inventory.delete(run.work.folder(result))
    return pattern


@dataclass(frozen=True, eq=False)
class _Blocks:
    run: Run
    layout: Layout
    family: Result

    @cached_property
    def results(self) -> list[Result]:
        """One per source shard, which covers all that goes into its blocks."""
        classes = digest(self.layout.classes)

        def contents(pick: Picks) -> str:
            positions = digest(self.layout.positions[pick.table["row"].to_numpy()])
            shard = [self.run.pool.root, pick.shard.unit, pick.shard.stamp]
            return digest([shard, pick.table.to_pydict(), positions, classes])

        return [self.family.of_shard(contents(pick)) for pick in self.layout.picks]

    def lacking(self) -> list[tuple[Picks, Result]]:
        pairs = zip(self.layout.picks, self.results, strict=True)
        return [(pick, result) for pick, result in pairs if not self.run.work.has(result)]

    def fill(self) -> None:
        def build(task: tuple[Picks, Result]) -> int:
            self.run.work.build(task[1], partial(self._make, task[0]), self.run.progress)
            return len(task[0].table)

        part = self.run.part
        own = [(pick, result) for pick, result in self.lacking() if pick.shard.unit in part]
        with self.run.progress.task("export", sum(len(pick.table) for pick, _ in own), "samples") as advance:
            for count in ordered_map(build, own, self.run.workers):
                advance(count)

    def _make(self, pick: Picks, scratch: Scratch) -> dict[str, Any]:
        with scratch.file(BLOCKS) as path, path.open("wb", buffering=1 << 20) as file:
            places = [(position, file.write(blocks)) for position, blocks in dealt(self.layout, pick)]
        with scratch.file(PLACES) as path:
            pq.write_table(pa.table(list(np.array(places, np.int64).reshape(-1, 2).T), ["at", "size"]), path)
        return {"samples": len(places)}

    def write_shards(self, staging: Staging) -> None:
        folders = [self.run.work.folder(result) for result in self.results]
        places = _places(folders, len(self.layout.positions))
        self.layout.refuse_lost(places[:, 2])
        ends = np.cumsum(list(self.layout.sizes.values()))
        tasks = list(zip(self.layout.sizes, np.split(places, ends[:-1]), strict=True))
        with self.run.progress.task("write shards", len(tasks), "shards") as advance:
            for path in self._map(partial(_assemble, folders, staging.scratch), tasks):
                staging.add(path)
                advance(1)

    def _map(self, function: Any, tasks: Sequence[Any]) -> Iterator[Path]:
        if address := self.run.options.get("ray"):
            return (
                path for _, path in Cluster.connect(address, self.run.work, threads=1).map(function, tasks)
            )
        return ordered_map(function, tasks, self.run.workers)


def _places(folders: Sequence[Path], samples: int) -> np.ndarray:
    """Per position in the shuffle: its source's number, and its blocks' offset and size."""
    places = np.zeros((samples, 3), np.int64)
    for number, folder in enumerate(folders):
        at, sizes = (column.to_numpy() for column in pq.ParquetFile(folder / PLACES).read().columns)
        places[at] = np.stack([np.full(len(at), number), np.cumsum(sizes) - sizes, sizes], axis=1)
    return places


def _assemble(folders: Sequence[Path], scratch: Path, task: tuple[str, np.ndarray]) -> Path:
    """One new shard. Each source is opened once, which is what costs on a network file system."""
    name, places = task
    sources, offsets, sizes = places.T
    starts = np.cumsum(sizes) - sizes
    with (scratch / name).open("wb") as tar:
        for source in np.unique(sources):
            with (folders[source] / BLOCKS).open("rb") as blocks:
                for row in np.flatnonzero(sources == source):
                    blocks.seek(offsets[row])
                    tar.seek(starts[row])
                    tar.write(blocks.read(sizes[row]))
        end = tar.seek(int(sizes.sum())) + 2 * tarfile.BLOCKSIZE  # the end marker
        tar.write(bytes(2 * tarfile.BLOCKSIZE + -end % tarfile.RECORDSIZE))
    return scratch / name

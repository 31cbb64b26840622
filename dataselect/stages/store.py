"""A stage's rows for single samples, kept shard by shard and computed only where they are lacking."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from dataselect.arrays import Allocate
from dataselect.errors import DataselectError, counted
from dataselect.stages.catalog import Entry, Selection
from dataselect.stages.filling import Claim, stream
from dataselect.stages.filling import Worker as Worker
from dataselect.stages.run import Run
from dataselect.stages.spreading import spread
from dataselect.work.inventory import disk_used
from dataselect.work.locks import lock, try_lock
from dataselect.work.parts import Row, block, read_parts, stored_keys, stored_rejects
from dataselect.work.plan import Step
from dataselect.work.results import Result


@dataclass(frozen=True, eq=False)
class Store:
    """The rows of one stage, with one set of settings, for a selection of samples."""

    run: Run
    family: Result  # a shard's result is this, with the shard as one more input
    selection: Selection
    content: Callable[[Entry], str] = lambda entry: entry.digest  # the part of a shard that rows depend on
    of_images: bool = True  # samples without an image get no row

    def result(self, entry: Entry) -> Result:
        return self.family.of_shard(self.content(entry))

    def folder(self, entry: Entry) -> Path:
        return self.run.work.folder(self.result(entry))

    def step(
        self, fill: Callable[[], None], row_bytes: int, needs: Sequence[Step] = (), **details: Any
    ) -> Step:
        """The step that calls `fill` unless every selected sample has its row.

        Under `--ray`, `fill` is pickled and called on other machines, so it must load its own model.
        """

        def on_ray() -> None:
            sizes = {entry.shard.unit: count for entry, _, count in self._unfinished()}
            spread(self.run, fill, sizes, self.family.stage, gpus=True)
            self.run.await_nodes(self.done)

        def disk() -> int:
            return row_bytes * sum(count for *_, count in self._unfinished())

        def size() -> int:
            """Stored rows are measured: a guess that is too high would refuse a nightly job that fits."""
            pairs = self.selection.by_shard()
            return disk() + sum(
                disk_used(self.folder(entry)) * len(rows) // entry.samples for entry, rows in pairs
            )

        def shards() -> list[Result]:
            return [self.result(entry) for entry in self.run.catalog.entries]

        make = on_ray if self.run.options.get("ray") else fill
        return Step(
            self.family,
            make,
            self.done,
            needs,
            disk=disk,
            size=size,
            shards=shards,
            divisible=True,
            **details,
        )

    def _unfinished(self) -> Iterator[tuple[Entry, np.ndarray, int]]:
        """The shards of this run's part that lack rows, each with its selected rows and how many it lacks."""
        part = self.run.part
        for entry, rows in self.selection.by_shard():
            if entry.shard.unit in part and (count := self._lacking_count(entry, rows)):
                yield entry, rows, count

    def done(self) -> bool:
        return not any(self._lacking_count(*pair) for pair in self.selection.by_shard())

    def _lacking_count(self, entry: Entry, rows: np.ndarray) -> int:
        return len(self._lacking(entry, rows)) if self.folder(entry).exists() else len(rows)

    def _lacking(self, entry: Entry, rows: np.ndarray) -> list[str]:
        if self.run.work.has(self.result(entry)):
            return []
        stored = stored_keys(self.folder(entry))
        return [key for key in entry.keys(rows) if key not in stored]

    def fill(self, worker: Worker, unit: str = "images", name: str | None = None) -> None:
        """Compute the lacking rows. Shards that another run holds are left until last, then waited for."""
        lacking, name = list(self._unfinished()), name or self.family.stage
        busy: list[tuple[Entry, np.ndarray]] = []
        made: list[Entry] = []

        def claim(entry: Entry, rows: np.ndarray, held: IO[bytes]) -> Iterator[Claim]:
            if keys := self._lacking(entry, rows):
                made.append(entry)
                yield Claim(entry, keys, self.folder(entry), held, partial(self._finish, entry))
            else:  # another run has just done it
                held.close()

        def free() -> Iterator[Claim]:
            for entry, rows, _ in lacking:
                if held := try_lock(self.run.work.lock_file(self.result(entry))):
                    yield from claim(entry, rows, held)
                else:
                    busy.append((entry, rows))

        with self.run.progress.task(name, sum(count for *_, count in lacking), unit) as advance:
            failures = stream(free(), worker, advance)
            for entry, rows in busy:  # one at a time, since waiting while holding a lock could deadlock
                say = partial(
                    self.run.progress.say, f"Waiting for another run that is at {entry.shard.name}."
                )
                held = lock(self.run.work.lock_file(self.result(entry)), say)
                failures += stream(claim(entry, rows, held), worker, advance)
        self.run.facts.setdefault("shards_made", {})[name] = len(made)
        if failures:
            raise failures[0]

    def _finish(self, entry: Entry) -> None:
        """Mark a shard that has all its rows, so that later runs need not read its keys."""
        stored = stored_keys(self.folder(entry))
        whole = entry.images if self.of_images else entry.samples
        if len(stored) == whole and not self.run.work.has(self.result(entry)):
            rejects = {key: reason for key, reason in stored.items() if reason}
            self.run.work.finish(self.result(entry), {"samples": len(stored), "rejects": rejects})

    def rejects(self, entry: Entry) -> Mapping[str, str]:
        """The shard's samples that could not be used, with the reasons."""
        return stored_rejects(self.folder(entry))

    @cached_property
    def usable(self) -> np.ndarray:
        """A mask over the selection: the samples that were not rejected. Ask only after the step is made."""
        masks = [
            np.array([key not in rejects for key in entry.keys(rows)], bool)
            if (rejects := self.rejects(entry))
            else np.ones(len(rows), bool)
            for entry, rows in self.selection.by_shard()
        ]
        if not (usable := np.concatenate(masks)).any():
            entry, _ = next(self.selection.by_shard())
            key, reason = next(iter(self.rejects(entry).items()))
            raise DataselectError(
                f"Not one of {counted(len(usable), 'sample')} is usable "
                f"({key} in {entry.shard.name}: {reason.rstrip('.')}); check SOURCE."
            )
        return usable

    def parts(self, columns: Sequence[str]) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """The usable samples' rows in pieces, each with its rows' positions among the usable samples."""
        start = 0
        for entry, rows in self.selection.only(self.usable).by_shard():
            for positions, table in read_parts(self.folder(entry), entry.keys(rows), columns):
                yield start + positions, table
            start += len(rows)

    def embeddings(self, allocate: Allocate) -> np.ndarray:
        """float16 [usable samples, width]."""
        matrix = None
        for positions, table in self.parts(["embedding"]):
            rows = block(table["embedding"])
            if matrix is None:
                matrix = allocate((int(self.usable.sum()), rows.shape[1]), np.float16)
            matrix[positions] = rows
        assert matrix is not None
        return matrix


def read_images(entry: Entry, keys: Collection[str]) -> Iterator[Row]:
    """Inputs for a `Worker`: each key with its `image`, undecoded."""
    from dataselect.pool.reading import read

    for sample in read(entry.shard, set(keys)):
        yield {"key": sample.key, "image": sample.image}

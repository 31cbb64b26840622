"""A stage's rows for single samples, kept shard by shard and computed only where they are lacking."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from dataselect.arrays import Allocate
from dataselect.errors import BadShard, DataselectError, PendingShard, counted
from dataselect.stages.catalog import Entry, Selection
from dataselect.stages.run import Run
from dataselect.threads import ordered_map
from dataselect.work.locks import lock, try_lock
from dataselect.work.parts import PartWriter, Row, block, read_parts, stored_keys, stored_rejects
from dataselect.work.plan import Step
from dataselect.work.results import Result


@dataclass(frozen=True)
class Worker:
    """How a stage turns samples into rows."""

    inputs: Callable[[Entry, list[str]], Iterable[Row]]  # one per key, in any order
    compute: Callable[[Sequence[Row]], Sequence[Row]]  # one row per input; called from several threads
    batch: int
    threads: int


@dataclass
class _Claim:
    """A shard that this process has locked and is working on."""

    entry: Entry
    lock: IO[bytes]
    writer: PartWriter
    unread: bool = True  # its inputs have not all been handed out
    outstanding: int = 0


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
        """The step that calls `fill` unless every selected sample has its row."""
        shards = lambda: [self.result(entry) for entry in self.run.catalog.entries]  # noqa: E731
        disk = lambda: row_bytes * sum(self._lacking_count(*pair) for pair in self.selection.by_shard())  # noqa: E731
        return Step(self.family, fill, self.done, needs, disk=disk, shards=shards, **details)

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
        counts = [
            (entry, rows, self._lacking_count(entry, rows)) for entry, rows in self.selection.by_shard()
        ]
        lacking = [(entry, rows) for entry, rows, count in counts if count]
        name = name or self.family.stage
        busy: list[tuple[Entry, np.ndarray]] = []
        failures: list[DataselectError] = []

        def free() -> Iterator[tuple[Entry, np.ndarray, IO[bytes]]]:
            for entry, rows in lacking:
                if held := try_lock(self.run.work.lock_file(self.result(entry))):
                    yield entry, rows, held
                else:
                    busy.append((entry, rows))

        with self.run.progress.task(name, sum(count for *_, count in counts), unit) as advance:
            self._stream(free(), worker, advance, failures)
            for entry, rows in busy:  # one at a time, since waiting while holding a lock could deadlock
                waiting = f"Waiting for another run that is at {entry.shard.name}."
                say = partial(self.run.progress.say, waiting)
                held = lock(self.run.work.lock_file(self.result(entry)), say)
                self._stream([(entry, rows, held)], worker, advance, failures)
        self.run.facts.setdefault("shards_made", {})[name] = len(lacking)
        if failures:
            raise failures[0]

    def _stream(
        self,
        locked: Iterable[tuple[Entry, np.ndarray, IO[bytes]]],
        worker: Worker,
        advance: Callable[[int], None],
        failures: list[DataselectError],
    ) -> None:
        """One stream of batches across shards, so that small shards leave no worker idle."""
        claims: deque[_Claim] = deque()

        def inputs() -> Iterator[Row]:
            for entry, rows, held in locked:
                claims.append(claim := _Claim(entry, held, PartWriter(self.folder(entry))))
                try:
                    for item in worker.inputs(entry, self._lacking(entry, rows)):
                        claim.outstanding += 1
                        yield item
                except (BadShard, PendingShard) as error:  # it changed after it was indexed
                    failures.append(error)
                claim.unread = False

        def release_finished() -> None:
            while claims and not (claims[0].unread or claims[0].outstanding):
                self._release(claims.popleft())

        try:
            for rows in ordered_map(worker.compute, _batches(inputs(), worker.batch), worker.threads):
                for row in rows:
                    release_finished()
                    claims[0].writer.add(row)
                    claims[0].outstanding -= 1
                release_finished()
                advance(len(rows))
        finally:  # after an interruption too, what is computed is kept
            try:
                for claim in claims:
                    self._release(claim)
            finally:
                for claim in claims:
                    claim.lock.close()

    def _release(self, claim: _Claim) -> None:
        with claim.lock:
            claim.writer.flush()
            stored = stored_keys(self.folder(claim.entry))
            whole = claim.entry.images if self.of_images else claim.entry.samples
            if len(stored) == whole and not self.run.work.has(self.result(claim.entry)):
                rejects = stored_rejects(self.folder(claim.entry))
                self.run.work.finish(self.result(claim.entry), {"samples": len(stored), "rejects": rejects})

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


def _batches(items: Iterator[Row], size: int) -> Iterator[list[Row]]:
    while batch := list(itertools.islice(items, size)):
        yield batch

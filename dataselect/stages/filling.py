"""Computing the rows of locked shards, in one stream of batches so that small shards leave no worker idle."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from dataselect.errors import BadShard, DataselectError, PendingShard
from dataselect.progress import Advance
from dataselect.stages.catalog import Entry
from dataselect.threads import ordered_map
from dataselect.work.parts import PartWriter, Row

MOST_LOCKS = 64  # held at once; each is an open file, and a few batches may span thousands of tiny shards


@dataclass(frozen=True)
class Worker:
    """How a stage turns samples into rows."""

    inputs: Callable[[Entry, list[str]], Iterable[Row]]  # one per key, in any order
    compute: Callable[[Sequence[Row]], Sequence[Row]]  # one row per input; called from several threads
    batch: int
    threads: int


class Claim:
    """A shard that this process has locked, and the keys that it lacks."""

    def __init__(
        self, entry: Entry, keys: list[str], folder: Path, lock: IO[bytes], finish: Callable[[], None]
    ) -> None:
        self.entry, self._keys, self._lock, self._finish = entry, keys, lock, finish
        self._writer = PartWriter(folder, self._is_sound)
        self._unread, self._outstanding = True, 0
        self.failure: DataselectError | None = None

    @property
    def is_complete(self) -> bool:
        return not (self._unread or self._outstanding)

    def inputs(self, worker: Worker) -> Iterator[Row]:
        handed_out = 0
        try:
            for item in worker.inputs(self.entry, self._keys):
                self._outstanding += 1
                handed_out += 1
                yield item
        except (BadShard, PendingShard) as error:  # it changed after it was indexed
            self.failure = error
        if handed_out < len(self._keys) and self._is_sound():
            self.failure = BadShard(
                f"Shard {self.entry.shard.name} has other samples under the same size and time: "
                "touch it, and run again."
            )
        self._unread = False

    def add(self, row: Row) -> None:
        self._outstanding -= 1
        self._writer.add(row)

    def release(self) -> None:
        with self._lock:
            self._writer.flush()
            self._finish()

    def _is_sound(self) -> bool:
        """Rows are filed under the shard's old contents, so none may be kept from a shard that changed."""
        from dataselect.pool.reading import check_unchanged

        try:
            if not self.failure:
                check_unchanged(self.entry.shard)
        except (BadShard, PendingShard) as error:
            self.failure = error
        return not self.failure


def stream(claimed: Iterator[Claim], worker: Worker, advance: Advance) -> list[DataselectError]:
    """Returns what was wrong with the shards that could not be finished."""
    failures = []
    for first in claimed:
        failures += _stream(
            itertools.chain([first], itertools.islice(claimed, MOST_LOCKS - 1)), worker, advance
        )
    return failures


def _stream(claimed: Iterable[Claim], worker: Worker, advance: Advance) -> list[DataselectError]:
    claims: deque[Claim] = deque()
    failures: list[DataselectError] = []

    def inputs() -> Iterator[Row]:
        for claim in claimed:
            claims.append(claim)
            yield from claim.inputs(worker)

    def release_complete() -> None:
        while claims and claims[0].is_complete:
            (claim := claims.popleft()).release()
            if claim.failure:
                failures.append(claim.failure)

    try:
        for rows in ordered_map(worker.compute, _batches(inputs(), worker.batch), worker.threads):
            for row in rows:
                release_complete()
                claims[0].add(row)
            release_complete()
            advance(len(rows))
        release_complete()
    finally:  # after an interruption too, what is computed is kept
        with ExitStack() as stack:
            for claim in claims:
                stack.callback(claim.release)
    return failures


def _batches(items: Iterator[Row], size: int) -> Iterator[list[Row]]:
    while batch := list(itertools.islice(items, size)):
        yield batch

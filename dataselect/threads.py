"""Spreading work that releases the GIL over cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import chain, islice


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], workers: int
) -> Iterator[Output]:
    """`map` on threads, in order, taking at most two items per worker ahead of the consumer."""
    if workers == 1:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(workers)
    running: deque[Future[Output]] = deque()
    try:
        for item in items:
            running.append(executor.submit(function, item))
            if len(running) >= 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


class Relay:
    """Runs jobs, each a series of steps that yield an amount of work, on up to `workers` threads.

    No job waits for another's step. Iterating gives the amounts as the steps finish.
    """

    def __init__(self, jobs: Iterable[Iterator[int]], workers: int) -> None:
        self._jobs, self._workers = iter(jobs), workers
        self._running: dict[Future[int | None], Iterator[int]] = {}

    def __iter__(self) -> Iterator[int]:
        if self._workers <= 1:
            yield from chain.from_iterable(self._jobs)
            return
        with ThreadPoolExecutor(self._workers) as executor:

            def go_on(jobs: Iterable[Iterator[int]]) -> None:
                self._running |= {executor.submit(next, job, None): job for job in jobs}

            go_on(islice(self._jobs, self._workers))
            while self._running:
                for step in wait(self._running, return_when=FIRST_COMPLETED).done:
                    job = self._running.pop(step)
                    if (amount := step.result()) is None:
                        go_on(islice(self._jobs, 1))
                    else:
                        yield amount
                        go_on([job])

    def rest(self) -> None:
        """Wait until every job is between steps. Nothing moves then until the next amount is asked for."""
        for step in self._running:
            step.result()

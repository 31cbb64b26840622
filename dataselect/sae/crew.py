"""Threads that stay up between the phases of a training step.

A phase lasts a few milliseconds. `threads.ordered_map` would start new threads for each, which shows.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

BLOCK = 256  # tokens or latents per task. It is fixed, so no sum depends on the number of workers.


class Crew:
    """The calling thread and `workers − 1` others, which end when the crew is dropped."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.executor = ThreadPoolExecutor(max(workers - 1, 1))

    def over_blocks[Output](
        self, function: Callable[[slice], Output], count: int, size: int = BLOCK
    ) -> list[Output]:
        """The results of `function` on consecutive slices of `range(count)`, in order."""
        firsts, results = range(0, count, size), {}
        waiting = iter(firsts)  # `next` is atomic, so each block goes to one thread

        def work() -> None:
            for first in waiting:
                results[first] = function(slice(first, min(first + size, count)))

        others = [self.executor.submit(work) for _ in range(min(self.workers, len(firsts)) - 1)]
        work()
        for other in others:
            if not other.cancel():  # on a busy machine it may not even have started
                other.result()
        return [results[first] for first in firsts]

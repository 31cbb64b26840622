"""Lazy greedy: one or two objectives take turns to pick their best sample, and each pick enters both.

Gains only fall, so an old gain is an upper bound. Samples wait in a heap by their bounds; one whose fresh
gain is still on top is the best, with ties to the earlier sample.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dataselect.jit import kernel
from dataselect.ranking.objectives import Objective, add, gain

EVALUATIONS_PER_CALL = 50_000
"""Kernels return to Python this often, for progress, checkpoints and Ctrl-C."""


class Heap(NamedTuple):
    bounds: np.ndarray  # float64, in heap order; −inf once the sample is taken
    samples: np.ndarray  # int64, in heap order


@kernel()
def _sink_top(heap: Heap, bound: float) -> int:
    """Give the top sample a new bound, and return the place where it comes to rest."""
    bounds, samples = heap
    sample, place = samples[0], 0
    while 2 * place + 1 < len(bounds):
        child = 2 * place + 1
        if child + 1 < len(bounds) and _before(
            bounds[child + 1], samples[child + 1], bounds[child], samples[child]
        ):
            child += 1
        if _before(bound, sample, bounds[child], samples[child]):
            break
        bounds[place], samples[place] = bounds[child], samples[child]
        place = child
    bounds[place], samples[place] = bound, sample
    return place


@kernel()
def _before(bound: float, sample: int, other_bound: float, other: int) -> bool:
    return bound > other_bound or (bound == other_bound and sample < other)


@kernel()
def _top_is_best(objective: Objective, heap: Heap, taken: np.ndarray) -> bool:
    """Score the top sample afresh."""
    sample = heap.samples[0]
    fresh = -np.inf if taken[sample] else gain(objective, sample)
    return _sink_top(heap, fresh) == 0


@kernel()
def _add_all(objective: Objective, samples: np.ndarray) -> None:
    for sample in samples:
        add(objective, sample)


@kernel()
def _pick(
    first: Objective,
    second: Objective | None,
    heaps: tuple[Heap, Heap],
    second_picks: np.ndarray,
    taken: np.ndarray,
    order: np.ndarray,
    gains: np.ndarray,
    done: int,
    evaluations: int,
) -> int:
    for _ in range(evaluations):
        if done == len(order):
            break
        heap = heaps[0]
        if second is not None and second_picks[done]:
            heap = heaps[1]
            found = _top_is_best(second, heap, taken)
        else:
            found = _top_is_best(first, heap, taken)
        if found:
            sample = heap.samples[0]
            order[done], gains[done], taken[sample] = sample, heap.bounds[0], True
            done += 1
            add(first, sample)
            if second is not None:
                add(second, sample)
    return done


class Turns(NamedTuple):
    """The objectives of one class, and who picks when."""

    first: Objective
    second: Objective | None = None
    second_picks: np.ndarray = np.zeros(0, bool)  # [samples]: whether the second makes each pick


def lazy_greedy(turns: Turns, order: np.ndarray, gains: np.ndarray, done: int) -> Iterator[int]:
    """Fill `order` and `gains` after the first `done` samples, yielding now and then how far they are.

    The picks depend on nothing but the picks before them, so those alone are enough to resume from.
    """
    for objective in (turns.first, turns.second):
        if objective is not None and done:
            _add_all(objective, order[:done])
    taken = np.zeros(len(order), bool)
    taken[order[:done]] = True
    heaps = tuple(Heap(np.full(len(order), np.inf), np.arange(len(order))) for _ in range(2))
    while done < len(order):
        state = (heaps, turns.second_picks, taken, order, gains, done)
        done = _pick(turns.first, turns.second, *state, EVALUATIONS_PER_CALL)
        yield done

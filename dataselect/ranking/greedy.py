"""Lazy greedy: one or two objectives take turns to pick their best sample, and each pick enters both.

Gains only fall, so an old gain is an upper bound. Samples wait in a heap by their bounds; one whose fresh
gain is still on top is the best, with ties to the earlier sample.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dataselect.jit import kernel
from dataselect.ranking import objectives, utilities
from dataselect.ranking.objectives import Objective, add, gain

EVALUATIONS_PER_CALL = 50_000
"""Kernels return to Python this often, for progress, checkpoints and Ctrl-C."""

EXACT_ROWS = 10_000
"""In larger classes, coverage's old bounds are discounted: see `_discount`."""

DISCOUNT_GROWTH = 0.005  # the bounds are discounted each time the set has grown by this share
WATCHED_SAMPLES = 64


class Turns(NamedTuple):
    """The objectives of one class, and who picks when."""

    first: Objective
    second: Objective | None = None
    second_picks: np.ndarray = np.zeros(0, bool)  # [samples]: whether the second makes each pick
    falls_evenly: bool = False  # all of the first objective's gains fall at much the same rate
    opening: int | None = None  # the first pick, if it is not left to the objectives


class State(NamedTuple):
    """All that a run needs to carry on, but for the objectives, which the picks so far restore."""

    order: np.ndarray  # int64 [samples], filled up to `done`
    gains: np.ndarray  # float64 [samples]: in the first objective, whichever made the pick
    bounds: np.ndarray  # float64 [2 × samples]: each objective's heap; −inf for a sample that is taken
    queue: np.ndarray  # int64 [2 × samples]: whose bounds those are
    done: np.ndarray  # int64 [1]
    unit: np.ndarray  # float64 [1]: the first objective's bounds are multiples of this

    @classmethod
    def zeros(cls, count: int, classes: int) -> "State":
        """Room for several runs, end to end."""
        heaps = np.zeros(2 * count), np.zeros(2 * count, np.int64)
        return cls(
            np.zeros(count, np.int64), np.zeros(count), *heaps, np.zeros(classes, np.int64), np.zeros(classes)
        )

    def part(self, index: int, start: int, stop: int) -> "State":
        """Views for one of those runs."""
        spans = [slice(start, stop)] * 2 + [slice(2 * start, 2 * stop)] * 2 + [slice(index, index + 1)] * 2
        return State(*(array[span] for array, span in zip(self, spans, strict=True)))

    def begin(self, chosen: np.ndarray) -> None:
        """Set zeroed arrays to start after the `chosen` samples."""
        self.order[: len(chosen)], self.done[0], self.unit[0] = chosen, len(chosen), 1
        self.bounds[:], self.queue[:] = np.inf, np.tile(np.arange(len(self.order)), 2)


def lazy_greedy(turns: Turns, state: State) -> Iterator[None]:
    """Fill `state.order` and `state.gains`, pausing now and then at a point that it can resume from."""
    if turns.opening is not None and not state.done[0]:
        state.order[0], state.done[0] = turns.opening, 1
        state.gains[0] = _total_gain(turns.first, state.order[:1])
        yield
    count, chosen = len(state.order), state.order[: state.done[0]]
    for objective in (turns.first, turns.second):
        if objective is not None and len(chosen):
            _add_all(objective, chosen)
    taken = np.zeros(count, bool)
    taken[chosen] = True
    discounted = turns.falls_evenly and count > EXACT_ROWS
    if discounted and state.bounds[:count].min() == np.inf:  # nothing is scored yet
        _discount(turns.first, state)
    for stop in _milestones(count) if discounted else [count]:
        while state.done[0] < stop:
            _pick(turns.first, turns.second, turns.second_picks, state, taken, stop, EVALUATIONS_PER_CALL)
            if state.done[0] == stop < count:
                _discount(turns.first, state)
            yield


def _milestones(count: int) -> Iterator[int]:
    picks = 1
    while picks < count:
        yield picks
        picks += max(1, int(DISCOUNT_GROWTH * picks))
    yield count


def _discount(objective: Objective, state: State) -> None:
    """Lower every old bound by most of the fall in a few watched samples' gains.

    Exact lazy greedy scores each sample again whenever the best gain has fallen to its bound, mostly to
    learn that its own gain has fallen as much. This foresees that, at the price of seeing late the odd
    sample whose gain has held up.
    """
    count = len(state.order)
    power = np.clip(1 - 15 / count**0.5, 0.5, 0.93)  # the more samples, the better the runner-up
    watched = np.arange(WATCHED_SAMPLES) * count // WATCHED_SAMPLES
    state.unit[0] = _total_gain(objective, watched) ** power or state.unit[0]


def _objective_kernel(function: Callable[..., Any]) -> Any:
    """numba's cache sees changes to this file only, so the objectives' source goes into the cached name."""
    source = inspect.getsource(objectives) + inspect.getsource(utilities)
    function.__qualname__ += f"_{zlib.crc32(source.encode()):08x}"
    return kernel()(function)


@_objective_kernel
def _total_gain(objective: Objective, samples: np.ndarray) -> float:
    total = 0.0
    for sample in samples:
        total += gain(objective, sample)
    return total


@_objective_kernel
def _add_all(objective: Objective, samples: np.ndarray) -> None:
    for sample in samples:
        add(objective, sample)


@_objective_kernel
def _pick(
    first: Objective,
    second: Objective | None,
    second_picks: np.ndarray,
    state: State,
    taken: np.ndarray,
    stop: int,
    evaluations: int,
) -> None:
    order, gains, bounds, queue, done, unit = state
    for _ in range(evaluations):
        if done[0] == stop:
            break
        seconds = second is not None and second_picks[done[0]]
        top = len(order) if seconds else 0
        sample = queue[top]
        if taken[sample]:
            fresh = -np.inf
        elif second is not None and seconds:
            fresh = gain(second, sample)
        else:
            fresh = gain(first, sample)
        bound = fresh if seconds else fresh / unit[0]
        if _sink_top(bounds[top : top + len(order)], queue[top : top + len(order)], bound) == 0:
            order[done[0]], taken[sample] = sample, True
            gains[done[0]] = gain(first, sample) if seconds else fresh
            done[0] += 1
            add(first, sample)
            if second is not None:
                add(second, sample)


@kernel()
def _sink_top(bounds: np.ndarray, queue: np.ndarray, bound: float) -> int:
    """Give the top sample a new bound, and return the place where it comes to rest."""
    sample, place = queue[0], 0
    while 2 * place + 1 < len(bounds):
        child = 2 * place + 1
        if child + 1 < len(bounds):
            child += _before(bounds[child + 1], queue[child + 1], bounds[child], queue[child])
        if _before(bound, sample, bounds[child], queue[child]):
            break
        bounds[place], queue[place] = bounds[child], queue[child]
        place = child
    bounds[place], queue[place] = bound, sample
    return place


@kernel()
def _before(bound: float, sample: int, other_bound: float, other: int) -> bool:
    return (bound > other_bound) | ((bound == other_bound) & (sample < other))

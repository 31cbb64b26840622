"""The whole order of a pool: each class is ranked on its own, and the classes are interleaved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from dataselect.arrays import Allocate, Checkpoint, Concepts, Graph, NoCheckpoint
from dataselect.devices import CPU
from dataselect.graph.classes import split_by_class
from dataselect.progress import Advance, Progress, Silent
from dataselect.ranking import baselines
from dataselect.ranking.coverage import CoverageMethod
from dataselect.ranking.greedy import State, Turns, lazy_greedy
from dataselect.ranking.labels import Agreement
from dataselect.ranking.regions import find_regions, from_the_centre
from dataselect.ranking.settings import RankSettings
from dataselect.threads import Relay


@dataclass(frozen=True)
class Ranking:
    order: np.ndarray  # int64 [samples]: rows, best first
    gains: np.ndarray  # float64 [samples]: gains[r] is what order[r] added when picked; NaN if it was kept


def rank_samples(
    settings: RankSettings,
    count: int,
    *,
    concepts: Concepts | None = None,
    graph: Graph | None = None,
    embeddings: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    keep: np.ndarray | None = None,
    device: torch.device = CPU,
    workers: int = 1,
    allocate: Allocate = np.zeros,
    checkpoint: Checkpoint | None = None,
    progress: Progress | None = None,
) -> Ranking:
    """Order all `count` samples, given the inputs in `settings.needs`. The rows in `keep` come first."""
    given = {"concepts": concepts, "graph": graph, "embeddings": embeddings}
    if missing := sorted(name for name in settings.needs if given[name] is None):
        raise ValueError(f"method {settings.method} needs {' and '.join(missing)}")
    groups = groups if settings.per_class else None
    keep = _without_repeats(np.asarray([] if keep is None else keep, np.int64))
    if not count:
        return Ranking(np.zeros(0, np.int64), np.zeros(0))
    if settings.method == "random":
        return rank_by_score(np.random.default_rng(settings.seed).random(count), groups, keep)
    if settings.method == "rarity":
        assert concepts is not None
        return rank_by_score(baselines.rarity(concepts), groups, keep)
    progress, claims = progress or Silent(), np.ones(count)
    turns: Callable[[np.ndarray], Turns]
    if settings.method == "coverage":
        assert concepts is not None
        agreement, has_classes = None, groups is not None and groups.min() < groups.max()
        if has_classes and settings.checks_labels:
            assert embeddings is not None and groups is not None
            agreement = Agreement.measure(
                embeddings, groups, settings.seed, device, workers, progress, allocate
            )
        turns = method = CoverageMethod(settings, concepts, graph, agreement, workers, allocate)
        if settings.regions and not has_classes:
            assert embeddings is not None
            groups = find_regions(embeddings, settings.seed, device, workers, allocate)
            claims = method.distinctness
            turns = method if settings.typical == 0 else partial(from_the_centre, method, embeddings)
    else:
        assert embeddings is not None
        largest = max(map(len, split_by_class(np.arange(count), groups)))
        turns = baselines.baseline_turns(settings, embeddings, graph, largest)
    picks = _Picks(count, groups, keep)
    with progress.task("rank", count, "samples") as advance:
        picks.fill(turns, workers, checkpoint or NoCheckpoint(), advance)
    shares = np.array([claims[rows].sum() for rows in picks.classes])
    return interleave(picks.rows(), picks.state.gains, picks.sizes, shares, keep)


def rank_by_score(scores: np.ndarray, groups: np.ndarray | None, keep: np.ndarray | None = None) -> Ranking:
    """The highest score first within each class."""
    keep = np.zeros(0, np.int64) if keep is None else keep
    descending = np.argsort(-scores, kind="stable")
    classes = split_by_class(_without_repeats(np.concatenate([keep, descending])), groups)
    rows = np.concatenate(classes)
    sizes = np.array([len(members) for members in classes])
    return interleave(rows, scores[rows], sizes, sizes, keep)


def interleave(
    rows: np.ndarray, gains: np.ndarray, sizes: np.ndarray, shares: np.ndarray, keep: np.ndarray
) -> Ranking:
    """Merge the classes' orders, given end to end, so that every prefix keeps the classes' `shares`.

    Pick j of a class with share n is due at (j + ½) / n, which is Webster's apportionment, except that first
    picks are due at once. Ties go to the larger share.
    """
    share = np.repeat(shares, sizes)
    place = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    merged = np.lexsort((-share, np.where(place == 0, 0, (place + 0.5) / share)))
    merged = merged[~np.isin(rows[merged], keep)]
    kept_gains = np.full(len(keep), np.nan)
    return Ranking(np.concatenate([keep, rows[merged]]), np.concatenate([kept_gains, gains[merged]]))


def _without_repeats(rows: np.ndarray) -> np.ndarray:
    return rows[np.sort(np.unique(rows, return_index=True)[1])]


class _Picks:
    """Every class's greedy state, end to end. Samples are numbered within their class."""

    def __init__(self, count: int, groups: np.ndarray | None, keep: np.ndarray) -> None:
        self.classes = split_by_class(np.arange(count), groups)
        self.sizes = np.array([len(rows) for rows in self.classes])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.state = State.zeros(count, len(self.classes))
        kept = np.zeros(count, bool)
        kept[keep] = True
        for index, rows in enumerate(self.classes):
            self._state(index).begin(np.flatnonzero(kept[rows]))

    def _state(self, index: int) -> State:
        return self.state.part(index, self.starts[index], self.starts[index] + self.sizes[index])

    def rows(self) -> np.ndarray:
        return np.concatenate(self.classes)[self.state.order + np.repeat(self.starts, self.sizes)]

    def _steps(self, index: int, turns: Callable[[np.ndarray], Turns]) -> Iterator[int]:
        """The number of picks in each short step."""
        state = self._state(index)
        before = int(state.done[0])
        for _ in lazy_greedy(turns(self.classes[index]), state):
            yield int(state.done[0]) - before
            before = int(state.done[0])

    def fill(
        self, turns: Callable[[np.ndarray], Turns], workers: int, checkpoint: Checkpoint, advance: Advance
    ) -> None:
        for name, array in (checkpoint.load() or {}).items():
            getattr(self.state, name)[:] = array
        advance(int(self.state.done.sum()))
        waiting = np.flatnonzero(self.state.done < self.sizes).tolist()
        relay = Relay((self._steps(index, turns) for index in waiting), min(workers, len(waiting)))

        def at_rest() -> dict[str, np.ndarray]:
            relay.rest()
            return self.state._asdict()

        for picks in relay:
            advance(picks)
            checkpoint.offer(at_rest)

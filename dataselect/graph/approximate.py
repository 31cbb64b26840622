"""Approximate neighbours: an inverted file proposes candidates, and exact cosines rank them."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from dataselect.arrays import Allocate, Graph
from dataselect.graph.classes import blocks
from dataselect.graph.exact import reranked, search_few
from dataselect.graph.inverted import InvertedFile
from dataselect.graph.leaders import Leaders
from dataselect.graph.links import LINKS, PROBES, SPARE, Links
from dataselect.graph.spaces import Space
from dataselect.streams import turn_on
from dataselect.threads import ordered_map

TARGET_RECALL = 0.95
RECALL_SAMPLE = 512
MAX_CANDIDATES = 2048
CANDIDATE_ROWS = 100  # scanning this many costs as much as re-ranking one
LINKED_ROWS = 400  # and as much as following its links too
LINKED_FROM = 40_000  # rows scanned for each query, in float32; bf16 scans four times as many in that time
BLOCK_ENTRIES = 1 << 22  # of queries × candidates or probes, in one thread's block on a CPU

Effort = tuple[int, int]  # the lists probed, and the candidates re-ranked


def recall(found: Graph, truth: Graph) -> np.ndarray:
    """Per query, the share of neighbours found that are as near as the true k-th. Ties count as found."""
    hits = (found.neighbors >= 0) & (found.similarities >= truth.similarities[:, -1:] - 1e-6)
    return hits.mean(1)


@dataclass(frozen=True)
class _Trial:
    effort: Effort
    recalls: np.ndarray
    cost: float  # for each query, as so many rows scanned

    @property
    def is_safe(self) -> bool:
        return self.recalls.mean() - 3 * self.recalls.std() / math.sqrt(len(self.recalls)) >= TARGET_RECALL

    def worth_of(self, other: "_Trial") -> float:
        """The recall that another gains for its cost. A step may be too small for the sample to show any."""
        return ((other.recalls - self.recalls).mean() + 0.5 / len(self.recalls)) / max(
            other.cost - self.cost, 1
        )


class IndexedSearch:
    """Finds neighbours among `members`, with the least effort that reaches the target recall on a sample."""

    def __init__(
        self,
        space: Space,
        members: np.ndarray,
        k: int,
        seed: int,
        device: torch.device,
        workers: int,
        allocate: Allocate,
    ) -> None:
        random = np.random.default_rng(seed)
        self.space, self.k, self.workers = space, k, workers
        self.index = InvertedFile(space, members, random, device, workers, allocate)
        self.members = self.index.members  # neighbours in this order probe the same lists
        self._sorted, self._ids = members, np.argsort(self.members)
        # Recall is reported on a second sample: the one that the effort was tuned on would flatter it.
        samples = [np.sort(random.choice(members, min(RECALL_SAMPLE, len(members)), False)) for _ in range(2)]
        exact = search_few(space, members, np.concatenate(samples), k, device, workers)
        truths = list(map(Graph, np.split(exact.neighbors, 2), np.split(exact.similarities, 2)))
        self.links: Links | None = None
        tune, probes = partial(self._tune, samples[0], truths[0]), min(8, self.index.lists)
        most_rows = LINKED_FROM * (4 if self.index.dtype == torch.bfloat16 else 1)
        effort = tune((probes, k + SPARE), most_rows if device.type == "cpu" else math.inf)
        if effort is None:
            self.links = Links(self.index, workers, allocate)
            effort = tune((0, max(k + SPARE, 2 * LINKS)), math.inf)  # the links stand for the first probes
        assert effort is not None
        self.probes, self.candidates = effort
        self.recall = float(recall(self(samples[1]), truths[1]).mean())

    @property
    def tile(self) -> int:
        """Enough queries to give each list a full product, in bounded memory."""
        side = self.index.tile
        if not self.probes:
            return 8 * side
        most = BLOCK_ENTRIES * side // 512 // max(self.probes, self.candidates)
        return min(max(side * self.index.lists // (4 * self.probes), 8 * side), most, 128 * side)

    def __call__(self, queries: np.ndarray) -> Graph:
        return self._rerank(queries, self._propose(queries, self.probes, self.candidates))

    def _propose(self, queries: np.ndarray, probes: int, candidates: int) -> np.ndarray:
        ids = self._ids[np.searchsorted(self._sorted, queries)]
        with turn_on(self.index.device):
            if probes:
                leaders = self.index.search(self.index.vectors[torch.from_numpy(ids)], probes, candidates)
            else:
                leaders = Leaders(len(ids), candidates, self.index.device)
            if self.links:
                self.links.follow(ids, leaders, self.k)
            return self.index.rows(leaders)

    def _rerank(self, queries: np.ndarray, proposed: np.ndarray) -> Graph:
        step = self.index.tile // 2
        pairs = zip(blocks(queries, step), blocks(proposed, step), strict=True)
        return Graph.join([reranked(self.space, rows, found, self.k) for rows, found in pairs])

    def _tune(self, queries: np.ndarray, truth: Graph, least: Effort, most_rows: float) -> Effort | None:
        """Raise the lists probed or the candidates re-ranked, whichever pays better, until recall is safe.

        None if that would cost more than scanning `most_rows` for each query.
        """

        def attempt(effort: Effort) -> _Trial:
            proposed = self._propose(queries, *effort)
            scanned = effort[0] * len(self.members) / self.index.lists
            each = LINKED_ROWS if self.links else CANDIDATE_ROWS
            cost = scanned + each * np.count_nonzero(proposed >= 0) / len(queries)
            return _Trial(effort, recall(self._rerank(queries, proposed), truth), cost)

        best, growth = attempt(least), 1.15 if self.links else 1.5  # a walk lengthens steeply with its margin
        while not best.is_safe:
            probes, candidates = best.effort
            wider = min(3 * probes // 2 or 2 * PROBES, self.index.lists)
            deeper = min(int(growth * candidates), MAX_CANDIDATES)
            if not (efforts := sorted({(wider, candidates), (probes, deeper)} - {best.effort})):
                break
            best = max(list(ordered_map(attempt, efforts, self.workers)), key=best.worth_of)
            if best.cost > most_rows:
                return None
        return best.effort

"""Approximate neighbours: an inverted file proposes candidates, and exact cosines rank them."""

import math

import numpy as np
import torch

from dataselect.arrays import Allocate, Graph
from dataselect.graph.classes import blocks
from dataselect.graph.exact import ExactSearch, most_similar
from dataselect.graph.inverted import InvertedFile
from dataselect.graph.spaces import Space
from dataselect.threads import ordered_map

TARGET_RECALL = 0.95
RECALL_SAMPLE = 512
MAX_CANDIDATES = 2048
BLOCK_ENTRIES = 1 << 22  # of queries × candidates or probes, in one thread's block on a CPU


def recall(found: Graph, truth: Graph) -> np.ndarray:
    """Per query, the share of neighbours found that are as near as the true k-th. Ties count as found."""
    hits = (found.neighbors >= 0) & (found.similarities >= truth.similarities[:, -1:] - 1e-6)
    return hits.mean(1)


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
        truths = list(ordered_map(ExactSearch(space, members, k, device), samples, workers))
        self.probes, self.candidates = self._tune(samples[0], truths[0])
        self.recall = float(recall(self(samples[1]), truths[1]).mean())

    @property
    def tile(self) -> int:
        """Enough queries to give each list a full product, in bounded memory."""
        side = self.index.tile
        most = BLOCK_ENTRIES * side // 512 // max(self.probes, self.candidates)
        return min(max(side * self.index.lists // (4 * self.probes), 8 * side), most, 128 * side)

    def __call__(self, queries: np.ndarray) -> Graph:
        return self._search(queries, self.probes, self.candidates)

    def _search(self, queries: np.ndarray, probes: int, candidates: int) -> Graph:
        proposed = self.index.candidates(
            self._ids[np.searchsorted(self._sorted, queries)], probes, candidates
        )
        step = self.index.tile // 2
        parts = [
            most_similar(
                rows, found, self.space.cosines(rows, np.where(found < 0, rows[:, None], found)), self.k
            )
            for rows, found in zip(blocks(queries, step), blocks(proposed, step), strict=True)
        ]
        return Graph.join(parts)

    def _tune(self, queries: np.ndarray, truth: Graph) -> tuple[int, int]:
        """Raise the lists probed or the candidates re-ranked, whichever helps more, until recall is safe."""

        def recalls_at(effort: tuple[int, int]) -> np.ndarray:
            return recall(self._search(queries, *effort), truth)

        probes, candidates = min(8, self.index.lists), self.k + 6
        recalls = recalls_at((probes, candidates))
        while recalls.mean() - 3 * recalls.std() / math.sqrt(len(recalls)) < TARGET_RECALL:
            wider, deeper = min(3 * probes // 2, self.index.lists), min(3 * candidates // 2, MAX_CANDIDATES)
            efforts = sorted({(wider, candidates), (probes, deeper)} - {(probes, candidates)})
            if not efforts:
                break
            trials = zip(efforts, ordered_map(recalls_at, efforts, self.workers), strict=True)
            (probes, candidates), recalls = max(trials, key=lambda trial: trial[1].mean())
        return probes, candidates

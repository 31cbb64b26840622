"""Approximate neighbours: a faiss inverted file proposes candidates, and exact cosines rank them."""

import math
from typing import Any

import numpy as np
import torch

from dataselect.arrays import Graph
from dataselect.graph.classes import blocks
from dataselect.graph.exact import ExactSearch, most_similar
from dataselect.graph.spaces import Space
from dataselect.threads import ordered_map

TARGET_RECALL = 0.95
RECALL_SAMPLE = 512
MAX_CANDIDATES = 2048
TRAINING_ROWS_PER_LIST = 40


def serial_faiss() -> Any:
    """faiss, held to one thread in the calling thread, so that results do not depend on the core count."""
    import faiss

    faiss.omp_set_num_threads(1)
    return faiss


def recall(found: Graph, truth: Graph) -> np.ndarray:
    """Per query, the share of neighbours found that are as near as the true k-th. Ties count as found."""
    hits = (found.neighbors >= 0) & (found.similarities >= truth.similarities[:, -1:] - 1e-6)
    return hits.mean(1)


class IndexedSearch:
    """Finds neighbours among `members`, with the least effort that reaches the target recall on a sample."""

    def __init__(self, space: Space, members: np.ndarray, k: int, seed: int, workers: int) -> None:
        self.space, self.members, self.k, self.workers = space, members, k, workers
        self.tile = space.tile
        self.probes, self.candidates = 4, k + 6
        random = np.random.default_rng(seed)
        self.index = self._trained_index(random)
        self._fill()
        self._tune(*self._sample(random))
        # A fresh sample: the one that the effort was tuned on would flatter it.
        queries, truth = self._sample(random)
        self.recall = float(self._recall(queries, truth, self.probes, self.candidates).mean())

    def __call__(self, queries: np.ndarray) -> Graph:
        return self._search(queries, self.probes, self.candidates)

    def _draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        return np.sort(random.choice(self.members, min(count, len(self.members)), replace=False))

    def _trained_index(self, random: np.random.Generator) -> Any:
        faiss = serial_faiss()
        lists = max(1, min(2 * math.isqrt(len(self.members)), len(self.members) // TRAINING_ROWS_PER_LIST))
        vectors = self.space.sketch(self._draw(random, lists * TRAINING_ROWS_PER_LIST))
        index = faiss.index_factory(vectors.shape[1], f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.seed = int(random.integers(2**31))
        index.train(vectors)
        return index

    def _fill(self) -> None:
        from faiss.contrib.ivf_tools import add_preassigned

        def assign(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            serial_faiss()
            vectors = self.space.sketch(rows)
            return vectors, self.index.quantizer.assign(vectors, 1).ravel(), rows

        for vectors, lists, rows in ordered_map(assign, blocks(self.members, self.tile), self.workers):
            add_preassigned(self.index, vectors, lists, rows)

    def _search(self, queries: np.ndarray, probes: int, candidates: int) -> Graph:
        effort = serial_faiss().SearchParametersIVF(nprobe=probes)
        _, found = self.index.search(self.space.sketch(queries), candidates, params=effort)
        cosines = self.space.cosines(queries, np.where(found < 0, queries[:, None], found))
        return most_similar(queries, found, cosines, self.k)

    def _sample(self, random: np.random.Generator) -> tuple[np.ndarray, Graph]:
        queries = self._draw(random, RECALL_SAMPLE)
        return queries, ExactSearch(self.space, self.members, self.k, torch.device("cpu"))(queries)

    def _recall(self, queries: np.ndarray, truth: Graph, probes: int, candidates: int) -> np.ndarray:
        return recall(self._search(queries, probes, candidates), truth)

    def _tune(self, queries: np.ndarray, truth: Graph) -> None:
        """Double the lists probed or the candidates re-ranked, whichever helps more, until recall is safe."""
        recalls = self._recall(queries, truth, self.probes, self.candidates)
        while recalls.mean() - 3 * recalls.std() / math.sqrt(len(recalls)) < TARGET_RECALL:
            efforts = [(2 * self.probes, self.candidates)] if self.probes < self.index.nlist else []
            efforts += [(self.probes, 2 * self.candidates)] if self.candidates < MAX_CANDIDATES else []
            if not efforts:
                return
            trials = {effort: self._recall(queries, truth, *effort) for effort in efforts}
            (self.probes, self.candidates), recalls = max(trials.items(), key=lambda trial: trial[1].mean())

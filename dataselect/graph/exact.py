"""Exact neighbours: all pairs, in tiles, on any torch device."""

import numpy as np
import torch

from dataselect.arrays import Graph
from dataselect.graph.classes import blocks
from dataselect.graph.leaders import Leaders
from dataselect.graph.spaces import Space
from dataselect.streams import turn_on
from dataselect.threads import ordered_map

GPU_TILE = 16_384
SHARE_TILES = 32


def most_similar(queries: np.ndarray, candidates: np.ndarray, cosines: np.ndarray, k: int) -> Graph:
    """The best k of each query's candidates, ties to the earlier sample, without itself or the −1s."""
    cosines = np.where((candidates < 0) | (candidates == queries[:, None]), -np.inf, cosines)
    best = np.lexsort((candidates, -cosines))[:, :k]
    candidates, cosines = (np.take_along_axis(array, best, 1) for array in (candidates, cosines))
    found = np.isfinite(cosines)
    return Graph(np.where(found, candidates, -1), np.where(found, cosines.clip(-1, 1), 0))


def reranked(space: Space, queries: np.ndarray, candidates: np.ndarray, k: int) -> Graph:
    return most_similar(queries, candidates, space.cosines(queries, candidates), k)


class ExactSearch:
    """Finds neighbours among `members`."""

    def __init__(self, space: Space, members: np.ndarray, k: int, device: torch.device) -> None:
        self.space, self.members, self.k, self.device = space, members, k, device
        self.tile = space.tile if device.type == "cpu" else GPU_TILE

    def __call__(self, queries: np.ndarray) -> Graph:
        with turn_on(self.device):
            vectors, everyone = self._unit(queries), torch.arange(len(queries), device=self.device)
            # One more than k, since a query may find itself.
            leaders = Leaders(len(queries), min(self.k + 1, len(self.members)), self.device)
            for start in range(0, len(self.members), self.tile):
                others = self._unit(self.members[start : start + self.tile])
                leaders.offer(everyone, vectors @ others.T, others.new_zeros(len(others)), start)
            places, cosines = leaders.ids.cpu().numpy(), leaders.scores.cpu().numpy()
        return most_similar(queries, self.members[places], cosines, self.k)

    def _unit(self, rows: np.ndarray) -> torch.Tensor:
        return self.space.unit(rows).to(self.device)


def search_few(
    space: Space, members: np.ndarray, queries: np.ndarray, k: int, device: torch.device, workers: int
) -> Graph:
    """For too few queries to share between the workers, who share the members instead."""
    searches = (ExactSearch(space, some, k, device) for some in blocks(members, SHARE_TILES * space.tile))
    parts = list(ordered_map(lambda search: search(queries), searches, workers))
    found, cosines = (
        np.hstack([part.neighbors for part in parts]),
        np.hstack([part.similarities for part in parts]),
    )
    return most_similar(queries, found, cosines, k)

"""Exact neighbours: all pairs, in tiles, on any torch device."""

import numpy as np
import torch

from dataselect.arrays import Graph
from dataselect.graph.classes import blocks
from dataselect.graph.spaces import Space


def most_similar(queries: np.ndarray, candidates: np.ndarray, cosines: np.ndarray, k: int) -> Graph:
    """The best k of each query's candidates, ties to the earlier sample, without itself or the −1s."""
    cosines = np.where((candidates < 0) | (candidates == queries[:, None]), -np.inf, cosines)
    best = np.lexsort((candidates, -cosines))[:, :k]
    candidates, cosines = (np.take_along_axis(array, best, 1) for array in (candidates, cosines))
    found = np.isfinite(cosines)
    return Graph(np.where(found, candidates, -1), np.where(found, cosines.clip(-1, 1), 0))


class ExactSearch:
    """Finds neighbours among `members`."""

    def __init__(self, space: Space, members: np.ndarray, k: int, device: torch.device) -> None:
        self.space, self.members, self.k, self.device = space, members, k, device
        self.tile = space.tile if device.type == "cpu" else 8 * space.tile

    def _unit(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.space.unit(rows)).to(self.device)

    def __call__(self, queries: np.ndarray) -> Graph:
        vectors = self._unit(queries)
        cosines = vectors.new_empty((len(queries), 0))
        candidates = cosines.long()
        for rows in blocks(self.members, self.tile):
            # One more than k, since a query may find itself.
            top, columns = (vectors @ self._unit(rows).T).topk(min(self.k + 1, len(rows)), sorted=False)
            cosines = torch.cat([cosines, top], 1)
            candidates = torch.cat([candidates, torch.from_numpy(rows).to(self.device)[columns]], 1)
            cosines, best = cosines.topk(min(self.k + 1, cosines.shape[1]), sorted=False)
            candidates = candidates.gather(1, best)
        return most_similar(queries, candidates.cpu().numpy(), cosines.cpu().numpy(), self.k)

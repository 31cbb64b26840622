"""An inverted file that is searched list by list.

When a pool is its own queries, thousands of them probe each list. Taken together they are one matrix
product, which runs many times faster than a scan per query, on a CPU as on a GPU.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dataselect.arrays import Allocate
from dataselect.graph.classes import blocks
from dataselect.graph.clusters import PADDING, Clusters, distance_bias, padded
from dataselect.graph.leaders import Leaders
from dataselect.graph.spaces import Space


class InvertedFile(Clusters):
    def __init__(
        self,
        space: Space,
        members: np.ndarray,
        random: np.random.Generator,
        device: torch.device,
        workers: int,
        allocate: Allocate,
    ) -> None:
        super().__init__(space, members, random, device, workers, allocate)
        order = np.argsort(self.homes, kind="stable")
        self.members = members[order]  # list by list; a member's place here is its id
        self.starts = np.searchsorted(self.homes[order], np.arange(self.lists + 1)).tolist()
        self._store(self.sketches, order, allocate)
        del self.sketches

    def _store(self, sketches: Tensor, order: np.ndarray, allocate: Allocate) -> None:
        """Each list's vectors side by side."""
        self.vectors = self._matrix(allocate, len(order) + PADDING, sketches.shape[1])
        self.bias = torch.empty(len(order), device=self.device)
        for ids in blocks(np.arange(len(order)), 8 * self.tile):
            span = slice(ids[0], ids[-1] + 1)
            self.vectors[span] = sketches[torch.from_numpy(order[span])]
            self.bias[span] = distance_bias(self.vectors[span].to(self.device))

    def search(self, vectors: Tensor, probes: int, count: int) -> Leaders:
        """For sketches less `centre`, the ids of the `count` nearest in their `probes` nearest lists."""
        vectors = vectors.to(self.device, self.dtype)
        leaders = Leaders(len(vectors), count, self.device)
        for probed, queries in self._by_list(self.nearest_lists(vectors, probes)):
            for start in range(self.starts[probed], self.starts[probed + 1], self.tile):
                size = min(self.starts[probed + 1] - start, self.tile)
                members = self.vectors[start : start + size + -size % PADDING].to(self.device, self.dtype).T
                for rows in queries.split(self.tile):
                    dots = vectors.index_select(0, padded(rows)) @ members
                    leaders.offer(rows, dots, self.bias[start : start + size], start)
        return leaders

    def rows(self, leaders: Leaders) -> np.ndarray:
        """The leaders as rows of the pool, or −1."""
        found = leaders.ids.cpu().numpy()
        return np.where(found < 0, -1, self.members[found])

    def _by_list(self, probed: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each list that is probed, with its queries. The most probed go first and set a high bar early."""
        queries = probed.flatten().argsort(stable=True) // probed.shape[1]
        sizes = probed.flatten().bincount(minlength=self.lists).tolist()
        groups = [(each, group) for each, group in enumerate(queries.split(sizes)) if len(group)]
        return iter(sorted(groups, key=lambda pair: -sizes[pair[0]]))

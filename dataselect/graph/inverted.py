"""An inverted file that is searched list by list.

When a pool is its own queries, thousands of them probe each list. Taken together they are one matrix
product, which runs many times faster than a scan per query, on a CPU as on a GPU.

Sketches are centred, so that bf16 spends its digits on their differences, and compared by distance:
the nearest x to q has the largest q·x − |x|²/2.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dataselect.arrays import Allocate
from dataselect.devices import fast_dtype
from dataselect.graph.classes import blocks
from dataselect.graph.leaders import Leaders
from dataselect.graph.spaces import Space
from dataselect.threads import ordered_map

TRAINING_ROWS_PER_LIST = 32
TRAINING_ROUNDS = 6
PADDING = 32  # a CPU compiles a bf16 kernel for each new shape, so sizes are rounded up to few


class InvertedFile:
    def __init__(
        self,
        space: Space,
        members: np.ndarray,
        random: np.random.Generator,
        device: torch.device,
        workers: int,
        allocate: Allocate,
    ) -> None:
        self.device, self.dtype, self.workers = device, fast_dtype(device), workers
        self.tile = 512 if device.type == "cpu" else 16_384
        self.lists = max(1, min(2 * math.isqrt(len(members)), len(members) // TRAINING_ROWS_PER_LIST))
        sample = np.sort(
            random.choice(len(members), min(len(members), self.lists * TRAINING_ROWS_PER_LIST), False)
        )
        sketches = self._sketch(
            space, members, space.sketch(members[sample[:: 1 + len(sample) // 1024]]), allocate
        )
        self._train(sketches[torch.from_numpy(sample)].to(device, self.dtype), random)
        homes = self._assign(sketches).cpu().numpy()
        order = np.argsort(homes, kind="stable")
        self.members = members[order]  # list by list; a member's place here is its id
        self.starts = np.searchsorted(homes[order], np.arange(self.lists + 1)).tolist()
        self._store(sketches, order, allocate)

    def _sketch(self, space: Space, members: np.ndarray, examples: np.ndarray, allocate: Allocate) -> Tensor:
        self.centre, sketches = examples.mean(0), _bf16(allocate, len(members), examples.shape[1])

        def write(start: int) -> None:
            rows = members[start : start + space.tile]
            sketches[start : start + len(rows)] = torch.from_numpy(space.sketch(rows) - self.centre)

        list(ordered_map(write, range(0, len(members), space.tile), self.workers))
        return sketches

    def _train(self, sample: Tensor, random: np.random.Generator) -> None:
        """Lloyd's k-means. The sums are taken on the CPU, where their order is fixed."""
        points = sample.cpu()
        centroids = points[random.choice(len(points), self.lists, replace=False)].float()
        for _ in range(TRAINING_ROUNDS):
            self._set_centroids(centroids)
            homes, sums = self._assign(sample).cpu(), torch.zeros_like(centroids)
            for some, their_homes in zip(points.split(4096), homes.split(4096), strict=True):
                sums.index_add_(0, their_homes, some.float())
            sizes = homes.bincount(minlength=self.lists)[:, None]
            centroids = torch.where(sizes > 0, sums / sizes, centroids)
        self._set_centroids(centroids)

    def _set_centroids(self, centroids: Tensor) -> None:
        self.centroids = centroids.to(self.device, self.dtype)
        self.centroid_bias = _bias(self.centroids)

    def _assign(self, vectors: Tensor) -> Tensor:
        def nearest(some: Tensor) -> Tensor:
            return self._nearest_lists(some.to(self.device, self.dtype), 1)[:, 0]

        return torch.cat(list(ordered_map(nearest, vectors.split(8 * self.tile), self.workers))).long()

    def _nearest_lists(self, vectors: Tensor, count: int) -> Tensor:
        leaders = Leaders(len(vectors), count, self.device)
        for rows in torch.arange(len(vectors), device=self.device).split(self.tile):
            dots = vectors[_padded(rows)] @ self.centroids.T
            leaders.offer(rows, dots, self.centroid_bias, 0)
        return leaders.ids

    def _store(self, sketches: Tensor, order: np.ndarray, allocate: Allocate) -> None:
        """Each list's vectors side by side. A GPU holds them all; a CPU maps them."""
        shape = len(order) + PADDING, sketches.shape[1]
        on_cpu = self.device.type == "cpu"
        self.vectors = _bf16(allocate, *shape) if on_cpu else sketches.new_zeros(shape, device=self.device)
        self.bias = torch.empty(len(order), device=self.device)
        for ids in blocks(np.arange(len(order)), 8 * self.tile):
            span = slice(ids[0], ids[-1] + 1)
            self.vectors[span] = sketches[torch.from_numpy(order[span])]
            self.bias[span] = _bias(self.vectors[span])

    def candidates(self, ids: np.ndarray, probes: int, count: int) -> np.ndarray:
        """For the members with these ids, the `count` nearest in their `probes` nearest lists, or −1."""
        return self.nearest(self.vectors[torch.from_numpy(ids).to(self.device)], probes, count)

    def nearest(self, vectors: Tensor, probes: int, count: int) -> np.ndarray:
        """The same for any sketches, once `centre` is taken from them."""
        vectors = vectors.to(self.device, self.dtype)
        leaders = Leaders(len(vectors), count, self.device)
        for probed, queries in self._by_list(self._nearest_lists(vectors, probes)):
            for start in range(self.starts[probed], self.starts[probed + 1], self.tile):
                size = min(self.starts[probed + 1] - start, self.tile)
                members = self.vectors[start : start + size + -size % PADDING].to(self.dtype).T
                for rows in queries.split(self.tile):
                    dots = vectors.index_select(0, _padded(rows)) @ members
                    leaders.offer(rows, dots, self.bias[start : start + size], start)
        found = leaders.ids.cpu().numpy()
        return np.where(found < 0, -1, self.members[found])

    def _by_list(self, probed: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each list that is probed, with its queries. The most probed go first and set a high bar early."""
        queries = probed.flatten().argsort(stable=True) // probed.shape[1]
        sizes = probed.flatten().bincount(minlength=self.lists).tolist()
        groups = [(each, group) for each, group in enumerate(queries.split(sizes)) if len(group)]
        return iter(sorted(groups, key=lambda pair: -sizes[pair[0]]))


def _bf16(allocate: Allocate, rows: int, width: int) -> Tensor:
    return torch.from_numpy(allocate((rows, width), np.int16)).view(torch.bfloat16)


def _bias(vectors: Tensor) -> Tensor:
    return vectors.float().square().sum(1) / -2


def _padded(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -len(rows) % PADDING))

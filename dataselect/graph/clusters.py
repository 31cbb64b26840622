"""k-means over a pool, with about 2√n lists of samples.

Sketches are centred, so that bf16 spends its digits on their differences, and compared by distance:
the nearest x to q has the largest q·x − |x|²/2.
"""

import math

import numpy as np
import torch
from torch import Tensor

from dataselect.arrays import Allocate
from dataselect.devices import fast_dtype, has_room
from dataselect.graph.leaders import Leaders
from dataselect.graph.spaces import Space
from dataselect.streams import turn_on
from dataselect.threads import ordered_map

TRAINING_ROWS_PER_LIST = 32
TRAINING_ROUNDS = 6
PADDING = 32  # a CPU compiles a bf16 kernel for each new shape, so sizes are rounded up to few


class Clusters:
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
        self.tile = 512 if device.type == "cpu" else 8192
        self.lists = max(1, min(2 * math.isqrt(len(members)), len(members) // TRAINING_ROWS_PER_LIST))
        sample = np.sort(
            random.choice(len(members), min(len(members), self.lists * TRAINING_ROWS_PER_LIST), False)
        )
        self.sketches = self._sketch(
            space, members, space.sketch(members[sample[:: 1 + len(sample) // 1024]]), allocate
        )
        self._train(self.sketches[torch.from_numpy(sample)].to(device, self.dtype), random)
        self.homes = self._assign(self.sketches).numpy()  # each member's list

    def _matrix(self, allocate: Allocate, *shape: int) -> Tensor:
        """bf16 zeros, on the device if it has room for them."""
        if has_room(self.device, 2 * math.prod(shape)):
            return torch.zeros(shape, dtype=torch.bfloat16, device=self.device)
        return torch.from_numpy(allocate(shape, np.int16)).view(torch.bfloat16)

    def _sketch(self, space: Space, members: np.ndarray, examples: Tensor, allocate: Allocate) -> Tensor:
        self.centre, sketches = examples.mean(0), self._matrix(allocate, len(members), examples.shape[1])

        def write(start: int) -> None:
            rows = members[start : start + space.tile]
            sketches[start : start + len(rows)] = (space.sketch(rows) - self.centre).bfloat16()

        list(ordered_map(write, range(0, len(members), space.tile), self.workers))
        return sketches

    def _train(self, sample: Tensor, random: np.random.Generator) -> None:
        """Lloyd's k-means. The sums are taken on the CPU, where their order is fixed."""
        points = sample.cpu()
        centroids = points[random.choice(len(points), self.lists, replace=False)].float()
        for _ in range(TRAINING_ROUNDS):
            self._set_centroids(centroids)
            homes, sums = self._assign(sample), torch.zeros_like(centroids)
            for some, their_homes in zip(points.split(4096), homes.split(4096), strict=True):
                sums.index_add_(0, their_homes, some.float())
            sizes = homes.bincount(minlength=self.lists)[:, None]
            centroids = torch.where(sizes > 0, sums / sizes, centroids)
        self._set_centroids(centroids)

    def _set_centroids(self, centroids: Tensor) -> None:
        self.centroids = centroids.to(self.device, self.dtype)
        self.centroid_bias = distance_bias(self.centroids)

    def _assign(self, vectors: Tensor) -> Tensor:
        """In place: each small result that was kept would pin the megabytes freed around it in the heap."""
        homes, step = torch.empty(len(vectors), dtype=torch.int64), 8 * self.tile

        def write(start: int) -> None:
            with turn_on(self.device):
                some = vectors[start : start + step].to(self.device, self.dtype)
                homes[start : start + step] = self.nearest_lists(some, 1)[:, 0].cpu()

        list(ordered_map(write, range(0, len(vectors), step), self.workers))
        return homes

    def nearest_lists(self, vectors: Tensor, count: int) -> Tensor:
        leaders = Leaders(len(vectors), count, self.device)
        for rows in torch.arange(len(vectors), device=self.device).split(self.tile):
            dots = vectors[padded(rows)] @ self.centroids.T
            leaders.offer(rows, dots, self.centroid_bias, 0)
        return leaders.ids


def distance_bias(vectors: Tensor) -> Tensor:
    return vectors.float().square().sum(1) / -2


def padded(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -len(rows) % PADDING)) if rows.is_cpu else rows

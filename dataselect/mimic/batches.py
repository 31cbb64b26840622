"""The order in which stage 1 meets the samples. The seed alone fixes it, so a run can resume anywhere."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dataselect.mimic import ranks
from dataselect.mimic.features import take

WINDOW_ROWS = 1 << 15  # shuffled together, and all that is held in memory
VECTOR_RUN = 64

Inputs = tuple[Tensor, Tensor]
Load = Callable[[list[np.ndarray]], Iterator[Inputs]]
"""Given the rows of each batch in a window, yields each batch's inputs and targets."""


class Batch(NamedTuple):
    epoch: int
    rows: np.ndarray  # of all ranks, in rank order
    inputs: Tensor  # of this rank
    targets: Tensor


def default_batch_size(count: int, smallest: int) -> int:
    """A power of two that gives 64 to 128 steps an epoch, between `smallest` and 4,096."""
    return min(max(1 << (count // 128).bit_length(), smallest), 4096)


@dataclass(frozen=True)
class Batches:
    """Runs of rows that are stored together are dealt into windows, and each window is shuffled."""

    runs: np.ndarray  # ascending offsets [runs + 1], from 0 to the number of rows
    load: Load
    size: int
    epochs: int
    seed: int
    window: int = WINDOW_ROWS

    @property
    def count(self) -> int:
        return int(self.runs[-1])

    @property
    def steps_per_epoch(self) -> int:
        """Rounded down, so that no batch is smaller than `size` unless the pool is."""
        return max(self.count // self.size, 1)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def _windows(self, epoch: int) -> Iterator[list[np.ndarray]]:
        random = np.random.default_rng([self.seed, epoch])
        dealt = random.permutation(len(self.runs) - 1)
        order = np.concatenate([np.arange(self.runs[run], self.runs[run + 1]) for run in dealt])
        edges = np.arange(self.steps_per_epoch + 1) * self.count // self.steps_per_epoch
        windows = min(-(-self.count // self.window), self.steps_per_epoch)
        for steps in np.array_split(np.arange(self.steps_per_epoch), windows):
            start, stop = edges[steps[0]], edges[steps[-1] + 1]
            yield np.split(random.permutation(order[start:stop]), edges[steps[1:]] - start)

    def after(self, done: int) -> Iterator[Batch]:
        """The batches that follow the first `done`."""
        first, skipped = divmod(done, self.steps_per_epoch)
        for epoch in range(first, self.epochs):
            for window in self._windows(epoch):
                left, skipped = window[skipped:], max(skipped - len(window), 0)
                own = [_own_part(rows) for rows in left]
                for rows, loaded in zip(left, self.load(own) if own else (), strict=True):
                    yield Batch(epoch, rows, *loaded)


def _own_part(rows: np.ndarray) -> np.ndarray:
    rank, world = ranks.rank(), ranks.world_size()
    return rows[rank * len(rows) // world : (rank + 1) * len(rows) // world]


def even_runs(count: int, length: int = VECTOR_RUN) -> np.ndarray:
    return np.append(np.arange(0, count, length), count)


def load_stored(vectors: np.ndarray, targets: np.ndarray, device: torch.device) -> Load:
    """Batches out of arrays that may be mapped. Targets are class numbers or caption embeddings."""

    def load(window: list[np.ndarray]) -> Iterator[Inputs]:
        for rows in window:
            wanted = (
                take(targets, rows, device) if targets.ndim == 2 else torch.from_numpy(targets[rows]).long()
            )
            yield take(vectors, rows, device), wanted.to(device)

    return load

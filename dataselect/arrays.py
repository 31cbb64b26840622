"""The arrays that pass between stages, in memory or memory-mapped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
"""Makes a zeroed array that grows with the pool: `np.zeros`, or a mapped scratch file."""


@dataclass(frozen=True)
class Concepts:
    """One sparse row of concept activations per sample, as CSR with ascending latents in each row."""

    offsets: np.ndarray  # int64 [samples + 1]
    latents: np.ndarray  # uint16 [non-zeros]
    values: np.ndarray  # float32 [non-zeros], positive
    width: int  # the SAE's number of latents

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def from_dense(cls, dense: np.ndarray) -> "Concepts":
        rows, latents = np.nonzero(dense)
        offsets = np.searchsorted(rows, np.arange(len(dense) + 1)).astype(np.int64)
        return cls(
            offsets, latents.astype(np.uint16), dense[rows, latents].astype(np.float32), dense.shape[1]
        )

    def dense(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """The given rows as float32 [rows, width]."""
        block = np.zeros((len(rows), self.width), np.float32)
        for target, row in zip(block, rows, strict=True):
            span = slice(self.offsets[row], self.offsets[row + 1])
            target[self.latents[span]] = self.values[span]
        return block


@dataclass(frozen=True)
class Graph:
    """Each sample's nearest other samples, most similar first."""

    neighbors: np.ndarray  # int32 [samples, k], −1 where there are fewer than k
    similarities: np.ndarray  # float32 [samples, k] cosines, 0 where the neighbour is −1

    @classmethod
    def join(cls, parts: Sequence["Graph"]) -> "Graph":
        return cls(
            np.concatenate([part.neighbors for part in parts]),
            np.concatenate([part.similarities for part in parts]),
        )


class Checkpoint(Protocol):
    """Where a long computation leaves its state, so that it carries on after a kill."""

    def load(self) -> dict[str, np.ndarray] | None:
        """The state last saved, if any."""

    def offer(self, state: Callable[[], Mapping[str, np.ndarray]]) -> None:
        """Call at every point where the work could resume. `state` is called only when a save is due."""


class NoCheckpoint:
    def load(self) -> dict[str, np.ndarray] | None:
        return None

    def offer(self, state: Callable[[], Mapping[str, np.ndarray]]) -> None:
        pass

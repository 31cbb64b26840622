"""One pass over the pool's concepts, for a subset and all its random counterparts at once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dataselect.arrays import Allocate, Concepts
from dataselect.graph.classes import split_by_class
from dataselect.progress import Advance, ignore
from dataselect.reporting import kernels
from dataselect.reporting.support import DRAWS, Support
from dataselect.threads import ordered_map

TOP_SAMPLES = 6
BATCH_ROWS = 4096  # small shards are joined, since each batch starts from a table of zeros
LAST_TAG = 2**32 - 1  # tags count down from here, so that ties go to the earlier sample

Block = tuple[np.ndarray, Concepts]
"""Some samples' positions in the pool, and their concepts."""


def draw_subsets(kept: np.ndarray, classes: np.ndarray | None, seed: int, allocate: Allocate) -> np.ndarray:
    """Packed bits [samples, 1 + DRAWS]: the mask `kept`, then random subsets with its count in each class."""
    bits = allocate((len(kept), (1 + DRAWS) // 8), np.uint8)
    bits[kept, 0] = 0x80
    generator = np.random.default_rng(seed)
    for rows in split_by_class(np.arange(len(kept)), classes):
        kernels.draw_members(rows, int(kept[rows].sum()), bits, generator)
    return bits


@dataclass
class _Tally:
    sums: np.ndarray  # [latents, 1 + DRAWS]
    counts: np.ndarray  # int64 [dropped or kept, latents]
    top: np.ndarray  # int64 [dropped or kept, latents, TOP_SAMPLES], as `count_and_rank` leaves it
    samples: int = 0

    @classmethod
    def zeros(cls, width: int, dtype: type) -> "_Tally":
        top = np.zeros((2, width, TOP_SAMPLES), np.int64)
        return cls(np.zeros((width, 1 + DRAWS), dtype), np.zeros((2, width), np.int64), top)

    def add_block(self, positions: np.ndarray, concepts: Concepts, bits: np.ndarray) -> None:
        members, rows = np.unpackbits(bits[positions], axis=1), (concepts.offsets, concepts.latents)
        kernels.add_weighted(*rows, concepts.values, members.astype(np.float32), self.sums)
        value_bits = concepts.values.view(np.int32)  # positive floats are ordered as their bits are
        sides = members[:, 0].copy()
        kernels.count_and_rank(*rows, value_bits, sides, LAST_TAG - positions, self.counts, self.top)
        self.samples += len(positions)

    def merge(self, other: "_Tally") -> None:
        self.sums += other.sums
        self.counts += other.counts
        self.top = np.sort(np.concatenate([self.top, other.top], axis=2))[..., -TOP_SAMPLES:]


def tally(
    blocks: Iterable[Block], bits: np.ndarray, width: int, workers: int = 1, advance: Advance = ignore
) -> Support:
    """`blocks` hold each sample once, in any order. `bits` are those of `draw_subsets`."""

    def add_up(batch: list[Block]) -> _Tally:
        part = _Tally.zeros(width, np.float32)
        for positions, concepts in batch:
            part.add_block(positions, concepts, bits)
        return part

    total = _Tally.zeros(width, np.float64)
    for part in ordered_map(add_up, _batches(blocks), workers):
        total.merge(part)
        advance(part.samples)
    top = total.top[..., ::-1]
    positions = np.where(top > 0, LAST_TAG - (top & LAST_TAG), -1)
    return Support(
        subset=total.sums[:, 0],
        random=total.sums[:, 1:].T,
        samples=len(bits),
        in_pool=total.counts.sum(0),
        in_subset=total.counts[1],
        top_kept=positions[1],
        top_dropped=positions[0],
    )


def _batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    batch: list[Block] = []
    rows = 0
    for block in blocks:
        batch.append(block)
        if (rows := rows + len(block[0])) >= BATCH_ROWS:
            yield batch
            batch, rows = [], 0
    if batch:
        yield batch

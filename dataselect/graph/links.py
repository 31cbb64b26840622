"""Neighbours of neighbours, for a pool whose true neighbours lie scattered over many lists.

Each sample is linked, both ways, with the nearest that a few probes find. A walk along the links then finds
as much as ten times the probes would. A GPU is better off with the probes.
"""

import numpy as np
import torch

from dataselect.arrays import Allocate
from dataselect.graph.classes import blocks
from dataselect.graph.inverted import InvertedFile
from dataselect.graph.leaders import Leaders
from dataselect.jit import kernel, prefetch
from dataselect.threads import ordered_map

LINKS = 32  # from each sample, and at most as many back to it
PROBES = 16
SPARE = 6  # candidates beyond k, at the least
MARGIN = 1 / 1024  # of the squared distance, for each leader that there is room for
BLOCK = 16_384
SLOTS = 8192  # that remember which samples a query has met
CACHE_LINE = 32  # bf16 values


class Links:
    def __init__(self, index: InvertedFile, workers: int, allocate: Allocate) -> None:
        self.index, self.table = index, allocate((len(index.members), 2 * LINKS), np.int32)

        def link(ids: np.ndarray) -> None:
            near = index.search(index.vectors[ids], min(PROBES, index.lists), LINKS)
            self.table[ids] = -1
            self.table[ids, :LINKS] = near.ids.gather(1, near.scores.argsort(1, descending=True)).numpy()

        list(ordered_map(link, blocks(np.arange(len(self.table)), BLOCK), workers))
        _link_back(self.table)

    def follow(self, ids: np.ndarray, leaders: Leaders, k: int) -> None:
        """Replace the `ids` of these members' leaders, if they have any yet, with those of a walk.

        A walk takes in each sample that is little farther than the k-th nearest, so it is long only where
        many are. Room for more leaders widens that margin.
        """
        size = leaders.ids.shape[1]
        tensors = self.index.vectors.view(torch.uint16), self.index.bias, leaders.ids
        least, reach = max(k + SPARE, size // 16), 1 + size * MARGIN
        _follow(ids, self.table, *(each.numpy() for each in tensors), k, least, reach)


@kernel()
def _link_back(table: np.ndarray) -> None:
    """A sample that many point at keeps those to which it is nearest."""
    filled = np.full(len(table), LINKS, np.uint8)
    for rank in range(LINKS):
        for sample in range(len(table)):
            other = table[sample, rank]
            if other >= 0 and filled[other] < 2 * LINKS and sample not in table[other, :LINKS]:
                table[other, filled[other]] = sample
                filled[other] += 1


@kernel()
def _follow(
    ids: np.ndarray,
    table: np.ndarray,
    vectors: np.ndarray,
    bias: np.ndarray,
    leaders: np.ndarray,
    k: int,
    least: int,
    reach: float,
) -> None:
    """Keep those met in order of distance, and score the links of the nearest that is not yet followed."""
    size, seen = leaders.shape[1], np.empty(SLOTS, np.int32)
    bits, fresh = np.empty(vectors.shape[1], np.uint32), np.empty(max(table.shape[1], size + 1), np.int32)
    distances, names, followed = (
        np.empty(size + 1),
        np.empty(size + 1, np.int32),
        np.empty(size + 1, np.bool_),
    )
    for row, own in enumerate(ids):
        for at in range(len(bits)):
            bits[at] = np.uint32(vectors[own, at]) << 16
        seen[:], distances[:], names[:], followed[:] = -1, np.inf, -1, False
        others, place = np.append(leaders[row], np.int32(own)), 0
        while True:
            count = _unseen(others, seen, vectors, bias, fresh)
            for at in range(count):
                other, following = fresh[at], vectors[fresh[min(at + 1, count - 1)]]
                distance = -bias[own] - bias[other] - _dot(bits.view(np.float32), vectors[other], following)
                limit = min(max(reach * distances[k], distances[least - 1]), distances[size - 1])
                if distance < limit and other not in names[:size]:
                    place = min(place, _insert(distances, names, followed, distance, other))
            while place < size and followed[place]:
                place += 1
            if (
                place == size
                or names[place] < 0
                or (place >= least and distances[place] >= reach * distances[k])
            ):
                break
            others, followed[place] = table[names[place]], True
        leaders[row, :place], leaders[row, place:] = names[:place], -1


@kernel()
def _unseen(
    others: np.ndarray, seen: np.ndarray, vectors: np.ndarray, bias: np.ndarray, fresh: np.ndarray
) -> int:
    count = 0
    for other in others:
        if other >= 0 and seen[other % SLOTS] != other:
            seen[other % SLOTS], fresh[count] = other, other
            prefetch(vectors[other], 0)
            prefetch(bias, other)
            count += 1
    return count


@kernel(fastmath={"reassoc", "contract"})
def _dot(query: np.ndarray, bits: np.ndarray, following: np.ndarray) -> np.float32:
    """With a bf16 vector, which is the upper half of float32. The next one is fetched meanwhile."""
    for at in range(CACHE_LINE, len(query), CACHE_LINE):
        prefetch(following, at)
    total = np.float32(0)
    for at in range(len(query)):
        total += query[at] * np.uint32(np.uint32(bits[at]) << np.uint32(16)).view(np.float32)
    return total


@kernel()
def _insert(
    distances: np.ndarray, names: np.ndarray, followed: np.ndarray, distance: float, name: int
) -> int:
    """The last entry falls out."""
    at = int(np.searchsorted(distances[:-1], np.inf))
    while at and distances[at - 1] > distance:
        distances[at], names[at], followed[at] = distances[at - 1], names[at - 1], followed[at - 1]
        at -= 1
    distances[at], names[at], followed[at] = distance, name, False
    return at

"""Neighbours of neighbours, for a pool whose true neighbours lie scattered over many lists.

Each sample is linked, both ways, with the nearest that a few probes find. A walk along the links then finds
as much as ten times the probes would. A GPU is better off with the probes.
"""

import numpy as np
import torch

from dataselect.arrays import Allocate
from dataselect.graph.classes import blocks
from dataselect.graph.inverted import InvertedFile
from dataselect.graph.leaders import Leaders, replace_worst
from dataselect.jit import kernel, prefetch
from dataselect.threads import ordered_map

LINKS = 32  # from each sample, and at most as many back to it
PROBES = 16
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

    def follow(self, ids: np.ndarray, leaders: Leaders) -> None:
        """Improve the leaders of the members with these ids. They may have none yet."""
        tensors = self.index.vectors.view(torch.uint16), self.index.bias, leaders.scores, leaders.ids
        _follow(ids, self.table, *(each.numpy() for each in tensors))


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
    scores: np.ndarray,
    names: np.ndarray,
) -> None:
    """Score the query's own links, then those of its best leader that is not yet followed, and so on."""
    seen, followed = np.empty(SLOTS, np.int32), np.empty(SLOTS, np.int32)
    bits, fresh = np.empty(vectors.shape[1], np.uint32), np.empty(table.shape[1], np.int32)
    for row in range(len(ids)):
        seen[:], followed[:], leader = -1, -1, ids[row]
        for at in range(len(bits)):
            bits[at] = np.uint32(vectors[leader, at]) << 16
        for _ in range(3 * names.shape[1]):  # two leaders that share a slot would take turns for ever
            followed[leader % SLOTS], count = leader, 0
            for other in table[leader]:
                if other >= 0 and seen[other % SLOTS] != other:
                    seen[other % SLOTS], fresh[count] = other, other
                    prefetch(vectors[other], 0)
                    prefetch(bias, other)
                    count += 1
            _offer(fresh[:count], bits.view(np.float32), vectors, bias, scores[row], names[row])
            leader = _best_unfollowed(scores[row], names[row], followed)
            if leader < 0:
                break


@kernel(fastmath={"reassoc", "contract"})
def _offer(
    others: np.ndarray,
    query: np.ndarray,
    vectors: np.ndarray,
    bias: np.ndarray,
    heap: np.ndarray,
    names: np.ndarray,
) -> None:
    """The vectors are bf16, which is the upper half of float32. Each is fetched while the last is scored."""
    for place, other in enumerate(others):
        bits, following = vectors[other], vectors[others[min(place + 1, len(others) - 1)]]
        for at in range(CACHE_LINE, len(query), CACHE_LINE):
            prefetch(following, at)
        score = bias[other]
        for at in range(len(query)):
            score += query[at] * np.uint32(np.uint32(bits[at]) << np.uint32(16)).view(np.float32)
        if score > heap[0] and other not in names:
            replace_worst(heap, names, score, other)


@kernel()
def _best_unfollowed(heap: np.ndarray, names: np.ndarray, followed: np.ndarray) -> int:
    leader, best = -1, -np.inf
    for place, name in enumerate(names):
        if heap[place] > best and followed[name % SLOTS] != name:
            leader, best = name, heap[place]
    return leader

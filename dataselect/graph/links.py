"""Neighbours of neighbours, for a pool whose true neighbours lie scattered over many lists.

Each sample keeps links to the nearest that a few probes find. Following a query's candidates' links then
finds as much as several times the probes would. A GPU is better off with the probes.
"""

import numpy as np
import torch

from dataselect.arrays import Allocate
from dataselect.graph.classes import blocks
from dataselect.graph.inverted import InvertedFile
from dataselect.graph.leaders import Leaders, replace_worst
from dataselect.jit import kernel
from dataselect.threads import ordered_map

LINKS = 32  # of each sample
PROBES = 16
BLOCK = 16_384
SLOTS = 8192  # that remember which samples a query has met


class Links:
    rounds = 4  # of following every leader's links

    def __init__(self, index: InvertedFile, workers: int, allocate: Allocate) -> None:
        self.index, self.table = index, allocate((len(index.members), LINKS), np.int32)

        def link(ids: np.ndarray) -> None:
            self.table[ids] = index.search(index.vectors[ids], min(PROBES, index.lists), LINKS).ids.numpy()

        list(ordered_map(link, blocks(np.arange(len(self.table)), BLOCK), workers))

    def follow(self, ids: np.ndarray, leaders: Leaders) -> None:
        """Improve the leaders of the members with these ids."""
        tensors = self.index.vectors.view(torch.uint16), self.index.bias, leaders.scores, leaders.ids
        _follow(ids, self.table, *(each.numpy() for each in tensors), self.rounds)


@kernel(fastmath={"reassoc", "contract"})
def _dot(query: np.ndarray, bits: np.ndarray) -> float:
    """With bf16, which is the upper half of float32."""
    total = np.float32(0)
    for at in range(len(query)):
        total += query[at] * np.uint32(np.uint32(bits[at]) << np.uint32(16)).view(np.float32)
    return total  # type: ignore[return-value]


@kernel()
def _follow(
    ids: np.ndarray,
    table: np.ndarray,
    vectors: np.ndarray,
    bias: np.ndarray,
    scores: np.ndarray,
    names: np.ndarray,
    rounds: int,
) -> None:
    seen, followed = np.empty(SLOTS, np.int32), np.empty(SLOTS, np.int32)
    bits = np.empty(vectors.shape[1], np.uint32)
    for row in range(len(ids)):
        seen[:], followed[:] = -1, -1
        for at in range(len(bits)):
            bits[at] = np.uint32(vectors[ids[row], at]) << 16
        for _ in range(rounds):
            for leader in names[row].copy():
                if not _is_new(followed, leader):
                    continue
                for other in table[leader]:
                    if _is_new(seen, other):
                        score = _dot(bits.view(np.float32), vectors[other]) + bias[other]
                        if score > scores[row, 0] and other not in names[row]:
                            replace_worst(scores[row], names[row], score, other)


@kernel(inline="always")
def _is_new(slots: np.ndarray, name: int) -> bool:
    """And note it. One that a later name has pushed out counts as new again, which only costs time."""
    new = name >= 0 and slots[name % SLOTS] != name
    slots[name % SLOTS] = name
    return new

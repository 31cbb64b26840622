"""Neighbours of neighbours, for a pool whose true neighbours lie scattered over many lists.

Each sample keeps links to the nearest that a few probes find. Following its best candidates' links then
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

LINKS = 32  # that a sample keeps, and whose own links a query follows
PROBES = 16
BLOCK = 16_384
SEEN = 4096  # slots that remember which samples a query has met


class Links:
    def __init__(self, index: InvertedFile, workers: int, allocate: Allocate) -> None:
        self.index, self.table = index, allocate((len(index.members), LINKS), np.int32)

        def link(ids: np.ndarray) -> None:
            self.table[ids] = index.search(index.vectors[ids], min(PROBES, index.lists), LINKS).ids.numpy()

        list(ordered_map(link, blocks(np.arange(len(self.table)), BLOCK), workers))

    def follow(self, ids: np.ndarray, leaders: Leaders) -> None:
        """Improve the leaders of the members with these ids."""
        best = leaders.scores.topk(min(LINKS, leaders.ids.shape[1]), sorted=False).indices
        tensors = self.index.vectors.view(torch.uint16), self.index.bias, leaders.ids.gather(1, best)
        _follow(ids, self.table, *(each.numpy() for each in (*tensors, leaders.scores, leaders.ids)))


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
    seeds: np.ndarray,
    scores: np.ndarray,
    names: np.ndarray,
) -> None:
    seen, bits = np.empty(SEEN, np.int32), np.empty(vectors.shape[1], np.uint32)
    for row in range(len(ids)):
        seen[:] = -1
        for at in range(len(bits)):
            bits[at] = np.uint32(vectors[ids[row], at]) << 16
        for seed in seeds[row]:
            for other in table[seed if seed >= 0 else ids[row]]:
                if other >= 0 and seen[other % SEEN] != other:
                    seen[other % SEEN] = other
                    score = _dot(bits.view(np.float32), vectors[other]) + bias[other]
                    if score > scores[row, 0] and other not in names[row]:
                        replace_worst(scores[row], names[row], score, other)

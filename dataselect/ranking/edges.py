"""What ranking reads from the neighbour graph: reversed edges, a scale of distance, and bursts of copies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from dataselect.arrays import Graph

MIN_REACH = 0.05
COPY_DISTANCE = 0.2
"""In units of the reach. With DINOv2 that is a cosine of about 0.92, which recompressed copies exceed."""


class Edges(NamedTuple):
    """Weighted edges as CSR, one row for each sample that they arrive at."""

    offsets: np.ndarray  # int64 [samples + 1]
    sources: np.ndarray  # uint32 [edges]
    weights: np.ndarray  # [edges]

    def sources_of(self, rows: np.ndarray) -> np.ndarray:
        spans = map(slice, self.offsets[rows], self.offsets[rows + 1])
        return np.unique(np.concatenate([self.sources[span] for span in spans]))


def pointing_at(neighbors: np.ndarray, weights: np.ndarray, own: np.ndarray) -> Edges:
    """Row i holds weights[t, j] at each t whose neighbour j is i, and own[i] at i. Zeros are left out."""
    targets = np.column_stack([np.arange(len(own), dtype=np.int32), neighbors])
    entries = np.column_stack([own, weights])
    present = (targets >= 0) & (entries > 0)
    offsets = np.concatenate([[0], np.cumsum(present.sum(1))])
    edges = csr_array((entries[present], targets[present], offsets), (len(own), len(own))).T.tocsr()
    return Edges(edges.indptr.astype(np.int64), edges.indices.astype(np.uint32), edges.data)


def subgraph(graph: Graph, rows: np.ndarray) -> Graph:
    """The graph among `rows` (ascending), renumbered from 0. Edges that leave them are cut."""
    if len(rows) == len(graph.neighbors):
        return graph
    neighbors = graph.neighbors[rows]
    places = np.searchsorted(rows, neighbors).clip(max=len(rows) - 1).astype(np.int32)
    inside = rows[places] == neighbors
    return Graph(np.where(inside, places, -1), np.where(inside, graph.similarities[rows], 0))


def reach(graph: Graph) -> float:
    """How far a neighbourhood extends: the cosine distance that three in four stay within.

    Backbones differ threefold in this, so distances are read against it.
    """
    farthest = np.where(graph.neighbors >= 0, 1 - graph.similarities, -1).max(1, initial=-1)
    farthest = farthest[farthest >= 0]
    return max(float(np.quantile(farthest, 0.75)), MIN_REACH) if len(farthest) else 1.0


@dataclass(frozen=True)
class Bursts:
    """Groups of near-copies. A sample without copies is a burst of one."""

    ids: np.ndarray  # int [samples]
    shares: np.ndarray  # float64 [samples]: one over the size of the sample's burst

    @classmethod
    def none(cls, count: int) -> "Bursts":
        return cls(np.arange(count), np.ones(count))

    @classmethod
    def find(cls, graph: Graph, reach: float) -> "Bursts":
        count = len(graph.neighbors)
        close = (graph.neighbors >= 0) & (1 - graph.similarities < COPY_DISTANCE * reach)
        pairs = (np.nonzero(close)[0], graph.neighbors[close])
        _, ids = connected_components(csr_array((close[close], pairs), (count, count)), directed=False)
        return cls(ids, 1 / np.bincount(ids)[ids])

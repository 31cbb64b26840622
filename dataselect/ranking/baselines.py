"""The selectors that the default is measured against."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dataselect.arrays import Concepts, Graph
from dataselect.errors import DataselectError
from dataselect.jit import kernel
from dataselect.ranking.edges import pointing_at, subgraph
from dataselect.ranking.greedy import Turns
from dataselect.ranking.objectives import Facility, FullFacility, KCenter
from dataselect.ranking.settings import RankSettings

FULL_FACILITY_ROWS = 16_384
"""Up to here facility location uses all pairs of a class (1 GB); beyond, the neighbour graph."""

K_CENTER_ROWS = 100_000
"""The whole k-center order compares all pairs of a class, which takes minutes at this size."""


def unit_rows(embeddings: np.ndarray, rows: np.ndarray) -> np.ndarray:
    points = np.nan_to_num(embeddings[rows].astype(np.float32), nan=0, posinf=0, neginf=0)
    norms = np.linalg.norm(points, axis=1, keepdims=True)
    return points / np.where(norms > 0, norms, 1)


def graph_facility(graph: Graph) -> Facility:
    """Facility location on a graph's edges, with each sample its own neighbour."""
    count = len(graph.neighbors)
    serving = pointing_at(graph.neighbors, graph.similarities, np.ones(count, np.float32))
    return Facility(*serving, np.zeros(count))


def facility_turns(embeddings: np.ndarray, graph: Graph, rows: np.ndarray) -> Turns:
    if len(rows) > FULL_FACILITY_ROWS:
        return Turns(graph_facility(subgraph(graph, rows)))
    points = unit_rows(embeddings, rows)
    return Turns(FullFacility(points @ points.T, np.full(len(rows), -1.0)))


def k_center_turns(embeddings: np.ndarray, seed: int, rows: np.ndarray) -> Turns:
    """Farthest first, from a random start."""
    distances = np.full(len(rows), 2.0)
    distances[np.random.default_rng([seed, rows[0]]).integers(len(rows))] = np.nextafter(2, 3)
    seen, centers = np.zeros((2, len(rows)), np.int64)
    return Turns(KCenter(unit_rows(embeddings, rows), distances, seen, centers, np.zeros(1, np.int64)))


def baseline_turns(
    settings: RankSettings, embeddings: np.ndarray, graph: Graph | None, largest_class: int
) -> Callable[[np.ndarray], Turns]:
    """The function that makes a class's objective from its rows."""
    if settings.method == "facility":
        assert graph is not None
        return partial(facility_turns, embeddings, graph)
    if largest_class > K_CENTER_ROWS:
        raise DataselectError(
            f"--method k-center compares all pairs, so it takes {K_CENTER_ROWS:,} samples per class at most, "
            f"not {largest_class:,}; narrow the pool with --within or use another method."
        )
    return partial(k_center_turns, embeddings, settings.seed)


def rarity(concepts: Concepts) -> np.ndarray:
    """Each sample's sum, over its active concepts, of one over the share of the pool that has them."""
    return _rarity(concepts.offsets, concepts.latents, concepts.width)


@kernel()
def _rarity(offsets: np.ndarray, latents: np.ndarray, width: int) -> np.ndarray:
    holders, scores = np.zeros(width), np.zeros(len(offsets) - 1)
    for at in range(offsets[-1]):
        holders[latents[at]] += 1
    for row in range(len(scores)):
        for at in range(offsets[row], offsets[row + 1]):
            scores[row] += len(scores) / holders[latents[at]]
    return scores

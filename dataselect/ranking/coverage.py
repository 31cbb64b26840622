"""The default method: concept coverage with local support, in turn with typical picks."""

from collections.abc import Callable

import numpy as np

from dataselect.arrays import Allocate, Concepts, Graph
from dataselect.errors import UsageError
from dataselect.ranking.greedy import Turns
from dataselect.ranking.objectives import Coverage, Facility
from dataselect.ranking.settings import UTILITIES, RankSettings
from dataselect.ranking.support import equal_mass_scales, mix_rows, pointing_at, support_weights


def evidence(
    settings: RankSettings, concepts: Concepts, graph: Graph | None, workers: int, allocate: Allocate
) -> Concepts:
    """e_i = x_i + β Σ_{t : i∈N(t)} a_ti x_t."""
    if not settings.beta and not settings.equal_mass:
        return concepts
    count, k = len(concepts), settings.support_neighbors
    if graph is None or not settings.beta:
        graph = Graph(np.zeros((count, 0), np.int32), np.zeros((count, 0), np.float32))
    elif k > graph.neighbors.shape[1]:
        raise UsageError(
            f"--support-neighbors {k} is more than the graph's {graph.neighbors.shape[1]} neighbours; "
            f"run build-graph --neighbors {k} first."
        )
    support = settings.beta * support_weights(graph, k, settings.normalize_similarities)
    mixing = pointing_at(graph.neighbors[:, :k], support, np.ones(count))
    if settings.equal_mass:
        mixing.data *= equal_mass_scales(concepts)[mixing.indices]
    return mix_rows(mixing, concepts, workers, allocate)


def graph_facility(graph: Graph, rows: np.ndarray) -> Facility:
    """Facility location among `rows` (ascending), each its own neighbour. Edges that leave them are cut."""
    neighbors = graph.neighbors[rows]
    places = np.searchsorted(rows, neighbors).clip(max=len(rows) - 1)
    inside = np.where(rows[places] == neighbors, places, -1)
    serving = pointing_at(inside, graph.similarities[rows], np.ones(len(rows), np.float32))
    offsets, clients = serving.indptr.astype(np.int64), serving.indices.astype(np.int32)
    return Facility(offsets, clients, serving.data, np.zeros(len(rows)))


def typical_picks(share: float, count: int) -> np.ndarray:
    """Which picks are typical ones: the first, then evenly at the given share."""
    return np.diff(np.ceil(share * np.arange(count + 1))) > 0


def coverage_turns(
    settings: RankSettings, concepts: Concepts, graph: Graph | None, workers: int, allocate: Allocate
) -> Callable[[np.ndarray], Turns]:
    e = evidence(settings, concepts, graph, workers, allocate)
    utility = UTILITIES.index(settings.utility)

    def turns(rows: np.ndarray) -> Turns:
        coverage = Coverage(
            rows, e.offsets, e.latents, e.values, utility, np.zeros(e.width), np.ones(e.width)
        )
        if graph is None or not settings.typical:
            return Turns(coverage)
        return Turns(coverage, graph_facility(graph, rows), typical_picks(settings.typical, len(rows)))

    return turns

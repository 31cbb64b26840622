"""The neighbour graph of a pool, per class or whole."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from dataselect.arrays import Concepts, Graph
from dataselect.devices import torch_threads
from dataselect.graph.approximate import TARGET_RECALL, IndexedSearch
from dataselect.graph.classes import blocks, split_by_class
from dataselect.graph.exact import ExactSearch
from dataselect.graph.settings import GraphSettings
from dataselect.graph.spaces import ConceptSpace, DenseSpace, Space
from dataselect.progress import Advance, Progress
from dataselect.threads import ordered_map

Search = ExactSearch | IndexedSearch


def build_graph(
    points: np.ndarray | Concepts,
    groups: np.ndarray | None,
    settings: GraphSettings,
    device: torch.device,
    workers: int,
    progress: Progress,
) -> tuple[Graph, dict[str, Any]]:
    """Each sample's nearest others by cosine, and the `method` and `recall` of the search.

    A row with no direction (all zeros, or not finite) has no neighbours and is nobody's neighbour.
    """
    k = settings.neighbors
    graph = Graph(np.full((len(points), k), -1, np.int32), np.zeros((len(points), k), np.float32))
    # One thread per block and blocks of a fixed size: the sums do not depend on `workers`.
    with torch_threads(1), progress.task("Finding neighbours", len(points), "samples") as advance:
        space = ConceptSpace(points, settings.seed) if isinstance(points, Concepts) else DenseSpace(points)
        usable = np.flatnonzero(np.isfinite(space.norms) & (space.norms > 0))
        advance(len(points) - len(usable))
        classes = split_by_class(usable, groups if settings.per_class else None)
        limit = len(points) if settings.exact or device.type != "cpu" else space.exact_rows
        exact = (ExactSearch(space, rows, k, device) for rows in classes if len(rows) <= limit)
        _fill(graph, exact, workers, advance)
        large = [rows for rows in classes if len(rows) > limit]
        missed = sum(_fill_from_index(graph, space, rows, settings, workers, advance) for rows in large)
    recall = 1 - missed / max(len(usable), 1)
    if recall < TARGET_RECALL:
        progress.say(f"The search found about {recall:.0%} of the true neighbours; --exact finds them all.")
    return graph, {"method": "faiss" if large else "exact", "recall": recall}


def _fill_from_index(
    graph: Graph, space: Space, rows: np.ndarray, settings: GraphSettings, workers: int, advance: Advance
) -> float:
    """Returns the estimated number of samples' worth of neighbours missed."""
    search = IndexedSearch(space, rows, settings.neighbors, settings.seed, workers)
    _fill(graph, [search], workers, advance)
    return (1 - search.recall) * len(rows)


def _fill(graph: Graph, searches: Iterable[Search], workers: int, advance: Advance) -> None:
    def answer(job: tuple[Search, np.ndarray]) -> tuple[np.ndarray, Graph]:
        search, queries = job
        return queries, search(queries)

    jobs = ((search, queries) for search in searches for queries in blocks(search.members, search.tile))
    for queries, found in ordered_map(answer, jobs, workers):
        width = found.neighbors.shape[1]
        graph.neighbors[queries, :width] = found.neighbors
        graph.similarities[queries, :width] = found.similarities
        advance(len(queries))

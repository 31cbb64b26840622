"""The neighbour graph of a pool, per class or whole."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from dataselect.arrays import Allocate, Checkpoint, Concepts, Graph, NoCheckpoint
from dataselect.devices import torch_threads
from dataselect.graph.approximate import TARGET_RECALL, IndexedSearch
from dataselect.graph.classes import blocks, split_by_class
from dataselect.graph.exact import ExactSearch
from dataselect.graph.settings import GraphSettings
from dataselect.graph.spaces import ConceptSpace, DenseSpace, usable_rows
from dataselect.progress import Advance, Progress
from dataselect.threads import ordered_map

Search = ExactSearch | IndexedSearch
GPU_EXACT_FACTOR = 40  # a GPU compares all pairs of this many times the samples that a CPU does


def build_graph(
    points: np.ndarray | Concepts,
    groups: np.ndarray | None,
    settings: GraphSettings,
    device: torch.device,
    workers: int,
    progress: Progress,
    allocate: Allocate = np.zeros,
    checkpoint: Checkpoint | None = None,
) -> tuple[Graph, dict[str, Any]]:
    """Each sample's nearest others by cosine, and the `method` and `recall` of the search.

    A row with no direction (all zeros, or not finite) has no neighbours and is nobody's neighbour.
    """
    k, on_cpu = settings.neighbors, device.type == "cpu"
    # One thread per block and blocks of a fixed size: the sums do not depend on `workers`.
    with torch_threads(1), progress.task("neighbours", len(points), "samples") as advance:
        growing = _Growing(len(points), k, allocate, checkpoint or NoCheckpoint(), workers, advance)
        space = (
            ConceptSpace(points, settings.seed)
            if isinstance(points, Concepts)
            else DenseSpace(points, device)
        )
        usable = usable_rows(space)
        advance(len(points) - len(usable))
        classes = split_by_class(usable, groups if settings.per_class else None)
        limit = len(points) if settings.exact else space.exact_rows * (1 if on_cpu else GPU_EXACT_FACTOR)
        growing.fill(ExactSearch(space, rows, k, device) for rows in classes if len(rows) <= limit)
        large, missed = [rows for rows in classes if len(rows) > limit], 0.0
        for rows in large:
            search = IndexedSearch(space, rows, k, settings.seed, device, workers, allocate)
            growing.fill([search])
            missed += (1 - search.recall) * len(rows)
    recall = 1 - missed / max(len(usable), 1)
    if recall < TARGET_RECALL:
        progress.say(f"The search found about {recall:.0%} of the true neighbours; --exact finds them all.")
    return growing.graph, {"method": "inverted-file" if large else "exact", "recall": recall}


class _Growing:
    """A graph that is filled block by block, and skips the blocks that a checkpoint holds."""

    def __init__(
        self, count: int, k: int, allocate: Allocate, checkpoint: Checkpoint, workers: int, advance: Advance
    ) -> None:
        self.graph = Graph(allocate((count, k), np.int32), allocate((count, k), np.float32))
        self.graph.neighbors[:] = -1
        self._state = {**vars(self.graph), "done": np.zeros(count, bool)}
        self._checkpoint, self._workers, self._advance = checkpoint, workers, advance
        for name, array in (checkpoint.load() or {}).items():
            self._state[name][:] = array
        advance(int(self._state["done"].sum()))

    def fill(self, searches: Iterable[Search]) -> None:
        def answer(job: tuple[Search, np.ndarray]) -> tuple[np.ndarray, Graph]:
            search, queries = job
            return queries, search(queries)

        done = self._state["done"]
        jobs = ((search, queries) for search in searches for queries in blocks(search.members, search.tile))
        for queries, found in ordered_map(
            answer, (job for job in jobs if not done[job[1]].all()), self._workers
        ):
            width = found.neighbors.shape[1]
            self.graph.neighbors[queries, :width] = found.neighbors
            self.graph.similarities[queries, :width] = found.similarities
            done[queries] = True
            self._advance(len(queries))
            self._checkpoint.offer(lambda: self._state)

"""Finding the pairs of copies without comparing all pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np

from dataselect.arrays import Allocate, Checkpoint, Graph, NoCheckpoint
from dataselect.devices import CPU, torch_threads
from dataselect.duplicates.descriptors import WIDTH, Descriptor
from dataselect.duplicates.likeness import THRESHOLD, likeness
from dataselect.duplicates.thumbnails import Thumbnails
from dataselect.graph.classes import blocks
from dataselect.graph.exact import ExactSearch, reranked
from dataselect.graph.inverted import InvertedFile
from dataselect.graph.spaces import DenseSpace
from dataselect.progress import Progress
from dataselect.threads import ordered_map

NEIGHBORS = 6
LEAST_COSINE = 0.8  # of the descriptors of a pair that is worth aligning
EXACT_ROWS = 20_000
PROBES = 8
QUERIES_PER_LIST = 16  # in one block, so that each list's product is worth its call
BLOCK = 512


@dataclass(frozen=True, eq=False)
class Finder:
    thumbnails: Thumbnails
    workers: int
    progress: Progress
    allocate: Allocate = np.zeros

    @cached_property
    def first_alike(self) -> np.ndarray:
        """For each image, the first with the same thumbnail: a million placeholders are searched as one."""
        digests = bytearray()
        for fine, coarse in zip(self.thumbnails.fine, self.thumbnails.coarse, strict=True):
            digests += sha256(fine.tobytes() + coarse.tobytes()).digest()[:16]
        _, firsts, places = np.unique(np.frombuffer(digests, "V16"), return_index=True, return_inverse=True)
        return firsts[places]

    @property
    def distinct(self) -> np.ndarray:
        return np.flatnonzero(self.first_alike == np.arange(len(self.thumbnails)))

    @cached_property
    def space(self) -> DenseSpace:
        count = len(self.thumbnails)
        vectors, parts = self.allocate((count, WIDTH), np.float16), blocks(np.arange(count), BLOCK)
        with torch_threads(1):
            describe = Descriptor.fit(self.thumbnails, self.distinct)
            found = ordered_map(lambda rows: describe(self.thumbnails, rows), parts, self.workers)
            for rows, block in zip(parts, found, strict=True):
                vectors[rows] = block
            return DenseSpace(vectors)

    def pairs(
        self, queries: np.ndarray, members: np.ndarray, name: str, checkpoint: Checkpoint | None = None
    ) -> np.ndarray:
        """int64 [pairs, 2]: each query with those of its nearest members that are copies of it."""
        checkpoint = checkpoint or NoCheckpoint()
        saved = checkpoint.load() or {"pairs": np.empty((0, 2), np.int64), "done": np.array(0)}
        found, done = [saved["pairs"]], saved["done"].copy()
        with torch_threads(1), self.progress.task(name, len(queries), "images") as advance:
            search, block = self._search(members)

            def copies(rows: np.ndarray) -> np.ndarray:
                near = search(rows)
                places = np.nonzero(near.similarities >= LEAST_COSINE)
                pairs = np.stack([rows[places[0]], near.neighbors[places]], 1)
                return pairs[likeness(self.thumbnails, *pairs.T) >= THRESHOLD]

            parts = blocks(queries[done:], block)
            advance(int(done))
            for rows, pairs in zip(parts, ordered_map(copies, parts, self.workers), strict=True):
                found.append(pairs)
                done[()] += len(rows)
                advance(len(rows))
                checkpoint.offer(lambda: {"pairs": np.concatenate(found), "done": done})
        return np.concatenate(found)

    def _search(self, members: np.ndarray) -> tuple[Callable[[np.ndarray], Graph], int]:
        """A function that finds the neighbours of some rows, and how many rows it likes at a time."""
        space = self.space
        if len(members) <= EXACT_ROWS:
            return ExactSearch(space, members, NEIGHBORS, CPU), BLOCK
        index = InvertedFile(space, members, np.random.default_rng(0), CPU, self.workers, self.allocate)

        def search(rows: np.ndarray) -> Graph:
            # A copy lies far nearer than the other neighbours, so a few lists are enough at any size.
            centred = space.sketch(rows) - index.centre
            near = index.rows(index.search(centred, min(PROBES, index.lists), 2 * NEIGHBORS))
            return reranked(space, rows, near, NEIGHBORS)

        return search, QUERIES_PER_LIST * index.lists

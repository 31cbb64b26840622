"""The two spaces in which samples are compared by cosine, behind one Protocol."""

from functools import cached_property
from typing import Protocol

import numpy as np
import torch

from dataselect.arrays import Concepts
from dataselect.graph.classes import blocks
from dataselect.graph.sparse import project_rows, row_norms, scatter_rows, sparse_dots

SKETCH_WIDTH = 512
AXES_SAMPLE = 4096


class Space(Protocol):
    norms: np.ndarray  # float32 [samples]
    exact_rows: int  # up to this many samples, comparing all pairs on a CPU beats building an index
    tile: int  # rows that are made dense at a time

    def unit(self, rows: np.ndarray) -> np.ndarray:
        """The rows at length 1, as float32 [rows, width]."""

    def sketch(self, rows: np.ndarray) -> np.ndarray:
        """Short float32 vectors whose distances follow those between the rows at length 1."""

    def cosines(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The exact cosine of each row with each of its own `others` [rows, candidates]."""


def usable_rows(space: Space) -> np.ndarray:
    """Those that have a direction."""
    return np.flatnonzero(np.isfinite(space.norms) & (space.norms > 0))


class DenseSpace:
    exact_rows = 12_000
    tile = 2048

    def __init__(self, embeddings: np.ndarray) -> None:
        self.embeddings = embeddings
        self.norms = np.zeros(len(embeddings), np.float32)
        for rows in blocks(np.arange(len(embeddings)), self.tile):
            self.norms[rows] = self._gather(rows).norm(dim=-1).numpy()

    def _gather(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.embeddings[rows]).float()  # torch widens float16 far faster than numpy

    def unit(self, rows: np.ndarray) -> np.ndarray:
        vectors = self._gather(rows).numpy()
        vectors /= self.norms[rows][..., None]
        return vectors

    def sketch(self, rows: np.ndarray) -> np.ndarray:
        return self.unit(rows)

    def cosines(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        step = max(1, self.tile // others.shape[1])
        pairs = zip(blocks(rows, step), blocks(others, step), strict=True)
        return np.concatenate([np.einsum("rd,rcd->rc", self.unit(a), self.unit(b)) for a, b in pairs])


class ConceptSpace:
    exact_rows = 6_000
    tile = 1024

    def __init__(self, concepts: Concepts, seed: int) -> None:
        self.arrays = (concepts.offsets, concepts.latents, concepts.values)
        self.width = concepts.width
        self.seed = seed
        self.norms = row_norms(concepts.offsets, concepts.values)

    @cached_property
    def projection(self) -> np.ndarray:
        """A sample's principal axes, by subspace iteration. Random axes need four times the candidates."""
        random, usable = np.random.default_rng(self.seed), usable_rows(self)
        sample = torch.from_numpy(self.unit(random.choice(usable, min(len(usable), AXES_SAMPLE), False)))
        sample -= sample.mean(0)
        axes = torch.from_numpy(random.standard_normal((self.width, SKETCH_WIDTH), np.float32))
        for _ in range(2):
            axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
        return axes.contiguous().numpy()

    def unit(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.zeros((len(rows), self.width), np.float32)
        scatter_rows(*self.arrays, rows, self.norms, vectors)
        return vectors

    def sketch(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.zeros((len(rows), self.projection.shape[1]), np.float32)
        project_rows(*self.arrays, rows, self.projection, vectors)
        return vectors / self.norms[rows, None]

    def cosines(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        dots = sparse_dots(*self.arrays, self.width, rows, others)
        return dots / (self.norms[rows, None] * self.norms[others])

"""The two spaces in which samples are compared by cosine, behind one Protocol."""

from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from dataselect.arrays import Concepts
from dataselect.devices import CPU, has_room
from dataselect.graph.classes import blocks
from dataselect.graph.sparse import gather_rows, row_norms, scatter_rows, sparse_cosines

SKETCH_WIDTH = 512
AXES_SAMPLE = 4096
SLAB_AXES = 64  # projected on at a time, so that they stay in the cache


class Space(Protocol):
    norms: np.ndarray  # float32 [samples]
    exact_rows: int  # up to this many samples, comparing all pairs on a CPU beats building an index
    tile: int  # rows that are made dense at a time

    def unit(self, rows: np.ndarray) -> Tensor:
        """The rows at length 1, as float32 [rows, width], on whichever device the space computes."""

    def sketch(self, rows: np.ndarray) -> Tensor:
        """Short float32 vectors whose distances follow those between the rows at length 1."""

    def cosines(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The exact cosine of each row with each of its own `others` [rows, candidates]; any with a −1."""


def usable_rows(space: Space) -> np.ndarray:
    """Those that have a direction."""
    return np.flatnonzero(np.isfinite(space.norms) & (space.norms > 0))


class DenseSpace:
    exact_rows = 12_000
    tile = 2048

    def __init__(self, embeddings: np.ndarray, device: torch.device = CPU) -> None:
        self.embeddings, self.device = embeddings, device
        if device.type != "cpu":
            self.tile *= 16
        self._held = torch.tensor(embeddings, device=device) if has_room(device, embeddings.nbytes) else None
        self._norms = torch.zeros(len(embeddings), device=device)
        for rows in blocks(np.arange(len(embeddings)), self.tile):
            self._norms[rows[0] : rows[-1] + 1] = self._gather(rows).norm(dim=-1)
        self.norms = self._norms.cpu().numpy()

    def _gather(self, rows: np.ndarray) -> Tensor:
        if self._held is not None:
            return self._held[torch.from_numpy(rows)].float()
        # torch widens float16 far faster than numpy
        return torch.from_numpy(self.embeddings[rows]).to(self.device).float()

    def unit(self, rows: np.ndarray) -> Tensor:
        return self._gather(rows).div_(self._norms[torch.from_numpy(rows)][..., None])

    def sketch(self, rows: np.ndarray) -> Tensor:
        return self.unit(rows)

    def cosines(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        step = max(1, self.tile // others.shape[1])
        pairs = zip(blocks(rows, step), blocks(others, step), strict=True)
        return torch.cat([self.unit(b).mul_(self.unit(a)[:, None]).sum(-1) for a, b in pairs]).cpu().numpy()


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
        sample = self.unit(random.choice(usable, min(len(usable), AXES_SAMPLE), False))
        sample -= sample.mean(0)
        axes = torch.from_numpy(random.standard_normal((self.width, SKETCH_WIDTH), np.float32))
        for _ in range(2):
            axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
        return axes.contiguous().numpy()

    @cached_property
    def _slabs(self) -> list[Tensor]:
        return [axes.contiguous() for axes in torch.from_numpy(self.projection).split(SLAB_AXES, 1)]

    def unit(self, rows: np.ndarray) -> Tensor:
        vectors = np.zeros((len(rows), self.width), np.float32)
        scatter_rows(*self.arrays, rows, self.norms, vectors)
        return torch.from_numpy(vectors)

    def sketch(self, rows: np.ndarray) -> Tensor:
        starts, latents, values = map(torch.from_numpy, gather_rows(*self.arrays, rows))
        parts = [
            embedding_bag(latents, slab, starts[:-1], mode="sum", per_sample_weights=values)
            for slab in self._slabs
        ]
        return torch.cat(parts, 1).div_(torch.from_numpy(self.norms[rows, None]))

    def cosines(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return sparse_cosines(*self.arrays, self.norms, self.width, rows, others)

"""Embeddings as the heads see them: unit length, then centred and scaled to unit variance."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

STATISTICS_ROWS = 1 << 15


def sample_rows(count: int, limit: int, seed: int = 0) -> np.ndarray:
    """At most `limit` of `count` rows, ascending so that a mapped array is read in order."""
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, limit, replace=False))


def blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def take(vectors: np.ndarray, rows: np.ndarray | slice, device: torch.device) -> Tensor:
    """Some rows of a possibly mapped array, as float32."""
    return torch.from_numpy(np.array(vectors[rows])).to(device).float()


class Standardiser(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    @classmethod
    def fit(cls, vectors: np.ndarray, device: torch.device) -> "Standardiser":
        unit = F.normalize(take(vectors, sample_rows(len(vectors), STATISTICS_ROWS), device), dim=1)
        fitted = cls(unit.shape[1])
        variance = unit.var(0, correction=0)
        # The floor keeps a dimension that is all but constant from being blown up into noise.
        fitted.mean, fitted.std = unit.mean(0), (variance + 0.01 * variance.mean() + 1e-12).sqrt()
        return fitted

    def forward(self, vectors: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp(min=1e-12)
        return (vectors / lengths).sub_(self.mean).div_(self.std)

    def read(self, vectors: np.ndarray, rows: np.ndarray | slice) -> Tensor:
        return self(take(vectors, rows, self.mean.device))

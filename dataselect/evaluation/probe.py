"""A ridge probe on frozen features. It has a closed form, so it needs one pass and no seed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, sparse, special

from dataselect.graph.classes import blocks
from dataselect.progress import Advance, ignore

BLOCK = 4096  # rows in memory at a time
RIDGE = 0.3  # times the features' total variance, so that it suits any model
UNSEEN = -1e4  # the score of a class that had no training sample


def unit(features: np.ndarray) -> np.ndarray:
    """float32 rows of length 1; a row of zeros stays."""
    rows = features.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def unit_blocks(features: np.ndarray, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows of an array that may be mapped, in the order they lie there: their numbers and values."""
    for block in blocks(np.sort(rows), BLOCK):
        yield block, unit(features[block])


@dataclass(frozen=True)
class Probe:
    """An affine map of features that were scaled to length 1."""

    weight: np.ndarray  # float32 [outputs, width]
    bias: np.ndarray  # float32 [outputs]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return unit(features) @ self.weight.T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        """An int32 class per row."""
        parts = [self(features[start : start + BLOCK]).argmax(1) for start in range(0, len(features), BLOCK)]
        return np.concatenate(parts).astype(np.int32)

    def calibrated(self, features: np.ndarray, labels: np.ndarray) -> "Probe":
        """With the temperature that fits these samples best, so that the scores serve as logits."""
        known = self.bias[labels] > UNSEEN / 2
        if not known.any():
            return self
        scores, rows = self(features[known]), np.arange(known.sum())

        def loss(log_scale: float) -> float:
            return -special.log_softmax(np.exp(log_scale) * scores, 1)[rows, labels[known]].mean()

        best = optimize.minimize_scalar(loss, bounds=(0, 5), options={"xatol": 0.02})
        scale = np.float32(np.exp(best.x))
        return Probe(scale * self.weight, scale * self.bias)

    def tensors(self, prefix: str = "") -> dict[str, np.ndarray]:
        return {f"{prefix}weight": np.ascontiguousarray(self.weight), f"{prefix}bias": self.bias}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray], prefix: str = "") -> "Probe":
        return cls(tensors[f"{prefix}weight"], tensors[f"{prefix}bias"])


def penalised(scatter: np.ndarray, count: int, strength: float) -> np.ndarray:
    """A centred XᵀX, with `strength` times the total variance added to its diagonal."""
    return scatter + max(strength * np.trace(scatter) / count, 1e-6) * np.eye(len(scatter))


def fit_probe(
    features: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray | None = None,
    classes: int | None = None,
    advance: Advance = ignore,
) -> Probe:
    """Ridge regression onto one-hot labels, over `rows` (default: all). Labels count from 0."""
    rows = np.arange(len(labels)) if rows is None else rows
    classes, width = classes or int(labels.max()) + 1, features.shape[1]
    origin = unit(features[rows.min()])  # measured from a sample, float32 loses little to the centring
    scatter, sums = np.zeros((width, width)), np.zeros((classes, width))
    for block, values in unit_blocks(features, rows):
        values -= origin
        scatter += values.T @ values
        places = (labels[block], np.arange(len(block)))
        sums += sparse.csr_array((np.ones(len(block), np.float32), places), (classes, len(block))) @ values
        advance(len(block))
    counts, mean = np.bincount(labels[rows], minlength=classes), sums.sum(0) / len(rows)
    scatter -= len(rows) * np.outer(mean, mean)
    factor = linalg.cho_factor(penalised(scatter, len(rows), RIDGE))
    weight = linalg.cho_solve(factor, (sums - np.outer(counts, mean)).T).T
    bias = np.where(counts > 0, counts / len(rows) - weight @ (mean + origin), UNSEEN)
    return Probe(weight.astype(np.float32), bias.astype(np.float32))

"""Kernels over CSR concept rows."""

import numpy as np

from dataselect.jit import kernel


@kernel()
def row_norms(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    norms = np.empty(len(offsets) - 1, np.float32)
    for row in range(len(norms)):
        total = 0.0
        for at in range(offsets[row], offsets[row + 1]):
            total += values[at] * values[at]
        norms[row] = np.sqrt(total)
    return norms


@kernel()
def scatter_rows(
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    norms: np.ndarray,
    out: np.ndarray,
) -> None:
    for place, row in enumerate(rows):
        for at in range(offsets[row], offsets[row + 1]):
            out[place, latents[at]] = values[at] / norms[row]


@kernel()
def project_rows(
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    projection: np.ndarray,
    out: np.ndarray,
) -> None:
    for place, row in enumerate(rows):
        for at in range(offsets[row], offsets[row + 1]):
            value, direction, target = values[at], projection[latents[at]], out[place]
            for column in range(len(target)):
                target[column] += value * direction[column]


@kernel()
def sparse_dots(
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    width: int,
    rows: np.ndarray,
    others: np.ndarray,
) -> np.ndarray:
    """The inner product of each row with each of its own `others` [rows, candidates]."""
    dots = np.empty(others.shape, np.float32)
    dense = np.zeros(width, np.float32)
    for place, row in enumerate(rows):
        for at in range(offsets[row], offsets[row + 1]):
            dense[latents[at]] = values[at]
        for column, other in enumerate(others[place]):
            total = 0.0
            for at in range(offsets[other], offsets[other + 1]):
                total += values[at] * dense[latents[at]]
            dots[place, column] = total
        for at in range(offsets[row], offsets[row + 1]):
            dense[latents[at]] = 0
    return dots

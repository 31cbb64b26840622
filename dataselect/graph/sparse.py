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
def gather_rows(
    offsets: np.ndarray, latents: np.ndarray, values: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The CSR of some rows, with the int32 indices that torch takes."""
    starts = np.zeros(len(rows) + 1, np.int32)
    starts[1:] = np.cumsum(offsets[rows + 1] - offsets[rows])
    columns, weights = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    for place, row in enumerate(rows):
        source, target = slice(offsets[row], offsets[row + 1]), slice(starts[place], starts[place + 1])
        _copy(latents[source], columns[target])
        _copy(values[source], weights[target])
    return starts, columns, weights


@kernel()
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """numba's own assignment to a slice is many times slower."""
    for at in range(len(source)):
        target[at] = source[at]


@kernel()
def sparse_cosines(
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    norms: np.ndarray,
    width: int,
    rows: np.ndarray,
    others: np.ndarray,
) -> np.ndarray:
    """Of each row with each of its own `others` [rows, candidates] that is not −1."""
    cosines, dense = np.zeros(others.shape, np.float32), np.zeros(width, np.float32)
    for place, row in enumerate(rows):
        for at in range(offsets[row], offsets[row + 1]):
            dense[latents[at]] = values[at] / norms[row]
        for column, other in enumerate(others[place]):
            if other >= 0:
                span = slice(offsets[other], offsets[other + 1])
                cosines[place, column] = _dot(latents[span], values[span], dense) / norms[other]
        for at in range(offsets[row], offsets[row + 1]):
            dense[latents[at]] = 0
    return cosines


@kernel(fastmath={"reassoc"})
def _dot(latents: np.ndarray, values: np.ndarray, dense: np.ndarray) -> float:
    total = 0.0
    for at in range(len(values)):
        total += values[at] * dense[latents[at]]
    return total

"""Which copy of a group stays."""

from collections.abc import Sequence

import numpy as np


def keepers(groups: np.ndarray, merits: Sequence[np.ndarray]) -> np.ndarray:
    """For each image, the one that stays of its group: the highest by the first merit, then by the next."""
    order = np.lexsort((*(-merit for merit in reversed(merits)), groups))
    return order[np.searchsorted(groups[order], groups)]


def backing(groups: np.ndarray, targets: np.ndarray, trust: np.ndarray | None) -> np.ndarray:
    """How well each image's label or caption stands in its group: the most `trust` in it, or else its votes.

    Copies with one label stand equally, so that their quality chooses among them. Target −1 is none.
    """
    _, camps = np.unique(groups * (targets.max() + 2) + targets + 1, return_inverse=True)
    if trust is None:
        standing = np.bincount(camps).astype(np.float64)
    else:
        np.fmax.at(standing := np.full(camps.max() + 1, -np.inf), camps, trust)
    return np.where(targets < 0, -np.inf, standing[camps])

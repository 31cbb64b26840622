"""The random subsets that a selection is compared with."""

import numpy as np


def random_like(rows: np.ndarray, population: int, labels: np.ndarray | None, seed: int) -> np.ndarray:
    """As many ascending rows as `rows`, and of each class as many, drawn from the whole population."""
    # A stream of its own: with the plain seed this could be the very subset of `rank --method random`.
    order = np.random.default_rng([seed, 0xE7A1]).permutation(population)
    if labels is None:
        return np.sort(order[: len(rows)])
    order = order[np.argsort(labels[order], kind="stable")]
    sizes = np.bincount(labels)
    ends = np.cumsum(sizes) - sizes + np.bincount(labels[rows], minlength=len(sizes))
    return np.sort(order[np.arange(population) < np.repeat(ends, sizes)])

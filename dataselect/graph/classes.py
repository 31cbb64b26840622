"""Splitting a pool by class."""

import numpy as np


def split_by_class(rows: np.ndarray, groups: np.ndarray | None) -> list[np.ndarray]:
    """`rows` as one array per class that has any, each in the order given."""
    if groups is None or not len(rows):
        return [rows] if len(rows) else []
    by_class = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(by_class, np.flatnonzero(np.diff(groups[by_class])) + 1)


def blocks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]

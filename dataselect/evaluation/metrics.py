"""Scores of a classifier on a test set, in percent."""

import numpy as np


def accuracy_by(right: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Per group from 0: NaN for one without samples. Samples of group −1 are in none."""
    member = groups >= 0
    with np.errstate(invalid="ignore"):
        return 100 * np.bincount(groups[member], right[member]) / np.bincount(groups[member])


def class_metrics(
    predicted: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None
) -> dict[str, float]:
    """`accuracy`, `balanced` (the mean over the test set's classes) and, with groups, `worst_group`."""
    right = predicted == labels
    metrics = {"accuracy": 100 * right.mean(), "balanced": np.nanmean(accuracy_by(right, labels))}
    if groups is not None:
        metrics["worst_group"] = np.nanmin(accuracy_by(right, groups))
    return {name: float(value) for name, value in metrics.items()}


def shares(groups: np.ndarray, count: int) -> np.ndarray:
    """Each of `count` groups' part of the samples."""
    return 100 * np.bincount(groups[groups >= 0], minlength=count) / len(groups)

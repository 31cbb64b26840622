"""What the concepts mean on a test set: where a subset's model gains, and what the SAE loses."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class KindAccuracy:
    """Of the test images under one kind of concept, in percent."""

    kind: str
    images: int
    subset: float
    random: float
    error: float  # the standard error of subset − random, over images


def leading_kinds(masses: np.ndarray) -> np.ndarray:
    """Per image, the kind whose share of its activation is the most standard deviations above the mean.

    Every image has concepts of each kind, so having one tells nothing. `masses` is [images, kinds].
    """
    shares = masses / np.maximum(masses.sum(1, keepdims=True), np.finfo(np.float32).tiny)
    spread = shares.std(0)
    scores = np.divide(shares - shares.mean(0), spread, out=np.zeros_like(shares), where=spread > 1e-6)
    return np.where(masses > 0, scores, -np.inf).argmax(1)


def accuracy_by_kind(
    masses: Mapping[str, np.ndarray], subset: np.ndarray, random: np.ndarray
) -> list[KindAccuracy]:
    """Per test image: its activation on each kind of concept, and how often each model had it right."""
    leading = leading_kinds(np.stack(list(masses.values()), axis=1))
    rows = []
    for place, kind in enumerate(masses):
        own, other = 100 * subset[leading == place], 100 * random[leading == place]
        if len(own) > 1:
            error = (own - other).std(ddof=1) / np.sqrt(len(own))
            rows.append(KindAccuracy(kind, len(own), float(own.mean()), float(other.mean()), float(error)))
    return rows


@dataclass(frozen=True)
class Fidelity:
    """A classifier on an image's patches, beside the same one on their reconstruction."""

    images: int
    kl: float  # nats, from the original's prediction to the reconstruction's
    top1: float  # percent
    top1_drop: float  # points

    @classmethod
    def of(cls, logits: np.ndarray, rebuilt_logits: np.ndarray, labels: np.ndarray) -> "Fidelity":
        from scipy.special import log_softmax

        p, q = (log_softmax(each.astype(np.float64), axis=1) for each in (logits, rebuilt_logits))
        before, after = (100 * float((each.argmax(1) == labels).mean()) for each in (p, q))
        return cls(len(labels), float((np.exp(p) * (p - q)).sum(1).mean()), before, before - after)

"""How far labels agree with what the images look like.

An unusual sample of a class is either valuable or mislabelled, and coverage alone cannot tell which.
"""

from dataclasses import dataclass

import numpy as np
import torch

from dataselect.arrays import Allocate
from dataselect.graph.build import build_graph
from dataselect.graph.settings import GraphSettings
from dataselect.progress import Progress

STRAY_SCALE = 1e-3
"""Small enough that strays come last, and not 0, so that they still have an order."""


@dataclass(frozen=True)
class Agreement:
    confusion: float  # the share of neighbours, over the whole pool, that have another label
    trust: np.ndarray  # float64 [samples]: 1, or STRAY_SCALE where no neighbour has the sample's label

    @classmethod
    def measure(
        cls,
        embeddings: np.ndarray,
        groups: np.ndarray,
        seed: int,
        device: torch.device,
        workers: int,
        progress: Progress,
        allocate: Allocate,
    ) -> "Agreement":
        """Look at each sample's nearest neighbours in any class, which a per-class graph cannot show."""
        settings = GraphSettings(neighbors=10, per_class=False, seed=seed)
        graph, _ = build_graph(embeddings, None, settings, device, workers, progress, allocate)
        present = graph.neighbors >= 0
        alike = present & (groups[graph.neighbors] == groups[:, None])
        confusion = 1 - alike.sum() / present.sum() if present.any() else 0.0
        return cls(float(confusion), np.where(alike.any(1), 1.0, STRAY_SCALE))

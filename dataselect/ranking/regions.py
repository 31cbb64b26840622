"""Stand-ins for classes, in a pool that has none.

Over a whole pool, coverage sees only which concepts are rare. Within a region it also sees a common
concept in a rare place, such as a land bird on water.
"""

import numpy as np
import torch

from dataselect.arrays import Allocate
from dataselect.devices import torch_threads
from dataselect.graph.clusters import Clusters
from dataselect.graph.spaces import DenseSpace, usable_rows


def find_regions(
    embeddings: np.ndarray, seed: int, device: torch.device, workers: int, allocate: Allocate
) -> np.ndarray:
    """An int32 region per sample: its k-means cluster. Samples without a direction join the first."""
    regions, space = np.zeros(len(embeddings), np.int32), DenseSpace(embeddings)
    if len(rows := usable_rows(space)):
        with torch_threads(1):
            regions[rows] = Clusters(
                space, rows, np.random.default_rng(seed), device, workers, allocate
            ).homes
    return regions

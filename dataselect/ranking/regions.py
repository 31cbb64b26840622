"""Stand-ins for classes, in a pool that has none.

Over a whole pool, coverage sees only which concepts are rare. Within a region it also sees a common
concept in a rare place, such as a land bird on water.
"""

from collections.abc import Callable

import numpy as np
import torch

from dataselect.arrays import Allocate
from dataselect.devices import torch_threads
from dataselect.graph.clusters import Clusters
from dataselect.graph.spaces import DenseSpace, usable_rows
from dataselect.ranking.baselines import unit_rows
from dataselect.ranking.greedy import Turns
from dataselect.ranking.paging import read_ahead


def find_regions(
    embeddings: np.ndarray, seed: int, device: torch.device, workers: int, allocate: Allocate
) -> np.ndarray:
    """An int32 region per sample: its k-means cluster. Samples without a direction join the first."""
    regions, space = np.zeros(len(embeddings), np.int32), DenseSpace(embeddings, device)
    if len(rows := usable_rows(space)):
        with torch_threads(1):
            regions[rows] = Clusters(
                space, rows, np.random.default_rng(seed), device, workers, allocate
            ).homes
    return regions


def from_the_centre(turns: Callable[[np.ndarray], Turns], embeddings: np.ndarray, rows: np.ndarray) -> Turns:
    """Open a region with its most central sample, or a few rare ones could take all of a crowd's picks."""
    read_ahead(embeddings, rows, rows + 1)
    points = unit_rows(embeddings, rows)
    return turns(rows)._replace(opening=int((points * points.mean(0)).sum(1).argmax()))

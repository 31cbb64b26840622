"""Large pools for the ranking's benchmark: each row mixes two real images' concepts and embeddings."""

import numba
import numpy as np
import torch

from dataselect.arrays import Concepts
from dataselect.graph.build import build_graph
from dataselect.graph.settings import GraphSettings
from dataselect.progress import Silent


@numba.njit(cache=True)
def _blend(offsets, latents, values, width, parents, shares, out_offsets, out_latents, out_values):
    """Each parent passes on a random part of its concepts, as large as its share, at 0.7 to 1.3 times."""
    np.random.seed(0)
    dense, end = np.zeros(width, np.float32), 0
    for row in range(len(shares)):
        for parent, share in ((parents[0, row], shares[row]), (parents[1, row], 1 - shares[row])):
            for at in range(offsets[parent], offsets[parent + 1]):
                draw = np.random.random() / share
                if draw < 1:
                    dense[latents[at]] = max(dense[latents[at]], values[at] * (0.7 + 0.6 * draw))
        for latent in range(width):
            out_latents[end], out_values[end] = latent, dense[latent]
            end += dense[latent] > 0
        dense[:], out_offsets[row + 1] = 0, end


def mix(real, embeddings, count, allocate=np.zeros):
    """Concepts, embeddings, and each row's main parent."""
    random = np.random.default_rng(0)
    parents, shares = random.integers(len(real), size=(2, count)), random.uniform(0.5, 0.8, count)
    lengths = np.diff(real.offsets)[parents]
    room = int(1.01 * (shares @ lengths[0] + (1 - shares) @ lengths[1])) + 10 * real.width
    arrays = np.zeros(count + 1, np.int64), allocate((room,), np.uint16), allocate((room,), np.float32)
    _blend(real.offsets, real.latents, real.values, real.width, parents, shares, *arrays)
    points = allocate((count, embeddings.shape[1]), np.float16)
    for rows in np.array_split(np.arange(count), 1 + count // 10_000):
        share = shares[rows, None].astype(np.float32)
        points[rows] = share * embeddings[parents[0, rows]] + (1 - share) * embeddings[parents[1, rows]]
    return (
        Concepts(arrays[0], *(array[: arrays[0][-1]] for array in arrays[1:]), real.width),
        points,
        parents[0],
    )


def mixtures(real, embeddings, count, allocate=np.zeros):
    """Concepts, a graph and embeddings. To spare a search, neighbours share their main parent."""
    concepts, points, parents = mix(real, embeddings, count, allocate)
    families = (parents % max(count // 500, 1)).astype(np.int32)
    graph, _ = build_graph(points, families, GraphSettings(), torch.device("cpu"), 1, Silent())
    return concepts, graph, points

"""From concepts x to the evidence e that coverage counts: equal mass, then local support."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dataselect.arrays import Allocate, Concepts, Graph
from dataselect.jit import kernel
from dataselect.threads import ordered_map

ROWS_PER_CALL = 4096


def pointing_at(neighbors: np.ndarray, weights: np.ndarray, own: np.ndarray) -> csr_array:
    """Row i holds weights[t, j] at each t whose neighbour j is i, and own[i] at i. Zeros are left out."""
    sources, columns = np.nonzero((neighbors >= 0) & (weights > 0))
    shape = (len(own), len(own))
    everyone = np.arange(len(own))
    rows = np.concatenate([neighbors[sources, columns], everyone])
    entries = np.concatenate([weights[sources, columns], own])
    return csr_array((entries, (rows, np.concatenate([sources, everyone]))), shape)


def support_weights(graph: Graph, k: int, normalize: bool) -> np.ndarray:
    """a_ti = s_ti / Σ_{j∈N(t)} s_tj over the first k neighbours. Negative similarities count as 0."""
    similarities = graph.similarities[:, :k].clip(min=0).astype(np.float64)
    totals = similarities.sum(1, keepdims=True)
    return similarities / np.where(totals > 0, totals, 1) if normalize else similarities


@kernel()
def row_sums(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(offsets) - 1)
    for row in range(len(sums)):
        for at in range(offsets[row], offsets[row + 1]):
            sums[row] += values[at]
    return sums


def equal_mass_scales(concepts: Concepts) -> np.ndarray:
    """The factor that brings each x to the pool's mean sum."""
    sums = row_sums(concepts.offsets, concepts.values)
    return sums.mean() / np.where(sums > 0, sums, np.inf)


def mix_rows(mixing: csr_array, concepts: Concepts, workers: int, allocate: Allocate) -> Concepts:
    """The sparse product `mixing @ concepts`, written to allocated arrays a block of rows at a time."""
    weights = (mixing.indptr.astype(np.int64), mixing.indices.astype(np.int64), mixing.data)
    x = (concepts.offsets, concepts.latents, concepts.values)
    count = len(concepts)

    def over_blocks(function: Callable[..., None], *outputs: Any) -> None:
        def run(start: int) -> None:
            function(*weights, *x, concepts.width, start, min(start + ROWS_PER_CALL, count), *outputs)

        for _ in ordered_map(run, range(0, count, ROWS_PER_CALL), workers):
            pass

    offsets = np.zeros(count + 1, np.int64)
    over_blocks(_mix, offsets, np.zeros(0, np.uint16), np.zeros(0, np.float32), False)
    np.cumsum(offsets, out=offsets)
    shape = (max(int(offsets[-1]), 1),)  # an empty file cannot be mapped
    latents, values = np.asarray(allocate(shape, np.uint16)), np.asarray(allocate(shape, np.float32))
    over_blocks(_mix, offsets, latents, values, True)
    return Concepts(offsets, latents, values, concepts.width)


@kernel()
def _mix(
    starts: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    width: int,
    first: int,
    stop: int,
    out_offsets: np.ndarray,
    out_latents: np.ndarray,
    out_values: np.ndarray,
    write: bool,
) -> None:
    """Without `write`, only leave each row's length in `out_offsets[row + 1]`."""
    dense = np.zeros(width)
    present = np.zeros(width + 1, np.uint16)
    for row in range(first, stop):
        for pair in range(starts[row], starts[row + 1]):
            source, weight = sources[pair], weights[pair]
            for at in range(offsets[source], offsets[source + 1]):
                dense[latents[at]] += weight * values[at]
        length = 0
        for concept in range(width):  # without a branch, which would be mispredicted
            present[length] = concept
            length += dense[concept] > 0
        for place in range(length):
            if write:
                out_latents[out_offsets[row] + place] = present[place]
                out_values[out_offsets[row] + place] = dense[present[place]]
            dense[present[place]] = 0
        if not write:
            out_offsets[row + 1] = length

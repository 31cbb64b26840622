"""From concepts x to the evidence e that coverage counts: equal mass, then local support."""

from collections.abc import Callable

import numpy as np

from dataselect.arrays import Allocate, Concepts, Graph
from dataselect.errors import DataselectError, UsageError
from dataselect.jit import kernel
from dataselect.ranking.edges import Bursts, Edges, pointing_at
from dataselect.ranking.settings import RankSettings
from dataselect.threads import ordered_map

ROWS_PER_CALL = 4096


def support_weights(graph: Graph, k: int, normalize: bool) -> np.ndarray:
    """a_ti = s_ti / Σ_{j∈N(t)} s_tj over the first k neighbours. Negative similarities count as 0."""
    similarities = graph.similarities[:, :k].clip(min=0).astype(np.float64)
    totals = similarities.sum(1, keepdims=True)
    return similarities / np.where(totals > 0, totals, 1) if normalize else similarities


def equal_mass_scales(concepts: Concepts, power: float) -> np.ndarray:
    """The factor for each x. At power 1 it brings every sum to the pool's mean."""
    sums = _row_sums(concepts.offsets, concepts.values)
    if not np.isfinite(sums).all():
        raise DataselectError("Some concept activations are not finite; train the SAE again with train-sae.")
    return (sums.mean() / np.where(sums > 0, sums, 1)) ** power


def mixing_matrix(settings: RankSettings, scales: np.ndarray, graph: Graph, bursts: Bursts) -> Edges | None:
    """What makes e_i = x_i + β Σ_{t : i∈N(t)} a_ti x_t of the concepts x. None where e is x.

    Copies lend each other nothing, and others one share in all.
    """
    if not settings.beta and (scales == 1).all():
        return None
    k = settings.support_neighbors
    if settings.beta and k > graph.neighbors.shape[1]:
        raise UsageError(
            f"--support-neighbors {k} is more than the graph's {graph.neighbors.shape[1]} neighbours; "
            f"run build-graph --neighbors {k} first."
        )
    neighbors = graph.neighbors[:, :k]
    support = support_weights(graph, k, settings.normalize_similarities)
    support *= settings.beta * (scales * bursts.shares)[:, None]
    support[bursts.ids[neighbors] == bursts.ids[:, None]] = 0
    return pointing_at(neighbors, support, scales)


@kernel()
def _row_sums(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(offsets) - 1)
    for row in range(len(sums)):
        for at in range(offsets[row], offsets[row + 1]):
            sums[row] += values[at]
    return sums


def evidence(
    mixing: Edges, concepts: Concepts, rows: np.ndarray, workers: int, allocate: Allocate
) -> Concepts:
    """These rows of `mixing @ concepts`. The whole would be some three times as large as the concepts."""
    x, firsts = (concepts.offsets, concepts.latents, concepts.values), range(0, len(rows), ROWS_PER_CALL)

    def over_blocks(function: Callable[..., None], by_row: np.ndarray, *outputs: np.ndarray) -> None:
        def run(first: int) -> None:
            function(mixing, x, concepts.width, rows[first : first + ROWS_PER_CALL], by_row[first:], *outputs)

        list(ordered_map(run, firsts, min(workers, len(firsts))))

    offsets = np.zeros(len(rows) + 1, np.int64)
    over_blocks(_count, offsets[1:])
    np.cumsum(offsets, out=offsets)
    shape = (max(int(offsets[-1]), 1),)  # an empty file cannot be mapped
    latents, values = np.asarray(allocate(shape, np.uint16)), np.asarray(allocate(shape, np.float32))
    over_blocks(_mix, offsets, latents, values)
    return Concepts(offsets, latents, values, concepts.width)


@kernel()
def _count(
    mixing: Edges, x: tuple[np.ndarray, ...], width: int, rows: np.ndarray, lengths: np.ndarray
) -> None:
    """The non-zeros of each row of the product."""
    (starts, sources, _), (offsets, latents, _), present = mixing, x, np.zeros(width, np.uint8)
    for place, row in enumerate(rows):
        for source in sources[starts[row] : starts[row + 1]]:
            for latent in latents[offsets[source] : offsets[source + 1]]:
                present[latent] = 1
        lengths[place], present[:] = present.sum(), 0


@kernel()
def _mix(
    mixing: Edges,
    x: tuple[np.ndarray, ...],
    width: int,
    rows: np.ndarray,
    out_offsets: np.ndarray,
    out_latents: np.ndarray,
    out_values: np.ndarray,
) -> None:
    (starts, sources, weights), (offsets, latents, values) = mixing, x
    dense, present, listed = np.zeros(width), np.zeros(width, np.uint8), np.zeros(width + 1, np.uint16)
    for place, row in enumerate(rows):
        for pair in range(starts[row], starts[row + 1]):
            span = slice(offsets[sources[pair]], offsets[sources[pair] + 1])
            own_latents, own_values, weight = latents[span], values[span], weights[pair]
            for at in range(len(own_latents)):
                dense[own_latents[at]] += weight * own_values[at]
                present[own_latents[at]] = 1
        length = np.uint64(0)
        for concept in range(width):  # without a branch, which would be mispredicted
            listed[length] = concept
            length += np.uint64(present[concept])
        row_latents, row_values = out_latents[out_offsets[place] :], out_values[out_offsets[place] :]
        for each in range(length):
            latent = listed[each]
            row_latents[each], row_values[each], dense[latent] = latent, dense[latent], 0
        present[:] = 0

"""The greedy's speed beside the published lazy greedy and apricot, on one thread and in one run.

    python benchmarks/ranking.py --work DIR

The rows are mixtures of two real Caltech images' concepts and embeddings, thinned and perturbed.
"""

import heapq
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numba
import numpy as np
import torch
from common import parser
from quality_sets import splits
from scipy.sparse import csr_array, csr_matrix, vstack

from dataselect.arrays import Concepts
from dataselect.graph.build import build_graph
from dataselect.graph.settings import GraphSettings
from dataselect.progress import Silent
from dataselect.ranking.order import rank_samples
from dataselect.ranking.settings import PAPER_RANK, RankSettings

RATIO = 0.3
PLAIN = replace(RankSettings(**PAPER_RANK), beta=0)


def as_matrix(x: Concepts) -> csr_array:
    return csr_array((x.values, x.latents.astype(np.int32), x.offsets), (len(x), x.width))


def mixtures(real: Concepts, embeddings: np.ndarray, count: int) -> tuple[Concepts, np.ndarray]:
    random, matrix, blocks = np.random.default_rng(0), as_matrix(real), []
    parents, shares = random.integers(len(real), size=(2, count)), random.uniform(0.5, 0.8, count)

    def thinned(rows: np.ndarray, kept: np.ndarray) -> csr_array:
        part = matrix[rows]
        part.data *= random.random(part.nnz) < np.repeat(kept, np.diff(part.indptr))
        part.data *= np.exp(0.2 * random.standard_normal(part.nnz, np.float32))
        return part

    for span in np.array_split(np.arange(count), math.ceil(count / 2000)):
        blocks.append(
            thinned(parents[0, span], shares[span]).maximum(thinned(parents[1, span], 1 - shares[span]))
        )
    x = vstack(blocks, "csr")
    mixed = shares[:, None] * embeddings[parents[0]] + (1 - shares[:, None]) * embeddings[parents[1]]
    return Concepts(x.indptr.astype(np.int64), x.indices.astype(np.uint16), x.data, real.width), mixed.astype(
        np.float16
    )


@numba.njit
def published(offsets, latents, values, width, picks):
    """The paper's recipe: a heap of old gains, one log1p per non-zero, mass in float64."""
    mass, order = np.zeros(width), np.empty(picks, np.int64)
    heap = [(-np.inf, row) for row in range(len(offsets) - 1)]
    done = 0
    while done < picks:
        _, row = heapq.heappop(heap)
        gain = 0.0
        for at in range(offsets[row], offsets[row + 1]):
            gain += np.log1p(values[at] / (1 + mass[latents[at]]))
        if len(heap) and (-gain, row) > heap[0]:
            heapq.heappush(heap, (-gain, row))
            continue
        for at in range(offsets[row], offsets[row + 1]):
            mass[latents[at]] += values[at]
        order[done] = row
        done += 1
    return order


def apricot(x: Concepts, picks: int) -> np.ndarray:
    from apricot import FeatureBasedSelection

    matrix = csr_matrix((x.values.astype(np.float64), x.latents.astype(np.int32), x.offsets.astype(np.int32)))
    return FeatureBasedSelection(picks, concave_func="log", optimizer="lazy").fit(matrix).ranking


def timed(run: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    start = time.process_time()
    return run(), time.process_time() - start


def compare(
    x: Concepts, embeddings: np.ndarray, peer_name: str, peer: Callable[[Concepts, int], np.ndarray]
) -> None:
    """The peer stops at 30 %, and we always make the whole order. Graphs are not timed."""
    picks, matrix = int(RATIO * len(x)), as_matrix(x)
    graph, _ = build_graph(embeddings, None, GraphSettings(), torch.device("cpu"), 2, Silent())

    def value(order: np.ndarray) -> float:
        return np.log1p(matrix[order[:picks]].astype(np.float64).sum(0)).sum()

    theirs, their_time = timed(lambda: peer(x, picks))
    ours, our_time = timed(lambda: rank_samples(PLAIN, len(x), concepts=x).order)
    _, default_time = timed(
        lambda: rank_samples(RankSettings(per_class=False), len(x), concepts=x, graph=graph).order
    )
    random = value(np.random.default_rng(0).permutation(len(x)))
    print(f"{len(x):,} rows, {matrix.nnz / len(x):.0f} non-zeros each; {peer_name}: {their_time:.1f} s")
    print(
        f"  same objective: {our_time:.1f} s ({their_time / our_time:.1f}x), "
        f"{(value(ours) - random) / (value(theirs) - random):.3%} of its gain over random"
    )
    print(f"  default settings: {default_time:.1f} s ({their_time / default_time:.1f}x)", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rows", type=int, default=100_000)
    options.add_argument("--apricot-rows", type=int, default=20_000)
    arguments = options.parse_args()
    train, _ = splits("caltech", arguments.data, arguments.work)
    train.prepare("dinov2-small", 0)
    real = train.concepts(), train.features("dinov2-small")

    def paper(x: Concepts, picks: int) -> np.ndarray:
        return published(x.offsets, x.latents, x.values, x.width, picks)

    # Compile first. apricot compiles on every call, so for it that is part of the time.
    x, embeddings = mixtures(*real, 200)
    graph, _ = build_graph(embeddings, None, GraphSettings(), torch.device("cpu"), 1, Silent())
    paper(x, 2)
    for settings in (PLAIN, RankSettings(per_class=False)):
        rank_samples(settings, len(x), concepts=x, graph=graph)
    compare(*mixtures(*real, arguments.apricot_rows), "apricot", apricot)
    compare(*mixtures(*real, arguments.rows), "published lazy greedy", paper)


if __name__ == "__main__":
    main()

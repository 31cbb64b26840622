"""The greedy's speed beside its peers, on one thread and in one run.

    python benchmarks/ranking.py --rows 100000 --peers published
    python benchmarks/ranking.py --rows 20000 --peers apricot submodlib
    python benchmarks/ranking.py --rows 1000000 --peers --cap 2            # gigabytes of private memory

The objective is the paper's at β = 0, which every peer has. A peer stops at 30 %; we make the whole order.
Times are CPU seconds, without loading, graphs, or converting to a peer's format.
submodlib needs a Python 3.12 that has submodlib-py: name it in $SUBMODLIB_PYTHON.
"""

import heapq
import json
import os
import resource
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numba
import numpy as np
from common import parser, print_header, print_row
from quality_sets import splits
from ranking_rows import mixtures
from scipy.sparse import csr_matrix

from dataselect.ranking.order import rank_samples
from dataselect.ranking.settings import PAPER_RANK, RankSettings
from dataselect.work.scratch import allocate

RATIO = 0.3
OURS = {
    "ours, same objective": replace(RankSettings(**PAPER_RANK), beta=0),
    "ours, default": RankSettings(per_class=False),
}


@numba.njit
def lazy_greedy(offsets, latents, values, width, picks):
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


def published(x, picks):
    lazy_greedy(x.offsets[:3], x.latents, x.values, x.width, 1)  # compile
    return timed(partial(lazy_greedy, x.offsets, x.latents, x.values, x.width, picks))


def apricot(x, picks):
    """It compiles on every fit, so that is part of its time."""
    from apricot import FeatureBasedSelection

    matrix = csr_matrix((x.values.astype(np.float64), x.latents.astype(np.int32), x.offsets.astype(np.int32)))
    return timed(lambda: FeatureBasedSelection(picks, concave_func="log").fit(matrix).ranking)


def submodlib(x, picks):
    command = [os.environ["SUBMODLIB_PYTHON"], Path(__file__).with_name("ranking_submodlib.py")]
    with tempfile.NamedTemporaryFile() as file:
        np.savez(file, x.offsets, x.latents, x.values, x.width, picks)
        file.flush()
        return json.loads(subprocess.check_output([*command, file.name]))


PEERS = {"published": published, "apricot": apricot, "submodlib": submodlib}


def timed(run):
    start = time.process_time()
    return run(), time.process_time() - start


def objective(x, rows):
    mass = np.zeros(x.width)
    for row in rows:
        span = slice(x.offsets[row], x.offsets[row + 1])
        mass[x.latents[span]] += x.values[span]
    return np.log1p(mass).sum()


def run_ours(x, graph, points, mapped, threads=1):
    def order(settings):
        return rank_samples(
            settings, len(x), concepts=x, graph=graph, embeddings=points, workers=threads, allocate=mapped
        ).order

    return ((name, timed(partial(order, settings))) for name, settings in OURS.items())


def compare(x, graph, points, peers, mapped):
    picks, ours = int(RATIO * len(x)), {}
    print(f"{len(x):,} rows of {x.offsets[-1] / len(x):.0f} non-zeros")
    for name, (order, seconds) in run_ours(x, graph, points, mapped):
        ours[name] = order, seconds
        print(f"{name}: {seconds:.2f} s", flush=True)
    random, reached = objective(x, range(picks)), objective(x, ours["ours, same objective"][0][:picks])
    if peers:
        print_header("peer", "seconds", *ours, "our share of its gain over random")
    for peer in peers:
        order, seconds = PEERS[peer](x, picks)
        ratios = (f"{seconds / our_seconds:.1f}×" for _, our_seconds in ours.values())
        print_row(peer, seconds, *ratios, f"{(reached - random) / (objective(x, order) - random):.3%}")


def main():
    options = parser(__doc__)
    options.add_argument("--rows", type=int, default=100_000)
    options.add_argument("--peers", nargs="*", choices=PEERS, default=["published"])
    options.add_argument("--default-only", action="store_true", help="and on the clock, for a pool on disk")
    options.add_argument("--threads", type=int, default=1, help="with --default-only")
    options.add_argument("--cap", type=float, help="on private memory, in GB (Linux)")
    arguments = options.parse_args()
    real = splits("cub", arguments.data, arguments.work)[0].encoded()
    mapped = partial(allocate, arguments.work)
    list(run_ours(*mixtures(*real, 10_001), mapped))  # compile
    pool = mixtures(*real, arguments.rows, mapped)
    if arguments.cap:
        resource.setrlimit(resource.RLIMIT_DATA, (int(arguments.cap * 1e9),) * 2)
    if arguments.default_only:
        del OURS["ours, same objective"]
        started, ((_, (_, seconds)),) = time.perf_counter(), run_ours(*pool, mapped, arguments.threads)
        print(f"{seconds:.0f} CPU seconds, {time.perf_counter() - started:.0f} on the clock")
    else:
        compare(*pool, arguments.peers, mapped)


if __name__ == "__main__":
    main()

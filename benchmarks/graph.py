"""`build-graph`'s search beside the published recipes, on the same threads and in one run.

    python benchmarks/graph.py --rows 200000
    python benchmarks/graph.py --rows 1000000 --peers --spaces dense --cap 2    # GB of private memory

Both recipes project concepts to 512 dimensions, ask an index for candidates and re-rank them exactly, here
with our own kernels. Times are CPU seconds. Recall@3 is against exact search in the method's own space.
"""

import resource
import time
from functools import partial

import numpy as np
import torch
from common import parser, print_header, print_row
from quality_sets import splits
from ranking_rows import mix

from dataselect.arrays import Graph
from dataselect.devices import torch_threads
from dataselect.graph.approximate import recall
from dataselect.graph.build import build_graph
from dataselect.graph.classes import blocks
from dataselect.graph.exact import ExactSearch, reranked
from dataselect.graph.settings import PAPER_GRAPH, GraphSettings
from dataselect.graph.spaces import ConceptSpace, DenseSpace
from dataselect.progress import Silent
from dataselect.threads import ordered_map
from dataselect.work.scratch import allocate

CPU, K, CHECKED = torch.device("cpu"), 3, 2000
SETTINGS = {"dense": GraphSettings(), "concepts": GraphSettings(**PAPER_GRAPH)}
NOISE = 0.3  # of the embeddings' spread; without it, mixtures lie on lines and are easy to search


def hnsw(vectors, threads):
    import hnswlib

    index = hnswlib.Index("ip", vectors.shape[1])
    index.init_index(len(vectors), M=32, ef_construction=200)
    index.add_items(vectors, num_threads=threads)
    index.set_ef(100)
    return lambda queries: index.knn_query(queries, 50, num_threads=1)[0].astype(np.int64)


def ivf_pq(vectors, threads):
    """CC12M's 16,384 lists are scaled down as faiss advises, to 4√rows, and the lists probed with them."""
    import faiss

    faiss.omp_set_num_threads(threads)
    lists = min(4 * int(len(vectors) ** 0.5), 16_384)
    index = faiss.index_factory(vectors.shape[1], f"IVF{lists},PQ32x8np", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors)
    index.add(vectors)
    index.nprobe = max(128 * lists // 16_384, 1)
    return lambda queries: index.search(queries, 800)[1]


PEERS = {"hnswlib": hnsw, "ivf-pq": ivf_pq}


def published(make_index, concepts, threads, answered):
    """The first rows' neighbours, and the seconds that the other rows would take at the same rate."""
    space, pieces = ConceptSpace(concepts, 0), blocks(np.arange(len(concepts)), 1024)
    space.projection = np.random.default_rng(0).standard_normal((concepts.width, 512), np.float32)
    vectors = np.concatenate(list(ordered_map(space.sketch, pieces, threads)))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    search = make_index(vectors, threads)

    def answer(rows):
        return reranked(space, rows, search(vectors[rows]), K)

    started = time.process_time()
    graph = Graph.join(list(ordered_map(answer, blocks(np.arange(answered), 1024), threads)))
    return graph, (time.process_time() - started) * (len(concepts) / answered - 1)


def make_pool(real, rows, mapped):
    concepts, points, _ = mix(*real, rows, mapped)
    random, spread = np.random.default_rng(1), NOISE * real[1].std(0)
    for some in blocks(np.arange(rows), 10_000):
        points[some] += spread * random.standard_normal((len(some), len(spread)), np.float32)
    return {"dense": points, "concepts": concepts}


def main():
    options = parser(__doc__)
    options.add_argument("--rows", type=int, default=200_000)
    options.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options.add_argument("--spaces", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    options.add_argument("--answered", type=int, help="a peer indexes all rows, but is asked for these only")
    options.add_argument("--threads", type=int, default=1)
    options.add_argument("--cap", type=float, help="on private memory, in GB (Linux)")
    arguments = options.parse_args()
    mapped = partial(allocate, arguments.work)
    pool = make_pool(splits("cub", arguments.data, arguments.work)[0].encoded(), arguments.rows, mapped)
    if arguments.cap:
        resource.setrlimit(resource.RLIMIT_DATA, (int(arguments.cap * 1e9),) * 2)

    def ours(space):
        return build_graph(pool[space], None, SETTINGS[space], CPU, arguments.threads, Silent(), mapped)[0], 0

    runs = [(f"ours, {space}", space, partial(ours, space)) for space in arguments.spaces]
    for peer in arguments.peers:
        given = PEERS[peer], pool["concepts"], arguments.threads, arguments.answered or arguments.rows
        runs.append((peer, "concepts", partial(published, *given)))
    checked, truths = np.arange(CHECKED), {}  # the rows are in random order
    print_header(f"{arguments.rows:,} rows", "CPU seconds", "recall@3")
    for name, space, run in runs:
        started = time.process_time()
        graph, spared = run()
        seconds = time.process_time() - started + spared
        if space not in truths:
            searched = DenseSpace(pool[space]) if space == "dense" else ConceptSpace(pool[space], 0)
            truths[space] = ExactSearch(searched, np.arange(arguments.rows), K, CPU)(checked)
        found = Graph(graph.neighbors[checked, :K], graph.similarities[checked, :K])
        print_row(name, seconds, f"{recall(found, truths[space]).mean():.3f}")


if __name__ == "__main__":
    with torch_threads(1):
        main()
